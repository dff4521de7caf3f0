"""What sound and series share: rows of (channels, time), their views, planning and export."""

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
from acclimate.modalities.base import C, Export
from acclimate.modalities.files import LazyRows
from acclimate.modalities.signals.networks import average, last_step, spread, up_to
from acclimate.models.formats import InputFormat, View, Views
from acclimate.models.networks.hardware import Budget
from acclimate.models.networks.network import Network
from acclimate.settings import filled

# Changes to batches of (N, C, T) signals, each drawn separately for every item.

EQUALISER_KNOTS = 6
EQUALISER_DECIBELS = 12
"""At a jitter of 1."""
PAPER_VIEWS = {"jitter": 0.0, "levels": 0.0, "zoom": 1.0}
"""Crops, blanking and noise are left. Equalising, turning and offsets imitate another sensor."""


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

    def scaled(self, gain: Tensor) -> Self:
        return replace(self, values=self.values * gain)

    def with_any_polarity(self) -> Self:
        """As with swapped leads, or a sensor worn on the other side."""
        return self.scaled(torch.randn_like(self.values[..., :1]).sign())

    def faded(self) -> Self:
        """A clip is scaled to its own peak, so only a gain that changes along it can be heard."""
        progress = (torch.arange(self.values.shape[2]) / self.lengths).clamp_max(1)
        return self.scaled(4 ** (self.draw(-1, 1) * progress))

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


Families = dict[str, Callable[[Signals], Signals]]
"""Views for fixed features. Each changes one thing that recordings often differ in."""
COMMON_FAMILIES: Families = {
    "filtering": lambda signals: signals.equalised(0.5),
    "noise": lambda signals: signals.noisy(0.5),
    "warping": lambda signals: signals.cropped(signals.values.shape[2], least_kept=0.8, zoom=1.15),
}


# Rows of (channels, time), padded at the end to one length.

HEADROOM = 4
"""Items may be this many times the usual length before they are cut."""
ROWS_MEASURED_AT_ONCE = 64


def usual_length(lengths: Sequence[float] | np.ndarray) -> float:
    """Return the length that all but the longest twentieth of the items keep within."""
    return float(np.percentile(lengths, 95, method="lower"))


class SignalFormat(InputFormat):
    padding: ClassVar[float]

    length: int = Field(ge=1, le=1 << 20)
    """Of a row. Longer items are cut."""
    span: int = Field(ge=1, le=1 << 20, repr=False)
    """The usual length of an item, and that of a training view. No cached feature depends on it."""

    @abstractmethod
    def present(self, inputs: Tensor) -> Tensor:
        """Return a mask of the values, which is False on padding."""

    def padded(self, signals: Sequence[np.ndarray]) -> np.ndarray:
        rows = np.full((len(signals), *self.shape), self.padding, self.row_type)
        for row, signal in zip(rows, signals, strict=True):
            row[:, : signal.shape[-1]] = signal[..., : self.length]
        return rows

    def lazy_rows(self, signal_at: Callable[[int], np.ndarray], count: int) -> LazyRows:
        """Return rows that are padded only when taken, so that items keep their own lengths."""
        return LazyRows(count, lambda index: self.padded([signal_at(place) for place in index]))

    def trimmed(self, inputs: Tensor) -> Tensor:
        """Drop the padding that the whole batch shares."""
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


SMALL_CNN = "small-cnn"


def with_network_size(choices: C, budget: Budget) -> C:
    """Fill in the small network's width and depth, if it is the backbone."""
    if choices.backbone != SMALL_CNN:
        return choices
    on_cpu = budget.speed.device.type == "cpu"
    return filled(choices, width=32 if on_cpu else 64, depth=1 if on_cpu else 2)


def sketch_of(signal: np.ndarray, bands: int) -> np.ndarray:
    """Return each channel's mean and log power in equal bands, from (C, T) with no gaps."""
    centre = signal.mean(1, keepdims=True, dtype=np.float64)
    power = np.abs(np.fft.rfft(signal - centre, max(signal.shape[1], 2 * bands))) ** 2
    means = np.stack([band.mean(1) for band in np.array_split(power, bands, 1)], 1)
    return np.hstack([centre, np.log(means / signal.shape[1] + 1e-12)]).ravel().astype(np.float32)


class _FromSignals(nn.Module):
    """Takes (N, C, T) of any length, or (N, T) for one channel."""

    def __init__(self, model: Network, length: int) -> None:
        super().__init__()
        self.model, self.length = model, length

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs[..., : self.length]
        return self.model.forward(inputs if inputs.ndim == 3 else inputs[:, None])


def export_signals(
    model: Network, length: int, rows: np.ndarray, inputs: Mapping[str, Tensor], **notes: str
) -> Export:
    """Wrap a network for export. The one entry of `inputs` is `rows` as a user would give them."""
    (given,) = inputs.values()
    traced = torch.ones(2, *given.shape[1:-1], length + 3)
    free_axes, notes = {given.ndim - 1: "time"}, {"longest": str(length), **notes}
    return Export(_FromSignals(model, length), inputs, rows, (traced,), free_axes, notes)
