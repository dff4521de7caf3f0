"""Decoding one image into the picture a person sees, the same way in training and prediction."""

import functools
import importlib.util
import io
import math
import struct
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

if TYPE_CHECKING:
    from torch import Tensor

MAX_PIXELS = 80_000_000
# Larger pictures are first halved in the decoder, which is many times faster for camera JPEGs.
COARSE_SIDE = 1024
LONGEST_SIDE = 8192  # Panoramas and strips are also shrunk along their length.
HEIF = (".heic", ".heif", ".hif")
SUFFIXES = frozenset({
    ".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo",
    ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp", *HEIF,
})  # fmt: skip
# Naming the formats keeps Pillow from handing a disguised file to an outside program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
WHITE_LEVELS = (255, 4095, 65535)
_DECODING_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    TypeError,
    RuntimeError,
    struct.error,
)

Stored: TypeAlias = Path | bytes | np.ndarray
"""A file, a file's content, or pixels that need no decoding."""
Whites: TypeAlias = tuple[tuple[str, float], ...]
"""The level that is white in grey images of integers (I) and of floats (F), where it is fixed."""

# Oversized pictures are refused by name below; Pillow's own warning would only repeat that.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(Exception):
    """Carries the reason, without the file's name."""


@functools.cache
def _heif_formats() -> tuple[str, ...]:
    if not importlib.util.find_spec("pillow_heif"):
        return ()
    import pillow_heif

    pillow_heif.register_heif_opener()
    return ("HEIF",)


def _open(stored: Path | bytes) -> Image.Image:
    file = io.BytesIO(stored) if isinstance(stored, bytes) else stored
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        return Image.open(file, formats=_heif_formats())


def decode(stored: Stored, whites: Whites = ()) -> np.ndarray:
    """The first frame, upright, as uint8 (H, W, 1) or (H, W, 3)."""
    if isinstance(stored, np.ndarray):
        return stored
    try:
        with _open(stored) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (COARSE_SIDE, COARSE_SIDE))
            ImageOps.exif_transpose(image, in_place=True)
            return visible_pixels(image, whites)
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"over the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        if isinstance(stored, Path) and stored.suffix.lower() in HEIF and not _heif_formats():
            raise UnreadableImage("HEIC needs acclimate's 'heic' extra") from error
        raise UnreadableImage("not a readable image") from error
    except _DECODING_ERRORS as error:
        raise UnreadableImage(getattr(error, "strerror", None) or str(error)) from error


def as_stored(image: Image.Image) -> Stored:
    """A picture in memory. One of over 8 bits becomes a file, since its white is not yet known."""
    try:
        image = ImageOps.exif_transpose(image)
    except _DECODING_ERRORS:
        return b""
    if image.mode[0] not in "IF":
        return visible_pixels(image)
    image.save(file := io.BytesIO(), "TIFF")
    return file.getvalue()


def typical_side(stored: Stored) -> int | None:
    """The side of a square with the image's area, from its header alone."""
    if isinstance(stored, np.ndarray):
        return round(math.sqrt(stored.shape[0] * stored.shape[1]))
    try:
        with _open(stored) as image:
            return round(math.sqrt(image.width * image.height))
    except (*_DECODING_ERRORS, Image.DecompressionBombError):
        return None


def own_white(stored: Stored) -> tuple[str, float] | None:
    """For a grey image of over 8 bits, I or F and the white that it would get alone."""
    if isinstance(stored, np.ndarray):
        return None
    try:
        with _open(stored) as image:
            if image.mode[0] not in "IF" or image.width * image.height > MAX_PIXELS:
                return None
            return image.mode[0], _white(np.asarray(image))
    except (*_DECODING_ERRORS, Image.DecompressionBombError):
        return None


def visible_pixels(image: Image.Image, whites: Whites = ()) -> np.ndarray:
    if image.mode[0] in "IF":
        levels = np.asarray(image)
        white = dict(whites).get(image.mode[0]) or _white(levels)
        image = Image.fromarray(_to_eight_bits(levels, white))
    if image.has_transparency_data:
        on_top = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(on_top, mask=on_top)
    if image.mode not in ("L", "RGB"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    factor = max(1, min(image.size) // COARSE_SIDE)
    across, down = (max(factor, side // LONGEST_SIDE) for side in image.size)
    if across * down > 1:
        image = image.reduce((across, down))
    return np.array(image).reshape(image.height, image.width, -1)


def _white(levels: np.ndarray) -> float:
    """The top of the smallest usual range that holds the brightest pixel."""
    is_float = levels.dtype.kind == "f"
    peak = float((np.nan_to_num(levels) if is_float else levels).max())
    return next((white for white in (1,) * is_float + WHITE_LEVELS if peak <= white), peak)


def _to_eight_bits(levels: np.ndarray, white: float) -> np.ndarray:
    scaled = levels.astype(np.float32)
    if levels.dtype.kind == "f":
        np.nan_to_num(scaled, copy=False)
    scaled.clip(0, white, out=scaled)
    scaled *= 255 / white
    return scaled.round(out=scaled).astype(np.uint8)


def conform(pixels: np.ndarray, size: int, channels: int) -> np.ndarray:
    """uint8 (N, H, W, C) to (N, size, size, channels): the whole picture, anti-aliased."""
    import torch
    import torch.nn.functional as F

    if pixels.shape[3] > channels:
        luminance = pixels @ np.array([0.299, 0.587, 0.114], np.float32)
        pixels = luminance.round().astype(np.uint8)[..., None]
    if pixels.shape[1:3] != (size, size):
        planes = torch.from_numpy(pixels.astype(np.float32)).permute(0, 3, 1, 2)
        planes = F.interpolate(planes, (size, size), mode="bilinear", antialias=True)
        pixels = to_levels(planes).permute(0, 2, 3, 1).byte().numpy()
    return np.broadcast_to(pixels, (*pixels.shape[:3], channels))


def to_levels(planes: "Tensor") -> "Tensor":
    # Resizing lands on exact halves often. Rounding just off them makes every runtime agree.
    return (planes + 0.5037).floor()
