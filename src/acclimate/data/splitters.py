"""Which parts of the source are held out together."""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

FOLDS = 3


class Splitter(ABC):
    @abstractmethod
    def split(self, strata: np.ndarray, groups: np.ndarray, seed: int) -> list[np.ndarray]:
        """The positions that each fold holds out. Items with equal `groups` stay together."""


@dataclass(frozen=True)
class ByRow(Splitter):
    """At random, in proportion to the strata. The groups are copies of a row, which would leak."""

    folds: int = FOLDS

    def split(self, strata: np.ndarray, groups: np.ndarray, seed: int) -> list[np.ndarray]:
        from sklearn.model_selection import StratifiedKFold  # Predicting does without it.

        _, first, group = np.unique(groups, return_index=True, return_inverse=True)
        # With so few kinds of row, new data repeats them too.
        if len(first) < max(2 * self.folds, len(group) / 4):
            first = group = np.arange(len(group))
        if np.bincount(strata[first]).max() < self.folds:
            return [np.flatnonzero(group % 2 == half) for half in (0, 1)]
        folds = StratifiedKFold(self.folds, shuffle=True, random_state=seed % 2**32)
        with warnings.catch_warnings(action="ignore"):  # That a class has fewer items than folds.
            parts = [held for _, held in folds.split(first, strata[first])]
        return [np.flatnonzero(np.isin(group, held)) for held in parts]


BY_ROW = ByRow()
