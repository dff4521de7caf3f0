"""Fixed features of a series: levels, spectra, an outline and random convolutions.

They are made for shifts that a later stage can undo. Sizes are logarithms, so another gain or
frequency response moves each by a constant. Shapes are measured on each channel scaled to its own
spread, so gain and offset leave them alone. Vectors add channels that no rotation changes.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.deep.network import UnlearntFeatures
from acclimate.modalities.series.formats import SeriesFormat
from acclimate.modalities.signals.kernels import TAPS, RandomKernels
from acclimate.modalities.signals.pooling import average, outline, spread
from acclimate.modalities.signals.spectra import BandPower, triangles

RANDOM_FEATURES = "random-features"
FLOOR = 1e-3
"""Changes smaller than this share of a channel's deviation in the source count as none."""
DILATIONS, KERNELS = 6, 28
SPECTRUM_FEATURES, ENVELOPE_FEATURES, OUTLINE_FEATURES = 256, 96, 128
LONGEST_WINDOW = 256
POSITIONS = 256
"""Kernels are tried at about this many places, however long the series."""
MANY_SIGNALS = 32
"""Beyond this, each gets only its mean and spread as levels, to keep the features few."""


def _signal_count(layout: SeriesFormat) -> int:
    return layout.channels * (2 if layout.vectors else 1)


def _window(layout: SeriesFormat) -> int:
    return int(np.clip(2 ** int(np.log2(layout.span)), 4, LONGEST_WINDOW))


def feature_flops(layout: SeriesFormat) -> float:
    signals, places = _signal_count(layout), min(layout.span, 2 * POSITIONS)
    spectra = 16 * _window(layout) * signals * layout.span
    elementwise = 300  # Memory-bound steps, in the terms of arithmetic.
    return spectra + DILATIONS * KERNELS * places * (2 * TAPS * signals + elementwise)


def _bands(window: int, count: int) -> BandPower:
    """One bin wide at the lowest frequencies, and wider above."""
    corners = torch.arange(min(count, window // 2) + 2.0)
    corners = corners + (window / 2 + 1 - corners[-1]) * (corners / corners[-1]) ** 2
    return BandPower(window, window // 4, triangles(corners, torch.arange(window / 2 + 1)))


def _unturned(values: Tensor, mask: Tensor) -> Tensor:
    """Each vector's length, and its parts along and across its mean, which is often gravity."""
    triples = values.unflatten(1, (-1, 3))
    mean = average(values, mask).unflatten(1, (-1, 3))
    direction = mean / (mean.square().sum(2, keepdim=True) + FLOOR**2).sqrt()
    along = (triples * direction).sum(2, keepdim=True)
    whole, across = (v.square().sum(2).sqrt() for v in (triples, triples - along * direction))
    return torch.cat([whole, along[:, :, 0], across], 1)


class RandomFeatures(UnlearntFeatures):
    """(N, channels + 1, T), as `SeriesFormat.normalise` gives it, -> (N, D)."""

    thresholds: Tensor

    def __init__(self, layout: SeriesFormat) -> None:
        super().__init__()
        signals, window = _signal_count(layout), _window(layout)
        self.vectors, self.stride = layout.vectors, max(1, layout.span // POSITIONS)
        self.spectrum = _bands(window, int(np.clip(SPECTRUM_FEATURES // signals, 4, 96)))
        self.envelope = _bands(window, int(np.clip(ENVELOPE_FEATURES // signals, 1, 32)))
        self.parts = int(np.clip(OUTLINE_FEATURES // signals, 2, max(2, min(48, layout.span))))
        reach = max(1, min(layout.span, 2 * POSITIONS) // 12)
        self.kernels = nn.ModuleList(
            RandomKernels(signals, KERNELS, round(dilation), self.stride, mixed=3)
            for dilation in np.geomspace(1, reach, DILATIONS)
        )
        self.register_buffer("thresholds", 0.7 * torch.randn(DILATIONS * KERNELS, 1))

    def _levels(self, shapes: Tensor, changes: Tensor, mask: Tensor) -> list[Tensor]:
        if shapes.shape[1] > MANY_SIGNALS:
            return []
        skew = average(shapes**3, mask)
        return [
            skew.sign() * skew.abs().log1p(),
            (average(shapes**4, mask) + 0.1).log(),
            average(shapes.abs(), mask),
            shapes.amax(2, keepdim=True),
            shapes.amin(2, keepdim=True),
            (average(changes.square(), mask) + FLOOR**2).log(),
        ]

    def _log_amplitudes(self, bands: BandPower, values: Tensor, mask: Tensor) -> Tensor:
        # The margin lets the last step into all its frames, with or without padding after it.
        power = bands(F.pad(values, (0, bands.window // 2))).sum(3)
        return (power / (mask.sum(2, keepdim=True) + 1) / bands.window + FLOOR**2).log() / 2

    def _matches(self, shapes: Tensor, mask: Tensor) -> list[Tensor]:
        """For each kernel: how often it matches, how evenly, and how well at best."""
        mask = F.max_pool1d(mask, 1, self.stride)
        response = torch.cat([kernels(shapes) for kernels in self.kernels], 1) * mask
        relative = response / (average(response.square(), mask) + FLOOR**2).sqrt()
        # A soft step, so that rounding cannot flip a count.
        above = (8 * (relative - self.thresholds)).sigmoid()
        best = response.amax(2, keepdim=True).clamp_min(0.01).log()
        return [average(above, mask), average(relative.abs(), mask), best]

    def forward(self, inputs: Tensor) -> Tensor:
        values, mask = inputs[:, :-1], inputs[:, -1:]
        if self.vectors:
            values = torch.cat([values, _unturned(values, mask)], 1)
        mean, size = average(values, mask), spread(values, mask, FLOOR)
        shapes = (values - mean) / size * mask
        changes = (shapes - torch.cat([shapes[..., :1], shapes], 2)[..., :-1]).abs() * mask
        # The rhythm of bursts, such as a bearing's knocks, whatever frequency carries them.
        bursts = (changes / (average(changes, mask) + FLOOR) - 1) * mask
        parts = [
            mean,
            size.log(),
            *self._levels(shapes, changes, mask),
            self._log_amplitudes(self.spectrum, shapes, mask) + size.log(),
            self._log_amplitudes(self.envelope, bursts, mask),
            outline(shapes, mask, self.parts),
            *self._matches(shapes, mask),
        ]
        return torch.cat([part.flatten(1) for part in parts], 1)
