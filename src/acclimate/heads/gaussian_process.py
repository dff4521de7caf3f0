"""The head that `update` fits: earlier heads, corrected near the items that the user labelled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from acclimate.heads.base import Array, Head, compressed, library, logarithm, padded, softmax

SPACES, WIDTHS = 3, 2
KERNELS = 1 + SPACES * (1 + WIDTHS)
SOFTNESS = 0.02
"""Scores below this share of an even split are bent towards zero instead of crossing it."""


def as_logits(scores: Array) -> Array:
    """Scores are probabilities that a correction may have pushed below zero. Order is kept."""
    xp, scaled = library(scores), scores * (scores.shape[1] / SOFTNESS)
    if hasattr(xp, "nn"):
        return logarithm(xp.nn.functional.softplus(scaled))
    return logarithm(xp.logaddexp(scaled, 0))


def votes(heads: Sequence[Head], features: Array, classes: int) -> Array:
    """(N, heads, classes) probabilities. Classes that a head lacks come last."""
    each = [padded(softmax(head.scores(features)), classes) for head in heads]
    return library(features).stack(each, 1)


@dataclass(eq=False)
class GaussianProcessHead(Head):
    """Its parts give the prior mean, and the anchors are the labelled items."""

    kind = "taught"

    centre: Array
    scale: Array
    axes: Array
    """(SPACES, features, components)."""
    anchors: Array
    sharpnesses: Array
    """(SPACES, WIDTHS), of the radial kernels."""
    usual_votes: Array
    anchor_votes: Array
    trust: Array = 0.0
    """(parts, 1)."""
    corrections: Array = 0.0
    """(KERNELS, anchors, classes)."""
    bias: Array = 0.0
    sharpness: Array = 1.0

    def kernels(self, features: Array, votes: Array) -> Iterator[Array]:
        """(N, anchors) likenesses: by the parts' votes, then linear and radial in each space."""
        yield (votes.reshape(-1, len(self.usual_votes)) - self.usual_votes) @ self.anchor_votes.T
        placed = compressed((features - self.centre) * self.scale)
        for space in range(SPACES):
            points, anchors = placed @ self.axes[space], self.anchors[space]
            products = points @ anchors.T
            yield products
            squares = (points**2).sum(1)[:, None] + (anchors**2).sum(1) - 2 * products
            for width in range(WIDTHS):
                yield library(features).exp(-self.sharpnesses[space, width] * squares.clip(0))

    def scores(self, features: Array) -> Array:
        prior = votes(self.parts, features, len(self.bias))
        scores = (prior * self.trust).sum(1) + self.bias
        for number, kernel in enumerate(self.kernels(features, prior)):
            scores = scores + kernel @ self.corrections[number]
        return self.sharpness * as_logits(scores)
