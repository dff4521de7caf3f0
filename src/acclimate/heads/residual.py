"""The head that `update` fits for a number: earlier heads reweighted, and their residuals."""

from dataclasses import dataclass

from acclimate.heads.base import Array, Head, library

FURTHEST = 4
"""Deviations from the target's centre, beyond which a value counts no more."""


def placed(features: Array, centre: Array, scale: Array) -> Array:
    return ((features - centre) * scale).clip(-FURTHEST, FURTHEST)


def radial(points: Array, anchors: Array, sharpness: Array) -> Array:
    squares = (points**2).sum(1)[:, None] + (anchors**2).sum(1) - 2 * points @ anchors.T
    return library(points).exp(-sharpness * squares.clip(0))


@dataclass(eq=False)
class ResidualHead(Head):
    """The mean of a Gaussian process. The anchors are the labelled items."""

    kind = "residual"

    prior: Array
    """The parts' weights before any label, from which a later update starts again."""
    slopes: Array
    """Their weights now."""
    bias: Array
    centre: Array
    scale: Array
    linear: Array
    anchors: Array
    sharpness: Array
    corrections: Array
    """One for each anchor."""

    def scores(self, features: Array) -> Array:
        votes = library(features).concatenate([part.scores(features) for part in self.parts], 1)
        points = placed(features, self.centre, self.scale)
        nearby = radial(points, self.anchors, self.sharpness) @ self.corrections
        return (votes @ self.slopes + self.bias + points @ self.linear + nearby)[:, None]
