"""Heads that are solved instead of trained. Each maps (N, features) to (N, classes) logits.

They are plain tensors and operators, so they save without pickle and export to ONNX.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DECISIONS_AT_ONCE = 200_000
"""Few enough to stay in the processor's cache."""
EXPORTED_AT_ONCE = 300
"""Trees. An exported graph repeats its operators for each group of them."""
LEAST_PROBABILITY = 1e-12


class UnlearntFeatures(nn.Module):
    """An encoder that measures whatever might matter, so that much of its output is noise."""


class Part(nn.Module):
    """`sizes` are the constructor's arguments, from which a saved head is rebuilt."""

    sizes: dict[str, Any]


class BoundedLinear(Part):
    """A linear model that does not extrapolate without limit: one wild cell has a bounded say."""

    low: Tensor
    high: Tensor
    centre: Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.sizes = {"features": features, "classes": classes}
        for name in ("low", "high", "centre"):
            self.register_buffer(name, torch.zeros(features))
        self.weight = nn.Parameter(torch.zeros(classes, features))
        self.bias = nn.Parameter(torch.zeros(classes))

    def forward(self, features: Tensor) -> Tensor:
        bounded = features.float().maximum(self.low).minimum(self.high)
        return F.linear(bounded - self.centre, self.weight, self.bias)


class Trees(Part):
    """Boosted trees as matrix products.

    A split tests one feature plus a weighted sum of 0/1 indicator features, which expresses sets
    of categories and the way that missing values go. A leaf is reached when every split on its
    path went its way, which is when `paths` (+1 for left, -1 for right) sums to `lefts`.
    """

    feature: Tensor
    indicators: Tensor
    routes: Tensor
    threshold: Tensor
    paths: Tensor
    lefts: Tensor
    values: Tensor

    def __init__(self, trees: int, leaves: int, indicators: int, classes: int) -> None:
        super().__init__()
        self.sizes = {
            "trees": trees,
            "leaves": leaves,
            "indicators": indicators,
            "classes": classes,
        }
        splits = leaves - 1
        # Feature 0 is a constant zero, for splits on indicators alone.
        self.register_buffer("feature", torch.zeros(trees, splits, dtype=torch.int64))
        self.register_buffer("indicators", torch.zeros(indicators, dtype=torch.int64))
        self.register_buffer("routes", torch.zeros(trees, splits, indicators, dtype=torch.int8))
        self.register_buffer("threshold", torch.zeros(trees, splits, 1))
        self.register_buffer("paths", torch.zeros(trees, leaves, splits, dtype=torch.int8))
        self.register_buffer("lefts", torch.zeros(trees, leaves, 1))
        self.register_buffer("values", torch.zeros(trees, leaves, classes))

    def forward(self, features: Tensor) -> Tensor:
        columns = F.pad(features.detach().float(), (1, 0)).T.contiguous()
        flags = columns.index_select(0, self.indicators) * 1e30
        trees, leaves = self.lefts.shape[:2]
        step = EXPORTED_AT_ONCE
        if not torch.compiler.is_exporting():
            step = max(1, DECISIONS_AT_ONCE // max(1, leaves * len(features)))
        routes, paths, misses = self.routes.float(), self.paths.float(), 1 - self.lefts
        scores = columns.new_zeros(self.values.shape[2], columns.shape[1])
        for start in range(0, trees, step):
            some = slice(start, start + step)
            tested = columns.index_select(0, self.feature[some].flatten())
            if len(self.indicators):
                tested.addmm_(routes[some].flatten(0, 1), flags)
            left = tested.unflatten(0, (-1, leaves - 1)).le_(self.threshold[some])
            reached = torch.baddbmm(misses[some], paths[some], left).relu_()
            scores.addmm_(self.values[some].flatten(0, 1).T, reached.flatten(0, 1))
        return scores.T


class Mixture(Part):
    """A weighted mean of heads' probabilities, with a change of units before and of odds after.

    With several `readings` of the units, the heads' probabilities are averaged over those too.
    """

    scales: Tensor
    offsets: Tensor
    weights: Tensor
    sharpness: Tensor
    log_odds: Tensor

    def __init__(self, parts: list[nn.Module], readings: int, features: int, classes: int) -> None:
        super().__init__()
        self.sizes = {"readings": readings, "features": features, "classes": classes}
        self.parts = nn.ModuleList(parts)
        self.register_buffer("scales", torch.ones(readings, features))
        self.register_buffer("offsets", torch.zeros(readings, features))
        self.register_buffer("weights", torch.full((len(parts),), 1 / len(parts)))
        self.register_buffer("sharpness", torch.ones(()))
        self.register_buffer("log_odds", torch.zeros(classes))

    def forward(self, features: Tensor) -> Tensor:
        moved = (features.float()[:, None] * self.scales + self.offsets).flatten(0, 1)
        each = torch.stack([part(moved).softmax(1) for part in self.parts], 2)
        mean = (each * self.weights).sum(2).view(-1, len(self.scales), len(self.log_odds)).mean(1)
        return self.sharpness * mean.clamp_min(LEAST_PROBABILITY).log() + self.log_odds
