"""Series as a model takes them, and their encoders: fixed features, and a small network.

A row is float32 (channels, time), with NaN for gaps and padding.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from acclimate.data.tables import is_among
from acclimate.modalities import signals
from acclimate.modalities.base import FLOPS_PER_VALUE, Encoders, Export
from acclimate.modalities.signals import SMALL_CNN, Signals, average, last_step, spread, up_to
from acclimate.models.formats import Architecture, View, Views
from acclimate.models.networks.hardware import ItemCost
from acclimate.models.networks.network import Network, UnlearntFeatures

MOST_CHANNELS = 2048
VALUES_IN_BATCH = 200_000
FARTHEST = 1e6
"""Values are clipped at this many standard deviations. Squaring an error code could overflow."""
FAMILIES: signals.Families = {
    "gain": lambda series: series.scaled(2 ** series.draw(-1, 1)),
    **signals.FAMILIES,
    "polarity": Signals.with_any_polarity,
    "rotation": lambda series: series.turned(torch.pi / 2),
}


def fill_gaps(series: Tensor, fallback: Tensor) -> tuple[Tensor, Tensor]:
    """Return (N, C, T) with a straight line across each gap, and the items' (N, 1, 1) lengths.

    Gaps at the ends repeat the channel's first or last value. A channel with no value at all gets
    its entry in the (C, 1) `fallback`. Only operations that can be exported to ONNX are used.
    """
    seen = series.isfinite()
    lengths = last_step(seen)
    if not torch.compiler.is_exporting() and seen.all():
        return series, lengths
    values = series.where(seen, fallback)
    steps = torch.arange(series.shape[2], device=series.device).expand_as(series)
    rank = seen.long().cumsum(2)
    # Entry k is the step of the k-th value seen. Entry 0 collects the gaps, and is never read.
    step_of = torch.cat([rank[..., :1], rank], 2).mul(0).scatter(2, rank * seen, steps * seen)
    before = step_of.gather(2, rank.clamp_min(1))
    after = step_of.gather(2, (rank + 1).minimum(rank[..., -1:]).clamp_min(1))
    share = (steps - before).float() / (after - before).clamp_min(1)
    first = values.gather(2, before)
    return first + (values.gather(2, after) - first) * share, lengths


def _bridged(inputs: Tensor) -> Signals:
    """Return a batch without gaps, for views. An empty channel gets the batch's mean."""
    return Signals(*fill_gaps(inputs, inputs.nanmean((0, 2)).nan_to_num()[:, None]))


class SeriesFormat(signals.SignalFormat):
    padding: ClassVar[float] = np.nan

    kind: Literal["series"] = "series"
    channels: int = Field(ge=1, le=MOST_CHANNELS)
    names: tuple[str, ...] = ()
    """The channels' names, if they came from a table."""
    interval: PositiveFloat | None = None
    """The time between steps, in the units of the source's time column."""
    vectors: bool = False
    """Whether the channels may be the three axes of one or more sensors."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.channels, self.length)

    def present(self, inputs: Tensor) -> Tensor:
        return inputs.isfinite()

    @property
    def scaling_shape(self) -> tuple[int, ...]:
        return (self.channels, 1)

    def measure_scaling(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        values = inputs.transpose(0, 1).flatten(1).double()
        mean = values.nanmean(1, keepdim=True).nan_to_num()
        variance = (values - mean).square().nanmean(1).nan_to_num()
        if self.vectors:  # A separate scale for each axis would change the vectors' directions.
            variance = variance.view(-1, 3).mean(1).repeat_interleave(3)
        return variance.sqrt().float(), mean[:, 0].float()

    def normalise(
        self, inputs: Tensor, mean: Tensor, deviation: Tensor, architecture: Architecture
    ) -> Tensor:
        """Return (N, channels + 1, T), the last channel being 0 on padding and 1 elsewhere."""
        values, lengths = fill_gaps(self.trimmed(inputs), mean)
        if architecture.name == SMALL_CNN:  # Fixed features need the true origin, for directions.
            values = values - mean
        values = (values / deviation).clamp(-FARTHEST, FARTHEST)
        return torch.cat([values, up_to(lengths, values.shape[2])], 1)

    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        series = _bridged(inputs).viewed(view, views, self.span)
        if view != "weak":
            firsts = series.values[..., :1]
            drift = torch.randn_like(firsts) * firsts.std(0, correction=0)
            series = replace(series, values=series.values + drift * (views.levels or 0))
            series = series.turned(views.jitter / 2) if self.vectors else series
            series = series.with_any_polarity() if views.flip else series
        return series.padded(self.padding)

    @property
    def view_families(self) -> tuple[str, ...]:
        return tuple(family for family in FAMILIES if self.vectors or family != "rotation")

    def vary(self, rows: np.ndarray, family: str) -> np.ndarray:
        series = FAMILIES[family](_bridged(self.trimmed(torch.from_numpy(rows))))
        return self.padded(list(series.padded(self.padding).numpy()))

    def columns_read(self, names: Sequence[str]) -> list[str]:
        """Return the columns that are channels, or all columns if a channel's name is missing."""
        has_all = self.names and all(is_among(channel, names) for channel in self.names)
        return [name for name in names if not has_all or is_among(name, self.names)]

    def batch_size(self, device: torch.device) -> int:
        size = int(np.clip(VALUES_IN_BATCH // (self.channels * self.length), 1, 32))
        return size if device.type == "cpu" else 16 * size


# Fixed features of a series: levels, spectra, an outline and random convolutions.
#
# They are designed so that adapting can undo a change of sensor. Amplitudes are logarithms, so
# another gain or frequency response only adds a constant. Shapes are measured after each channel is
# standardised, so gain and offset do not affect them. Three-axis sensors get extra channels that
# rotation does not affect.

RANDOM_FEATURES = "random-features"
FLOOR = 1e-3
"""Changes below this fraction of a channel's standard deviation in the source count as none."""
DILATIONS, KERNELS = 6, 28
SPECTRUM_FEATURES, ENVELOPE_FEATURES, OUTLINE_FEATURES = 256, 96, 128
LONGEST_WINDOW = 256
POSITIONS = 256
"""Kernels are tried at about this many places, however long the series."""
MANY_SIGNALS = 32
"""With more channels than this, `_statistics` is left out, to limit the number of features."""


def _signal_count(layout: SeriesFormat) -> int:
    """Count the channels, including those that `_rotation_invariants` adds."""
    return layout.channels * (2 if layout.vectors else 1)


def _window(layout: SeriesFormat) -> int:
    return int(np.clip(2 ** int(np.log2(layout.span)), 4, LONGEST_WINDOW))


def _bands(window: int, count: int) -> signals.BandPower:
    """Return bands that are one bin wide at the lowest frequencies, and wider above."""
    corners = torch.arange(min(count, window // 2) + 2.0)
    corners = corners + (window / 2 + 1 - corners[-1]) * (corners / corners[-1]) ** 2
    filters = signals.triangles(corners, torch.arange(window / 2 + 1))
    return signals.BandPower(window, window // 4, filters)


def _rotation_invariants(values: Tensor, mask: Tensor) -> Tensor:
    """Return each vector's length, and its parts along and across its mean (often gravity)."""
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
        channels, window = _signal_count(layout), _window(layout)
        self.vectors, self.stride = layout.vectors, max(1, layout.span // POSITIONS)
        self.spectrum = _bands(window, int(np.clip(SPECTRUM_FEATURES // channels, 4, 96)))
        self.envelope = _bands(window, int(np.clip(ENVELOPE_FEATURES // channels, 1, 32)))
        self.parts = int(np.clip(OUTLINE_FEATURES // channels, 2, max(2, min(48, layout.span))))
        reach = max(1, min(layout.span, 2 * POSITIONS) // 12)
        self.kernels = nn.ModuleList(
            signals.RandomKernels(channels, KERNELS, round(dilation), self.stride, mixed=3)
            for dilation in np.geomspace(1, reach, DILATIONS)
        )
        self.register_buffer("thresholds", 0.7 * torch.randn(DILATIONS * KERNELS, 1))

    def _statistics(self, shapes: Tensor, changes: Tensor, mask: Tensor) -> list[Tensor]:
        """Return each channel's skew, kurtosis, mean size, extremes and roughness."""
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

    def _log_amplitudes(self, bands: signals.BandPower, values: Tensor, mask: Tensor) -> Tensor:
        """Return the log amplitude of each channel in each frequency band."""
        # With this margin, the last step is in the same frames whether or not padding follows.
        power = bands(F.pad(values, (0, bands.window // 2))).sum(3)
        return (power / (mask.sum(2, keepdim=True) + 1) / bands.window + FLOOR**2).log() / 2

    def _matches(self, shapes: Tensor, mask: Tensor) -> list[Tensor]:
        """Return for each kernel how often it matches, how evenly, and how well at best."""
        mask = signals.pooled_mask(mask, 1, self.stride)
        response = torch.cat([kernels(shapes) for kernels in self.kernels], 1) * mask
        relative = response / (average(response.square(), mask) + FLOOR**2).sqrt()
        # A soft step, so that rounding cannot flip a count.
        above = (8 * (relative - self.thresholds)).sigmoid()
        best = response.amax(2, keepdim=True).clamp_min(0.01).log()
        return [average(above, mask), average(relative.abs(), mask), best]

    def forward(self, inputs: Tensor) -> Tensor:
        values, mask = inputs[:, :-1], inputs[:, -1:]
        if self.vectors:
            values = torch.cat([values, _rotation_invariants(values, mask)], 1)
        mean, size = average(values, mask), spread(values, mask, FLOOR)
        shapes = (values - mean) / size * mask
        changes = (shapes - torch.cat([shapes[..., :1], shapes], 2)[..., :-1]).abs() * mask
        # This shows how often bursts repeat, such as a bearing's knocks, whatever their pitch.
        bursts = (changes / (average(changes, mask) + FLOOR) - 1) * mask
        parts = [
            mean,
            size.log(),
            *self._statistics(shapes, changes, mask),
            self._log_amplitudes(self.spectrum, shapes, mask) + size.log(),
            self._log_amplitudes(self.envelope, bursts, mask),
            signals.outline(shapes, mask, self.parts),
            *self._matches(shapes, mask),
        ]
        return torch.cat([part.flatten(1) for part in parts], 1)


class SeriesEncoders(Encoders[SeriesFormat]):
    def build(self, architecture: Architecture, layout: SeriesFormat) -> nn.Module:
        if architecture.name == SMALL_CNN:
            return signals.SmallNetwork(layout.channels, layout.span, **architecture.plain_options)
        return RandomFeatures(layout)

    def cost(self, architecture: Architecture, layout: SeriesFormat) -> ItemCost:
        if architecture.name == SMALL_CNN:
            flops = signals.network_flops(layout.channels, layout.span, **architecture.options)
        else:
            channels, places = _signal_count(layout), min(layout.span, 2 * POSITIONS)
            spectra = 16 * _window(layout) * channels * layout.span
            # The 300 stands for the elementwise steps, whose speed is limited by memory.
            flops = spectra + DILATIONS * KERNELS * places * (2 * signals.TAPS * channels + 300)
        return ItemCost(flops, FLOPS_PER_VALUE * layout.channels * layout.span)

    def export(self, model: Network, layout: SeriesFormat, rows: np.ndarray) -> Export:
        facts = {"channels": layout.names, "interval": layout.interval}
        notes = {name: json.dumps(fact) for name, fact in facts.items() if fact}
        return signals.export(model, rows, "series", model.to_inputs(rows), **notes)
