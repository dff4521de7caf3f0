"""Rows of (channels, time), padded at the end to one length."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from acclimate.data.pool import blocks
from acclimate.models.formats import InputFormat
from acclimate.models.views import View, Views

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
