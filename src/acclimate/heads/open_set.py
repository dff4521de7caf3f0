"""A head that can also answer "none of these"."""

from dataclasses import dataclass

import numpy as np

from acclimate.heads.base import (
    Array,
    Head,
    compressed,
    library,
    logarithm,
    on_sphere,
    padded,
    softmax,
)

NEIGHBOURS = 5


def _largest(rows: Array, count: int) -> tuple[Array, Array]:
    """Each row's `count` largest values, and their positions."""
    if not isinstance(rows, np.ndarray):
        return rows.topk(count)
    positions = np.argpartition(rows, -count, 1)[:, -count:]
    return np.take_along_axis(rows, positions, 1), positions


def gap(cosines: Array) -> Array:
    """The squared tangent of the mean angle, which grows both near 0 and near 90 degrees."""
    return (cosines.mean(1).clip(1e-3) ** -2 - 1).clip(1e-6)


@dataclass(eq=False)
class Novelty(Head):
    """Its N scores lie from 0 to 1. Past a half, an item is of no known class.

    An item inherits the two signs of a known class, closeness and claims, from the landmarks
    around it. Far from every landmark it has only its own closeness to the class means.
    """

    kind = "novelty"

    centre: Array
    scale: Array
    axes: Array
    height: Array
    means: Array
    landmarks: Array
    signs: Array
    usual_gap: Array
    inherited: Array
    most_closeness: Array
    weights: Array
    bias: Array

    def scores(self, features: Array) -> Array:
        xp = library(features)
        points = on_sphere(
            compressed((features - self.centre) * self.scale) @ self.axes, self.height
        )
        cosines, nearest = _largest(points @ self.landmarks.T, min(NEIGHBOURS, len(self.landmarks)))
        trust = (self.usual_gap / gap(cosines)).clip(max=1)
        around, share = self.signs[nearest].mean(1), self.inherited * trust
        closeness = share * around[:, 0] + (1 - share) * xp.amax(points @ self.means.T, 1)
        signs = xp.stack([xp.minimum(closeness, self.most_closeness), trust * around[:, 1]], 1)
        return (1 + xp.tanh(((signs * self.weights).sum(1) + self.bias) / 2)) / 2


@dataclass(eq=False)
class OpenSet(Head):
    """Its parts are a head and a `Novelty`, which takes its share of the probability."""

    kind = "open-set"

    marker: Array
    """1 for the class (other), and 0 for the rest."""

    def scores(self, features: Array) -> Array:
        known = padded(softmax(self.parts[0].scores(features)), len(self.marker))
        novelty = self.parts[1].scores(features)[:, None]
        return logarithm((1 - novelty) * known + novelty * self.marker)
