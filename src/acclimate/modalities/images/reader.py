"""Images as the user gives them: recognising them, and decoding what a person would see.

Training and prediction decode in the same way. Importing this module does not import torch.
"""

import io
import math
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from acclimate.data.in_memory import is_picture
from acclimate.data.inputs import Array, Table
from acclimate.data.items import Items
from acclimate.data.options import Reading
from acclimate.errors import AcclimateError
from acclimate.extras import has
from acclimate.modalities import files
from acclimate.modalities.base import Modality, Reader, Shown
from acclimate.modalities.files import File, Unreadable

# Decoding

MAX_PIXELS = 80_000_000
COARSE_SIDE = 1024
"""Larger images are first halved in the decoder, which is many times faster for camera JPEGs."""
LONGEST_SIDE = 8 * COARSE_SIDE
"""Panoramas and strips are also shrunk along their length."""
WHITE_LEVELS = (255, 4095, 65535)
HEIF = (".heic", ".heif", ".hif")
SUFFIXES = frozenset({
    ".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo",
    ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp", *HEIF,
})  # fmt: skip
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
"""Naming the formats keeps Pillow from handing a disguised file to an outside program."""
_BAD_FILE = (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, struct.error)

Picture: TypeAlias = File | np.ndarray
"""A file, or pixels that need no decoding."""
Whites: TypeAlias = tuple[tuple[str, float], ...]
"""The level that is white in grey images of integers (I) and of floats (F), where it is fixed."""

# Oversized images are refused by name below; Pillow's own warning would only repeat that.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def _open(file: File) -> Image.Image:
    """Open an image. HEIF's plug-in is loaded only for a file that Pillow does not know."""
    source = io.BytesIO(file) if isinstance(file, bytes) else file
    try:
        return Image.open(source, formats=FORMATS)
    except UnidentifiedImageError:
        if not has("heic"):
            raise
    import pillow_heif

    pillow_heif.register_heif_opener()
    return Image.open(source, formats=("HEIF",))


@contextmanager
def _opened(file: File) -> Iterator[Image.Image]:
    """Open an image, and raise `Unreadable` for whatever goes wrong while it is open."""
    try:
        with _open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise Unreadable(f"over the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        if isinstance(file, Path) and file.suffix.lower() in HEIF and not has("heic"):
            raise Unreadable("HEIC needs acclimate's 'heic' extra") from error
        raise Unreadable("not a readable image") from error
    except _BAD_FILE as error:
        raise Unreadable(getattr(error, "strerror", None) or str(error)) from error


def decode(picture: Picture, whites: Whites = ()) -> np.ndarray:
    """Return the first frame, upright, as uint8 (H, W, 1) or (H, W, 3)."""
    if isinstance(picture, np.ndarray):
        return picture
    with _opened(picture) as image:
        image.draft(None, (COARSE_SIDE, COARSE_SIDE))
        ImageOps.exif_transpose(image, in_place=True)
        return visible_pixels(image, whites)


def side_of(picture: Picture) -> int:
    """Return the side of a square with the image's area, from its header, or 0 if it has none."""
    if isinstance(picture, np.ndarray):
        return round(math.sqrt(picture.shape[0] * picture.shape[1]))
    with suppress(Unreadable), _opened(picture) as image:
        return round(math.sqrt(image.width * image.height))
    return 0


def white_of(picture: Picture) -> tuple[str, float] | None:
    """For a grey image of over 8 bits, return its mode (I or F) and its own white level."""
    if not isinstance(picture, np.ndarray):
        with suppress(Unreadable), _opened(picture) as image:
            return (image.mode[0], _white(image)) if image.mode[0] in "IF" else None
    return None


def _white(image: Image.Image) -> float:
    """Return the top of the smallest usual range that holds the brightest pixel."""
    peak = float(np.nan_to_num(np.asarray(image)).max())
    usual = (1, *WHITE_LEVELS) if image.mode == "F" else WHITE_LEVELS
    return next((white for white in usual if peak <= white), peak)


def visible_pixels(image: Image.Image, whites: Whites = ()) -> np.ndarray:
    """Return uint8 (H, W, 1) or (H, W, 3) for any mode, with transparent parts on white."""
    if image.mode[0] in "IF":
        white = dict(whites).get(image.mode[0]) or _white(image)
        levels = np.nan_to_num(np.array(image, np.float32), copy=False)
        levels.clip(0, white, out=levels)
        levels *= 255 / white
        image = Image.fromarray(levels.round(out=levels).astype(np.uint8))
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


def conform(pixels: np.ndarray, size: int, channels: int) -> np.ndarray:
    """Resize uint8 (N, H, W, C) to (N, size, size, channels): the whole image, anti-aliased."""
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


def to_levels(planes: Any) -> Any:
    """Round a tensor to whole levels.

    Resizing often lands on exact halves. Rounding just off them makes every runtime agree.
    """
    return (planes + 0.5037).floor()


# Arrays, tensors, lists and a table's cells


def _as_uint8(array: np.ndarray, name: str, from_torch: bool) -> np.ndarray:
    """Return uint8 (N, H, W, C). Only a tensor may have its channels first, or lie in [0, 1]."""
    given = f"{array.dtype} with shape {array.shape}"
    if array.ndim == 3:
        array = array[..., None]
    elif from_torch and array.shape[1] <= 4 < array.shape[3]:
        array = array.transpose(0, 2, 3, 1)
    if from_torch and array.dtype.kind == "f" and ((array >= 0) & (array <= 1)).all():
        array = (array * 255).round().astype(np.uint8)
    if array.dtype != np.uint8 or not 1 <= array.shape[3] <= 4 or 0 in array.shape[1:]:
        raise AcclimateError(
            f"The images in {name} are {given}. They must be uint8 (0 to 255) with shape "
            "(N, H, W) or (N, H, W, C), channels last; or a tensor (N, C, H, W) of floats from 0 "
            "to 1, not normalised."
        )
    if array.shape[3] in (2, 4) and len(array):
        return np.stack([visible_pixels(Image.fromarray(pixels)) for pixels in array])
    return array


def _picture_in(cell: Any, name: str, root: Path, from_torch: bool = False) -> Picture:
    if isinstance(cell, np.ndarray) and cell.ndim in (2, 3):
        return np.asarray(_as_uint8(cell[None], name, from_torch)[0])
    if not is_picture(cell):
        return files.file_in(cell, root)
    try:
        image = ImageOps.exif_transpose(cell)
    except _BAD_FILE:
        return b""
    if image.mode[0] not in "IF":
        return visible_pixels(image)
    image.save(file := io.BytesIO(), "TIFF")  # It has over 8 bits, and its white is not yet known.
    return file.getvalue()


def _is_image(cell: Any) -> bool:
    if isinstance(cell, np.ndarray):
        return cell.ndim == 3 or (cell.ndim == 2 and cell.dtype == np.uint8)
    if isinstance(file := files.file_in(cell, Path()), Path):
        return file.suffix.lower() in SUFFIXES
    return is_picture(cell) or bool(file and side_of(file))


def _picture_column(table: Table) -> str | None:
    """Return the first column that holds the images themselves, rather than their names."""

    def has_pictures(cells: np.ndarray) -> bool:
        return any(_is_image(cell) for cell in cells if not isinstance(cell, str))

    return next(files.columns_where(table, has_pictures), None)


def holds_images(container: Table | Array) -> bool:
    """Return whether a list's items are images, or a table has little but a column of them."""
    if isinstance(container, Array):
        return any(map(_is_image, files.first_cells(container)))
    return bool(_picture_column(container)) and not container.has_features


def _from_array(array: Array) -> np.ndarray:
    name, shape = array.name, array.shape
    if len(shape) not in (3, 4):
        raise AcclimateError(
            f"'images' in {name} has shape {shape}. Images must have shape (N, H, W) or "
            "(N, H, W, C), and features must have shape (N, D)."
        )
    if math.prod(shape[1:3]) > MAX_PIXELS:
        raise AcclimateError(f"Images in {name} are over the limit of {MAX_PIXELS:,} pixels.")
    # (H, W, 3) is one image, rather than grey images three pixels wide.
    is_alone = array.key is None and (array.labels is None or len(array.labels) == 1)
    is_one = is_alone and len(shape) == 3 and shape[2] <= 4 < shape[1] and shape[2] != 2
    return _as_uint8(array.load()[None] if is_one else array.load(), name, array.from_torch)


class ImageReader(Reader):
    kind = called = noun = array_key = "images"
    suffixes = SUFFIXES

    def read(self, container: Table | Array, reading: Reading) -> Items | None:
        name = container.name
        if isinstance(container, Table):
            if not (column := _picture_column(container)):
                return self.listed_in(container)
            pictures = (_picture_in(cell, name, container.root) for cell in container.frame[column])
        elif holds_images(container):
            from_torch = container.from_torch
            pictures = (_picture_in(cell, name, Path(), from_torch) for cell in container.load())
        elif container.key == self.array_key if container.key else len(container.shape) in (3, 4):
            return container.items(self.kind, _from_array(container))
        else:
            return None
        return container.items(self.kind, files.as_objects(pictures))

    def show(self, items: Items, position: int) -> Shown:
        try:
            return Shown(picture=decode(items.content[position]))
        except Unreadable as error:
            return Shown(text=f"This image can no longer be read: {error}.")

    def modality(self) -> Modality[Any]:
        from acclimate.modalities.images.modality import Images

        return Images()
