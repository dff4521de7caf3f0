"""Checking the columns that the user named against the inputs."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from acclimate.compute import numpy_generator
from acclimate.console import warn
from acclimate.data.items import Items
from acclimate.data.numbers import read_numbers
from acclimate.data.options import Reading
from acclimate.data.splitters import as_strata
from acclimate.data.tables import as_text_cell, choice_of_columns, is_among, listing
from acclimate.errors import AcclimateError

# Checking the columns that the user named against the inputs.


def check_exist(flag: str, names: Iterable[str], inputs: Sequence[Items]) -> None:
    columns = [column for items in inputs for column in items.margins.roles]
    where = " or ".join(dict.fromkeys(items.name for items in inputs))
    for name in names:
        if not columns:
            raise AcclimateError(f"{flag} is for tables, and there are no columns in {where}.")
        if not is_among(name, columns):
            raise AcclimateError(
                f"{flag} names {name!r}, which is not in {where}. "
                f"{choice_of_columns(name, columns)}"
            )


def check_stated_columns(reading: Reading, source: Items, target: Items | None) -> None:
    """An id, a group or a dropped column may be in the target alone."""
    both = [source, target] if target else [source]
    check_exist("--drop", reading.dropped, both)
    if reading.group_column:
        check_exist("--group-column", [reading.group_column], both)
    if reading.time_column:
        check_exist("--time-column", [reading.time_column], [source])
    check_exist("--categorical", reading.categorical, [source])
    check_exist("--text-column", reading.text_columns if source.margins.roles else (), [source])
    if reading.id_column:
        is_table = target and target.margins.roles
        check_exist("--id-column", [reading.id_column], both[1:] if is_table else both)
    if target:
        check_ids(target)


def check_ids(target: Items) -> None:
    """A run keeps its target's labels by id."""
    if target.margins.ids is None:
        return
    ids, where = pd.Series(target.ids), f"Column {target.margins.ids.name!r} of {target.name}"
    advice = "--id-column needs a different id in each row; to only leave a column out, use --drop."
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
    """The model does not need them, so new data may come without."""
    if reading.id_column and not reading.has_rows_of_steps and items.margins.ids is None:
        kind = "paths" if items.ids.dtype == object else "row numbers"
        warn(f"There is no column {reading.id_column!r} in {items.name}, so its ids are {kind}.")


# Sample weights: how much each source item counts.
#
# The source-only model is fitted with the weights themselves. Whatever only describes the source,
# such as a held-out score or a mean, uses a sample that is drawn in proportion to them.


def checked_weights(cells: Any, where: str) -> np.ndarray:
    """Return the cells as numbers, or name the first that cannot be a weight."""
    cells = pd.Series(cells)
    weights = read_numbers(cells).values.astype(np.float64)
    if len(bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise AcclimateError(
            f"A weight must be a number that is zero or more, but data row {bad[0] + 1} of {where} "
            f"has {str(cells.iloc[bad[0]])[:40]!r} ({len(bad):,} such in all)."
        )
    if not weights.any():
        raise AcclimateError(f"Every weight in {where} is zero, so there is nothing to learn from.")
    return weights


def without_weightless(source: Items) -> Items:
    """An item whose weight is zero is left out, as if the user had removed its row."""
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


# The row of totals that a spreadsheet often has above or below its data.

FEWEST_SUMMED, LONGEST_FOOTER = 5, 3
ROUNDING = 0.005
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


def without_totals(items: Items) -> Items:
    """Leave out a first row or a short footer with the sum of the labels, or the word "total"."""
    if not isinstance(items.content, pd.DataFrame) or len(items) <= FEWEST_SUMMED + LONGEST_FOOTER:
        return items
    codes, labels = pd.factorize(items.known_labels)
    rows = np.arange(len(items))
    ends = [*(rows[-count:] for count in range(LONGEST_FOOTER, 0, -1)), rows[:1]]
    if not (ends := [end for end in ends if np.sum(codes == codes[end[0]]) == 1]):
        return items
    numbers = read_numbers(pd.Series(labels, dtype=object)).values[codes]
    for end in ends:
        own, others = numbers[end[0]], np.delete(numbers, end)
        is_sum = abs(others.sum() - own) <= ROUNDING * abs(own)
        is_sum &= np.count_nonzero(others) >= FEWEST_SUMMED and abs(own) > np.abs(others).max()
        if is_sum or _TOTAL.fullmatch(labels[codes[end[0]]]):
            below = ", and the rows below it" * (len(end) > 1)
            warn(f"Leaving out data row {end[0] + 1:,} of {items.name}, which holds totals{below}.")
            return items.select(np.delete(rows, end))
    return items
