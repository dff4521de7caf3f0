"""A head that reads quantities by their order of magnitude."""

from dataclasses import dataclass

from acclimate.heads.base import Array, Head, library


def on_log_scale(features: Array, units: Array) -> Array:
    """Linear within a unit of zero and logarithmic beyond. A unit of 0 leaves a feature alone."""
    xp = library(features)
    return xp.where(units > 0, xp.arcsinh(features / xp.where(units > 0, units, 1)), features)


@dataclass(eq=False)
class LogScale(Head):
    kind = "log scale"

    units: Array

    def scores(self, features: Array) -> Array:
        return self.parts[0].scores(on_log_scale(features, self.units))
