"""A head that can also answer "none of these"."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.heads.parts import LEAST_PROBABILITY, Part

NEIGHBOURS = 5


class Novelty(Part):
    """Maps (N, features) to N scores from 0 to 1. Past a half, an item is of no known class.

    An item inherits the two signs of a known class, closeness and claims, from the landmarks
    around it. Far from every landmark it has only its own closeness to the class means.
    """

    centre: Tensor
    scale: Tensor
    axes: Tensor
    height: Tensor
    means: Tensor
    landmarks: Tensor
    signs: Tensor
    usual_gap: Tensor
    inherited: Tensor
    most_closeness: Tensor
    weights: Tensor
    bias: Tensor

    def __init__(self, features: int, components: int, landmarks: int, classes: int) -> None:
        super().__init__()
        self.sizes = {
            "features": features,
            "components": components,
            "landmarks": landmarks,
            "classes": classes,
        }
        shapes = {
            "centre": (features,),
            "scale": (features,),
            "axes": (features, components),
            "means": (classes, components + 1),
            "landmarks": (landmarks, components + 1),
            "signs": (landmarks, 2),
            "weights": (2,),
        } | dict.fromkeys(("height", "usual_gap", "inherited", "most_closeness", "bias"), ())
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))

    @staticmethod
    def gap(cosines: Tensor) -> Tensor:
        """The squared tangent of the mean angle, which grows both near 0 and near 90 degrees."""
        return cosines.mean(1).clamp_min(1e-3).pow(-2).sub(1).clamp_min(1e-6)

    def forward(self, features: Tensor) -> Tensor:
        placed = 2 * ((features.float() - self.centre) * self.scale / 2).asinh() @ self.axes
        points = F.normalize(F.pad(placed / self.height, (0, 1), value=1.0))
        cosines, nearest = (points @ self.landmarks.T).topk(min(NEIGHBOURS, len(self.landmarks)))
        trust = (self.usual_gap / self.gap(cosines)).clamp_max(1)
        around, share = self.signs[nearest].mean(1), self.inherited * trust
        closeness = share * around[:, 0] + (1 - share) * (points @ self.means.T).amax(1)
        signs = torch.stack([closeness.minimum(self.most_closeness), trust * around[:, 1]], 1)
        return ((signs * self.weights).sum(1) + self.bias).sigmoid()


class OpenSet(Part):
    """`parts` are a head and a `Novelty`, which takes its share of the probability for `other`."""

    marker: Tensor

    def __init__(self, parts: list[nn.Module], classes: int, other: int) -> None:
        super().__init__()
        self.sizes = {"classes": classes, "other": other}
        self.parts = nn.ModuleList(parts)
        self.register_buffer("marker", (torch.arange(classes) == other).float())

    def forward(self, features: Tensor) -> Tensor:
        known, novelty = self.parts[0](features).softmax(1), self.parts[1](features)[:, None]
        known = F.pad(known, (0, len(self.marker) - known.shape[1]))
        logits: Tensor = (1 - novelty) * known + novelty * self.marker
        return logits.clamp_min(LEAST_PROBABILITY).log()
