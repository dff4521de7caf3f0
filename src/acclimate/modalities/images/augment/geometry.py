"""Geometric operations. Each is an (N, 3, 3) matrix, so any chain of them costs one resampling.

A matrix maps output coordinates to input coordinates; both run from -1 to 1 across the image.
"""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.modalities.images.augment.draws import beside

IDENTITY = np.eye(3, dtype=np.float32)


def _matrices(count: int, entries: dict[tuple[int, int], Tensor]) -> Tensor:
    matrices = np.zeros((count, 3, 3), np.float32) + IDENTITY  # NumPy is quicker on tiny arrays.
    for (row, column), values in entries.items():
        matrices[:, row, column] = values.numpy()
    return torch.from_numpy(matrices)


def rotation(degrees: Tensor) -> Tensor:
    """Anticlockwise about the centre."""
    radians = degrees.deg2rad()
    cos, sin = radians.cos(), radians.sin()
    return _matrices(len(degrees), {(0, 0): cos, (0, 1): -sin, (1, 0): sin, (1, 1): cos})


def shear(x: Tensor, y: Tensor) -> Tensor:
    return _matrices(len(x), {(0, 1): x, (1, 0): y})


def translation(x: Tensor, y: Tensor) -> Tensor:
    """Move the picture right and down by these fractions of its side."""
    return _matrices(len(x), {(0, 2): -2 * x, (1, 2): -2 * y})


def mirror(flipped: Tensor) -> Tensor:
    return _matrices(len(flipped), {(0, 0): 1 - 2 * flipped.float()})


def crop(left: Tensor, top: Tensor, width: Tensor, height: Tensor) -> Tensor:
    """A box in fractions of the side. One larger than the image zooms out."""
    centre_x, centre_y = 2 * left + width - 1, 2 * top + height - 1
    return _matrices(len(left), {(0, 0): width, (1, 1): height, (0, 2): centre_x, (1, 2): centre_y})


@cache
def _pixel_centres(size: int, device: torch.device) -> Tensor:
    axis = (torch.arange(size, device=device) * 2 + 1) / size - 1
    y, x = torch.meshgrid(axis, axis, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)]).flatten(1)


def background(images: Tensor) -> Tensor:
    """The median corner colour, (N, C, 1, 1): what zooming out would most likely reveal."""
    height, width = images.shape[-2:]
    corners = images[..., :: height - 1, :: width - 1].flatten(2)
    return ((corners.sum(2) - corners.amax(2) - corners.amin(2)) / 2)[..., None, None]


def warp(images: Tensor, matrices: Tensor, size: int, fill: Tensor | None = None) -> Tensor:
    """Resample (N, C, H, W) to (N, C, size, size). Without `fill`, edge pixels repeat."""
    # One matrix product for the whole batch is several times faster than affine_grid.
    grid = beside(matrices[:, :2].reshape(-1, 3), images) @ _pixel_centres(size, images.device)
    grid = grid.view(-1, 2, size, size).permute(0, 2, 3, 1)
    if fill is None:
        # Clamping stands in for border padding, which MPS lacks.
        edge = 1 - 1 / images.shape[-1]
        return F.grid_sample(images, grid.clamp_(-edge, edge), align_corners=False)
    return F.grid_sample(images - fill, grid, align_corners=False).add_(fill).clamp_(0, 1)


def cutout(images: Tensor, left: Tensor, top: Tensor, side: Tensor) -> Tensor:
    """Paint a grey square on each image, in place. Positions are in pixels."""
    axis = torch.arange(images.shape[-1])

    def covered(start: Tensor) -> Tensor:
        return beside(((axis >= start[:, None]) & (axis < (start + side)[:, None])).float(), images)

    square = covered(top)[:, None, :, None] * covered(left)[:, None, None, :]
    return images.lerp_(images.new_full((), 0.5), square)
