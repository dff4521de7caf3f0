"""The user's own model as the reference.

It reads their data, not our features, so it enters as a head that recalls its answers for real
items. Rows that a candidate has moved exist only as features, and our own reference answers those.
"""

import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.data.pool import blocks
from acclimate.heads.parts import LEAST_PROBABILITY
from acclimate.learners.feature_set import BLOCK, probabilities
from acclimate.learners.source_only import Fold
from acclimate.stages.state import State

TOLERANCE = 1e-4
"""In units of a feature's spread: an encoder rounds differently in batches of another size."""


@dataclass(frozen=True)
class Answers:
    features: np.ndarray
    probabilities: np.ndarray

    def __deepcopy__(self, memo: object) -> "Answers":
        return self  # Heads are copied often, and these never change.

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


class Recalled(nn.Module):
    def __init__(self, answers: list[Answers], otherwise: nn.Module) -> None:
        """Earlier `answers` prevail."""
        super().__init__()
        self.answers, self.otherwise = answers, otherwise

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.otherwise(features).clone()
        rows = features.float().cpu().numpy()
        for answers in reversed(self.answers):
            places = answers.find(rows)
            known = torch.from_numpy(answers.probabilities[places[places >= 0]])
            logits[torch.from_numpy(places >= 0)] = (
                known.clamp_min(LEAST_PROBABILITY).log().to(logits)
            )
        return logits


def with_own_reference(base: State, answers: list[Answers]) -> State:
    """The last `answers` are out of fold for the whole source, so they serve each of our folds."""
    held_out = answers[-1]
    base.model.head = Recalled(answers, base.model.head)
    if not (ours := base.reference):
        return base
    source = ours.problem.source
    reference = replace(
        ours,
        head=Recalled(answers, ours.head),
        folds=[Fold(fold.held, Recalled([held_out], fold.head)) for fold in ours.folds],
        held_out=probabilities(Recalled([held_out], ours.head), source[ours.held]),
        description="your estimator",
    )
    return replace(base, reference=reference)


def tell(head: nn.Module, answers: list[Answers]) -> None:
    """Replace all that `head` recalls."""
    for part in head.modules():
        if isinstance(part, Recalled):
            part.answers = answers


def probabilities_given(head: nn.Module, features: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Of new items, for which the user's model gives the probabilities `theirs`."""
    head, parts = copy.deepcopy(head).cpu(), []
    for block in blocks(len(features), BLOCK):
        tell(head, [Answers(features[block], theirs[block])])
        parts.append(probabilities(head, features[block]))
    return np.concatenate(parts)
