"""Heads combined, rescaled or recalibrated."""

from dataclasses import dataclass

from acclimate.heads.base import Array, Head, library, logarithm, softmax


@dataclass(eq=False)
class Mixture(Head):
    """A weighted mean of its parts' probabilities, with new units before and new odds after."""

    kind = "mixture"

    weights: Array = (1.0,)
    scales: Array | None = None
    """(K, features), as `offsets`. The probabilities are averaged over the K changes of units."""
    offsets: Array | None = None
    sharpness: Array = 1.0
    log_odds: Array = 0.0

    def scores(self, features: Array) -> Array:
        xp, versions = library(features), [features]
        if self.scales is not None and self.offsets is not None:
            versions = [
                features * self.scales[n] + self.offsets[n] for n in range(len(self.scales))
            ]
        each = [
            self.weights[number] * softmax(part.scores(rows))
            for rows in versions
            for number, part in enumerate(self.parts)
        ]
        return self.sharpness * logarithm(xp.stack(each).sum(0) / len(versions)) + self.log_odds
