"""The sites, subjects, batches or periods of a source, which every split keeps whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.items import Items
from acclimate.data.joining import joined
from acclimate.data.labels import class_name, natural_order, one_each
from acclimate.data.reading_options import DEFAULT_READING, column_key
from acclimate.data.splitters import (
    FOLDS,
    ByGroup,
    ByTime,
    Splitter,
    class_counts,
    even_spans,
    testable,
)
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.runtime.progress import warn

BLANK = "(blank)"
FEWEST_HELD_OUT = 30
"""Groups that the user did not ask for are used only if they hold out this many items."""


@dataclass(frozen=True)
class Grouping:
    names: tuple[str, ...]
    """In order of time, if there is one."""
    splitter: Splitter
    is_stated: bool
    """False where they are merely the inputs, or their recordings."""
    column: str | None = None
    """The one that named the groups, or else ordered them."""

    def numbers(self, items: Items) -> np.ndarray:
        return np.asarray(pd.Index(self.names, dtype=object).get_indexer(items.groups), np.int64)


def group_names(cells: Any, name: str = "groups") -> np.ndarray:
    """Return each item's group as text. Items without one share a group.

    Names that differ only in case or spacing are one group, spelt as it was first.
    """
    codes, distinct = pd.factorize(one_each(cells, name))
    first: dict[str, str] = {}
    names = [first.setdefault(column_key(one), one) or BLANK for one in map(class_name, distinct)]
    return np.array([*names, BLANK], object)[codes]


def with_groups(inputs: Sequence[Items], groups: Any) -> list[Items]:
    """`groups` has one for each item of the inputs, in turn, or is joined to them by its index."""
    indexes = [items.margins.index for items in inputs if items.margins.index is not None]
    if len(indexes) == len(inputs):
        index = indexes[0].append(indexes[1:])
        groups = joined(groups, [index], DEFAULT_READING, inputs[0].name, "groups")
    names, ends = group_names(groups), np.cumsum([len(items) for items in inputs])
    if len(names) != ends[-1]:
        where = " and ".join(dict.fromkeys(items.name for items in inputs))
        raise AcclimateError(
            f"There are {ends[-1]:,} items in {where}, but {len(names):,} groups. Give one group "
            "for each item."
        )
    parts = zip(inputs, np.split(names, ends[:-1]), strict=True)
    return [replace(items, groups=own) for items, own in parts]


def _input_names(sources: Sequence[Items]) -> list[str]:
    """The shortest names that tell them apart."""
    for names in ([Path(one.name).name for one in sources], [one.name for one in sources]):
        if len(set(names)) == len(names):
            return names
    return [f"source {number + 1}" for number in range(len(sources))]


def _each_items_group(sources: Sequence[Items], is_stated: bool) -> np.ndarray:
    """An input without groups is one. Unstated ones, such as recordings, are the input's own."""
    parts = []
    for items, name in zip(sources, _input_names(sources), strict=True):
        if items.groups is None:
            parts.append(np.full(len(items), name, object))
        else:
            is_shared = is_stated or len(sources) == 1
            parts.append(items.groups if is_shared else f"{name}: " + items.groups)
    return group_names(np.concatenate(parts))


def _periods(times: pd.Series) -> np.ndarray:
    """A name for each item's span of time. The index has the times as they were written."""
    spans = even_spans(np.unique(times, return_inverse=True)[1], 2 * FOLDS)
    names = []
    for _, own in times.groupby(spans):
        ends = dict.fromkeys((str(own.idxmin()), str(own.idxmax())))
        names.append(" to ".join(ends))
    return np.array(names, object)[spans]


def _check_stated(grouping: Grouping, groups: np.ndarray, strata: np.ndarray, where: str) -> None:
    names = np.array(grouping.names, object)
    if len(names) < 2:
        raise AcclimateError(
            f"There is only one group, {listing(names)}, in {where}. Holding one out takes at "
            "least two: add data from another, or leave the option out."
        )
    if BLANK in grouping.names:
        count = np.sum(names[groups] == BLANK)
        warn(f"{count:,} items have no group in {where}. They count as one group, {BLANK!r}.")
    if isinstance(grouping.splitter, ByTime):
        return
    if not len(fair := testable(strata, groups)):
        raise AcclimateError(
            f"Each group in {where} has a class of its own, so a model that had not seen the "
            "group could not know its class. Groups should be sites or subjects, not the labels."
        )
    if len(kept := np.delete(names, fair)):
        warn(
            f"Never holding out {listing(kept)} of {where}: the other groups have too few items, "
            "or lack the same classes, to learn from alone."
        )
    if len(plain := names[np.count_nonzero(class_counts(strata, groups), axis=1) == 1]):
        warn(
            f"There is only one class in {len(plain):,} of the {len(names):,} groups in {where}: "
            f"{listing(plain, 3)}. A score on such a group says nothing of the other classes."
        )


def grouped(
    sources: Sequence[Items],
    strata: np.ndarray,
    is_stated: bool,
    column: str | None = None,
    times: pd.Series | None = None,
) -> tuple[tuple[Items, ...], Grouping | None]:
    """The sources with a group for each item, if there are any to split by.

    `strata` and `times` run over all the sources. The index of `times` has them as written.
    """
    has_groups = any(items.groups is not None for items in sources)
    if not has_groups and len(sources) == 1 and times is None:
        return tuple(sources), None
    names = _each_items_group(sources, is_stated)
    if times is None:
        order = sorted(pd.unique(names), key=natural_order)
    else:
        names = names if has_groups else _periods(times)
        order = list(times.groupby(names).median().sort_values(kind="stable").index)
    grouping = Grouping(tuple(order), ByGroup() if times is None else ByTime(), is_stated, column)
    named = with_groups(sources, names)
    groups = np.concatenate([grouping.numbers(items) for items in named])
    if is_stated:
        where = f"column {column!r} of {sources[0].name}" if column else "groups="
        _check_stated(grouping, groups, strata, where)
    elif np.isin(groups, testable(strata, groups)).sum() < FEWEST_HELD_OUT:
        return tuple(replace(items, groups=None) for items in sources), None
    return tuple(named), grouping
