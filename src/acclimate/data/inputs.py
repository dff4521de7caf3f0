"""The one reader of folders, manifests, tables, .npz files and in-memory data."""

import math
import os
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from PIL import Image

from acclimate.data import tables
from acclimate.data.items import Items
from acclimate.errors import AcclimateError
from acclimate.modalities.images import decoding as images
from acclimate.runtime.progress import warn

Input: TypeAlias = str | os.PathLike[str] | np.ndarray | pd.DataFrame | tuple[Any, Any] | Items
"""A path, an array, a DataFrame, or a pair (array or DataFrame, labels)."""

CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini"})


def read(given: Input, *, labelled: bool, label_column: str = "label") -> Items:
    """Labels of an input read with `labelled=False` never leave this function."""
    if isinstance(given, Items):
        return given if labelled else Items(given.name, given.ids, given.content)
    if isinstance(given, str | os.PathLike):
        items = _read_path(Path(given), labelled, label_column)
    else:
        content, labels = given if isinstance(given, tuple) else (given, None)
        if isinstance(content, pd.DataFrame):
            frame = tables.tidy(content, "the DataFrame") if labels is None else content
            items = _from_frame(frame, "the DataFrame", Path(), labelled, label_column, labels)
        else:
            items = _from_array(np.asarray(content), "the array", labels if labelled else None)
    if not len(items):
        raise AcclimateError(f"There are no rows in {items.name}.")
    if labelled and items.labels is None:
        raise AcclimateError(
            f"There are no labels in {items.name}. Give a pair (inputs, labels), or an .npz file "
            "with a 'labels' array."
        )
    return items


def _read_path(path: Path, labelled: bool, label_column: str) -> Items:
    suffix = path.suffix.lower()
    if not path.exists():
        raise AcclimateError(f"{path} does not exist.")
    if path.is_dir():
        return _read_folder(path, labelled)
    if suffix == ".npz":
        return _read_npz(path, labelled)
    if suffix in tables.SUFFIXES:
        return _from_frame(tables.read_table(path), str(path), path.parent, labelled, label_column)
    if suffix in images.SUFFIXES and not labelled:
        return Items(str(path), np.array([path.name], object), [path])
    raise AcclimateError(
        f"Cannot use {path}. Give a folder of images, or a .csv, .tsv, .parquet or .npz file."
    )


def _walk(folder: Path, ancestors: frozenset[Path], prefix: str = "") -> Iterator[str]:
    """Relative names of the files below `folder`, following links but not loops."""
    if (real := folder.resolve()) in ancestors:
        return
    with os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name.casefold() in CLUTTER:
                continue
            if entry.is_dir():
                yield from _walk(Path(entry), ancestors | {real}, f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name


def _read_folder(folder: Path, labelled: bool) -> Items:
    ids: list[str] = []
    others: list[str] = []
    for name in _walk(folder, frozenset()):
        (ids if os.path.splitext(name)[1].lower() in images.SUFFIXES else others).append(name)
    if not ids:
        found = f", only {tables.listing(others, 3)}" if others else ""
        raise AcclimateError(f"There are no images in {folder}{found}.")
    if others:
        warn(f"Ignoring files in {folder} that are not images: {tables.listing(others, 3)}.")
    paths, labels = [folder / name for name in ids], None
    # Names from another system's encoding are not valid text; their odd bytes are spelt out.
    ids = [os.fsencode(name).decode(errors="backslashreplace") for name in ids]
    if labelled:
        if loose := [name for name in ids if "/" not in name]:
            raise AcclimateError(
                f"{folder} has images outside any class folder: {tables.listing(loose, 3)}. "
                "Put each labelled image in a folder named after its class."
            )
        labels = class_names([name.split("/")[0] for name in ids], len(ids), str(folder))
    return Items(str(folder), np.array(ids, object), paths, labels)


def _stored_shape(archive: Any, key: str) -> tuple[int, ...]:
    """From the header alone, because a small compressed file can hold a huge array."""
    with archive.open(f"{key}.npy") as member:
        if np.lib.format.read_magic(member) == (1, 0):
            return np.lib.format.read_array_header_1_0(member)[0]
        return np.lib.format.read_array_header_2_0(member)[0]


def _check_size(shape: tuple[int, ...], name: str) -> None:
    if len(shape) == 2:
        tables.check_width(shape[1], name)
    elif math.prod(shape[1:3]) > images.MAX_PIXELS:
        raise AcclimateError(
            f"Images in {name} are over the limit of {images.MAX_PIXELS:,} pixels."
        )


def _read_npz(path: Path, labelled: bool) -> Items:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            key = next((key for key in ("images", "features") if key in arrays), None)
            names = list(arrays)
            if key:
                _check_size(_stored_shape(arrays.zip, key), str(path))
            content = arrays[key] if key else None
            labels = arrays["labels"] if labelled and "labels" in arrays else None
    except AcclimateError:
        raise
    except (ValueError, KeyError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise AcclimateError(
            f"Cannot read {path}: it is damaged or holds Python objects, which are never loaded. "
            "Save plain number and string arrays with numpy.savez."
        ) from error
    if content is None:
        raise AcclimateError(
            f"{path} needs an array named 'images' or 'features'; it has {tables.listing(names)}."
        )
    if (content.ndim == 2) != (key == "features"):
        raise AcclimateError(
            f"{key!r} in {path} has shape {content.shape}. Features are (N, D); images are "
            "(N, H, W) or (N, H, W, C)."
        )
    return _from_array(content, str(path), labels)


def _from_array(array: np.ndarray, name: str, labels: Any) -> Items:
    _check_size(array.shape, name)
    content: np.ndarray | pd.DataFrame
    if array.ndim == 2:
        content = tables.tidy(pd.DataFrame(array, copy=False), name)
    elif array.ndim in (3, 4):
        content = _pixels(array if array.ndim == 4 else array[..., None], name)
    else:
        raise AcclimateError(f"The shape of {name} is {array.shape}; expected rows or images.")
    names = None if labels is None else class_names(labels, len(content), name)
    return Items(name, np.arange(len(content)), content, names)


def _pixels(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype != np.uint8 or not 1 <= array.shape[3] <= 4 or 0 in array.shape[1:]:
        raise AcclimateError(
            f"The images in {name} are {array.dtype} with shape {array.shape}. They must be uint8 "
            "(0 to 255) with shape (N, H, W) or (N, H, W, C), channels last."
        )
    if array.shape[3] in (2, 4) and len(array):
        return np.stack([images.visible_pixels(Image.fromarray(pixels)) for pixels in array])
    return array


def _from_frame(
    frame: pd.DataFrame,
    name: str,
    root: Path,
    labelled: bool,
    label_column: str,
    labels: Any = None,
) -> Items:
    frame = frame.rename(columns=str)
    if column := tables.find_column(frame, label_column):
        labels = frame[column] if labels is None else labels
        frame = frame.drop(columns=column)
    elif labelled and labels is None:
        raise AcclimateError(
            f"There is no {label_column!r} column in {name}, only {tables.listing(frame.columns)}. "
            "Name the right one with --label-column, and check that the header is the first line."
        )
    names = class_names(labels, len(frame), name) if labelled else None
    if column := tables.find_column(frame, "path"):
        ids = [tables.from_text_cell(str(cell)).replace("\\", "/") for cell in frame[column]]
        return Items(name, np.array(ids, object), [root / path for path in ids], names)
    if not frame.shape[1]:
        raise AcclimateError(f"There are no feature columns and no 'path' column in {name}.")
    return Items(name, np.arange(len(frame)), frame, names)


def class_name(label: object) -> str:
    if isinstance(label, float | np.floating) and float(label).is_integer():
        label = int(label)
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    # macOS stores folder names decomposed, so the same class can arrive in two spellings.
    return tables.from_text_cell(unicodedata.normalize("NFC", text.strip()))


def class_names(labels: Any, count: int, name: str) -> np.ndarray:
    """Labels of any type as an array of the user's own class names."""
    values = np.asarray(labels, object)
    if values.shape not in ((count,), (count, 1)):
        raise AcclimateError(
            f"There are {count} items in {name} but labels of shape {values.shape}."
        )
    codes, distinct = pd.factorize(values.ravel())
    names = np.array([*map(class_name, distinct), ""], object)[codes]
    if len(blank := np.flatnonzero(names == "")):
        raise AcclimateError(
            f"Data row {blank[0] + 1} of {name} has no label ({len(blank)} in all). Label or "
            "remove such rows; unlabelled rows belong in the target."
        )
    return names


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts class 2 before class 10."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name
