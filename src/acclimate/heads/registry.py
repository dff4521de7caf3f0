"""The committee's head, and the description from which any solved head is rebuilt."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.heads.gaussian_process import Taught
from acclimate.heads.open_set import Novelty, OpenSet
from acclimate.heads.parts import BoundedLinear, Mixture, Part, Trees
from acclimate.runs.tensor_files import digest


class SphereHead(Part):
    """Project (N, features) onto a unit sphere, then score linearly and by nearby landmarks.

    The landmarks let it follow class boundaries that a neighbour graph found, while still
    predicting each item on its own.
    """

    rooted: Tensor
    centre: Tensor
    projection: Tensor
    landmarks: Tensor
    sharpness: Tensor

    def __init__(self, features: int, components: int, landmarks: int, classes: int) -> None:
        super().__init__()
        self.sizes = {
            "features": features,
            "components": components,
            "landmarks": landmarks,
            "classes": classes,
        }
        self.register_buffer("rooted", torch.zeros(features))
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("projection", torch.zeros(features, components))
        self.register_buffer("landmarks", torch.zeros(landmarks, components + 1))
        self.register_buffer("sharpness", torch.ones(()))
        self.weight = nn.Parameter(torch.zeros(classes, components + 1 + landmarks))
        self.bias = nn.Parameter(torch.zeros(classes))

    def on_sphere(self, features: Tensor) -> Tensor:
        projected = (signed_root(features, self.rooted) - self.centre) @ self.projection
        # The extra coordinate keeps an item's distance from the centre, which a bare
        # normalisation would lose. With few features that distance is most of the signal.
        return F.normalize(F.pad(projected, (0, 1), value=1.0))

    def basis(self, points: Tensor) -> Tensor:
        closeness = ((points @ self.landmarks.T - 1) * self.sharpness).exp()
        return torch.cat([points, closeness], 1)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(self.basis(self.on_sphere(features.float())), self.weight, self.bias)


def signed_root(features: Tensor, rooted: Tensor) -> Tensor:
    """A square root where `rooted` is positive. Within that much of zero it stays linear."""
    return features * torch.where(rooted > 0, (features.abs() + rooted).rsqrt(), 1)


KINDS: dict[str, type[Part]] = {
    "linear": BoundedLinear,
    "trees": Trees,
    "sphere": SphereHead,
    "mixture": Mixture,
    "taught": Taught,
    "novelty": Novelty,
    "open-set": OpenSet,
}


def describe_head(head: nn.Module) -> dict[str, Any] | None:
    """None for a plain linear layer."""
    if not isinstance(head, Part):
        return None
    kind = next(name for name, known in KINDS.items() if type(head) is known)
    parts = {}
    if isinstance(head, Mixture | OpenSet | Taught):
        parts = {"parts": list(map(_describe_part, head.parts))}
    return {"kind": kind, **head.sizes, **parts}


def _describe_part(part: nn.Module) -> dict[str, Any] | None:
    if isinstance(part, nn.Linear):
        return {"kind": "plain", "features": part.in_features, "classes": part.out_features}
    return describe_head(part)


def build_head(description: dict[str, Any]) -> nn.Module:
    if description["kind"] == "plain":
        return nn.Linear(description["features"], description["classes"])
    arguments = dict(description)
    if "parts" in arguments:
        arguments["parts"] = list(map(build_head, arguments["parts"]))
    return KINDS[arguments.pop("kind")](**arguments)


class _Remembering(nn.Module):
    def __init__(self, trees: Trees) -> None:
        super().__init__()
        self.trees = trees
        self.last: tuple[Tensor, Tensor] | None = None

    def forward(self, features: Tensor) -> Tensor:
        if self.last is None or not torch.equal(self.last[0], features):
            self.last = features, self.trees(features)
        return self.last[1]


def sharing_trees(heads: Iterable[nn.Module]) -> list[nn.Module]:
    """Copies in which equal trees run once on equal features. An adapted head often has the
    source-only head's."""
    copies = nn.ModuleList(map(copy.deepcopy, heads))
    shared: dict[str, _Remembering] = {}
    for name, part in list(copies.named_modules()):
        if isinstance(part, Trees):
            key = digest(part.state_dict())
            copies.set_submodule(name, shared.setdefault(key, _Remembering(part)))
    return list(copies)
