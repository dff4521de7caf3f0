"""RandAugment with FixMatch's operations and ranges: a uniform magnitude for each draw."""

from collections.abc import Callable

import torch
from torch import Tensor

from acclimate.modalities.images.augment import colour, geometry
from acclimate.modalities.images.augment.draws import apply_where

OPERATIONS_PER_IMAGE = 2


def _enhancement(magnitude: Tensor) -> Tensor:
    return 0.05 + 0.9 * magnitude


COLOUR_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "auto_contrast": lambda images, _: colour.auto_contrast(images),
    "equalise": lambda images, _: colour.equalise(images),
    "brightness": lambda images, m: colour.brightness(images, _enhancement(m)),
    "colour": lambda images, m: colour.saturation(images, _enhancement(m)),
    "contrast": lambda images, m: colour.contrast(images, _enhancement(m)),
    "sharpness": lambda images, m: colour.sharpness(images, _enhancement(m)),
    "posterise": lambda images, m: colour.posterise(images, (4 + 5 * m).floor()),
    "solarise": colour.solarise,
}
GEOMETRIC_LIMITS = {
    "rotate": 30, "shear_x": 0.3, "shear_y": 0.3, "translate_x": 0.3, "translate_y": 0.3
}  # fmt: skip
OPERATIONS = (*COLOUR_OPERATIONS, *GEOMETRIC_LIMITS, "identity")
_GEOMETRIC_NUMBERS = torch.tensor([*map(OPERATIONS.index, GEOMETRIC_LIMITS)]).view(-1, 1, 1)
_GEOMETRIC_LIMITS = torch.tensor([*GEOMETRIC_LIMITS.values()]).view(-1, 1, 1)


def rand_augment(
    images: Tensor,
    framing: Tensor,
    reach: float,
    tones: float,
    after_warp: Callable[[Tensor], Tensor],
) -> Tensor:
    """Apply two random operations to each image, and its (3, 3) `framing` matrix.

    Geometric draws are folded into `framing`, so they come before the colour ones and the
    image is resampled once. `reach` scales their ranges, and `tones` is the chance that a colour
    draw is carried out.
    """
    choices = torch.randint(len(OPERATIONS), (OPERATIONS_PER_IMAGE, len(images)))
    magnitudes = torch.rand(choices.shape)

    amounts = (choices == _GEOMETRIC_NUMBERS) * (2 * magnitudes - 1) * _GEOMETRIC_LIMITS * reach
    degrees, shear_x, shear_y, move_x, move_y = amounts.sum(1)
    matrices = (
        framing
        @ geometry.rotation(degrees)
        @ geometry.shear(shear_x, shear_y)
        @ geometry.translation(move_x, move_y)
    )
    images = geometry.warp(images, matrices, images.shape[-1], geometry.background(images))
    images = after_warp(images)
    choices = choices.where(torch.rand(choices.shape) < tones, -1)
    for choice, magnitude in zip(choices, magnitudes, strict=True):
        drawn = choice == torch.arange(len(COLOUR_OPERATIONS))[:, None]
        for chosen, operation in zip(drawn, COLOUR_OPERATIONS.values(), strict=True):
            apply_where(images, chosen, operation, magnitude)
    return images
