"""What a way to learn from labelled features must answer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from acclimate.heads.base import Head
from acclimate.learners.feature_set import FeatureSet


@dataclass(frozen=True)
class CrossFit:
    """One kind of model, fitted on the whole source and without each of its folds."""

    description: str
    data: FeatureSet
    head: Head
    folds: Sequence[np.ndarray]
    fold_heads: Sequence[Head]
    """Each never saw the positions of its fold."""
    held_out: np.ndarray
    """Their predictions, for the items at `held`."""
    note: str = ""
    """A sentence for the user, on what else was tried."""

    @classmethod
    def of(
        cls,
        description: str,
        data: FeatureSet,
        head: Head,
        folds: Sequence[np.ndarray],
        fold_heads: Sequence[Head],
    ) -> Self:
        pairs = zip(map(data.drawn, folds), fold_heads, strict=True)
        held_out = np.concatenate([data.predict(own, data.source[held]) for held, own in pairs])
        return cls(description, data, head, folds, fold_heads, held_out)

    @property
    def held(self) -> np.ndarray:
        return self.data.drawn(np.concatenate(self.folds))

    def unweighted(self) -> Self:
        """Return the same models, with `data.unweighted()` as their data."""
        if self.data.draws is None:
            return self
        drawn = self.data.drawn(np.arange(len(self.data.labels)))
        each = [np.flatnonzero(np.isin(drawn, fold)) for fold in self.folds]
        pairs = [pair for pair in zip(each, self.fold_heads, strict=True) if len(pair[0])]
        folds, heads = zip(*pairs, strict=True)
        fit = self.of(self.description, self.data.unweighted(), self.head, folds, heads)
        return replace(fit, note=self.note)

    @property
    def held_out_labels(self) -> np.ndarray:
        return np.asarray(self.data.labels[self.held])


class Learner(ABC):
    def suits(self, data: FeatureSet) -> bool:
        return True

    @abstractmethod
    def fit(self, data: FeatureSet, folds: Sequence[np.ndarray]) -> CrossFit:
        """It may choose its own settings on the folds. It never reads the target."""
