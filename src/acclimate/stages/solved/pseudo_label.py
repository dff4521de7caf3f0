"""Offline pseudo-labelling (Deng et al. 2021): a teacher labels the pool once."""

from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from acclimate.errors import AcclimateError
from acclimate.geometry.shares import balance
from acclimate.stages.base import Stage


class PseudoLabelConfig(Stage):
    fits_classes: ClassVar[bool] = False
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


def quotas(shares: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers that add up to `total`, by largest remainder."""
    counts = np.floor(shares * total).astype(np.int64)
    counts[np.argsort(counts - shares * total, kind="stable")[: total - counts.sum()]] += 1
    return counts


def assign(
    probabilities: np.ndarray, shares: np.ndarray, total: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pool positions and labels for `total` items with exactly the given class shares.

    Each class takes the items most confidently its own. Balancing first means that the places
    left over go to near misses and not to whatever remains.
    """
    balanced = balance(probabilities, shares, 1, iterations=50)
    room, labels = quotas(shares, total), np.full(len(balanced), -1)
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
