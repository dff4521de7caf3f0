"""The head of the user's own estimator."""

from dataclasses import dataclass

from acclimate.heads.base import Array, Head


@dataclass(eq=False)
class OwnScores(Head):
    """`WithOwnScores` puts the estimator's scores last among the features, and this reads them."""

    kind = "own scores"

    outputs: Array

    def scores(self, features: Array) -> Array:
        return features[:, -int(self.outputs) :]
