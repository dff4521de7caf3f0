"""Short-time power in bands. It is a convolution, which every ONNX runtime computes alike."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def triangles(corners: Tensor, frequencies: Tensor) -> Tensor:
    """(len(corners) - 2, len(frequencies)) filters, each rising and falling over three corners."""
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
