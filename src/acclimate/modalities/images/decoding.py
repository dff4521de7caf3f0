"""Decoding one image into the picture a person sees, the same way in training and prediction."""

import math
import struct
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 80_000_000
# Larger pictures are first halved in the decoder, which is many times faster for camera JPEGs.
COARSE_SIDE = 1024
LONGEST_SIDE = 8192  # Panoramas and strips are also shrunk along their length.
SUFFIXES = frozenset({
    ".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo",
    ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp",
})  # fmt: skip
# Naming the formats keeps Pillow from handing a disguised file to an outside program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
WHITE_LEVELS = (255, 4095, 65535)
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error)

# Oversized pictures are refused by name below; Pillow's own warning would only repeat that.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(Exception):
    """Carries the reason, without the file's name."""


def decode(path: Path) -> np.ndarray:
    """The first frame, upright, as uint8 (H, W, 1) or (H, W, 3)."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (COARSE_SIDE, COARSE_SIDE))
            ImageOps.exif_transpose(image, in_place=True)
            return visible_pixels(image)
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"over the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise UnreadableImage("not a readable image") from error
    except _DECODING_ERRORS as error:
        raise UnreadableImage(getattr(error, "strerror", None) or str(error)) from error


def typical_side(path: Path) -> int | None:
    """The side of a square with the image's area, from its header alone."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            return round(math.sqrt(image.width * image.height))
    except (*_DECODING_ERRORS, Image.DecompressionBombError):
        return None


def visible_pixels(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_to_eight_bits(np.asarray(image)))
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


def _to_eight_bits(levels: np.ndarray) -> np.ndarray:
    """White is the top of the smallest usual range that holds the brightest pixel."""
    ranges = (1, *WHITE_LEVELS) if levels.dtype.kind == "f" else WHITE_LEVELS
    scaled = levels.astype(np.float32)
    if levels.dtype.kind == "f":
        np.nan_to_num(scaled, copy=False)
    scaled.clip(0, out=scaled)
    peak = float(scaled.max())
    scaled *= 255 / next((white for white in ranges if peak <= white), peak)
    return scaled.round(out=scaled).astype(np.uint8)


def conform(pixels: np.ndarray, size: int, channels: int) -> np.ndarray:
    """uint8 (N, H, W, C) to (N, size, size, channels): the whole picture, anti-aliased."""
    if pixels.shape[3] > channels:
        luminance = pixels @ np.array([0.299, 0.587, 0.114], np.float32)
        pixels = luminance.round().astype(np.uint8)[..., None]
    if pixels.shape[1:3] != (size, size):
        planes = torch.from_numpy(pixels.astype(np.float32)).permute(0, 3, 1, 2)
        planes = F.interpolate(planes, (size, size), mode="bilinear", antialias=True)
        pixels = to_levels(planes).permute(0, 2, 3, 1).byte().numpy()
    return np.broadcast_to(pixels, (*pixels.shape[:3], channels))


def to_levels(planes: torch.Tensor) -> torch.Tensor:
    # Resizing lands on exact halves often. Rounding just off them makes every runtime agree.
    return (planes + 0.5037).floor()
