"""A small 1-D convolutional network, trained from scratch."""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.modalities.base import C, Choices
from acclimate.modalities.signals.pooling import average
from acclimate.models.architecture import Architecture
from acclimate.runtime.settings import filled
from acclimate.runtime.speed import Budget

SMALL_CNN = "small-cnn"
KERNEL = 5
FINAL_STEPS = 8
"""Time is halved until an item of the usual length has about this many steps."""


def with_size(choices: C, budget: Budget) -> C:
    on_cpu = budget.speed.device.type == "cpu"
    return filled(choices, width=32 if on_cpu else 64, depth=1 if on_cpu else 2)


def built_in(choices: Choices) -> Architecture:
    assert choices.backbone, "the recipe is not resolved"
    keys = {"width", "depth"} if choices.backbone == SMALL_CNN else set()
    options = choices.model_dump(include=keys, exclude_none=True)
    return Architecture(library="acclimate", name=choices.backbone, options=options)


def _layers(channels: int, steps: int, width: int, depth: int) -> list[tuple[int, int, int]]:
    """The inputs, outputs and stride of each convolution."""
    halvings = int(np.clip(np.log2(steps / FINAL_STEPS).round(), 2, 8))
    widths = [channels, *(round(width * 4 ** (n / (halvings - 1))) for n in range(halvings))]
    return [
        layer
        for before, after in pairwise(widths)
        for layer in [(before, after, 2), *[(after, after, 1)] * (depth - 1)]
    ]


def network_flops(channels: int, steps: int, width: int, depth: int) -> float:
    flops, left = 0.0, float(steps)
    for inputs, outputs, stride in _layers(channels, steps, width, depth):
        left /= stride
        flops += 2 * KERNEL * inputs * outputs * left
    return flops


class SmallNetwork(nn.Module):
    """(N, channels, T) with an (N, 1, T) mask -> (N, 8 * width). `steps` is the usual T."""

    def __init__(self, channels: int, steps: int, width: int, depth: int) -> None:
        super().__init__()
        layers = _layers(channels, steps, width, depth)
        self.strides = [stride for _, _, stride in layers]
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(inputs, outputs, KERNEL, stride, KERNEL // 2, bias=False),
                nn.BatchNorm1d(outputs),
                nn.ReLU(),
            )
            for inputs, outputs, stride in layers
        )

    def forward(self, values: Tensor, mask: Tensor) -> Tensor:
        values = values * mask
        for layer, stride in zip(self.layers, self.strides, strict=True):
            mask = F.max_pool1d(mask, 1, stride)
            values = layer(values) * mask
        return torch.cat([average(values, mask)[..., 0], values.amax(2)], 1)
