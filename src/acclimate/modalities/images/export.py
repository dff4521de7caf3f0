"""The exported form of an image model, with the resizing inside."""

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.deep.network import Network
from acclimate.modalities.base import Export
from acclimate.modalities.images.decoding import to_levels
from acclimate.modalities.images.formats import ImageFormat


def _resampling(length: int, size: int) -> Tensor:
    """(size, length) weights of anti-aliased resizing, spelt out since runtimes differ in it."""
    positions = torch.arange(length).float() + 0.5
    scale = (positions[-1] + 0.5) / size
    centres = (torch.arange(size).float() + 0.5) * scale
    weights = (1 - (positions - centres[:, None]).abs() / scale.clamp(min=1)).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)


class _FromPixels(nn.Module):
    """uint8 (N, H, W, C) of any height and width."""

    def __init__(self, model: Network, layout: ImageFormat) -> None:
        super().__init__()
        self.model, self.sizes = model, [size for size in (layout.shrink, layout.size) if size]

    def forward(self, inputs: Tensor) -> Tensor:
        planes = inputs.permute(0, 3, 1, 2).float()
        for size in self.sizes:
            down, across = (_resampling(length, size) for length in planes.shape[2:])
            planes = to_levels(down @ (planes @ across.T))
        return self.model.forward(planes / 255)


def from_pixels(model: Network, layout: ImageFormat, rows: np.ndarray) -> Export:
    # Sizes unlike any other, so that the tracer ties none of them to a constant.
    traced = torch.zeros(2, layout.size + 3, layout.size + 5, layout.channels, dtype=torch.uint8)
    return Export(
        _FromPixels(model, layout),
        {"images": torch.from_numpy(rows)},
        layout.conform(rows).copy(),
        (traced,),
        free_axes={1: "height", 2: "width"},
    )
