"""Offline pseudo-labelling (Deng et al. 2021): a teacher labels the pool once."""

from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from acclimate.data.dataset import Profile
from acclimate.data.domains import Labelled
from acclimate.errors import AcclimateError
from acclimate.geometry.priors import balance
from acclimate.runtime.progress import say
from acclimate.stages.base import Stage
from acclimate.stages.state import Context, PseudoLabels, State


class PseudoLabelConfig(Stage):
    fits_classes: ClassVar[bool] = False
    labels_target: ClassVar[bool] = True
    percent: float | None = Field(None, ge=0)
    student: Literal["fresh", "teacher"] = "fresh"

    @property
    def reads_target(self) -> bool:
        return self.percent != 0

    def count(self, labelled: int, pool: int) -> int:
        """How many to add: `percent` of the labelled count, or the whole pool if unset."""
        wanted = pool if self.percent is None else round(self.percent * labelled / 100)
        if wanted > pool:
            raise AcclimateError(
                f"{self.name}.percent = {self.percent:g} asks for {wanted:,} pseudo-labels, but "
                f"the pool holds {pool:,} items. Use at most {100 * pool // labelled}."
            )
        return wanted

    def added_labels(self, profile: Profile) -> int:
        return self.count(profile.source_count, profile.target_count)

    @property
    def discards_model(self) -> bool:
        return self.percent == 0 and self.student == "fresh"

    def run(self, state: State, context: Context) -> State:
        domains = state.domains
        if count := self.count(len(domains.source) + len(domains.validation), len(domains.target)):
            state = self._labelled(state, count)
        if self.student == "fresh" and state.untaught:
            state = replace(state, model=state.untaught)
        return state

    def _labelled(self, state: State, count: int) -> State:
        domains = state.domains
        probabilities = state.model.on_pool(domains.target, "Labelling the pool")
        priors = domains.source_priors if domains.target_shares is None else domains.target_shares
        positions, labels = assign(probabilities, priors, count)
        added = Labelled(domains.target.select(positions), labels, np.zeros(count, np.int64))
        say(f"{self.name}: added {count:,} model-labelled items.")
        return replace(
            state,
            domains=replace(domains, source=Labelled.join([domains.source, added])),
            pseudo_labels=PseudoLabels(positions, labels, probabilities[positions, labels]),
        )


def quotas(priors: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers that add up to `total`, by largest remainder."""
    counts = np.floor(priors * total).astype(np.int64)
    counts[np.argsort(counts - priors * total, kind="stable")[: total - counts.sum()]] += 1
    return counts


def assign(
    probabilities: np.ndarray, priors: np.ndarray, total: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pool positions and labels for `total` items with exactly the given class shares.

    Each class takes the items most confidently its own. Balancing first means that the places
    left over go to near misses and not to whatever remains.
    """
    balanced = balance(probabilities, priors, 1, iterations=50)
    room, labels = quotas(priors, total), np.full(len(balanced), -1)
    while room.any():
        free, wanting = np.flatnonzero(labels < 0), np.flatnonzero(room)
        best = wanting[balanced[np.ix_(free, wanting)].argmax(1)]
        for label in np.unique(best):
            candidates = free[best == label]
            chosen = candidates[
                np.argsort(-balanced[candidates, label], kind="stable")[: room[label]]
            ]
            labels[chosen] = label
            room[label] -= len(chosen)
    positions = np.flatnonzero(labels >= 0)
    return positions, labels[positions]
