"""Clips as a model takes them: int16 (1, samples) rows, and float inputs padded with zeros."""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from acclimate.console import duration
from acclimate.data.items import Failures, Items, warn_about
from acclimate.modalities.signals.formats import OF_SOUND, SignalFormat, Signals, last_step
from acclimate.modalities.sound.reader import FULL_RATE, FULL_SCALE, UnreadableClip, decode
from acclimate.models.formats import Architecture, View, Views

# Clips as a model takes them: int16 (1, samples) rows, and float inputs padded with zeros.

LOWEST_RATE = 4000
SECONDS_IN_BATCH = 8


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
        return tuple(OF_SOUND)

    def vary(self, rows: np.ndarray, family: str) -> np.ndarray:
        clips = self.trimmed(self.to_inputs(rows, torch.device("cpu")))
        clips = OF_SOUND[family](Signals(clips, last_step(self.present(clips)))).padded(0)
        peaks = clips.abs().amax(2, keepdim=True).clamp_min(1 / FULL_SCALE)
        return self.padded(list((clips / peaks * FULL_SCALE).round().numpy()))

    def batch_size(self, device: torch.device) -> int:
        seconds = SECONDS_IN_BATCH * (1 if device.type == "cpu" else 16)
        return max(1, min(2 * seconds, seconds * self.rate // self.span))


# Decoding all the clips of an input, and telling the user which are not used as they are.

IN_MEMORY_BYTES = 400_000_000


def each_clip(items: Items, layout: SoundFormat, failures: Failures) -> Iterator[np.ndarray]:
    """The samples of every clip in turn. One with none has been added to `failures`."""
    long, muffled = {}, {}
    for position, stored in enumerate(items.content):
        try:
            clip = decode(stored, layout.rate, layout.length)
        except UnreadableClip as error:
            failures[position] = str(error)
            yield np.empty(0, np.int16)
            continue
        if clip.seconds * layout.rate > layout.length + 1:
            long[position] = duration(clip.seconds)
        if clip.rate < layout.rate:
            muffled[position] = f"{clip.rate:,} Hz"
        yield clip.samples
    these, kept = f"clips in {items.name}", f"{layout.length / layout.rate:g} s"
    advice = "To classify the rest, cut them into pieces."
    warn_about(items, long, f"{these} are long", f"Using the first {kept} of each. {advice}")
    below = f"{these} are sampled below the model's {layout.rate:,} Hz"
    warn_about(items, muffled, below, "They lack its highest frequencies.")


class ClipStore:
    """Samples end to end: in memory, or beyond a size in a temporary file."""

    def __init__(self) -> None:
        self.file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        self.ends, self.lock = [0], threading.Lock()
        weakref.finalize(self, self.file.close)

    def add(self, samples: np.ndarray) -> None:
        self.ends.append(self.ends[-1] + self.file.write(samples.tobytes()))

    def read(self, position: int) -> np.ndarray:
        start, end = self.ends[position : position + 2]
        with self.lock:
            self.file.seek(start)
            return np.frombuffer(self.file.read(end - start), np.int16)
