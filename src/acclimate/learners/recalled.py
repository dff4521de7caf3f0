"""The user's own model as the source-only one.

It reads their data, not our features, so it enters as a head that recalls its answers for real
items. Rows that a candidate has moved exist only as features, and our own model answers those.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from acclimate.heads.base import Head
from acclimate.learners.base import CrossFit

TOLERANCE = 1e-4
"""In units of a feature's spread: an encoder rounds differently in batches of another size."""


@dataclass(frozen=True)
class Answers:
    features: np.ndarray
    scores: np.ndarray

    @cached_property
    def _spread(self) -> np.ndarray:
        return np.asarray(self.features.std(0, dtype=np.float64) + 1e-6)

    def _keys(self, rows: np.ndarray) -> np.ndarray:
        direction = np.random.default_rng(0).normal(size=rows.shape[1])
        return np.asarray(rows @ (direction / self._spread))

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        keys, order = np.unique(self._keys(self.features), return_index=True)
        return (keys[1:] + keys[:-1]) / 2, order

    def find(self, rows: np.ndarray) -> np.ndarray:
        """The position of each row among `features`, or -1."""
        if np.array_equal(rows, self.features):  # Items that differ may yet have equal features.
            return np.arange(len(rows))
        midpoints, order = self._sorted
        places = order[np.searchsorted(midpoints, self._keys(rows))]
        is_same = (np.abs(rows - self.features[places]) <= TOLERANCE * self._spread).all(1)
        return np.where(is_same, places, -1)


@dataclass(eq=False)
class Recalled(Head):
    """Its one part answers for the rows that it does not know. Earlier `answers` prevail."""

    answers: list[Answers]

    def __post_init__(self) -> None:
        pass

    def scores(self, features: np.ndarray) -> np.ndarray:
        scores = self.parts[0].scores(features).copy()
        for answers in reversed(self.answers):
            places = answers.find(features)
            scores[places >= 0] = answers.scores[places[places >= 0]]
        return scores


def recalling(ours: CrossFit, answers: list[Answers]) -> CrossFit:
    """The last `answers` are out of fold for the whole source, so they serve each of our folds."""
    heads = [Recalled(answers[-1:], parts=(head,)) for head in ours.fold_heads]
    head = Recalled(answers, parts=(ours.head,))
    return CrossFit.of("your estimator", ours.data, head, ours.folds, heads)


def told(head: Head, answers: list[Answers]) -> Head:
    """With `answers` in the place of all that it recalls."""
    if isinstance(head, Recalled):
        return replace(head, answers=answers)
    return (
        replace(head, parts=tuple(told(part, answers) for part in head.parts))
        if head.parts
        else head
    )
