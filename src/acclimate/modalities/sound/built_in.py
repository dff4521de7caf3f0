"""Encoders that need no download: fixed features of log-mel frames, and a small network on them."""

import math

import torch
from torch import Tensor, nn

from acclimate.modalities.signals.kernels import TAPS, RandomKernels
from acclimate.modalities.signals.network import SmallNetwork, network_flops
from acclimate.modalities.signals.pooling import average, outline, spread
from acclimate.modalities.sound.formats import SoundFormat
from acclimate.modalities.sound.mel import FRAME_RATE, LogMel, mel_flops

LOG_MEL = "log-mel"
BANDS, NETWORK_BANDS = 80, 40
CEPSTRA, TRACKED = 20, 13
"""The first cepstra follow the spectrum's outline, and leave out a voice's pitch."""
RANGE = 1.5
"""60 dB on the scale of `Frames.levels`. What lies further below the peak is the room's noise."""
DILATIONS, KERNELS, PARTS = (1, 2, 4), 80, 8


def usual_frames(layout: SoundFormat) -> int:
    return math.ceil(layout.span * FRAME_RATE / layout.rate)


def built_in_flops(layout: SoundFormat, network: dict[str, int]) -> float:
    frames = usual_frames(layout)
    fixed = 2 * len(DILATIONS) * KERNELS * TRACKED * TAPS * frames
    own = network_flops(NETWORK_BANDS, frames, **network) if network else fixed
    return frames * mel_flops(layout.rate) + own


def _above_noise(levels: Tensor) -> Tensor:
    return (levels - levels.amax((1, 2), keepdim=True)).clamp_min(-RANGE)


class MelFeatures(nn.Module):
    """(N, 1, T) -> (N, D).

    A microphone adds a constant to each band. Only the mean spectrum keeps it: every other feature
    is taken after that mean has been subtracted.
    """

    cosines: Tensor

    def __init__(self, layout: SoundFormat) -> None:
        super().__init__()
        self.mel = LogMel(layout.rate, BANDS)
        bands = self.mel.heard
        angles = torch.outer(torch.arange(CEPSTRA), torch.arange(bands) + 0.5) * math.pi / bands
        self.register_buffer("cosines", angles.cos() * 4 * (2 / bands) ** 0.5, persistent=False)
        self.kernels = nn.ModuleList(
            RandomKernels(TRACKED, KERNELS, dilation, 1, mixed=None) for dilation in DILATIONS
        )

    def forward(self, clips: Tensor) -> Tensor:
        levels, _, activity = self.mel(clips)
        levels = _above_noise(levels[:, : self.mel.heard])
        spectrum = average(levels, activity)
        cepstra = self.cosines @ (levels - spectrum)
        changes = cepstra - torch.cat([cepstra[..., :1], cepstra], 2)[..., :-1]
        sizes = spread(cepstra, activity, 0.03)
        parts = [spectrum, sizes.log(), spread(changes, activity, 0.03).log()]
        parts.append(outline(cepstra[:, :TRACKED], activity, PARTS))
        evened = (cepstra / sizes.sqrt() * activity)[:, :TRACKED]
        for kernels in self.kernels:
            response = kernels(evened).relu()
            parts += [(response * activity).amax(2, keepdim=True), outline(response, activity, 2)]
        return torch.cat([part.flatten(1) for part in parts], 1)


class MelNetwork(nn.Module):
    def __init__(self, layout: SoundFormat, width: int, depth: int) -> None:
        super().__init__()
        self.mel = LogMel(layout.rate, NETWORK_BANDS)
        self.network = SmallNetwork(self.mel.heard, usual_frames(layout), width, depth)

    def forward(self, clips: Tensor) -> Tensor:
        levels, mask, _ = self.mel(clips)
        features: Tensor = self.network(_above_noise(levels[:, : self.mel.heard]) + RANGE / 2, mask)
        return features
