"""Which parts of the source are held out together."""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from acclimate.data.strata import as_strata
from acclimate.runtime.seeding import numpy_generator

FOLDS, GROUP_FOLDS = 3, 5
NO_GROUP = -1
"""Of items that are always learnt from, such as the target's that the user labelled."""
LARGEST_HELD_OUT = 0.8
"""Of the source. What a larger group leaves says nothing of a model that learns from all."""


def stratified_sample(
    labels: np.ndarray, share: float, *seed: object, least: int = 0
) -> np.ndarray:
    """A mask that picks `share` of each class, rounded down, but `least` if there are that many."""
    labels, order = as_strata(labels), numpy_generator(*seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    counts = np.bincount(labels)
    place_in_class = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    chosen = np.zeros(len(labels), bool)
    chosen[order] = place_in_class < np.repeat(
        np.maximum((counts * share + 1e-9) // 1, least), counts
    )
    return chosen


class Splitter(ABC):
    """Items with equal `groups` stay together."""

    @abstractmethod
    def split(self, strata: np.ndarray, groups: np.ndarray, seed: int) -> list[np.ndarray]:
        """The positions that each fold holds out."""

    @abstractmethod
    def validation(
        self, strata: np.ndarray, groups: np.ndarray, share: float, seed: int
    ) -> np.ndarray:
        """A mask of about `share` of the items, which a trained network never learns from."""

    def rest(self, groups: np.ndarray, held: np.ndarray) -> np.ndarray:
        """The positions that a model may learn from, if it is to be tested on `held`."""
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
    """(groups, strata): how many items each has."""
    counts = np.zeros((groups.max() + 1, strata.max() + 1), np.int32)
    np.add.at(counts, (groups[groups != NO_GROUP], strata[groups != NO_GROUP]), 1)
    return counts


def testable(strata: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The groups that the rest of the source could prepare a model for."""
    counts = class_counts(strata, groups)
    sizes, known_elsewhere = counts.sum(1), counts * (counts < np.bincount(strata))
    is_fair = (2 * known_elsewhere.sum(1) > sizes) & (sizes <= LARGEST_HELD_OUT * len(groups))
    return np.flatnonzero(is_fair)


@dataclass(frozen=True)
class ByGroup(Splitter):
    """Whole sites, subjects or batches, numbered from 0."""

    folds: int = GROUP_FOLDS

    def split(self, strata: np.ndarray, groups: np.ndarray, seed: int) -> list[np.ndarray]:
        order = numpy_generator(seed, "groups").permutation(testable(strata, groups))
        if not len(order):  # A part of the source, such as a fold's, may be a single group.
            return BY_ROW.split(strata, np.arange(len(groups)), seed)
        # Dealt in turn by commonest class, as StratifiedGroupKFold is too slow for many groups.
        order = order[np.argsort(class_counts(strata, groups)[order].argmax(1), kind="stable")]
        hands = (order[start :: self.folds] for start in range(min(self.folds, len(order))))
        parts = [np.flatnonzero(np.isin(groups, hand)) for hand in hands]
        return sorted(parts, key=len, reverse=True)

    def validation(
        self, strata: np.ndarray, groups: np.ndarray, share: float, seed: int
    ) -> np.ndarray:
        """Groups at random while they fit, or else the smallest. No class is left untaught."""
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


@dataclass(frozen=True)
class ByTime(Splitter):
    """Groups that are numbered in order of time. A model is tested only on what came after it.

    The source is cut into twice as many spans as there are folds, and the later ones are held out.
    """

    folds: int = FOLDS

    def split(self, strata: np.ndarray, groups: np.ndarray, seed: int) -> list[np.ndarray]:
        """The latest first."""
        spans = even_spans(groups, 2 * self.folds)
        later = np.unique(spans[spans != NO_GROUP])[:0:-1][: self.folds]
        if not len(later):
            return BY_ROW.split(strata, np.arange(len(groups)), seed)
        return [np.flatnonzero(spans == span) for span in later]

    def validation(
        self, strata: np.ndarray, groups: np.ndarray, share: float, seed: int
    ) -> np.ndarray:
        """The latest groups, unless that leaves a class untaught."""
        sizes = class_counts(strata, groups).sum(1)
        count = max(1, np.sum(sizes[::-1].cumsum() <= share * len(groups))) if share else 0
        held = groups >= len(sizes) - count
        return np.asarray(held & (len(np.unique(strata[~held])) == len(np.unique(strata))))

    def rest(self, groups: np.ndarray, held: np.ndarray) -> np.ndarray:
        others = super().rest(groups, held)
        return np.asarray(others[groups[others] <= groups[held].min()])


def even_spans(ordered: np.ndarray, most: int) -> np.ndarray:
    """Numbers from 0 for at most `most` runs of `ordered` groups, each about as large."""
    is_grouped = ordered != NO_GROUP
    sizes = np.bincount(ordered[is_grouped])
    span_of = np.arange(len(sizes))
    if np.count_nonzero(sizes) > most:
        middles = sizes.cumsum() - sizes / 2
        span_of = np.unique(middles * most // sizes.sum(), return_inverse=True)[1]
    return np.where(is_grouped, span_of[ordered], NO_GROUP)
