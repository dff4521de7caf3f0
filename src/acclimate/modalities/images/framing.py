"""The preprocessing that a user's network was trained with, as values that a run can store.

timm, transformers and the user each give it as a function. It is measured on a few random
images, and then repeated here exactly, so that the network gives the same predictions as before.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from PIL import Image
from pydantic import Field

from acclimate.errors import AcclimateError, explained
from acclimate.settings import Settings

NORMALISATIONS = {
    "imagenet": "0.485,0.456,0.406/0.229,0.224,0.225",
    "half": "0.5/0.5",
    "none": "0/1",
}
PROBE_SHAPES = (311, 247), (203, 290), (230, 307), (283, 199)
"""The sizes of the random images. They are chosen so that crop margins round in different ways."""
TOLERANCE = 1.0
"""The largest mean difference, in levels out of 255. Libraries round resized images differently."""

Transform = Callable[[Image.Image], Any]
Statistics = tuple[np.ndarray, np.ndarray]
"""The mean and the deviation of each channel, for levels from 0 to 1."""


class Framing(Settings):
    """How an image is resized, and then cropped to its centre."""

    height: int = Field(ge=1, le=2048)
    width: int = Field(ge=1, le=2048)
    resized: int | None = Field(None, ge=1, le=4096)
    """The shorter side before cropping. None if the whole image is resized to fit."""
    keeps_aspect: bool = True
    """If not, both sides become `resized`."""
    resampling: Image.Resampling = Image.Resampling.BILINEAR
    rounds_margin: bool = True
    """Half of an odd margin is rounded to even by torchvision, and down by transformers."""
    is_grey: bool = False

    def apply(self, image: Image.Image) -> np.ndarray:
        """Return uint8 (height, width, 1 or 3)."""
        width, height, shorter = self.width, self.height, min(image.size)
        if side := self.resized:
            lengths = image.size if self.keeps_aspect else (shorter, shorter)
            width, height = (int(side * length / shorter) for length in lengths)
        whole = round if self.rounds_margin else int
        left, top = whole((width - self.width) / 2), whole((height - self.height) / 2)
        image = image.convert("L" if self.is_grey else "RGB")
        image = image.resize((width, height), self.resampling)
        image = image.crop((left, top, left + self.width, top + self.height))
        return np.asarray(image).reshape(self.height, self.width, -1)

    def describe(self) -> str:
        size, name = f"{self.width} x {self.height} px", self.resampling.name.lower()
        grey = "made grey, " * self.is_grey
        if not self.resized:
            return f"{grey}resized to {size} ({name})"
        side = "the shorter side" if self.keeps_aspect else "both sides"
        return f"{grey}resized to {self.resized} px on {side} ({name}), centre-cropped to {size}"


def stated_statistics(text: str) -> Statistics:
    """Read what --normalise takes."""
    with suppress(ValueError):
        halves = NORMALISATIONS.get(text.lower(), text).split("/")
        mean, deviation = np.array([half.split(",") for half in halves], float)
        if len(mean) in (1, 3) and np.isfinite([mean, deviation]).all() and deviation.min() > 0:
            return mean, deviation
    raise AcclimateError(
        "--normalise takes imagenet, half, none, or the means and standard deviations as "
        f"R,G,B/R,G,B, not {text!r}."
    )


def _output(transform: Transform, image: Image.Image) -> np.ndarray:
    """Return the transform's result as (height, width, channels)."""
    with explained("The transform must turn a Pillow image into a tensor of shape (C, H, W)."):
        result = transform(image)
        result = result["pixel_values"][0] if hasattr(result, "keys") else result
        if isinstance(result, Image.Image) or len(result) not in (1, 3):
            raise TypeError("it returns something else.")
        return np.asarray(result, float).transpose(1, 2, 0)


def _probes(mode: str) -> Iterator[Image.Image]:
    """Yield images of random noise, on which a transform is measured."""
    generator = np.random.default_rng(0)
    for shape in PROBE_SHAPES:
        noise = Image.fromarray(generator.integers(256, size=(64, 64, 3), dtype=np.uint8))
        yield noise.resize(shape, Image.Resampling.NEAREST).convert(mode)


def measured(transform: Transform, mode: str, size: int | None) -> tuple[Framing, Statistics]:
    """Return what `transform` does to images of a Pillow `mode`.

    `size` is for a transform that does not resize them.
    """
    pictures = list(_probes(mode))
    outputs = [_output(transform, picture) for picture in pictures]
    if len({one.shape for one in outputs}) > 1:
        if not size:
            raise AcclimateError("The transform's output has no fixed size. Give --image-size.")
        square = (size, size), Image.Resampling.BILINEAR
        return measured(lambda image: transform(image.resize(*square)), mode, None)
    blanks = (Image.new(mode, PROBE_SHAPES[0], colour) for colour in ("black", "white"))
    black, white = (_output(transform, image).mean((0, 1)) for image in blanks)
    deviation = 1 / (white - black).clip(1e-9)
    mean = -black * deviation
    wanted = [255 * (one * deviation + mean) for one in outputs]

    def error(framing: Framing, count: int = len(pictures)) -> float:
        pairs = zip(pictures[:count], wanted, strict=False)
        return float(np.mean([np.abs(framing.apply(one) - real).mean() for one, real in pairs]))

    (height, width, _), is_grey = wanted[0].shape, np.ptp(wanted[0], 2).max() < TOLERANCE
    fitted = partial(Framing, height=height, width=width, is_grey=bool(is_grey))
    framings, longer = [fitted()], max(height, width)
    sides = range(longer, longer * 3 // 2 + 1)
    for side, keeps, rounds in product(sides, (True, False), (True, False)):
        framings.append(fitted(resized=side, keeps_aspect=keeps, rounds_margin=rounds))
    nearest = sorted(framings, key=lambda one: error(one, 1))[:4]  # One image is quicker.
    variants = [
        one.model_copy(update={"resampling": way}) for one in nearest for way in Image.Resampling
    ]
    if error(best := min(variants, key=error)) > TOLERANCE:
        raise AcclimateError(
            "The network's transform does more than resize, crop the centre and normalise, and a "
            "run can store only those steps. Give the transform that you evaluate with, without "
            "random changes. Move any other step, such as swapping channels, into the module."
        )
    return best, (mean, deviation)
