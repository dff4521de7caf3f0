"""Changes to batches of (N, C, T) signals, each drawn separately for every item."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.modalities.signals.formats import up_to
from acclimate.modalities.signals.pooling import average, spread
from acclimate.models.views import View, Views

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
