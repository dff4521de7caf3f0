"""Images as a model takes them: uint8 (S, S, C) rows, and (N, C, S, S) inputs in [0, 1]."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from acclimate.errors import AcclimateError
from acclimate.modalities.images import decoding
from acclimate.modalities.images.augment.families import FAMILIES
from acclimate.modalities.images.augment.views import make_view, make_views
from acclimate.models.architecture import Architecture
from acclimate.models.formats import SHRINK_MISUSED, InputFormat
from acclimate.models.views import View, Views


class ImageFormat(InputFormat):
    row_type: ClassVar[type[np.generic]] = np.uint8
    attackable: ClassVar[bool] = True

    kind: Literal["images"] = "images"
    size: int
    channels: int
    shrink: int | None = None
    """Images pass through this smaller size on the way, as in Deng et al.'s transfer protocol."""
    whites: decoding.Whites = ()
    aspect: float = Field(1, ge=1 / 256, le=256)
    """The width over the height of what the network takes. Rows and views are always square."""

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """Leave out these defaults, so that a model saved without them keeps its repr and runs."""
        defaults = (("whites", ()), ("aspect", 1))
        return (pair for pair in super().__repr_args__() if pair not in defaults)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size, self.size, self.channels)

    @property
    def network_shape(self) -> tuple[int, ...]:
        """The (H, W, C) that the network takes. Its longer side is `size`."""
        height, width = self.size / max(1, self.aspect), self.size * min(1, self.aspect)
        return (round(height), round(width), self.channels)

    def conform(self, pixels: np.ndarray) -> np.ndarray:
        if self.shrink:
            pixels = decoding.conform(pixels, self.shrink, self.channels)
        return decoding.conform(pixels, self.size, self.channels)

    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        return make_view(inputs, view, views)

    def make_views(self, inputs: Tensor, names: Sequence[View], views: Views) -> list[Tensor]:
        return make_views(inputs, names, views)

    @property
    def view_families(self) -> tuple[str, ...]:
        return tuple(FAMILIES)

    def vary(self, rows: np.ndarray, family: str) -> np.ndarray:
        images = FAMILIES[family](self.to_inputs(rows, torch.device("cpu")))
        return images.mul(255).round().permute(0, 2, 3, 1).byte().numpy()

    def to_inputs(self, rows: np.ndarray, device: torch.device) -> Tensor:
        """Pixels cross to the device as bytes."""
        return super().to_inputs(rows, device).permute(0, 3, 1, 2).contiguous().float().div_(255)

    @property
    def scaling_shape(self) -> tuple[int, ...]:
        return (self.channels, 1, 1)

    def measure_scaling(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return torch.std_mean(inputs, (0, 2, 3), correction=0)

    def normalise(
        self, inputs: Tensor, mean: Tensor, deviation: Tensor, architecture: Architecture
    ) -> Tensor:
        if self.aspect != 1 or (architecture.fixed_size and inputs.shape[-1] != self.size):
            inputs = F.interpolate(inputs, self.network_shape[:2], mode="bilinear")
        inputs = (inputs - mean) / deviation
        if mean.device.type == "mps":
            return inputs
        return inputs.contiguous(memory_format=torch.channels_last)

    def batch_size(self, device: torch.device) -> int:
        """On a CPU, small enough for the activations to stay in the processor's cache."""
        pixels = 500_000 if device.type == "cpu" else 8_000_000
        return int(2 ** np.clip(np.log2(pixels / self.size**2) // 1, 2, 9))

    @property
    def recipe_keys(self) -> dict[str, Any]:
        return {"image_size": self.size}

    def shrunk(self, size: int) -> Self:
        if not 2 <= size <= self.size:
            raise AcclimateError(SHRINK_MISUSED)
        return self.model_copy(update={"shrink": size})
