"""Families of views for a frozen encoder. Each changes one thing that domains often differ in."""

from collections.abc import Callable

import torch
from torch import Tensor

from acclimate.modalities.images.augment import colour, geometry
from acclimate.modalities.images.augment.draws import apply_where, chance, per_image, uniform

DARKEST = 0.02
"""Black has no finite optical density."""


def _colour(images: Tensor) -> Tensor:
    count = len(images)
    images = colour.brightness(images, uniform(count, 0.5, 1.5))
    images = colour.contrast(images, uniform(count, 0.5, 1.5))
    images = colour.saturation(images, uniform(count, 0.2, 1.8))
    images = colour.hue(images, uniform(count, -0.25, 0.25))
    apply_where(images, chance(count, 0.25), colour.greyscale)
    return images


def _stain(images: Tensor) -> Tensor:
    """Dyes add up in optical density, so another stain or exposure mixes the densities anew."""
    count, channels = images.shape[:2]
    strength = per_image(1.6 ** uniform(count, -1, 1), images)[:, 0]
    mixing = strength * torch.eye(channels) + torch.empty(count, channels, channels).uniform_(
        -0.2, 0.2
    )
    density = torch.einsum("nij,njhw->nihw", mixing, -images.clamp_min(DARKEST).log())
    tint = torch.empty(count, channels, 1, 1).uniform_(-0.1, 0.1)
    return (tint - density).exp().clamp(0, 1)


def _blur(images: Tensor) -> Tensor:
    return colour.blur(images, uniform(len(images), 0.005, 0.02) * images.shape[-1])


def _scale(images: Tensor) -> Tensor:
    count = len(images)
    side, aspect = 2 ** uniform(count, -1, 0.6), (4 / 3) ** uniform(count, -0.5, 0.5)
    width, height = side * aspect, side / aspect
    left, top = torch.rand(count) * (1 - width), torch.rand(count) * (1 - height)
    frames = geometry.crop(left, top, width, height)
    return geometry.warp(images, frames, images.shape[-1], geometry.background(images))


def _rotation(images: Tensor) -> Tensor:
    count = len(images)
    degrees = 90 * torch.randint(1, 4, (count,)) + uniform(count, -15, 15)
    turns = geometry.rotation(degrees) @ geometry.mirror(chance(count, 0.5))
    return geometry.warp(images, turns, images.shape[-1])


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
