"""What sound and series share: both are channels sampled over time, of any length.

Values are (N, C, T). Masks and weights are (N, 1, T), and 0 on padding, so that an item's features
do not depend on the length of the others in its batch.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from acclimate.data.items import Pool, blocks
from acclimate.modalities.base import C, Export, rows_at_once
from acclimate.modalities.files import LazyRows
from acclimate.models.formats import InputFormat, View, Views
from acclimate.models.networks.hardware import Budget
from acclimate.models.networks.network import Network
from acclimate.settings import filled

# Lengths, and summaries over time


def last_step(present: Tensor) -> Tensor:
    """Return each item's length as (N, 1, 1): the last step that is `present` in any channel."""
    counts = torch.arange(1, present.shape[2] + 1, device=present.device, dtype=torch.int32)
    return (present * counts).amax((1, 2), keepdim=True)


def up_to(lengths: Tensor, width: int) -> Tensor:
    """Return the (N, 1, width) mask of items with these lengths."""
    return (torch.arange(width, device=lengths.device) < lengths).float()


def pooled_mask(mask: Tensor, window: int, stride: int) -> Tensor:
    """Max-pool (N, 1, T) along time. torch 2.11 cannot export a strided pool for any T."""
    return F.max_pool2d(mask[:, :, None], (1, window), 1, (0, window // 2))[:, :, 0, ::stride]


def average(values: Tensor, weights: Tensor) -> Tensor:
    """Return the (N, C, 1) weighted mean."""
    return values @ (weights / weights.sum(2, keepdim=True).clamp_min(1e-6)).transpose(1, 2)


def spread(values: Tensor, weights: Tensor, floor: float) -> Tensor:
    """Return the (N, C, 1) weighted standard deviation, which never falls below `floor`."""
    return (average((values - average(values, weights)).square(), weights) + floor**2).sqrt()


def outline(values: Tensor, weights: Tensor, parts: int) -> Tensor:
    """Divide each item into `parts` equal periods, and return their means as (N, C, parts)."""
    share = weights / weights.sum(2, keepdim=True).clamp_min(1e-6) * parts
    ends, edges = share.cumsum(2), torch.arange(parts, device=values.device).view(1, -1, 1)
    overlap = (ends - edges).clamp(0, 1) - (ends - share - edges).clamp(0, 1)
    return values @ overlap.mT


# Changes to batches of (N, C, T) signals, each drawn separately for every item.

EQUALISER_KNOTS = 6
EQUALISER_DECIBELS = 12
"""The standard deviation of the equaliser's gains when `jitter` is 1."""
PAPER_VIEWS = {"jitter": 0.0, "levels": 0.0, "zoom": 1.0}
"""These turn off the views that imitate another sensor. Crops, blanking and noise remain."""


@dataclass(frozen=True)
class Signals:
    """A batch of signals of unequal lengths. Each method returns a randomly changed copy."""

    values: Tensor
    lengths: Tensor
    """(N, 1, 1)."""

    @property
    def mask(self) -> Tensor:
        return up_to(self.lengths, self.values.shape[2])

    def draw(self, low: float = 0, high: float = 1) -> Tensor:
        """Return a uniform random number for each item, as (N, 1, 1)."""
        return torch.empty(self.lengths.shape, device=self.values.device).uniform_(low, high)

    def cropped(self, width: int, least_kept: float, zoom: float) -> Self:
        """Take a part of each item, played up to `zoom` times faster or slower."""
        speed = zoom ** self.draw(-1, 1)
        lengths = (self.lengths * self.draw(least_kept) / speed).round().clamp(1, width)
        start = (self.draw() * (self.lengths - lengths * speed + 1).clamp_min(0)).floor()
        places = start + speed * torch.arange(width, device=speed.device)
        places = places.minimum(self.lengths - 1).clamp_min(0)
        before, after = (
            self.values.gather(2, steps.long().expand(-1, self.values.shape[1], -1))
            for steps in (places.floor(), places.ceil())
        )
        return replace(self, values=before.lerp(after, places.frac()), lengths=lengths)

    def equalised(self, strength: float) -> Self:
        """Apply a smooth, random gain to each frequency, as another sensor does. Keep the mean."""
        mask = self.mask
        centre = average(self.values, mask)
        spectrum = torch.fft.rfft((self.values - centre) * mask)
        knots = torch.randn(len(mask), 1, EQUALISER_KNOTS, device=mask.device)
        curve = F.interpolate(knots, spectrum.shape[2], mode="linear", align_corners=True)
        gain = 10 ** (curve * (strength * EQUALISER_DECIBELS / 20))
        return replace(self, values=centre + torch.fft.irfft(spectrum * gain, mask.shape[2]))

    def turned(self, radians: float) -> Self:
        """Rotate each set of three channels about a different random axis."""
        triples = self.values.unflatten(1, (-1, 3))
        half = torch.randn(*triples.shape[:2], 3, 3).triu(1) * radians
        # Made on the CPU, because MPS has no matrix exponential.
        rotations = torch.linalg.matrix_exp(half - half.mT).to(triples.device)
        return replace(self, values=(rotations @ triples).flatten(1, 2))

    def noisy(self, level: float) -> Self:
        """Add noise of up to `level` times each channel's standard deviation."""
        size = spread(self.values, self.mask, 0) * self.draw(0, level)
        return replace(self, values=self.values + size * torch.randn_like(self.values))

    def blanked(self, most: float) -> Self:
        """Replace one part of each item, up to the fraction `most` of its length, by its mean."""
        size = self.lengths * self.draw(0, most)
        start, width = (self.lengths - size) * self.draw(), self.values.shape[2]
        hole = up_to(start + size, width) - up_to(start, width)
        return replace(self, values=self.values.lerp(average(self.values, self.mask), hole))

    def scaled(self, gain: Tensor) -> Self:
        return replace(self, values=self.values * gain)

    def with_any_polarity(self) -> Self:
        """Negate channels at random, as with swapped leads or a sensor worn on the other side."""
        return self.scaled(torch.randn_like(self.values[..., :1]).sign())

    def faded(self) -> Self:
        """Fade in or out. A clip is scaled to its peak, so a constant gain would do nothing."""
        progress = (torch.arange(self.values.shape[2]) / self.lengths).clamp_max(1)
        return self.scaled(4 ** (self.draw(-1, 1) * progress))

    def viewed(self, view: View, views: Views, span: int) -> Self:
        """Return the view of that name, at most `span` steps long."""
        if view == "weak":
            return self.cropped(span, 1 - (views.shift or 0), 1).noisy(views.noise / 4)
        kept = 1 - 2 * (views.shift or 0) if view == "strong" else views.crop_area or 1
        width = max(1, span // 2) if view == "local" else span
        signals = self.cropped(width, kept, views.zoom or 1).equalised(views.jitter)
        return signals.blanked(views.cutout or 0).noisy(views.noise)

    def padded(self, padding: float) -> Tensor:
        return self.values.where(self.mask > 0, padding)


Families = dict[str, Callable[[Signals], Signals]]
FAMILIES: Families = {
    "filtering": lambda signals: signals.equalised(0.5),
    "noise": lambda signals: signals.noisy(0.5),
    "warping": lambda signals: signals.cropped(signals.values.shape[2], least_kept=0.8, zoom=1.15),
}
"""Views for fixed features. Each changes one thing that recordings often differ in."""


# The format

HEADROOM = 4
"""Items are cut if they are more than this many times the usual length."""


def usual_length(lengths: Sequence[float] | np.ndarray) -> float:
    """Return the 95th percentile of the lengths."""
    return float(np.percentile(lengths, 95, method="lower"))


class SignalFormat(InputFormat):
    """Rows of (channels, time), padded at the end with `padding` to one length."""

    padding: ClassVar[float]

    length: int = Field(ge=1, le=1 << 20)
    """The number of steps in a row. Longer items are cut."""
    span: int = Field(ge=1, le=1 << 20, repr=False)
    """The usual length of an item, and that of a training view. No cached feature depends on it."""

    @abstractmethod
    def present(self, inputs: Tensor) -> Tensor:
        """Return a mask of the values, which is False on padding."""

    def padded(self, signals: Sequence[np.ndarray]) -> np.ndarray:
        """Return the signals as rows, each cut or padded to the format's length."""
        rows = np.full((len(signals), *self.shape), self.padding, self.row_type)
        for row, signal in zip(rows, signals, strict=True):
            row[:, : signal.shape[-1]] = signal[..., : self.length]
        return rows

    def pool(self, signal_at: Callable[[int], np.ndarray], keys: np.ndarray) -> Pool:
        """Return rows that are padded only when they are taken, so that padding takes no memory."""
        rows = LazyRows(len(keys), lambda index: self.padded([signal_at(place) for place in index]))
        return Pool.of(rows, keys)

    def trimmed(self, inputs: Tensor) -> Tensor:
        """Drop the padding that the whole batch shares."""
        if torch.compiler.is_exporting():
            return inputs
        used = last_step(self.present(inputs).any(0, keepdim=True))
        return inputs[..., : max(1, int(used))]

    def make_views(self, inputs: Tensor, names: Sequence[View], views: Views) -> list[Tensor]:
        """Return the views. A plain one keeps its padding, and never reaches `make_view`."""
        changed = [name for name in names if name != "plain"]
        made = iter(super().make_views(self.trimmed(inputs), changed, views))
        return [inputs if name == "plain" else next(made) for name in names]

    def in_batch_order(
        self, positions: np.ndarray, take: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        lengths = np.empty(len(positions), int)
        for part in blocks(len(positions), rows_at_once(self)):
            rows = torch.from_numpy(take(positions[part]))
            lengths[part] = last_step(self.present(rows)).flatten().numpy()
        return positions[np.argsort(lengths, kind="stable")]


def sketch_of(signal: np.ndarray, bands: int) -> np.ndarray:
    """Return each channel's mean and log power in equal bands, from (C, T) with no gaps."""
    centre = signal.mean(1, keepdims=True, dtype=np.float64)
    power = np.abs(np.fft.rfft(signal - centre, max(signal.shape[1], 2 * bands))) ** 2
    means = np.stack([band.mean(1) for band in np.array_split(power, bands, 1)], 1)
    return np.hstack([centre, np.log(means / signal.shape[1] + 1e-12)]).ravel().astype(np.float32)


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

SMALL_CNN = "small-cnn"
NETWORK_TAPS = 5
FINAL_STEPS = 8
"""Time is halved until an item of the usual length has about this many steps."""


def with_network_size(choices: C, budget: Budget) -> C:
    """Fill in the small network's width and depth, if it is the backbone."""
    if choices.backbone != SMALL_CNN:
        return choices
    on_cpu = budget.speed.device.type == "cpu"
    return filled(choices, width=32 if on_cpu else 64, depth=1 if on_cpu else 2)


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
    """Estimate the small network's operations for one item."""
    flops, left = 0.0, float(steps)
    for inputs, outputs, stride in _layers(channels, steps, width, depth):
        left /= stride
        flops += 2 * NETWORK_TAPS * inputs * outputs * left
    return flops


class SmallNetwork(nn.Module):
    """(N, channels + 1, T) -> (N, 8 * width). The last channel is the mask.

    `steps` is the usual T, which decides how many layers there are.
    """

    def __init__(self, channels: int, steps: int, width: int, depth: int) -> None:
        super().__init__()
        layers = _layers(channels, steps, width, depth)
        self.strides = [stride for _, _, stride in layers]
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(inputs, outputs, NETWORK_TAPS, stride, NETWORK_TAPS // 2, bias=False),
                nn.BatchNorm1d(outputs),
                nn.ReLU(),
            )
            for inputs, outputs, stride in layers
        )

    def forward(self, inputs: Tensor) -> Tensor:
        mask = inputs[:, -1:]
        values = inputs[:, :-1] * mask
        for layer, stride in zip(self.layers, self.strides, strict=True):
            mask = pooled_mask(mask, 1, stride)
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


# Export


class _FromSignals(nn.Module):
    """Takes (N, C, T) of any length, or (N, T) for one channel."""

    def __init__(self, model: Network) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs[..., : self.model.layout.shape[-1]]
        return self.model.forward(inputs if inputs.ndim == 3 else inputs[:, None])


def export(model: Network, rows: np.ndarray, name: str, given: Tensor, **notes: str) -> Export:
    """Wrap a network for export. Its input is called `name`, and `given` is `rows` in that form."""
    length = model.layout.shape[-1]
    traced = torch.ones(2, *given.shape[1:-1], length + 3)
    free_axes, notes = {given.ndim - 1: "time"}, {"longest": str(length), **notes}
    return Export(_FromSignals(model), {name: given}, rows, (traced,), free_axes, notes)
