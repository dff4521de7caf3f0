"""Augmentation of a whole batch of images at once, with separate random draws for each image.

The operations come first. From them are built the views that methods train on (`make_view`), and
the families of views for a frozen encoder (`FAMILIES`).

Images are (N, C, H, W) floats in [0, 1], C being 1 or 3, and parameters are (N,). The libraries
either draw once for the batch or work on one image at a time, which is many times slower.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.models.formats import View, Views

# Per-image random parameters.
#
# They are drawn on the CPU: choosing which images an operation applies to then never makes the
# host wait for an accelerator.


def uniform(count: int, low: float, high: float) -> Tensor:
    return torch.empty(count).uniform_(low, high)


def chance(count: int, probability: float) -> Tensor:
    return torch.rand(count) < probability


def beside(values: Tensor, images: Tensor) -> Tensor:
    """Move values to the images' device."""
    # CUDA stages ordinary memory before it returns. MPS may read it after it has been freed.
    return values.to(images.device, non_blocking=images.device.type == "cuda")


def per_image(values: Tensor, images: Tensor) -> Tensor:
    """Turn (N,) values into (N, 1, 1, 1) on the images' device."""
    return beside(values, images).view(-1, 1, 1, 1)


def apply_where(
    images: Tensor, chosen: Tensor, operation: Callable[..., Tensor], *parameters: Tensor
) -> None:
    """Replace the chosen images by `operation(images, *parameters)`, in place."""
    (index,) = chosen.numpy().nonzero()  # NumPy is quicker on tiny arrays.
    if len(index):
        on_device = beside(torch.from_numpy(index), images)
        theirs = (torch.from_numpy(values.numpy()[index]) for values in parameters)
        images.index_copy_(0, on_device, operation(images.index_select(0, on_device), *theirs))


# Colour operations.
#
# Each has torchvision's definition, and may overwrite its input: fresh memory costs more than the
# arithmetic does.


BLUR_RADIUS_PER_SIDE = 0.05


def luminance(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    return (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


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
    """Apply a Gaussian blur, with SimCLR's kernel of a tenth of the side."""
    radius = min(6, max(1, round(images.shape[-1] * BLUR_RADIUS_PER_SIDE)))  # 3 sigma at most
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


# Geometric operations. Each is an (N, 3, 3) matrix, so any chain of them costs one resampling.
#
# A matrix maps output coordinates to input coordinates; both run from -1 to 1 across the image.

IDENTITY = np.eye(3, dtype=np.float32)


def _matrices(count: int, entries: dict[tuple[int, int], Tensor]) -> Tensor:
    matrices = np.zeros((count, 3, 3), np.float32) + IDENTITY  # NumPy is quicker on tiny arrays.
    for (row, column), values in entries.items():
        matrices[:, row, column] = values.numpy()
    return torch.from_numpy(matrices)


def rotation(degrees: Tensor) -> Tensor:
    """Return matrices that turn the image anticlockwise about its centre."""
    radians = degrees.deg2rad()
    cos, sin = radians.cos(), radians.sin()
    return _matrices(len(degrees), {(0, 0): cos, (0, 1): -sin, (1, 0): sin, (1, 1): cos})


def shear(x: Tensor, y: Tensor) -> Tensor:
    return _matrices(len(x), {(0, 1): x, (1, 0): y})


def translation(x: Tensor, y: Tensor) -> Tensor:
    """Move the image right and down by these fractions of its side."""
    return _matrices(len(x), {(0, 2): -2 * x, (1, 2): -2 * y})


def mirror(flipped: Tensor) -> Tensor:
    return _matrices(len(flipped), {(0, 0): 1 - 2 * flipped.float()})


def crop(left: Tensor, top: Tensor, width: Tensor, height: Tensor) -> Tensor:
    """Return matrices that show a box, in fractions of the side. One over 1 zooms out."""
    centre_x, centre_y = 2 * left + width - 1, 2 * top + height - 1
    return _matrices(len(left), {(0, 0): width, (1, 1): height, (0, 2): centre_x, (1, 2): centre_y})


def random_crop(width: Tensor, height: Tensor) -> Tensor:
    """Return matrices that show a box of that size, anywhere in the image."""
    left, top = torch.rand(len(width)) * (1 - width), torch.rand(len(width)) * (1 - height)
    return crop(left, top, width, height)


@cache
def _pixel_centres(size: int, device: torch.device) -> Tensor:
    axis = (torch.arange(size, device=device) * 2 + 1) / size - 1
    y, x = torch.meshgrid(axis, axis, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)]).flatten(1)


def background(images: Tensor) -> Tensor:
    """Return the (N, C, 1, 1) median corner colour, which zooming out most likely reveals."""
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


# Changes of stroke and colour for plain grey marks, such as digits and letters.


def _colour_field(images: Tensor) -> Tensor:
    """Return a random colour for each image, with blotches at two scales of random strength."""
    count, channels, side, _ = images.shape
    field = beside(torch.rand(count, channels, 1, 1), images)
    for cells in (3, max(4, side // 3)):
        shades = torch.randn(count, 1, cells, cells)
        blotches = shades + 0.4 * torch.randn(count, channels, cells, cells)
        blotches *= 0.25 * torch.rand(count, 1, 1, 1) ** 2
        field = field + F.interpolate(beside(blotches, images), (side, side), mode="bilinear")
    return field.clamp_(0, 1)


def _repaint(images: Tensor) -> Tensor:
    """Paint light and dark in contrasting random textures, so that only shape is left."""
    dark, other = _colour_field(images), _colour_field(images)
    light = torch.lerp(1 - dark, other, per_image(uniform(len(images), 0, 0.5), images))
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
    return torch.lerp(images, 1 - background(images), inside.mul_(side).clamp_(0, 1))


def _levels(images: Tensor, reach: float) -> Tensor:
    """Move the black and white points inwards, which thins, thickens and sharpens strokes."""
    black = uniform(len(images), 0, reach)
    width = (1 - black) * uniform(len(images), 1 - 1.5 * reach, 1)
    return (images - per_image(black, images)).div_(per_image(width, images)).clamp_(0, 1)


def restyle(images: Tensor, views: Views) -> Tensor:
    """Change the strokes and colours of grey images only, as it would erase faint details."""
    levels, scratch, recolour = views.levels or 0, views.scratch or 0, views.recolour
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
    apply_where(images, chance(len(images), 0.5 if recolour else 0), invert)
    return images


# RandAugment with FixMatch's operations and ranges: a uniform magnitude for each draw.

OPERATIONS_PER_IMAGE = 2


def _enhancement(magnitude: Tensor) -> Tensor:
    return 0.05 + 0.9 * magnitude


COLOUR_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "auto_contrast": lambda images, _: auto_contrast(images),
    "equalise": lambda images, _: equalise(images),
    "brightness": lambda images, m: brightness(images, _enhancement(m)),
    "colour": lambda images, m: saturation(images, _enhancement(m)),
    "contrast": lambda images, m: contrast(images, _enhancement(m)),
    "sharpness": lambda images, m: sharpness(images, _enhancement(m)),
    "posterise": lambda images, m: posterise(images, (4 + 5 * m).floor()),
    "solarise": solarise,
}
GEOMETRIC_LIMITS = {
    "rotate": 30, "shear_x": 0.3, "shear_y": 0.3, "translate_x": 0.3, "translate_y": 0.3
}  # fmt: skip
OPERATIONS = (*COLOUR_OPERATIONS, *GEOMETRIC_LIMITS, "identity")
_GEOMETRIC_NUMBERS = torch.tensor([*map(OPERATIONS.index, GEOMETRIC_LIMITS)]).view(-1, 1, 1)
_GEOMETRIC_LIMITS = torch.tensor([*GEOMETRIC_LIMITS.values()]).view(-1, 1, 1)


def rand_augment(images: Tensor, framing: Tensor, views: Views) -> Tensor:
    """Apply two random operations to each image, and its (3, 3) `framing` matrix.

    Geometric draws are folded into `framing`, so they come before the colour ones and the
    image is resampled once. `views.magnitude` scales their ranges, and `views.tones` is the chance
    that a colour draw is carried out.
    """
    reach, tones = (1 if value is None else value for value in (views.magnitude, views.tones))
    choices = torch.randint(len(OPERATIONS), (OPERATIONS_PER_IMAGE, len(images)))
    magnitudes = torch.rand(choices.shape)

    amounts = (choices == _GEOMETRIC_NUMBERS) * (2 * magnitudes - 1) * _GEOMETRIC_LIMITS * reach
    degrees, shear_x, shear_y, move_x, move_y = amounts.sum(1)
    matrices = framing @ rotation(degrees) @ shear(shear_x, shear_y) @ translation(move_x, move_y)
    images = restyle(warp(images, matrices, images.shape[-1], background(images)), views)
    choices = choices.where(torch.rand(choices.shape) < tones, -1)
    for choice, magnitude in zip(choices, magnitudes, strict=True):
        drawn = choice == torch.arange(len(COLOUR_OPERATIONS))[:, None]
        for chosen, operation in zip(drawn, COLOUR_OPERATIONS.values(), strict=True):
            apply_where(images, chosen, operation, magnitude)
    return images


# The views that methods ask for by name.

LOCAL_SIDE, SMALLEST_LOCAL_SIDE = 96 / 224, 16
"""The side of SwAV's small crops, as a share of the image's side, and its minimum in pixels."""
LARGE_SIDE = 64
"""From about this side in pixels, images are large enough to blur, and costly to copy."""


def make_view(inputs: Tensor, view: View, views: Views) -> Tensor:
    """Return one random view of each of (N, C, S, S) images in [0, 1]."""
    if view == "plain":
        return inputs
    if view == "weak":
        fill = background(inputs)
        return warp(inputs, _flip_and_shift(len(inputs), views), inputs.shape[-1], fill)
    if view == "strong":
        return _strong(inputs, views)
    return _contrastive(inputs, views, local=view == "local")


def _flip(count: int, views: Views) -> Tensor:
    return mirror(chance(count, 0.5 if views.flip else 0))


def _flip_and_shift(count: int, views: Views) -> Tensor:
    x, y = (uniform(2 * count, -1, 1) * (views.shift or 0)).chunk(2)
    return translation(x, y) @ _flip(count, views)


def _stretch(count: int, zoom: float) -> Tensor:
    """Return matrices that zoom, change the aspect ratio and tilt.

    They zoom out by up to `zoom`. They zoom in by less, because that cuts off part of the image.
    """
    scale, aspect = zoom ** uniform(count, -0.7, 1), zoom ** uniform(count, -0.4, 0.4)
    degrees, slant = uniform(count, -30, 30), uniform(count, -0.6, 0.6)
    if zoom == 1:  # After the draws, so that later draws do not depend on the zoom.
        return torch.eye(3)
    width, height = scale * aspect, scale / aspect
    tilt = min(zoom - 1, 0.5)
    return (
        crop((1 - width) / 2, (1 - height) / 2, width, height)
        @ rotation(degrees * tilt)
        @ shear(slant * tilt, torch.zeros(count))
    )


def _strong(images: Tensor, views: Views) -> Tensor:
    """Return FixMatch's strong view: RandAugment, then Cutout."""
    count, side = len(images), images.shape[-1]
    framing = _stretch(count, views.zoom or 1) @ _flip_and_shift(count, views)
    images = rand_augment(images, framing, views)
    square = uniform(count, 0, (views.cutout or 0) * side).round()
    left, top = (torch.rand(2, count) * side - square / 2).round()
    return cutout(images, left, top, square)


def _contrastive(images: Tensor, views: Views, local: bool) -> Tensor:
    """Return SimCLR's view: a crop, colour jitter, greyscale and blur. A `local` one is small."""
    count, side = len(images), images.shape[-1]
    smallest = views.crop_area or 0.14
    # At the default these are SwAV's ranges: 0.05 to 0.14 of the area, and 0.14 to 1.
    area = uniform(count, smallest / 2.8, smallest) if local else uniform(count, smallest, 1)
    aspect = (4 / 3) ** uniform(count, -1, 1)
    width, height = (area * aspect).sqrt().clamp_max(1), (area / aspect).sqrt().clamp_max(1)
    matrices, fill = random_crop(width, height) @ _flip(count, views), None
    if views.zoom and views.zoom > 1:
        matrices, fill = matrices @ _stretch(count, views.zoom), background(images)
    size = min(side, max(SMALLEST_LOCAL_SIDE, round(side * LOCAL_SIDE))) if local else side
    images = restyle(warp(images, matrices, size, fill), views)

    jitter = chance(count, 0.8) * (2 * torch.rand(4, count) - 1) * views.jitter
    images = brightness(images, 1 + 0.8 * jitter[0])
    images = contrast(images, 1 + 0.8 * jitter[1])
    if images.shape[1] == 3:
        images = hue(saturation(images, 1 + 0.8 * jitter[2]), 0.2 * jitter[3])
        apply_where(images, chance(count, 0.2), greyscale)
    if side >= LARGE_SIDE:
        apply_where(images, chance(count, 0.5), blur, uniform(count, 0.1, 2) * side / 224)
    return images


# Families of views for a frozen encoder. Each changes one thing that domains often differ in.

DARKEST = 0.02
"""The lowest level that `_stain` uses, since black has no finite optical density."""


def _colour(images: Tensor) -> Tensor:
    count = len(images)
    images = brightness(images, uniform(count, 0.5, 1.5))
    images = contrast(images, uniform(count, 0.5, 1.5))
    images = saturation(images, uniform(count, 0.2, 1.8))
    images = hue(images, uniform(count, -0.25, 0.25))
    apply_where(images, chance(count, 0.25), greyscale)
    return images


def _stain(images: Tensor) -> Tensor:
    """Imitate another stain or exposure, by mixing optical densities, in which dyes add up."""
    count, channels = images.shape[:2]
    strength = per_image(1.6 ** uniform(count, -1, 1), images)[:, 0]
    leaks = torch.empty(count, channels, channels).uniform_(-0.2, 0.2)
    mixing = strength * torch.eye(channels) + leaks
    density = torch.einsum("nij,njhw->nihw", mixing, -images.clamp_min(DARKEST).log())
    tint = torch.empty(count, channels, 1, 1).uniform_(-0.1, 0.1)
    return (tint - density).exp().clamp(0, 1)


def _blur(images: Tensor) -> Tensor:
    return blur(images, uniform(len(images), 0.005, 0.02) * images.shape[-1])


def _scale(images: Tensor) -> Tensor:
    count = len(images)
    side, aspect = 2 ** uniform(count, -1, 0.6), (4 / 3) ** uniform(count, -0.5, 0.5)
    frames = random_crop(side * aspect, side / aspect)
    return warp(images, frames, images.shape[-1], background(images))


def _rotation(images: Tensor) -> Tensor:
    count = len(images)
    degrees = 90 * torch.randint(1, 4, (count,)) + uniform(count, -15, 15)
    turns = rotation(degrees) @ mirror(chance(count, 0.5))
    return warp(images, turns, images.shape[-1])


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
