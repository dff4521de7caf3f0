"""Recognising pictures in folders, manifests, arrays, tensors, lists and a table's cells."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from acclimate.data.in_memory import is_picture
from acclimate.data.inputs import Array, Container, Folder, Manifest, Table
from acclimate.data.items import Items
from acclimate.data.reading_options import Reading
from acclimate.errors import AcclimateError
from acclimate.modalities.base import Modality, Reader
from acclimate.modalities.images import decoding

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
        return np.stack([decoding.visible_pixels(Image.fromarray(pixels)) for pixels in array])
    return array


def _picture(value: Any, name: str, root: Path, from_torch: bool = False) -> decoding.Stored:
    if isinstance(value, dict):  # Hugging Face's {bytes, path}.
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str | Path):
        return root / value
    if is_picture(value):
        return decoding.as_stored(value)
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
        return Path(value).suffix.lower() in decoding.SUFFIXES
    if isinstance(value, np.ndarray):
        return value.ndim == 3 or (value.ndim == 2 and value.dtype == np.uint8)
    return is_picture(value) or (isinstance(value, bytes) and bool(decoding.typical_side(value)))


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
    if math.prod(shape[1:3]) > decoding.MAX_PIXELS:
        raise AcclimateError(
            f"Images in {name} are over the limit of {decoding.MAX_PIXELS:,} pixels."
        )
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


class ImageReader(Reader):
    kind = called = noun = array_key = "images"
    suffixes = decoding.SUFFIXES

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
