"""The scale on which a numeric label is learnt."""

from typing import Literal

import numpy as np

from acclimate.heads.base import Array, library
from acclimate.runtime.settings import Settings

Shape = Literal["identity", "root", "log"]
LARGEST_EXPONENT = 40
"""Keeps a wild score finite, in float32 too."""
TAIL, MARGIN = 0.01, 3


def reined_in(values: np.ndarray) -> np.ndarray:
    """With none further than MARGIN deviations beyond the bulk."""
    low, high = (
        np.quantile(values, TAIL, method="higher"),
        np.quantile(values, 1 - TAIL, method="lower"),
    )
    margin = MARGIN * values.clip(low, high).std()
    return values.clip(low - margin, high + margin) if margin else values


class Transform(Settings):
    """Labels to standardised scores and back.

    The root keeps its sign and the logarithm is an arcsinh, so that zeros and negative labels
    need no special case, even if they first appear in the target.
    """

    shape: Shape = "identity"
    unit: float = 1
    """Where the logarithm turns linear."""
    centre: float = 0
    spread: float = 1

    @classmethod
    def fitted(cls, shape: Shape, labels: np.ndarray) -> "Transform":
        unit = float(np.quantile(np.abs(labels[labels != 0]), 0.05) / 2)
        bent = reined_in(cls(shape=shape, unit=unit).scores(labels))
        return cls(shape=shape, unit=unit, centre=float(bent.mean()), spread=float(bent.std()))

    def scores(self, labels: np.ndarray) -> np.ndarray:
        bent = np.asarray(labels, np.float64)
        if self.shape == "root":
            bent = np.sign(bent) * np.sqrt(np.abs(bent))
        elif self.shape == "log":
            bent = np.arcsinh(bent / self.unit)
        return np.asarray((bent - self.centre) / self.spread)

    def labels(self, scores: Array) -> Array:
        """For arrays or tensors, in their own precision."""
        bent = scores * self.spread + self.centre
        if self.shape == "root":
            return bent * abs(bent)
        if self.shape == "log":
            growth = library(bent).exp(bent.clip(-LARGEST_EXPONENT, LARGEST_EXPONENT))
            return self.unit / 2 * (growth - 1 / growth)
        return bent
