"""RandAugment with FixMatch's operations and ranges: a uniform magnitude for each draw."""

from collections.abc import Callable

import torch
from torch import Tensor

from acclimate.augment import colour, geometry
from acclimate.augment.draws import apply_where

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
OPERATIONS = (
    *COLOUR_OPERATIONS, "rotate", "shear_x", "shear_y", "translate_x", "translate_y", "identity"
)  # fmt: skip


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

    def signed(name: str, limit: float) -> Tensor:
        return ((choices == OPERATIONS.index(name)) * (2 * magnitudes - 1) * limit * reach).sum(0)

    matrices = (
        framing
        @ geometry.rotation(signed("rotate", 30))
        @ geometry.shear(signed("shear_x", 0.3), signed("shear_y", 0.3))
        @ geometry.translation(signed("translate_x", 0.3), signed("translate_y", 0.3))
    )
    images = geometry.warp(images, matrices, images.shape[-1], geometry.background(images))
    images = after_warp(images)
    choices = choices.where(torch.rand(choices.shape) < tones, -1)
    for choice, magnitude in zip(choices, magnitudes, strict=True):
        for number, operation in enumerate(COLOUR_OPERATIONS.values()):
            apply_where(images, choice == number, operation, magnitude)
    return images
