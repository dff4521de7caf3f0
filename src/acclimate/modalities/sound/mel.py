"""Log-mel frames, on Whisper's scale, from waveforms at any rate up to 16 kHz."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.modalities.signals.formats import last_step, up_to
from acclimate.modalities.signals.pooling import average
from acclimate.modalities.signals.spectra import BandPower, triangles
from acclimate.modalities.sound.decoding import FULL_RATE

FRAME_RATE = 100
BIN_HERTZ = 40
"""A window of 25 ms. At a lower sample rate the bins are the same, and the top ones are absent."""
PEAK = 0.5
DECADES = 8
QUIET_DECIBELS, LOUD_DECIBELS = -40, -20


class Frames(NamedTuple):
    levels: Tensor
    """(N, bands, F), within about [-1, 1]. Padding reads as silence."""
    mask: Tensor
    """(N, 1, F)."""
    activity: Tensor
    """(N, 1, F), from 0 in the pauses to 1 near the clip's loudest, as weights for pooling."""


def mel_filters(bands: int, rate: int) -> Tensor:
    """Slaney's: even up to 1 kHz, logarithmic from there to 8 kHz, and of equal area."""
    growth = math.log(6.4) / 27
    mels = torch.linspace(0, 15 + math.log(8) / growth, bands + 2, dtype=torch.float64)
    corners = torch.where(mels < 15, mels * 200 / 3, 1000 * ((mels - 15) * growth).exp())
    filters = triangles(corners, torch.arange(0, rate // 2 + 1, BIN_HERTZ))
    return filters * (2 / (corners[2:] - corners[:-2]))[:, None]


def mel_flops(rate: int) -> float:
    """For each frame."""
    return 2 * (rate / BIN_HERTZ) ** 2


class LogMel(nn.Module):
    """Takes (N, 1, T) at any gain, padded with zeros. Adds `margin` frames of silence."""

    def __init__(self, rate: int, bands: int, margin: int = 0) -> None:
        super().__init__()
        filters = mel_filters(bands, rate) * (FULL_RATE / rate) ** 2  # Shorter windows sum less.
        self.heard = int((filters.sum(1) > 0).sum())
        """How many of the bands lie below half the rate."""
        self.hop, self.margin = rate // FRAME_RATE, margin
        self.power = BandPower(2 * round(rate / BIN_HERTZ / 2), self.hop, filters)

    def forward(self, clips: Tensor) -> Frames:
        with torch.autocast(clips.device.type, enabled=False):
            lengths = last_step(clips != 0).clamp_min(1)
            own = up_to(lengths, clips.shape[2])
            clips = (clips - average(clips, own)) * own
            clips = clips * (PEAK / clips.abs().amax(2, keepdim=True).clamp_min(1e-9))
            # Every frame that hears the clip must exist, with or without padding after it.
            power = self.power(F.pad(clips, (0, self.hop * (2 + self.margin))))[:, 0]
            mask = up_to((lengths - 1) // self.hop + 1, power.shape[2])
            levels = power.clamp_min(1e-10).log10()
            levels = levels.maximum(levels.amax((1, 2), keepdim=True) - DECADES)
            loudness = 10 * (power.sum(1, keepdim=True) * mask).clamp_min(1e-10).log10()
            loudness = loudness - loudness.amax(2, keepdim=True)
            activity = (loudness - QUIET_DECIBELS) / (LOUD_DECIBELS - QUIET_DECIBELS)
            return Frames((levels + 4) / 4, mask, activity.clamp(0, 1) * mask)
