"""Changes of stroke and colour for plain grey marks, such as digits and letters."""

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.modalities.images.augment import colour, geometry
from acclimate.modalities.images.augment.draws import (
    apply_where,
    beside,
    chance,
    per_image,
    uniform,
)


def _colour_field(images: Tensor) -> Tensor:
    """A random colour for each image, with blotches at two scales of random strength."""
    count, channels, side, _ = images.shape
    field = beside(torch.rand(count, channels, 1, 1), images)
    for cells in (3, max(4, side // 3)):
        blotches = torch.randn(count, 1, cells, cells) + 0.4 * torch.randn(
            count, channels, cells, cells
        )
        blotches *= 0.25 * torch.rand(count, 1, 1, 1) ** 2
        field = field + F.interpolate(beside(blotches, images), (side, side), mode="bilinear")
    return field.clamp_(0, 1)


def _repaint(images: Tensor) -> Tensor:
    """Paint light and dark in contrasting random textures, so that only shape is left."""
    dark = _colour_field(images)
    light = torch.lerp(
        1 - dark, _colour_field(images), per_image(uniform(len(images), 0, 0.5), images)
    )
    return torch.lerp(dark, light, images)


def _scratch(images: Tensor) -> Tensor:
    """Draw one short stray stroke, in the opposite of the background's colour."""
    count, side = len(images), images.shape[-1]
    axis = (torch.arange(side, device=images.device) + 0.5) / side - 0.5

    def draw(low: float, high: float) -> Tensor:
        return per_image(uniform(count, low, high), images)

    angle, x, y = draw(0, torch.pi), axis - draw(-0.2, 0.2), axis[:, None] - draw(-0.25, 0.25)
    along = (x * angle.cos() + y * angle.sin()).abs_()
    across = (y * angle.cos() - x * angle.sin()).abs_()
    inside = torch.minimum(draw(0.08, 0.22) - along, draw(0.03, 0.06) - across)
    return torch.lerp(images, 1 - geometry.background(images), inside.mul_(side).clamp_(0, 1))


def _levels(images: Tensor, reach: float) -> Tensor:
    """Move the black and white points inwards, which thins, thickens and sharpens strokes."""
    black = uniform(len(images), 0, reach)
    width = (1 - black) * uniform(len(images), 1 - 1.5 * reach, 1)
    return (images - per_image(black, images)).div_(per_image(width, images)).clamp_(0, 1)


def restyle(images: Tensor, levels: float, scratch: float, recolour: bool) -> Tensor:
    """Changes that suit plain grey marks. They would wipe out faint marks in a colour picture."""
    if not (levels or recolour or scratch):
        return images

    def change(grey: Tensor) -> Tensor:
        grey = _levels(grey, levels)
        apply_where(grey, chance(len(grey), scratch), _scratch)
        apply_where(grey, chance(len(grey), 0.85 if recolour else 0), _repaint)
        return grey

    if images.shape[1] == 1:
        images = change(images)
    else:
        is_grey = (images[:, :2] - images[:, 1:]).abs_().mean((1, 2, 3)) < 0.002
        if images.device.type == "cpu":
            apply_where(images, is_grey, change)
        else:  # Picking the grey images out would make the host wait for the device.
            images = torch.where(is_grey.view(-1, 1, 1, 1), change(images), images)
    apply_where(images, chance(len(images), 0.5 if recolour else 0), colour.invert)
    return images
