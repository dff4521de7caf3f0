"""Recognising pictures in folders, manifests, arrays, tensors, lists and a table's cells."""

import functools
import importlib.util
import io
import math
import struct
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from acclimate.data.in_memory import is_picture
from acclimate.data.inputs import Array, Container, Folder, Manifest, Table
from acclimate.data.items import Items
from acclimate.data.options import Reading
from acclimate.errors import AcclimateError
from acclimate.modalities.base import Modality, Reader

if TYPE_CHECKING:
    from torch import Tensor


# Decoding one image into the picture a person sees, the same way in training and prediction.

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


# Recognising pictures in folders, manifests, arrays, tensors, lists and a table's cells.

LAST_RESORT = 0.01
"""The claim on a doubtful input: if no other kind wants it, reading it says what is wrong."""
LIST_CLAIM = 0.9
"""Arrays of unequal shapes may also be series of unequal lengths."""


def _as_uint8(array: np.ndarray, name: str, from_torch: bool) -> np.ndarray:
    """(N, H, W, C). Only tensors have another convention to go by: channels first, in [0, 1]."""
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


def _picture(value: Any, name: str, root: Path, from_torch: bool = False) -> Stored:
    if isinstance(value, dict):  # Hugging Face's {bytes, path}.
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str | Path):
        return root / value
    if is_picture(value):
        return as_stored(value)
    if isinstance(value, np.ndarray) and value.ndim in (2, 3):
        return np.asarray(_as_uint8(value[None], name, from_torch)[0])
    return value if isinstance(value, bytes) else b""  # Decoding names it and skips it.


def _pictures(values: Any, name: str, root: Path, from_torch: bool = False) -> np.ndarray:
    stored = (_picture(value, name, root, from_torch) for value in values)
    return np.fromiter(stored, object, len(values))


def is_image_value(value: Any) -> bool:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str | Path):
        return Path(value).suffix.lower() in SUFFIXES
    if isinstance(value, np.ndarray):
        return value.ndim == 3 or (value.ndim == 2 and value.dtype == np.uint8)
    return is_picture(value) or (isinstance(value, bytes) and bool(typical_side(value)))


def is_image_list(array: Array) -> bool:
    is_list = array.key is None and array.dtype == object and len(array.shape) == 1
    return is_list and any(map(is_image_value, array.load()[:20]))


def _is_one_picture(stored: Array) -> bool:
    """(H, W, 3) rather than grey images three pixels wide."""
    shape = stored.shape
    is_alone = stored.key is None and (stored.labels is None or len(stored.labels) == 1)
    return is_alone and len(shape) == 3 and shape[2] <= 4 < shape[1] and shape[2] != 2


def from_array(stored: Array) -> np.ndarray:
    name, shape = stored.name, stored.shape
    if is_image_list(stored):
        return _pictures(stored.load(), name, Path(), stored.from_torch)
    if len(shape) not in (3, 4):
        raise AcclimateError(
            f"'images' in {name} has shape {shape}. Features are (N, D); images are (N, H, W) or "
            "(N, H, W, C)."
        )
    if math.prod(shape[1:3]) > MAX_PIXELS:
        raise AcclimateError(f"Images in {name} are over the limit of {MAX_PIXELS:,} pixels.")
    array = stored.load()[None] if _is_one_picture(stored) else stored.load()
    return _as_uint8(array, name, stored.from_torch)


def picture_column(table: Table) -> str | None:
    """One that holds the pictures themselves, rather than their names."""
    for name, dtype in table.frame.dtypes.items():
        cells = table.frame[name].head(20) if dtype.kind in "OS" else ()
        if any(not isinstance(cell, str) and is_image_value(cell) for cell in cells):
            return str(name)
    return None


def from_column(table: Table, column: str) -> np.ndarray:
    return _pictures(table.frame[column].to_numpy(object), table.name, table.root)


def holds_images(container: Table | Array) -> bool:
    if isinstance(container, Array):
        return is_image_list(container)
    return bool(picture_column(container)) and not container.has_features


class ImageReader(Reader):
    kind = called = noun = array_key = "images"
    suffixes = SUFFIXES

    def _may_hold(self, array: Array) -> bool:
        if array.key:
            return array.key == self.array_key
        return len(array.shape) in (3, 4) or is_image_list(array)

    def claim(self, container: Container, reading: Reading) -> float:
        if isinstance(container, Folder):
            return container.share(self.suffixes)
        if isinstance(container, Manifest):  # Images are decoded by content, whatever their name.
            return max(LAST_RESORT, container.share(self.suffixes))
        if isinstance(container, Table):
            if picture_column(container):
                return float(not container.has_features)
            return container.claim_by_files(self.suffixes)
        if not self._may_hold(container):
            return 0
        if container.dtype == object:
            return LIST_CLAIM
        return 1 if container.key or container.dtype == np.uint8 else LAST_RESORT

    def read(self, container: Container, reading: Reading) -> Items | None:
        if isinstance(container, Folder):
            return container.items(self.kind, self.suffixes, self.noun)
        if isinstance(container, Manifest):
            return container.listed(self.kind)
        if isinstance(container, Table):
            if column := picture_column(container):
                return container.items(self.kind, from_column(container, column))
            manifest = container.listed_files(self.suffixes)
            return manifest.listed(self.kind) if manifest else None
        if self._may_hold(container):
            return container.items(self.kind, from_array(container))
        return None

    def modality(self) -> Modality[Any]:
        from acclimate.modalities.images.modality import Images

        return Images()
