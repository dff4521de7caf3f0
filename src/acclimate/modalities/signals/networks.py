"""The parts from which the encoders of sound and series are made.

All take (N, C, T) values. Masks and weights are (N, 1, T), and 0 on padding, so that an item's
features do not depend on the length of the others in its batch.
"""

import math
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Lengths, and summaries over time


def last_step(present: Tensor) -> Tensor:
    """Return the (N, 1, 1) steps of each item up to the last that is `present` in any channel."""
    counts = torch.arange(1, present.shape[2] + 1, device=present.device, dtype=torch.int32)
    return (present * counts).amax((1, 2), keepdim=True)


def up_to(lengths: Tensor, width: int) -> Tensor:
    """Return the (N, 1, width) mask of items with these lengths."""
    return (torch.arange(width, device=lengths.device) < lengths).float()


def average(values: Tensor, weights: Tensor) -> Tensor:
    """Return the (N, C, 1) weighted mean."""
    return values @ (weights / weights.sum(2, keepdim=True).clamp_min(1e-6)).transpose(1, 2)


def spread(values: Tensor, weights: Tensor, floor: float) -> Tensor:
    """Return the (N, C, 1) standard deviation, kept smoothly above `floor`."""
    return (average((values - average(values, weights)).square(), weights) + floor**2).sqrt()


def outline(values: Tensor, weights: Tensor, parts: int) -> Tensor:
    """Return (N, C, parts) averages over equal, successive shares of each item's own length."""
    share = weights / weights.sum(2, keepdim=True).clamp_min(1e-6) * parts
    ends, edges = share.cumsum(2), torch.arange(parts, device=values.device).view(1, -1, 1)
    overlap = (ends - edges).clamp(0, 1) - (ends - share - edges).clamp(0, 1)
    return values @ overlap.mT


# Random convolutions, after ROCKET (Dempster, Petitjean and Webb 2020).

TAPS = 9


class RandomKernels(nn.Module):
    """(N, channels, T) -> (N, count, ceil(T / stride)). They are saved with the model.

    Half the kernels read one channel, and the others up to `mixed`; with None, each reads all.
    """

    weight: Tensor

    def __init__(
        self, channels: int, count: int, dilation: int, stride: int, mixed: int | None
    ) -> None:
        super().__init__()
        self.dilation, self.stride = dilation, stride
        weight = torch.randn(count, channels, TAPS)
        weight -= weight.mean(2, keepdim=True)
        if mixed:
            read = torch.randint(1, mixed + 1, (count, 1)).where(torch.rand(count, 1) < 0.5, 1)
            weight *= (torch.rand(count, channels).argsort(1) < read)[..., None]
        self.register_buffer("weight", F.normalize(weight.flatten(1)).view_as(weight))

    def forward(self, values: Tensor) -> Tensor:
        margin = TAPS // 2 * self.dilation
        return F.conv1d(values, self.weight, None, self.stride, margin, self.dilation)


# A small 1-D convolutional network, trained from scratch.

KERNEL = 5
FINAL_STEPS = 8
"""Time is halved until an item of the usual length has about this many steps."""


def _layers(channels: int, steps: int, width: int, depth: int) -> list[tuple[int, int, int]]:
    """Return the inputs, outputs and stride of each convolution."""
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


# Short-time power in bands. It is a convolution, which every ONNX runtime computes alike.


def triangles(corners: Tensor, frequencies: Tensor) -> Tensor:
    """Return (len(corners) - 2, len(frequencies)) filters. Each rises and falls over 3 corners."""
    low, peak, high = corners[:-2, None], corners[1:-1, None], corners[2:, None]
    rising, falling = (frequencies - low) / (peak - low), (high - frequencies) / (high - peak)
    return torch.minimum(rising, falling).clamp_min(0)


class BandPower(nn.Module):
    """(N, C, T) -> (N, C, bands, 1 + T // hop). Frame i is centred on sample i * hop.

    `filters` is (bands, 1 + window // 2), and `window` is even.
    """

    basis: Tensor
    filters: Tensor

    def __init__(self, window: int, hop: int, filters: Tensor) -> None:
        super().__init__()
        self.window, self.hop = window, hop
        turns = torch.outer(torch.arange(window // 2 + 1), torch.arange(window)) % window
        angles = turns * (2 * math.pi / window)
        basis = torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(window)
        self.register_buffer("basis", basis[:, None], persistent=False)
        self.register_buffer("filters", filters.float(), persistent=False)

    def forward(self, signals: Tensor) -> Tensor:
        with torch.autocast(signals.device.type, enabled=False):  # Powers span many decades.
            flat = signals.float().flatten(0, 1)[:, None]
            squares = F.conv1d(flat, self.basis, None, self.hop, self.window // 2).square()
            bins = self.filters.shape[1]
            power = self.filters @ (squares[:, :bins] + squares[:, bins:])
            return power.unflatten(0, (-1, signals.shape[1]))
