"""Series as a model takes them: float32 (channels, time), with NaN for gaps and padding."""

from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from acclimate.modalities.series.gaps import fill_gaps
from acclimate.modalities.series.reading import MOST_CHANNELS
from acclimate.modalities.signals.families import OF_SERIES, OF_VECTORS
from acclimate.modalities.signals.formats import SignalFormat, up_to
from acclimate.modalities.signals.network import SMALL_CNN
from acclimate.modalities.signals.views import Signals
from acclimate.models.architecture import Architecture
from acclimate.models.views import View, Views

VALUES_IN_BATCH = 200_000
FARTHEST = 1e6
"""In deviations. Squares of larger values, such as a logger's error code, would overflow."""


class SeriesFormat(SignalFormat):
    padding: ClassVar[float] = np.nan

    kind: Literal["series"] = "series"
    channels: int = Field(ge=1, le=MOST_CHANNELS)
    names: tuple[str, ...] = ()
    """Of the channels, if they came from a table."""
    interval: PositiveFloat | None = None
    """Between steps, in the units of the source's time column."""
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
        if self.vectors:  # Scaling the axes apart would bend the vectors.
            variance = variance.view(-1, 3).mean(1).repeat_interleave(3)
        return variance.sqrt().float(), mean[:, 0].float()

    def normalise(
        self, inputs: Tensor, mean: Tensor, deviation: Tensor, architecture: Architecture
    ) -> Tensor:
        """(N, channels + 1, T), the last channel being 0 on padding and 1 elsewhere."""
        values, lengths = fill_gaps(self.trimmed(inputs), mean)
        if architecture.name == SMALL_CNN:  # Fixed features need the true origin, for directions.
            values = values - mean
        values = (values / deviation).clamp(-FARTHEST, FARTHEST)
        return torch.cat([values, up_to(lengths, values.shape[2])], 1)

    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        if view == "plain":
            return inputs
        usual = inputs.nanmean((0, 2)).nan_to_num()[:, None]
        signals = Signals(*fill_gaps(inputs, usual)).viewed(view, views, self.span)
        values = signals.values
        if view != "weak":
            each_channel = values[..., :1]
            drift = torch.randn_like(each_channel) * each_channel.std(0, correction=0)
            values = values + drift * (views.levels or 0)
            if self.vectors:
                values = Signals(values, signals.lengths).turned(views.jitter / 2).values
            if views.flip:
                values = values * torch.randn_like(each_channel).sign()
        return Signals(values, signals.lengths).padded(self.padding)

    @property
    def view_families(self) -> tuple[str, ...]:
        return tuple(OF_VECTORS if self.vectors else OF_SERIES)

    def vary(self, rows: np.ndarray, family: str) -> np.ndarray:
        inputs = self.trimmed(torch.from_numpy(rows))
        signals = Signals(*fill_gaps(inputs, inputs.nanmean((0, 2)).nan_to_num()[:, None]))
        return self.padded(list(OF_VECTORS[family](signals).padded(self.padding).numpy()))

    def batch_size(self, device: torch.device) -> int:
        size = int(np.clip(VALUES_IN_BATCH // (self.channels * self.length), 1, 32))
        return size if device.type == "cpu" else 16 * size
