"""The columns that the user has given a role: checking them, and applying labels and weights."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from acclimate.compute import numpy_generator
from acclimate.console import warn
from acclimate.data.items import Items
from acclimate.data.numbers import read_numbers
from acclimate.data.options import Reading
from acclimate.data.splitters import as_strata
from acclimate.data.tables import as_text_cell, choice_of_columns, find_column, is_among, listing
from acclimate.errors import AcclimateError

# Named columns


def _check_exist(flag: str, names: Iterable[str | None], *inputs: Items) -> None:
    """Refuse a name that is not a column of any of the inputs."""
    columns = [column for items in inputs for column in items.metadata.roles]
    where = " or ".join(dict.fromkeys(items.name for items in inputs))
    for name in filter(None, names):
        if not columns:
            raise AcclimateError(f"{flag} is for tables, but there are no columns in {where}.")
        if not is_among(name, columns):
            choice = choice_of_columns(name, columns)
            raise AcclimateError(f"{flag} names {name!r}, which is not in {where}. {choice}")


def stated_column(flag: str, name: str, items: Items) -> pd.Series:
    """Return the cells of a column that `flag` has set aside."""
    _check_exist(flag, [name], items)
    if (aside := items.metadata.aside) is None:
        raise AcclimateError(
            f"{flag} needs one row for each item, but in this table a row is one time step."
        )
    return aside[find_column(aside, name)]


def check_stated_columns(reading: Reading, source: Items, target: Items | None) -> None:
    """Refuse options that name no column. An id, a group or a dropped one may be the target's."""
    both = [source, target] if target else [source]
    _check_exist("--drop", reading.dropped, *both)
    _check_exist("--group-column", [reading.group_column], *both)
    _check_exist("--time-column", [reading.time_column], source)
    _check_exist("--categorical", reading.categorical, source)
    _check_exist("--text-column", reading.text_columns if source.metadata.roles else (), source)
    with_ids = [target] if target and target.metadata.roles else both
    _check_exist("--id-column", [reading.id_column], *with_ids)
    if target:
        check_ids(target)


def check_ids(target: Items) -> None:
    """Refuse ids that are blank or repeated, since a run keeps its target's labels by id."""
    if target.metadata.ids is None:
        return
    ids, where = pd.Series(target.ids), f"Column {target.metadata.ids.name!r} of {target.name}"
    advice = "--id-column needs a different id in each row. To just ignore a column, use --drop."
    if len(blank := ids.index[ids.str.strip() == ""]):
        raise AcclimateError(
            f"{where} is empty in data row {blank[0] + 1} ({len(blank)} in all). {advice}"
        )
    if len(repeated := ids[ids.duplicated()].unique()):
        raise AcclimateError(f"{where} repeats {listing(repeated, 3)}. {advice}")
    if marked := [name for name in target.ids if as_text_cell(name) != name]:
        warn(
            f"{where} has ids that a spreadsheet would run as formulas: {listing(marked, 3)}. In "
            "CSV files they get a leading apostrophe, which you must remove before joining."
        )


def report_missing_ids(items: Items, reading: Reading) -> None:
    """Warn if new data lacks the id column. The model does not need it, so that is no error."""
    if reading.id_column and not reading.has_rows_of_steps and items.metadata.ids is None:
        kind = "paths" if items.ids.dtype == object else "row numbers"
        warn(f"There is no column {reading.id_column!r} in {items.name}, so its ids are {kind}.")


# Labels

FEWEST_SUMMED, LONGEST_FOOTER = 5, 3
"""In rows: how many a total must add up, and how many a footer may have."""
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


def checked_labelled(items: Items, reading: Reading, is_source: bool) -> Items:
    """Check labelled items, remove any row of totals, rename labels and read a source's weights."""
    if items.labels is None:
        raise AcclimateError(
            f"There are no labels in {items.name}. Give a pair (inputs, labels), or an .npz file "
            "with a 'labels' array."
        )
    if isinstance(items.content, pd.DataFrame) and len(items) > FEWEST_SUMMED + LONGEST_FOOTER:
        items = _without_totals(items)
    if reading.rename_label:
        items = replace(items, labels=np.array([*map(reading.renamed, items.known_labels)], object))
    if is_source and (column := reading.weight_column):
        cells, where = stated_column("--weight-column", column, items), f"column {column!r}"
        items = replace(items, weights=checked_weights(cells, f"{where} of {items.name}"))
    return items


def _without_totals(items: Items) -> Items:
    """Leave out a first row or a short footer with the sum of the labels, or the word "total"."""
    codes, labels = pd.factorize(items.known_labels)
    rows = np.arange(len(items))
    ends = [*(rows[-count:] for count in range(LONGEST_FOOTER, 0, -1)), rows[:1]]
    if not (ends := [end for end in ends if np.sum(codes == codes[end[0]]) == 1]):
        return items
    numbers = read_numbers(pd.Series(labels, dtype=object)).values[codes]
    for end in ends:
        total, others = numbers[end[0]], np.delete(numbers, end)
        is_sum = abs(others.sum() - total) <= 0.005 * abs(total)  # A total may be rounded.
        is_sum &= np.count_nonzero(others) >= FEWEST_SUMMED and abs(total) > np.abs(others).max()
        if is_sum or _TOTAL.fullmatch(labels[codes[end[0]]]):
            below = ", and the rows below it" * (len(end) > 1)
            warn(f"Leaving out data row {end[0] + 1:,} of {items.name}, which holds totals{below}.")
            return items.select(np.delete(rows, end))
    return items


# Weights
#
# The source-only model is fitted with the weights themselves. Whatever only describes the source,
# such as a held-out score or a mean, uses a sample that is drawn in proportion to them.


def checked_weights(cells: Any, where: str) -> np.ndarray:
    """Return the cells as numbers, or name the first that cannot be a weight."""
    cells = pd.Series(cells)
    weights = read_numbers(cells).values
    if len(bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise AcclimateError(
            f"A weight must be a number that is zero or more, but data row {bad[0] + 1} of {where} "
            f"has {str(cells.iloc[bad[0]])[:40]!r} ({len(bad):,} such rows in all)."
        )
    if not weights.any():
        raise AcclimateError(f"Every weight in {where} is zero, so there is nothing to learn from.")
    return weights.copy()


def without_weightless(source: Items) -> Items:
    """Leave out the items whose weight is zero, as if the user had removed their rows."""
    if source.weights is None or source.weights.all():
        return source
    return source.select(np.flatnonzero(source.weights))


def weighted_sample(weights: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return sorted positions, in which each item appears in proportion to its weight.

    There are as many as the weights' effective sample size, so intervals that are taken from them
    are not too narrow. The draw is systematic, which keeps the class shares exact to one item.
    """
    strata = as_strata(labels)
    order = np.lexsort((numpy_generator("weighted sample").random(len(weights)), strata))
    count = round(weights.sum() ** 2 / np.square(weights).sum())
    steps = (np.arange(count) + 0.5) / count * weights.sum()
    drawn = order[np.searchsorted(np.cumsum(weights[order]), steps)]
    # A class whose weights are all tiny is still a class.
    rare = order[~np.isin(strata[order], strata[drawn])]
    return np.sort(np.concatenate([drawn, rare[np.unique(strata[rare], return_index=True)[1]]]))
