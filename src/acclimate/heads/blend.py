"""Heads whose scores are added up, as a number's are."""

from dataclasses import dataclass

from acclimate.heads.base import Array, Head, library


@dataclass(eq=False)
class Blend(Head):
    """A weighted sum of its parts' scores, with the features in new units first."""

    kind = "blend"

    weights: Array = (1.0,)
    scales: Array | None = None
    """One for each feature, as `offsets`."""
    offsets: Array | None = None

    def scores(self, features: Array) -> Array:
        if self.scales is not None and self.offsets is not None:
            features = features * self.scales + self.offsets
        each = [self.weights[n] * part.scores(features) for n, part in enumerate(self.parts)]
        return library(features).stack(each).sum(0)
