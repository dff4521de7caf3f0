"""Colour operations on (N, C, H, W) floats in [0, 1], C being 1 or 3, with (N,) parameters.

Each has torchvision's definition, and may overwrite its input: fresh memory costs more than the
arithmetic does.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.modalities.images.augment.draws import beside, per_image

BLUR_RADIUS_PER_SIDE = 0.05


def luminance(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    grey: Tensor = (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)
    return grey


def greyscale(images: Tensor) -> Tensor:
    return luminance(images).expand_as(images)


def _blend(base: Tensor, images: Tensor, factor: Tensor) -> Tensor:
    weight = per_image(factor, images)
    return images.mul_(weight).add_(base.mul_(1 - weight)).clamp_(0, 1)


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return images.mul_(per_image(factor, images)).clamp_(0, 1)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    return _blend(luminance(images).mean((1, 2, 3), keepdim=True), images, factor)


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    return images if images.shape[1] == 1 else _blend(luminance(images), images, factor)


def hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate the HSV hue, without the branches of a round trip through HSV."""
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    value = torch.maximum(red, green).clamp_min_(blue)
    spare = torch.minimum(red, green).clamp_max_(blue)
    chroma = value - spare
    # Sixths of a turn from red, either way round: the falls of red and rises of the other two
    # along the hexagon add up to it. Green against blue gives the direction.
    low = torch.sub(value, chroma, out=spare)
    sixths = (green + blue).sub_(low, alpha=2).add_(value).sub_(red)
    sixths.div_(torch.clamp_min(chroma, 1e-12, out=spare))
    angle = sixths.copysign_(green.sub_(blue)).div_(6).add_(per_image(turns, images))
    for place, plane in enumerate((red, green, blue)):
        away = torch.sub(angle, place / 3, out=spare)
        fade = away.sub_(torch.round(away, out=plane)).abs_().mul_(6).sub_(1).clamp_(0, 1)
        torch.addcmul(value, fade, chroma, value=-1, out=plane)
    return images


def sharpness(images: Tensor, factor: Tensor) -> Tensor:
    rows = images[..., :-2, :] + images[..., 1:-1, :] + images[..., 2:, :]
    box = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
    smooth = images.clone()
    smooth[..., 1:-1, 1:-1] = box.add_(images[..., 1:-1, 1:-1], alpha=4).div_(13)
    return _blend(smooth, images, factor)


def invert(images: Tensor) -> Tensor:
    return 1 - images


def solarise(images: Tensor, threshold: Tensor) -> Tensor:
    # Comparing into floats keeps to vectorised kernels; torch.where does not.
    above = torch.ge(images, per_image(threshold, images), out=torch.empty_like(images))
    return images.sub_(above).abs_()


def posterise(images: Tensor, bits: Tensor) -> Tensor:
    step = per_image(2 ** (8 - bits.float()), images)
    return (images * 255).round_().div_(step).floor_().mul_(step / 255)


def auto_contrast(images: Tensor) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    varies = high > low
    return (images - low * varies).div_(torch.where(varies, high - low, 1))


def equalise(images: Tensor) -> Tensor:
    levels = (images * 255).round_().long().flatten(2)
    counts = images.new_zeros(*levels.shape[:2], 256)
    counts.scatter_add_(2, levels, images.new_ones(()).expand(levels.shape))
    brightest = counts.gather(2, levels.amax(2, keepdim=True))
    step = ((levels.shape[2] - brightest) / 255).floor_()
    darker = counts.cumsum(2).sub_(counts)
    table = darker.add_((step / 2).floor_()).div_(step.clamp_min(1)).floor_().clamp_(0, 255)
    table = torch.where(step > 0, table, torch.arange(256, device=images.device))
    return table.div_(255).gather(2, levels).view(images.shape)


def blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Gaussian, with SimCLR's kernel of a tenth of the side."""
    side = images.shape[-1]
    radius = min(6, max(1, round(side * BLUR_RADIUS_PER_SIDE)))  # 3 sigma at the widest draw
    offsets = torch.arange(-radius, radius + 1)
    taps = (-0.5 * (offsets[:, None] / sigma) ** 2).softmax(0)
    taps = beside(F.threshold(taps, 1e-7, 0), images)  # Subnormal numbers are slow on a CPU.
    images = F.pad(images, [radius] * 4, mode="reflect")
    # Adding shifted copies beats a convolution that has a group for every image.
    for axis in (2, 3):
        shifted = images.unfold(axis, len(taps), 1).unbind(-1)
        images = shifted[0] * per_image(taps[0], images)
        for copy, tap in zip(shifted[1:], taps[1:], strict=True):
            images.addcmul_(copy, per_image(tap, images))
    return images.clamp_(0, 1)
