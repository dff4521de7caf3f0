"""Rows of (channels, time), padded at the end to one length."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from acclimate.data.items import blocks
from acclimate.modalities.base import Export
from acclimate.modalities.signals.networks import average, spread
from acclimate.models.formats import InputFormat, View, Views
from acclimate.models.networks.network import Network

# Rows of (channels, time), padded at the end to one length.

HEADROOM = 4
"""Items may be this many times the usual length before they are cut."""
ROWS_MEASURED_AT_ONCE = 64


def usual_length(lengths: Sequence[float] | np.ndarray) -> float:
    return float(np.percentile(lengths, 95, method="lower"))


def last_step(present: Tensor) -> Tensor:
    """(N, C, T) booleans -> (N, 1, 1): how many steps each item has up to its last present one."""
    counts = torch.arange(1, present.shape[2] + 1, device=present.device, dtype=torch.int32)
    return (present * counts).amax((1, 2), keepdim=True)


def up_to(lengths: Tensor, width: int) -> Tensor:
    """(N, 1, width), with 1 on each item's own steps and 0 on padding."""
    return (torch.arange(width, device=lengths.device) < lengths).float()


class SignalFormat(InputFormat):
    padding: ClassVar[float]

    length: int = Field(ge=1, le=1 << 20)
    """Of a row. Longer items are cut."""
    span: int = Field(ge=1, le=1 << 20, repr=False)
    """The usual length of an item, and that of a training view. No cached feature depends on it."""

    @abstractmethod
    def present(self, inputs: Tensor) -> Tensor:
        """False on padding."""

    def padded(self, signals: Sequence[np.ndarray]) -> np.ndarray:
        rows = np.full((len(signals), *self.shape), self.padding, self.row_type)
        for row, signal in zip(rows, signals, strict=True):
            row[:, : signal.shape[-1]] = signal[..., : self.length]
        return rows

    def trimmed(self, inputs: Tensor) -> Tensor:
        """Without the padding that the whole batch shares."""
        if torch.compiler.is_exporting():
            return inputs
        used = last_step(self.present(inputs).any(0, keepdim=True))
        return inputs[..., : max(1, int(used))]

    def make_views(self, inputs: Tensor, names: Sequence[View], views: Views) -> list[Tensor]:
        changed = [name for name in names if name != "plain"]
        made = iter(super().make_views(self.trimmed(inputs), changed, views))
        return [inputs if name == "plain" else next(made) for name in names]

    def in_batch_order(
        self, positions: np.ndarray, take: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        lengths = np.empty(len(positions), int)
        for part in blocks(len(positions), ROWS_MEASURED_AT_ONCE):
            rows = torch.from_numpy(take(positions[part]))
            lengths[part] = last_step(self.present(rows)).flatten().numpy()
        return positions[np.argsort(lengths, kind="stable")]


class PaddedRows:
    """Keeps items at their own lengths, and pads only those that are taken."""

    def __init__(
        self, signal_at: Callable[[int], np.ndarray], count: int, layout: SignalFormat
    ) -> None:
        self.signal_at, self.count, self.layout = signal_at, count, layout

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: np.ndarray, /) -> np.ndarray:
        return self.layout.padded([self.signal_at(position) for position in index])


# Changes to batches of (N, C, T) signals, each drawn separately for every item.

EQUALISER_KNOTS = 6
EQUALISER_DECIBELS = 12
"""At a jitter of 1."""
PAPER_VIEWS = {"jitter": 0.0, "levels": 0.0, "zoom": 1.0}
"""Crops, blanking and noise are left. Equalising, turning and offsets imitate another sensor."""


@dataclass(frozen=True)
class Signals:
    values: Tensor
    lengths: Tensor
    """(N, 1, 1)."""

    @property
    def mask(self) -> Tensor:
        return up_to(self.lengths, self.values.shape[2])

    def draw(self, low: float = 0, high: float = 1) -> Tensor:
        return torch.empty(self.lengths.shape, device=self.values.device).uniform_(low, high)

    def cropped(self, width: int, least_kept: float, zoom: float) -> Self:
        """A part of each item, played up to `zoom` times faster or slower."""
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
        """As through another sensor: a smooth, random gain for each frequency. Keeps the mean."""
        mask = self.mask
        centre = average(self.values, mask)
        spectrum = torch.fft.rfft((self.values - centre) * mask)
        knots = torch.randn(len(mask), 1, EQUALISER_KNOTS, device=mask.device)
        curve = F.interpolate(knots, spectrum.shape[2], mode="linear", align_corners=True)
        gain = 10 ** (curve * (strength * EQUALISER_DECIBELS / 20))
        return replace(self, values=centre + torch.fft.irfft(spectrum * gain, mask.shape[2]))

    def turned(self, radians: float) -> Self:
        """Each triple of channels about a random axis of its own."""
        triples = self.values.unflatten(1, (-1, 3))
        half = torch.randn(*triples.shape[:2], 3, 3).triu(1) * radians
        # Made on the CPU, because MPS has no matrix exponential.
        rotations = torch.linalg.matrix_exp(half - half.mT).to(triples.device)
        return replace(self, values=(rotations @ triples).flatten(1, 2))

    def noisy(self, level: float) -> Self:
        """Up to `level` times each channel's own spread."""
        size = spread(self.values, self.mask, 0) * self.draw(0, level)
        return replace(self, values=self.values + size * torch.randn_like(self.values))

    def blanked(self, most: float) -> Self:
        """With one stretch, of up to that share of the item, replaced by its mean."""
        size = self.lengths * self.draw(0, most)
        start, width = (self.lengths - size) * self.draw(), self.values.shape[2]
        hole = up_to(start + size, width) - up_to(start, width)
        return replace(self, values=self.values.lerp(average(self.values, self.mask), hole))

    def viewed(self, view: View, views: Views, span: int) -> Self:
        """At most `span` steps long."""
        if view == "weak":
            return self.cropped(span, 1 - (views.shift or 0), 1).noisy(views.noise / 4)
        kept = 1 - 2 * (views.shift or 0) if view == "strong" else views.crop_area or 1
        width = max(1, span // 2) if view == "local" else span
        signals = self.cropped(width, kept, views.zoom or 1).equalised(views.jitter)
        return signals.blanked(views.cutout or 0).noisy(views.noise)

    def padded(self, padding: float) -> Tensor:
        return self.values.where(self.mask > 0, padding)


# Families of views for fixed features. Each changes one thing that recordings often differ in.

Family = Callable[[Signals], Signals]


def _gain(signals: Signals) -> Signals:
    return replace(signals, values=signals.values * 2 ** signals.draw(-1, 1))


def _fading(signals: Signals) -> Signals:
    """A clip is scaled to its own peak, so only a gain that changes along it can be heard."""
    progress = (torch.arange(signals.values.shape[2]) / signals.lengths).clamp_max(1)
    return replace(signals, values=signals.values * 4 ** (signals.draw(-1, 1) * progress))


def _warping(signals: Signals) -> Signals:
    return signals.cropped(signals.values.shape[2], least_kept=0.8, zoom=1.15)


def _polarity(signals: Signals) -> Signals:
    """As with swapped leads, or a sensor worn on the other side."""
    return replace(
        signals, values=signals.values * torch.randn_like(signals.values[..., :1]).sign()
    )


def _rotation(signals: Signals) -> Signals:
    return signals.turned(torch.pi / 2)


_SHARED: dict[str, Family] = {
    "filtering": lambda signals: signals.equalised(0.5),
    "noise": lambda signals: signals.noisy(0.5),
    "warping": _warping,
}
OF_SOUND: dict[str, Family] = {
    "gain": _fading,
    **_SHARED,
    "masks": lambda signals: signals.blanked(0.2),
}
OF_SERIES: dict[str, Family] = {"gain": _gain, **_SHARED, "polarity": _polarity}
OF_VECTORS: dict[str, Family] = OF_SERIES | {"rotation": _rotation}
"""For series whose channels are the three axes of one or more sensors."""


# What `check` compares, and how a warning names the items that it is about.


def sketch_of(signal: np.ndarray, bands: int) -> np.ndarray:
    """Each channel's mean and log power in `bands` equal bands, from (C, T) with no gaps."""
    centre = signal.mean(1, keepdims=True, dtype=np.float64)
    power = np.abs(np.fft.rfft(signal - centre, max(signal.shape[1], 2 * bands))) ** 2
    means = np.stack([band.mean(1) for band in np.array_split(power, bands, 1)], 1)
    return np.hstack([centre, np.log(means / signal.shape[1] + 1e-12)]).ravel().astype(np.float32)


# The exported form of a model of signals, which takes any length.


class _FromSignals(nn.Module):
    """(N, C, T), or (N, T) for one channel."""

    def __init__(self, model: Network, length: int) -> None:
        super().__init__()
        self.model, self.length = model, length

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs[..., : self.length]
        return self.model.forward(inputs if inputs.ndim == 3 else inputs[:, None])


def from_signals(
    model: Network,
    layout: SignalFormat,
    rows: np.ndarray,
    name: str,
    inputs: Tensor,
    notes: Mapping[str, str],
) -> Export:
    """`inputs` are `rows` as the user would give them."""
    return Export(
        _FromSignals(model, layout.length),
        {name: inputs},
        rows,
        (torch.ones(2, *inputs.shape[1:-1], layout.length + 3),),
        free_axes={inputs.ndim - 1: "time"},
        notes={"longest": str(layout.length), **notes},
    )
