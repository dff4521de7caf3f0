"""The head that `update` fits: earlier heads, corrected near the items that the user labelled."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.heads.parts import Part

SPACES, WIDTHS = 3, 2
KERNELS = 1 + SPACES * (1 + WIDTHS)
SOFTNESS = 0.02
"""Scores below this share of an even split are bent towards zero instead of crossing it."""


def as_logits(scores: Tensor) -> Tensor:
    """Scores are probabilities that a correction may have pushed below zero. Order is kept."""
    return F.softplus(scores * (scores.shape[1] / SOFTNESS)).clamp_min(1e-12).log()


class Taught(Part):
    """Maps (N, features) to (N, classes) logits. Classes that a part lacks come last."""

    centre: Tensor
    scale: Tensor
    axes: Tensor
    anchors: Tensor
    sharpnesses: Tensor
    usual_votes: Tensor
    anchor_votes: Tensor
    trust: Tensor
    corrections: Tensor
    bias: Tensor
    sharpness: Tensor

    def __init__(
        self, parts: list[nn.Module], features: int, components: int, anchors: int, classes: int
    ) -> None:
        super().__init__()
        self.sizes = {
            "features": features,
            "components": components,
            "anchors": anchors,
            "classes": classes,
        }
        self.parts = nn.ModuleList(parts)
        shapes = {
            "centre": (features,),
            "scale": (features,),
            "axes": (SPACES, features, components),
            "anchors": (SPACES, anchors, components),
            "sharpnesses": (SPACES, WIDTHS),
            "usual_votes": (len(parts) * classes,),
            "anchor_votes": (anchors, len(parts) * classes),
            "trust": (len(parts), 1),
            "corrections": (KERNELS, anchors, classes),
            "bias": (classes,),
            "sharpness": (),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))

    def votes(self, features: Tensor) -> Tensor:
        """(N, parts, classes) probabilities."""
        each = [part(features).softmax(1) for part in self.parts]
        return torch.stack([F.pad(one, (0, len(self.bias) - one.shape[1])) for one in each], 1)

    def kernels(self, features: Tensor, votes: Tensor) -> Iterator[Tensor]:
        """(N, anchors) likenesses: by the parts' votes, then linear and radial in each space."""
        yield (votes.flatten(1) - self.usual_votes) @ self.anchor_votes.T
        placed = 2 * ((features - self.centre) * self.scale / 2).asinh()
        for space in range(SPACES):
            points, anchors = placed @ self.axes[space], self.anchors[space]
            products = points @ anchors.T
            yield products
            squares = points.square().sum(1, keepdim=True) + anchors.square().sum(1) - 2 * products
            for width in range(WIDTHS):
                yield (-self.sharpnesses[space, width] * squares.clamp_min(0)).exp()

    def forward(self, features: Tensor) -> Tensor:
        features = features.float()
        votes = self.votes(features)
        scores = (votes * self.trust).sum(1) + self.bias
        for number, kernel in enumerate(self.kernels(features, votes)):
            scores = scores + kernel @ self.corrections[number]
        return self.sharpness * as_logits(scores)
