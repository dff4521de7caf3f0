"""Opening folders, manifests, tables, .npz files and in-memory data, whatever they hold."""

import os
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from acclimate.data import tables
from acclimate.data.items import Items
from acclimate.data.reading_options import Reading
from acclimate.errors import AcclimateError
from acclimate.runtime.progress import warn

Input: TypeAlias = str | os.PathLike[str] | np.ndarray | pd.DataFrame | tuple[Any, Any] | Items
"""A path, an array, a DataFrame, or a pair (array or DataFrame, labels)."""

CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini"})


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


@dataclass(frozen=True)
class Folder:
    """A tree of files, or one file. When `labelled`, the top folders name the classes."""

    name: str
    root: Path
    files: list[str]
    labelled: bool

    def share(self, suffixes: Collection[str]) -> float:
        return sum(_suffix(file) in suffixes for file in self.files) / max(1, len(self.files))

    def items(self, kind: str, suffixes: Collection[str], noun: str) -> Items | None:
        own = [file for file in self.files if _suffix(file) in suffixes]
        if not own:
            return None
        if others := [file for file in self.files if _suffix(file) not in suffixes]:
            warn(f"Ignoring files in {self.name} that are not {noun}: {tables.listing(others, 3)}.")
        # Names from another system's encoding are not valid text; their odd bytes are spelt out.
        ids, labels = [os.fsencode(file).decode(errors="backslashreplace") for file in own], None
        if self.labelled:
            if loose := [name for name in ids if "/" not in name]:
                raise AcclimateError(
                    f"{self.name} has {noun} outside any class folder: {tables.listing(loose, 3)}. "
                    "Put each labelled file in a folder named after its class."
                )
            labels = class_names([name.split("/")[0] for name in ids], len(ids), self.name)
        paths = [self.root / file for file in own]
        return Items(self.name, np.array(ids, object), paths, labels, kind=kind)


@dataclass(frozen=True)
class _Listed:
    name: str
    labels: Any
    """As the user gave them, and always None for an input opened as unlabelled."""

    def items(self, kind: str, content: Any, ids: np.ndarray | None = None) -> Items:
        """One item for each label."""
        count = len(content)
        labels = None if self.labels is None else class_names(self.labels, count, self.name)
        ids = np.arange(count) if ids is None else ids
        return Items(self.name, ids, content, labels, kind=kind)


@dataclass(frozen=True)
class Manifest(_Listed):
    """A table whose `path` column lists files."""

    root: Path
    files: list[str]

    def share(self, suffixes: Collection[str]) -> float:
        return sum(_suffix(file) in suffixes for file in self.files) / max(1, len(self.files))

    def listed(self, kind: str) -> Items:
        paths = [self.root / file for file in self.files]
        return self.items(kind, paths, np.array(self.files, object))


@dataclass(frozen=True)
class Table(_Listed):
    frame: pd.DataFrame
    """Without the label column."""


@dataclass(frozen=True)
class Array(_Listed):
    """Check `shape` before `load`, because a small compressed file can hold a huge array."""

    key: str | None
    """Its name in an .npz file, or None in memory."""
    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]


Container: TypeAlias = Folder | Manifest | Table | Array


def open_input(
    given: Any, labelled: bool, reading: Reading, array_keys: Sequence[str]
) -> Container:
    """Labels of an input opened with `labelled=False` never leave this function."""
    if isinstance(given, str | os.PathLike):
        return _open_path(Path(given), labelled, reading, array_keys)
    content, labels = given if isinstance(given, tuple) else (given, None)
    if isinstance(content, pd.DataFrame):
        frame = tables.tidy(content, "the DataFrame") if labels is None else content
        return _open_frame(frame, "the DataFrame", Path(), labelled, reading, labels)
    array = _as_array(content)
    return Array(
        "the array", labels if labelled else None, None, array.shape, array.dtype, lambda: array
    )


def _as_array(content: Any) -> np.ndarray:
    """Strings, and arrays of unequal shapes, become objects, so that none is padded."""
    if isinstance(content, list) and content:
        shapes = {getattr(value, "shape", None) for value in content}
        if isinstance(content[0], str) or len(shapes) > 1:
            return np.fromiter(content, object, len(content))
    return np.asarray(content)


def _open_path(
    path: Path, labelled: bool, reading: Reading, array_keys: Sequence[str]
) -> Container:
    if not path.exists():
        raise AcclimateError(f"{path} does not exist.")
    if path.is_dir():
        return Folder(str(path), path, list(_walk(path, frozenset())), labelled)
    if path.suffix.lower() == ".npz":
        return _open_npz(path, labelled, array_keys)
    if path.suffix.lower() in tables.SUFFIXES:
        return _open_frame(tables.read_table(path), str(path), path.parent, labelled, reading)
    return Folder(str(path), path.parent, [] if labelled else [path.name], labelled)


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


@contextmanager
def _npz(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            yield arrays
    except AcclimateError:
        raise
    except (ValueError, KeyError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise AcclimateError(
            f"Cannot read {path}: it is damaged or holds Python objects, which are never loaded. "
            "Save plain number and string arrays with numpy.savez."
        ) from error


def _open_npz(path: Path, labelled: bool, array_keys: Sequence[str]) -> Array:
    with _npz(path) as arrays:
        key = next((key for key in array_keys if key in arrays), None)
        if key is None:
            raise AcclimateError(
                f"{path} needs an array named {' or '.join(map(repr, array_keys))}; it has "
                f"{tables.listing(arrays)}."
            )
        with arrays.zip.open(f"{key}.npy") as member:
            if np.lib.format.read_magic(member) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(member)
        labels = arrays["labels"] if labelled and "labels" in arrays else None

    def load() -> np.ndarray:
        with _npz(path) as arrays:
            return arrays[key]

    return Array(str(path), labels, key, shape, dtype, load)


def _open_frame(
    frame: pd.DataFrame, name: str, root: Path, labelled: bool, reading: Reading, labels: Any = None
) -> Manifest | Table:
    frame, label_column = frame.rename(columns=str), reading.label_column
    if column := tables.find_column(frame, label_column):
        labels = frame[column] if labels is None else labels
        frame = frame.drop(columns=column)
    elif labelled and labels is None:
        raise AcclimateError(
            f"There is no {label_column!r} column in {name}, only {tables.listing(frame.columns)}. "
            "Name the right one with --label-column, and check that the header is the first line."
        )
    labels = labels if labelled else None
    if column := tables.find_column(frame, "path"):
        files = [tables.from_text_cell(str(cell)).replace("\\", "/") for cell in frame[column]]
        return Manifest(name, labels, root, files)
    if not frame.shape[1]:
        raise AcclimateError(f"There are no feature columns and no 'path' column in {name}.")
    return Table(name, labels, frame)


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
