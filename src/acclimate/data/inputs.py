"""Opening folders, manifests, tables, .npz files and in-memory data, whatever they hold."""

import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import pandas as pd

from acclimate.data import tables
from acclimate.data.files import archives, folders, large_tables
from acclimate.data.files.table_files import is_table_file
from acclimate.data.in_memory import as_plain
from acclimate.data.items import Items
from acclimate.data.labels import class_name as class_name
from acclimate.data.labels import class_names as class_names
from acclimate.data.labels import natural_order as natural_order
from acclimate.data.margins import FILES, Margins, set_aside
from acclimate.data.reading_options import Reading
from acclimate.errors import AcclimateError
from acclimate.runtime.progress import warn

Input: TypeAlias = str | os.PathLike[str] | np.ndarray | pd.DataFrame | tuple[Any, Any] | Items
"""A path, data in memory (see `as_plain`), or a pair (data in memory, labels)."""

SAMPLE = 20
"""How many cells tell whether a column or list names files."""
MAX_NUMBERS_BESIDE_FILES = 3
"""A manifest may give a width, a height and a number. A table with more holds features."""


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

    def inside(self, top: str, name: str) -> "Folder":
        return Folder(name, self.root / top, folders.below(top, self.files), self.labelled)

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
    margins: Margins = field(default_factory=Margins, kw_only=True)
    first_row: int = field(default=0, kw_only=True)
    as_typed: Callable[[], pd.DataFrame] | None = field(default=None, kw_only=True)

    def items(self, kind: str, content: Any, ids: np.ndarray | None = None) -> Items:
        """One item for each label."""
        count = len(content)
        labels = None if self.labels is None else class_names(self.labels, count, self.name)
        if (stated := self.margins.written_ids()) is not None:
            ids = stated
        ids = self.first_row + np.arange(count) if ids is None else ids
        items = Items(self.name, ids, content, labels, kind=kind, margins=self.margins)
        return (
            replace(items, as_typed=self.as_typed) if isinstance(content, pd.DataFrame) else items
        )


@dataclass(frozen=True)
class Manifest(_Listed):
    """Files that a column or a list names."""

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
    """Without the label, the id and the dropped columns."""
    root: Path = Path()

    @property
    def has_features(self) -> bool:
        sample = self.frame.head(SAMPLE)
        is_number = (
            pd.to_numeric(cells.map(str), errors="coerce").notna().any()
            for _, cells in sample.iloc[:, : 10 * SAMPLE].items()
        )
        return bool(sum(is_number) > MAX_NUMBERS_BESIDE_FILES)

    def listed_files(self, suffixes: Collection[str]) -> Manifest | None:
        """The files that a column names, whatever it is called, beside the table or just below."""
        roots = (
            self.root,
            self.root / Path(self.name).name.partition(".")[0],
            self.root / "images",
        )
        for column, dtype in self.frame.dtypes.items():
            cells = self.frame[column].head(SAMPLE) if dtype.kind in "OU" else ()
            named = (
                isinstance(c, str | os.PathLike) and _suffix(str(c)) in suffixes for c in cells
            )
            if sum(named) <= len(cells) / 2:
                continue
            files = _file_names(self.frame[column])
            root = next((root for root in roots if _name_files(files, root)), None)
            if root or self.frame.shape[1] == 1:
                margins = self.margins.with_role(str(column), FILES)
                return Manifest(self.name, self.labels, root or self.root, files, margins=margins)
        return None


@dataclass(frozen=True)
class Array(_Listed):
    """Check `shape` before `load`, because a small compressed file can hold a huge array."""

    key: str | None
    """Its name in an .npz file, or None in memory."""
    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]
    from_torch: bool = False


Container: TypeAlias = Folder | Manifest | Table | Array


def open_input(
    given: Any, labelled: bool, reading: Reading, array_keys: Sequence[str], is_source: bool = True
) -> Container:
    """Labels of an input opened with `labelled=False` never leave this function.

    Of labelled data in several splits, a source is the training split; others must name theirs.
    """
    if isinstance(given, str | os.PathLike):
        return _open_path(Path(given), labelled, reading, array_keys, is_source)
    is_pair = isinstance(given, tuple) and len(given) == 2
    content, labels = given if is_pair else (given, None)
    plain = as_plain(content)
    if isinstance(plain, pd.DataFrame):
        name, index = "the DataFrame", plain.index
        if labels is None:
            frame = tables.tidy_rows(plain, name, reading)
            frame, index = frame.reset_index(drop=True), index[frame.index]
        else:
            tables.check_distinct(plain, name)
            frame = tables.with_index_columns(plain, reading.named_columns)
        opened = _open_frame(frame, name, Path(), labelled, reading, labels)
        return replace(opened, margins=replace(opened.margins, index=index))
    labels = labels if labelled else None
    margins = Margins(index=content.index if isinstance(content, pd.Series) else None)
    if plain.dtype == object and plain.ndim == 1 and _name_files(plain, Path()):
        files = [Path(file).as_posix() for file in plain]
        return Manifest("the list", labels, Path(), files, margins=margins)
    first = content[0] if isinstance(content, list) and content else content
    from_torch = hasattr(first, "detach")
    return Array(
        "the array",
        labels,
        None,
        plain.shape,
        plain.dtype,
        lambda: plain,
        from_torch,
        margins=margins,
    )


def open_in_parts(path: Path, reading: Reading) -> Iterator[Manifest | Table]:
    """An unlabelled table file, or a folder of them. Frames are indexed by row of the whole."""
    if path.is_dir():
        splits = folders.table_parts(path, list(folders.walk(path)))
        names = splits[_split_to_use(str(path), splits, is_source=False)]
        frames = tables.read_parts_in_turn(path, names, reading)
    else:
        frames = tables.read_in_parts(path, reading)
    start, root = 0, path if path.is_dir() else path.parent
    for frame, following in pairwise(chain(frames, [None])):
        assert frame is not None
        end, name = start + len(frame), str(path)
        if start or following is not None:
            name += f" (rows {start + 1:,} to {end:,})"
        opened = _open_frame(frame.set_axis(range(start, end)), name, root, False, reading)
        yield replace(opened, first_row=start)
        start = end


def is_stored_table(given: Any) -> TypeGuard[str | os.PathLike[str]]:
    if not isinstance(given, str | os.PathLike):
        return False
    path = Path(given)
    if path.is_dir():
        return bool(folders.table_parts(path, list(folders.walk(path))))
    return path.is_file() and is_table_file(path) and not archives.is_archive(path)


def _name_files(names: Sequence[Any] | np.ndarray, root: Path) -> bool:
    if not all(isinstance(name, str | os.PathLike) for name in names):
        return False
    sample = names[:: max(1, len(names) // SAMPLE)]
    return sum(os.path.isfile(root / name) for name in sample) > len(sample) / 2


def _open_path(
    path: Path, labelled: bool, reading: Reading, array_keys: Sequence[str], is_source: bool
) -> Container:
    if not path.exists():
        raise AcclimateError(f"{path} does not exist.")
    if path.is_dir():
        whole = Folder(str(path), path, list(folders.walk(path)), labelled)
        return _open_folder(whole, reading, is_source)
    if path.suffix.lower() == ".npz":
        return _open_npz(path, labelled, array_keys)
    if archives.is_archive(path):
        root = archives.unpacked(path)
        folder = Folder(str(path), root, list(folders.walk(root)), labelled)
        while top := folders.wrapper(folder.files):
            folder = folder.inside(top, folder.name)
        return _open_folder(folder, reading, is_source)
    if is_table_file(path) and large_tables.is_large(path):
        frame = large_tables.read_large(path, reading)
        opened = _open_frame(frame, str(path), path.parent, labelled, reading)
        return replace(opened, as_typed=partial(_typed_cells, path, reading))
    if is_table_file(path):
        frame = tables.read_table(path, reading)
        return _open_frame(frame, str(path), path.parent, labelled, reading)
    return Folder(str(path), path.parent, [] if labelled else [path.name], labelled)


def _typed_cells(path: Path, reading: Reading) -> pd.DataFrame:
    frame = set_aside(tables.read_table(path, reading), reading)[0]
    return frame.drop(columns=tables.find_column(frame, reading.label_column) or [])


def _split_to_use(name: str, splits: Collection[str], is_source: bool) -> str:
    train, shown = folders.training_split(set(splits)), tables.listing(sorted(splits))
    if len(splits) == 1:
        return next(iter(splits))
    if train is None or not is_source:
        raise AcclimateError(f"{name} holds the splits {shown}. Give the files of one alone.")
    warn(f"{name} holds the splits {shown}. Learning from {train!r} alone.")
    return train


def _open_folder(folder: Folder, reading: Reading, is_source: bool) -> Container:
    name, root, labelled = folder.name, folder.root, folder.labelled
    if parts := folders.table_parts(root, folder.files):
        split = _split_to_use(name, parts, is_source and labelled)
        frame = tables.read_parts(root, parts[split], reading)
        return _open_frame(frame, name, root, labelled, reading)
    if labelled and (splits := folders.split_folders(folder.files)):
        split = _split_to_use(name, splits, is_source)
        return _open_folder(folder.inside(split, f"{name}/{split}"), reading, is_source)
    if (table := folders.label_table(folder.files)) is None:
        return folder
    folder = replace(folder, files=[file for file in folder.files if file != table])
    return (_listed_by(table, folder, reading) if labelled or reading.id_column else None) or folder


def _listed_by(table: str, folder: Folder, reading: Reading) -> Manifest | None:
    """None if the table is about something else, and the folders may name the classes."""
    frame = tables.read_table(folder.root / table, reading)
    has_classes = len({file.rpartition("/")[0] for file in folder.files}) > 1
    wanted = reading.label_column if folder.labelled else str(reading.id_column)
    if (has_classes or not folder.labelled) and not tables.find_column(frame, wanted):
        return None
    opened = _open_frame(frame, f"{folder.name}/{table}", folder.root, folder.labelled, reading)
    if isinstance(opened, Manifest):
        return opened if _name_files(opened.files, folder.root) else None
    return opened.listed_files(set(map(_suffix, folder.files)))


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


def _file_names(cells: pd.Series) -> list[str]:
    return [tables.from_text_cell(str(cell)).replace("\\", "/") for cell in cells]


def _embeds_files(frame: pd.DataFrame) -> bool:
    """As Hugging Face does, in cells of {bytes, path}."""
    return any(isinstance(cell, dict) and cell.get("bytes") for cell in frame.head(1).values.flat)


def _open_frame(
    frame: pd.DataFrame, name: str, root: Path, labelled: bool, reading: Reading, labels: Any = None
) -> Manifest | Table:
    frame, margins = set_aside(frame.rename(columns=str), reading)
    label_column = reading.label_column
    if column := tables.find_column(frame, label_column):
        labels = frame[column] if labels is None else labels
        frame = frame.drop(columns=column)
    elif labelled and labels is None:
        raise AcclimateError(
            f"There is no {label_column!r} column in {name}. "
            f"{tables.choice_of_columns(label_column, margins.roles)} "
            "Name the right one with --label-column, and check that the header is the first line."
        )
    labels = labels if labelled else None
    column = tables.find_column(frame, "path")
    is_feature = tables.is_among("path", [*reading.categorical, *reading.text_columns])
    if column and not is_feature and not _embeds_files(frame):
        margins = margins.with_role(column, FILES)
        return Manifest(name, labels, root, _file_names(frame[column]), margins=margins)
    table = Table(name, labels, frame, root, margins=margins)
    if listed := _files_named_by_ids(table):
        return listed
    if not frame.shape[1]:
        raise AcclimateError(f"There are no feature columns and no 'path' column in {name}.")
    return table


def _files_named_by_ids(table: Table) -> Manifest | None:
    """The id column may be the one that lists the files."""
    if (ids := table.margins.ids) is None or not tables.is_text(ids):
        return None
    suffixes = {_suffix(str(cell)) for cell in ids.head(SAMPLE)} - {""}
    listed = replace(table, frame=ids.to_frame()).listed_files(suffixes)
    is_real = listed and _name_files(listed.files, listed.root)
    is_manifest = tables.is_among("path", [ids.name]) or not table.has_features
    return listed if is_real and is_manifest else None
