"""Which parts of the source are held out together: rows at random, whole groups, or later times."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.compute import numpy_generator
from acclimate.console import warn
from acclimate.data.items import Items
from acclimate.data.labels import class_name, natural_order, one_each
from acclimate.data.options import column_key
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError

# Strata: the parts of the source that samples and folds keep in proportion

BANDS = 5
"""Numbers are cut into this many equally large bands, where classes are needed."""


def as_strata(labels: np.ndarray) -> np.ndarray:
    """Number each item's stratum from 0. Classes are strata, and numbers are cut at quantiles."""
    if labels.dtype.kind != "f" or not len(labels):
        return labels.astype(np.int64, copy=False)
    edges = np.quantile(labels, np.arange(1, BANDS) / BANDS)
    return np.unique(np.searchsorted(edges, labels), return_inverse=True)[1]


def stratified_sample(
    labels: np.ndarray, share: float, *seed: object, least: int = 0
) -> np.ndarray:
    """Return a mask of `share` of each stratum, rounded down, but `least` if it has that many."""
    strata, order = as_strata(labels), numpy_generator(*seed).permutation(len(labels))
    order = order[np.argsort(strata[order], kind="stable")]
    counts, turn = np.bincount(strata), np.empty(len(labels), int)
    turn[order] = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    return np.asarray(turn < np.maximum((counts * share + 1e-9) // 1, least)[strata])


# The splitters

FOLDS, GROUP_FOLDS = 3, 5
LARGEST_HELD_OUT = 0.8
"""A group with more of the source than this leaves too little to train on."""
NO_GROUP = -1
"""The group of items that are never held out, such as target items that the user labelled."""


class Splitter(ABC):
    """Chooses the items to hold out. Those with equal `groups` stay together."""

    @abstractmethod
    def split(self, strata: np.ndarray, groups: np.ndarray, seed: int) -> list[np.ndarray]:
        """Return the positions that each fold holds out."""

    @abstractmethod
    def validation(
        self, strata: np.ndarray, groups: np.ndarray, share: float, seed: int
    ) -> np.ndarray:
        """Return a mask of about `share` of the items, which a trained network never learns."""

    def rest(self, groups: np.ndarray, held: np.ndarray) -> np.ndarray:
        """Return the positions that a model may learn from, if it is to be tested on `held`."""
        return np.delete(np.arange(len(groups)), held)


@dataclass(frozen=True)
class ByRow(Splitter):
    """At random, in proportion to the strata. The groups are copies of a row, which would leak."""

    folds: int = FOLDS

    def split(self, strata: np.ndarray, groups: np.ndarray, seed: int) -> list[np.ndarray]:
        from sklearn.model_selection import StratifiedKFold  # Predicting does without it.

        _, first, group = np.unique(groups, return_index=True, return_inverse=True)
        if len(first) < 2 * FOLDS:
            first = group = np.arange(len(group))
        if np.bincount(strata[first]).max() < self.folds:
            return [np.flatnonzero(group % 2 == half) for half in (0, 1)]
        folds = StratifiedKFold(self.folds, shuffle=True, random_state=seed % 2**32)
        with warnings.catch_warnings(action="ignore"):  # That a class has fewer items than folds.
            parts = [held for _, held in folds.split(first, strata[first])]
        return [np.flatnonzero(np.isin(group, held)) for held in parts]

    def validation(
        self, strata: np.ndarray, groups: np.ndarray, share: float, seed: int
    ) -> np.ndarray:
        first = np.sort(np.unique(groups, return_index=True)[1])
        chosen = first[stratified_sample(strata[first], share, seed, "validation")]
        return np.isin(groups, groups[chosen])


BY_ROW = ByRow()


def class_counts(strata: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return how many items each group has in each stratum, with shape (groups, strata)."""
    counts = np.zeros((groups.max() + 1, strata.max() + 1), np.int32)
    np.add.at(counts, (groups[groups != NO_GROUP], strata[groups != NO_GROUP]), 1)
    return counts


def testable(strata: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the groups that can be held out, because a model can learn enough from the rest.

    The rest must have the classes of most of the group's items, and at least a fifth of all items.
    """
    counts = class_counts(strata, groups)
    sizes, known_elsewhere = counts.sum(1), counts * (counts < np.bincount(strata))
    is_fair = (2 * known_elsewhere.sum(1) > sizes) & (sizes <= LARGEST_HELD_OUT * len(groups))
    return np.flatnonzero(is_fair)


class ByGroup(Splitter):
    """Whole sites, subjects or batches, numbered from 0."""

    def split(self, strata: np.ndarray, groups: np.ndarray, seed: int) -> list[np.ndarray]:
        """Return the folds, the largest first."""
        order = numpy_generator(seed, "groups").permutation(testable(strata, groups))
        if not len(order):  # A part of the source, such as a fold's, may be a single group.
            return BY_ROW.split(strata, np.arange(len(groups)), seed)
        # Dealt in turn by commonest class, as StratifiedGroupKFold is too slow for many groups.
        order = order[np.argsort(class_counts(strata, groups)[order].argmax(1), kind="stable")]
        hands = (order[start::GROUP_FOLDS] for start in range(min(GROUP_FOLDS, len(order))))
        folds = [np.flatnonzero(np.isin(groups, hand)) for hand in hands]
        return sorted(folds, key=len, reverse=True)

    def validation(
        self, strata: np.ndarray, groups: np.ndarray, share: float, seed: int
    ) -> np.ndarray:
        """Take groups at random while they fit, or else the smallest, but never all of a class."""
        counts, chosen = class_counts(strata, groups), list[int]()
        sizes, left, room = counts.sum(1), np.bincount(strata), share * len(groups)
        order = numpy_generator(seed, "validation").permutation(testable(strata, groups))
        order = order[((counts[order] < left) | (left == 0)).all(1)]
        if share and len(order):
            room = max(room, sizes[order].min())
        for group in order:
            if sizes[group] <= room and ((counts[group] < left) | (left == 0)).all():
                chosen.append(group)
                room, left = room - sizes[group], left - counts[group]
        return np.isin(groups, chosen)


class ByTime(Splitter):
    """Groups that are numbered in order of time. A model is tested only on what came after it."""

    def split(self, strata: np.ndarray, groups: np.ndarray, seed: int) -> list[np.ndarray]:
        """Return the later half of the source's spans of time, the latest first."""
        spans = _even_spans(groups)
        later = np.unique(spans[spans != NO_GROUP])[:0:-1][:FOLDS]
        folds = [np.flatnonzero(spans == span) for span in later]
        return folds or BY_ROW.split(strata, np.arange(len(groups)), seed)

    def validation(
        self, strata: np.ndarray, groups: np.ndarray, share: float, seed: int
    ) -> np.ndarray:
        """Take the latest groups, unless that holds out a whole class."""
        sizes = class_counts(strata, groups).sum(1)
        count = max(1, np.sum(sizes[::-1].cumsum() <= share * len(groups))) if share else 0
        held = groups >= len(sizes) - count
        return np.asarray(held & (len(np.unique(strata[~held])) == len(np.unique(strata))))

    def rest(self, groups: np.ndarray, held: np.ndarray) -> np.ndarray:
        others = super().rest(groups, held)
        return np.asarray(others[groups[others] <= groups[held].min()])


def _even_spans(ordered: np.ndarray) -> np.ndarray:
    """Join groups that follow each other into two spans for each fold, all about as large."""
    sizes = np.bincount(ordered[ordered != NO_GROUP])
    span_of = np.arange(len(sizes))
    if np.count_nonzero(sizes) > 2 * FOLDS:
        middles = sizes.cumsum() - sizes / 2
        span_of = np.unique(middles * 2 * FOLDS // sizes.sum(), return_inverse=True)[1]
    return np.where(ordered != NO_GROUP, span_of[ordered], NO_GROUP)


# Finding a source's groups

BLANK = "(blank)"
FEWEST_HELD_OUT = 30
"""Groups that the user did not ask for are used only if they hold out this many items."""


@dataclass(frozen=True)
class Grouping:
    """The sites, subjects, batches or periods of a source, which every split keeps whole."""

    names: tuple[str, ...]
    """In order of time, if there is one."""
    splitter: Splitter
    is_stated: bool
    """False where they are merely the inputs, or their recordings."""
    column: str | None = None
    """The one that named the groups, or else ordered them."""

    def numbers(self, items: Items) -> np.ndarray:
        """Return the position in `names` of each item's group."""
        return np.asarray(pd.Index(self.names, dtype=object).get_indexer(items.groups), np.int64)


def group_names(cells: Any, name: str = "groups", count: int | None = None) -> np.ndarray:
    """Return each item's group as text, checking that there are `count`. Gaps share a group.

    Names that differ only in case or spacing are one group, spelt as it was first.
    """
    codes, distinct = pd.factorize(one_each(cells, name))
    if count not in (None, len(codes)):
        raise AcclimateError(
            f"There are {count:,} items in {name}, but {len(codes):,} groups. Give one group for "
            "each item."
        )
    first: dict[str, str] = {}
    names = [first.setdefault(column_key(one), one) or BLANK for one in map(class_name, distinct)]
    return np.array([*names, BLANK], object)[codes]


def with_groups(inputs: Sequence[Items], groups: Any) -> tuple[Items, ...]:
    """Give the inputs their groups. `groups` has one for each item of the inputs in turn."""
    where = " and ".join(dict.fromkeys(items.name for items in inputs))
    ends = np.cumsum(list(map(len, inputs)))
    parts = np.split(group_names(groups, where, ends[-1]), ends[:-1])
    return tuple(replace(items, groups=part) for items, part in zip(inputs, parts, strict=True))


def _group_of_each(sources: Sequence[Items], is_stated: bool) -> np.ndarray:
    """Name each item's group. An input without groups counts as one group.

    Unless the user stated the groups, those of different inputs are kept apart by a prefix.
    """
    paths = [items.name for items in sources]
    numbered = [f"source {number + 1}" for number in range(len(sources))]
    choices = [Path(path).name for path in paths], paths, numbered
    names, parts = next(names for names in choices if len(set(names)) == len(names)), []
    for items, name in zip(sources, names, strict=True):
        prefix = "" if is_stated or len(sources) == 1 else f"{name}: "
        parts += [name] * len(items) if items.groups is None else list(prefix + items.groups)
    return group_names(parts)


def _periods(times: pd.Series) -> np.ndarray:
    """Name each item's span of time by its first and last time, as they are written."""
    spans = _even_spans(np.unique(times, return_inverse=True)[1])
    ends = times.groupby(spans).agg(["idxmin", "idxmax"]).to_numpy()
    return np.array([" to ".join(dict.fromkeys(pair)) for pair in ends], object)[spans]


def _check_stated(grouping: Grouping, groups: np.ndarray, strata: np.ndarray, where: str) -> None:
    """Refuse the user's groups if none can be held out, and warn of any that are of little use."""
    names = np.array(grouping.names, object)
    if len(names) < 2:
        raise AcclimateError(
            f"There is only one group, {listing(names)}, in {where}. Testing on a held-out group "
            "needs at least two. Add data from another group, or leave the option out."
        )
    if count := np.sum((names == BLANK)[groups]):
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
            f"No model is tested on {listing(kept)} of {where}, because the other groups have too "
            "few items to train on, or do not have the same classes."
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
    """Return the sources with a group for each item, if there are any groups to split by.

    `strata` and `times` run over all the sources. The index of `times` has them as written.
    """
    has_groups = any(items.groups is not None for items in sources)
    if not has_groups and len(sources) == 1 and times is None:
        return tuple(sources), None
    names = _group_of_each(sources, is_stated) if has_groups or times is None else _periods(times)
    if times is None:
        order = sorted(pd.unique(names), key=natural_order)
    else:
        order = list(times.groupby(names).median().sort_values(kind="stable").index)
    grouping = Grouping(tuple(order), ByGroup() if times is None else ByTime(), is_stated, column)
    named = with_groups(sources, names)
    groups = np.concatenate(list(map(grouping.numbers, named)))
    if is_stated:
        where = f"column {column!r} of {sources[0].name}" if column else "groups="
        _check_stated(grouping, groups, strata, where)
    elif np.isin(groups, testable(strata, groups)).sum() < FEWEST_HELD_OUT:
        return tuple(replace(items, groups=None) for items in sources), None
    return named, grouping
