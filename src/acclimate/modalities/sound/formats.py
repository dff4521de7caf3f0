"""Clips as a model takes them: int16 (1, samples) rows, and float inputs padded with zeros."""

from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from acclimate.modalities.signals.formats import COMMON_FAMILIES, Families, SignalFormat, Signals
from acclimate.modalities.signals.networks import last_step
from acclimate.modalities.sound.reader import FULL_RATE, FULL_SCALE
from acclimate.models.formats import Architecture, View, Views

LOWEST_RATE = 4000
SECONDS_IN_BATCH = 8
FAMILIES: Families = {"gain": Signals.faded, **COMMON_FAMILIES, "masks": lambda s: s.blanked(0.2)}


class SoundFormat(SignalFormat):
    row_type: ClassVar[type[np.generic]] = np.int16
    padding: ClassVar[float] = 0

    kind: Literal["sound"] = "sound"
    rate: int = Field(ge=LOWEST_RATE, le=FULL_RATE, multiple_of=1000)

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, self.length)

    def present(self, inputs: Tensor) -> Tensor:
        return inputs != 0

    def to_inputs(self, rows: np.ndarray, device: torch.device) -> Tensor:
        return super().to_inputs(rows, device).float().div_(FULL_SCALE)

    @property
    def scaling_shape(self) -> tuple[int, ...]:
        return (1,)

    def measure_scaling(self, inputs: Tensor) -> None:
        """Each clip is scaled to its own peak instead."""

    def normalise(
        self, inputs: Tensor, mean: Tensor, deviation: Tensor, architecture: Architecture
    ) -> Tensor:
        return self.trimmed(inputs)

    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        if view == "plain":
            return inputs
        signals = Signals(inputs, last_step(self.present(inputs)))
        return signals.viewed(view, views, self.span).padded(self.padding)

    @property
    def view_families(self) -> tuple[str, ...]:
        return tuple(FAMILIES)

    def vary(self, rows: np.ndarray, family: str) -> np.ndarray:
        clips = self.trimmed(self.to_inputs(rows, torch.device("cpu")))
        clips = FAMILIES[family](Signals(clips, last_step(self.present(clips)))).padded(0)
        peaks = clips.abs().amax(2, keepdim=True).clamp_min(1 / FULL_SCALE)
        return self.padded(list((clips / peaks * FULL_SCALE).round().numpy()))

    def batch_size(self, device: torch.device) -> int:
        seconds = SECONDS_IN_BATCH * (1 if device.type == "cpu" else 16)
        return max(1, min(2 * seconds, seconds * self.rate // self.span))
