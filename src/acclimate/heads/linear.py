"""Linear heads."""

from dataclasses import dataclass

from acclimate.heads.base import Array, Head, library


@dataclass(eq=False)
class Linear(Head):
    kind = "plain"

    weight: Array
    """(outputs, features)."""
    bias: Array

    def scores(self, features: Array) -> Array:
        return features @ self.weight.T + self.bias


@dataclass(eq=False)
class BoundedLinear(Linear):
    """It does not extrapolate without limit, so one wild cell has a bounded say."""

    kind = "linear"

    low: Array
    high: Array
    centre: Array

    def scores(self, features: Array) -> Array:
        xp = library(features)
        return super().scores(xp.minimum(xp.maximum(features, self.low), self.high) - self.centre)
