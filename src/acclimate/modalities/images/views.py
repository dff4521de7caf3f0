"""Random views of images: those that methods train on, and the families for a frozen encoder."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from acclimate.modalities.images import augment
from acclimate.modalities.images.augment import apply_where, chance, per_image, uniform
from acclimate.models.formats import View, Views, stacked_views

# The views that methods ask for by name.

LOCAL_SIDE, SMALLEST_LOCAL_SIDE = 96 / 224, 16
"""Of SwAV's small crops: as a share of the image's side, and in pixels."""
LARGE_SIDE = 64
"""Around here images stop being thumbnails: they can take blur, and copying them is costly."""


def make_view(inputs: Tensor, view: View, views: Views) -> Tensor:
    """Return one random view of each of (N, C, S, S) images in [0, 1]."""
    if view == "plain":
        return inputs
    if view == "weak":
        fill = augment.background(inputs)
        return augment.warp(inputs, _flip_and_shift(len(inputs), views), inputs.shape[-1], fill)
    if view == "strong":
        return _strong(inputs, views)
    return _contrastive(inputs, views, local=view == "local")


@torch.inference_mode()  # Views are many small operations, and this makes each one cheaper.
def make_views(inputs: Tensor, names: Sequence[View], views: Views) -> list[Tensor]:
    """Repeats of a view are made together, unless copying the inputs costs more than that saves."""
    if inputs.is_cpu and inputs.shape[-1] > LARGE_SIDE:
        return [make_view(inputs, name, views) for name in names]
    return stacked_views(make_view, inputs, names, views)


def _flip(count: int, views: Views) -> Tensor:
    return augment.mirror(chance(count, 0.5 if views.flip else 0))


def _flip_and_shift(count: int, views: Views) -> Tensor:
    x, y = (uniform(2 * count, -1, 1) * (views.shift or 0)).chunk(2)
    return augment.translation(x, y) @ _flip(count, views)


def _stretch(count: int, zoom: float) -> Tensor:
    """Zoom out by up to `zoom` or in by less, since that crops, change the aspect, and tilt."""
    scale, aspect = zoom ** uniform(count, -0.7, 1), zoom ** uniform(count, -0.4, 0.4)
    degrees, slant = uniform(count, -30, 30), uniform(count, -0.6, 0.6)
    if zoom == 1:  # After the draws, so that later draws do not depend on the zoom.
        return torch.eye(3)
    width, height = scale * aspect, scale / aspect
    tilt = min(zoom - 1, 0.5)
    return (
        augment.crop((1 - width) / 2, (1 - height) / 2, width, height)
        @ augment.rotation(degrees * tilt)
        @ augment.shear(slant * tilt, torch.zeros(count))
    )


def _strong(images: Tensor, views: Views) -> Tensor:
    """Return FixMatch's strong view: RandAugment, then Cutout."""
    count, side = len(images), images.shape[-1]
    framing = _stretch(count, views.zoom or 1) @ _flip_and_shift(count, views)
    images = augment.rand_augment(images, framing, views)
    square = uniform(count, 0, (views.cutout or 0) * side).round()
    left, top = (torch.rand(2, count) * side - square / 2).round()
    return augment.cutout(images, left, top, square)


def _contrastive(images: Tensor, views: Views, local: bool) -> Tensor:
    """Return SimCLR's view: a crop, colour jitter, greyscale and blur. A `local` one is small."""
    count, side = len(images), images.shape[-1]
    smallest = views.crop_area or 0.14
    # At the default these are SwAV's ranges: 0.05 to 0.14 of the area, and 0.14 to 1.
    area = uniform(count, smallest / 2.8, smallest) if local else uniform(count, smallest, 1)
    aspect = (4 / 3) ** uniform(count, -1, 1)
    width, height = (area * aspect).sqrt().clamp_max(1), (area / aspect).sqrt().clamp_max(1)
    matrices, fill = augment.random_crop(width, height) @ _flip(count, views), None
    if views.zoom and views.zoom > 1:
        matrices, fill = matrices @ _stretch(count, views.zoom), augment.background(images)
    size = min(side, max(SMALLEST_LOCAL_SIDE, round(side * LOCAL_SIDE))) if local else side
    images = augment.restyle(augment.warp(images, matrices, size, fill), views)

    jitter = chance(count, 0.8) * (2 * torch.rand(4, count) - 1) * views.jitter
    images = augment.brightness(images, 1 + 0.8 * jitter[0])
    images = augment.contrast(images, 1 + 0.8 * jitter[1])
    if images.shape[1] == 3:
        images = augment.hue(augment.saturation(images, 1 + 0.8 * jitter[2]), 0.2 * jitter[3])
        apply_where(images, chance(count, 0.2), augment.greyscale)
    if side >= LARGE_SIDE:
        apply_where(images, chance(count, 0.5), augment.blur, uniform(count, 0.1, 2) * side / 224)
    return images


# Families of views for a frozen encoder. Each changes one thing that domains often differ in.

DARKEST = 0.02
"""Black has no finite optical density."""


def _colour(images: Tensor) -> Tensor:
    count = len(images)
    images = augment.brightness(images, uniform(count, 0.5, 1.5))
    images = augment.contrast(images, uniform(count, 0.5, 1.5))
    images = augment.saturation(images, uniform(count, 0.2, 1.8))
    images = augment.hue(images, uniform(count, -0.25, 0.25))
    apply_where(images, chance(count, 0.25), augment.greyscale)
    return images


def _stain(images: Tensor) -> Tensor:
    """Dyes add up in optical density, so another stain or exposure mixes the densities anew."""
    count, channels = images.shape[:2]
    strength = per_image(1.6 ** uniform(count, -1, 1), images)[:, 0]
    leaks = torch.empty(count, channels, channels).uniform_(-0.2, 0.2)
    mixing = strength * torch.eye(channels) + leaks
    density = torch.einsum("nij,njhw->nihw", mixing, -images.clamp_min(DARKEST).log())
    tint = torch.empty(count, channels, 1, 1).uniform_(-0.1, 0.1)
    return (tint - density).exp().clamp(0, 1)


def _blur(images: Tensor) -> Tensor:
    return augment.blur(images, uniform(len(images), 0.005, 0.02) * images.shape[-1])


def _scale(images: Tensor) -> Tensor:
    count = len(images)
    side, aspect = 2 ** uniform(count, -1, 0.6), (4 / 3) ** uniform(count, -0.5, 0.5)
    frames = augment.random_crop(side * aspect, side / aspect)
    return augment.warp(images, frames, images.shape[-1], augment.background(images))


def _rotation(images: Tensor) -> Tensor:
    count = len(images)
    degrees = 90 * torch.randint(1, 4, (count,)) + uniform(count, -15, 15)
    turns = augment.rotation(degrees) @ augment.mirror(chance(count, 0.5))
    return augment.warp(images, turns, images.shape[-1])


def _noise(images: Tensor) -> Tensor:
    level = per_image(uniform(len(images), 0.03, 0.15), images)
    return (images + level * torch.randn_like(images)).clamp(0, 1)


FAMILIES: dict[str, Callable[[Tensor], Tensor]] = {
    "colour": _colour,
    "stain": _stain,
    "blur": _blur,
    "scale": _scale,
    "rotation": _rotation,
    "noise": _noise,
}
"""Each takes (N, C, S, S) levels in [0, 1] on the CPU, and may overwrite them."""
