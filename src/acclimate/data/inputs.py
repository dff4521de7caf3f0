"""Opening an input, whatever it holds.

A path or data in memory becomes one of four containers: a `Folder`, a `Manifest`, a `Table` or an
`Array`. `modalities/reading.py` then decides which kind of data is inside.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from acclimate.console import warn
from acclimate.data import archives, folders, table_files, tables
from acclimate.data.folders import SAMPLE, suffix_of
from acclimate.data.in_memory import as_plain
from acclimate.data.items import FILES, GROUP, Items, RowMetadata, set_aside
from acclimate.data.labels import class_names, joined_by_index, keys_of
from acclimate.data.options import Reading
from acclimate.data.splitters import group_names
from acclimate.data.tables import find_column, is_among, listing
from acclimate.errors import AcclimateError

Input: TypeAlias = (
    str | os.PathLike[str] | np.ndarray | pd.DataFrame | Mapping[Any, Any] | tuple[Any, Any] | Items
)
"""A path, data in memory (see `as_plain`), or a pair (data in memory, labels)."""

MAX_NUMBERS_BESIDE_FILES = 3
"""A manifest may give a width, a height and a number. A table with more holds features."""
_FILE_COLUMN = re.compile(r"file|fname|path|clip|audio|sound|image|img|recording", re.IGNORECASE)
"""Only under such a name may cells be files' names without their suffix."""


def share_of(files: Sequence[str], suffixes: Collection[str]) -> float:
    """Return the share of the files that have one of the suffixes."""
    return sum(suffix_of(file) in suffixes for file in files) / max(1, len(files))


# The containers


@dataclass(frozen=True)
class Folder:
    """A tree of files, or one file. When `labelled`, the top folders name the classes."""

    name: str
    root: Path
    files: list[str]
    labelled: bool

    def share(self, suffixes: Collection[str]) -> float:
        return share_of(self.files, suffixes)

    def inside(self, top: str, name: str) -> "Folder":
        return Folder(name, self.root / top, folders.below(top, self.files), self.labelled)

    def items(self, kind: str, suffixes: Collection[str], noun: str) -> Items | None:
        """Return an item for each file with one of the suffixes, or None if there is none."""
        if not (files := [file for file in self.files if suffix_of(file) in suffixes]):
            return None
        if others := [file for file in self.files if suffix_of(file) not in suffixes]:
            warn(f"Ignoring files in {self.name} that are not {noun}: {listing(others, 3)}.")
        # Names from another system's encoding are not valid text; their odd bytes are spelt out.
        ids, labels = [os.fsencode(file).decode(errors="backslashreplace") for file in files], None
        if self.labelled:
            if loose := [name for name in ids if "/" not in name]:
                raise AcclimateError(
                    f"{self.name} has {noun} outside any class folder: {listing(loose, 3)}. "
                    "Put each labelled file in a folder named after its class."
                )
            labels = class_names([name.split("/")[0] for name in ids], len(ids), self.name)
        paths = [self.root / file for file in files]
        return Items(self.name, np.array(ids, object), paths, labels, kind=kind)


@dataclass(frozen=True)
class _Rows:
    """A container whose labels, ids and groups come one for each row."""

    name: str
    labels: Any
    """As the user gave them, and always None for an input opened as unlabelled."""
    metadata: RowMetadata = field(default_factory=RowMetadata, kw_only=True)
    first_row: int = field(default=0, kw_only=True)
    """Where this part of a long table starts."""
    as_typed: Callable[[], pd.DataFrame] | None = field(default=None, kw_only=True)

    def items(self, kind: str, content: Any, ids: np.ndarray | None = None) -> Items:
        """Return an item for each row. An id column overrules `ids`, which default to numbers."""
        metadata, count = self.metadata, len(content)
        if metadata.ids is not None:
            ids = metadata.written_ids()
        return Items(
            self.name,
            self.first_row + np.arange(count) if ids is None else ids,
            content,
            None if self.labels is None else class_names(self.labels, count, self.name),
            kind=kind,
            metadata=metadata,
            groups=None if metadata.groups is None else group_names(metadata.groups, self.name),
            as_typed=self.as_typed if isinstance(content, pd.DataFrame) else None,
        )


@dataclass(frozen=True)
class Manifest(_Rows):
    """Files that a column or a list names."""

    root: Path
    files: list[str]
    """As they are written."""
    found: list[str] | None
    """Their paths from `root`, or None if most are missing."""

    def share(self, suffixes: Collection[str]) -> float:
        return share_of(self.found or self.files, suffixes)

    def listed(self, kind: str) -> Items:
        paths = [self.root / file for file in self.found or self.files]
        return self.items(kind, paths, np.array(self.files, object))


@dataclass(frozen=True)
class Table(_Rows):
    """Columns of any type, which may yet turn out to hold or to name files."""

    frame: pd.DataFrame
    """Without the label, the id and the dropped columns."""
    root: Path = Path()

    def count_number_columns(self) -> int:
        sample = self.frame.iloc[:SAMPLE, : 10 * SAMPLE].map(str)
        return int(sample.apply(pd.to_numeric, errors="coerce").notna().any().sum())

    @property
    def has_features(self) -> bool:
        return self.count_number_columns() > MAX_NUMBERS_BESIDE_FILES

    def manifest(self, cells: pd.Series, suffixes: Collection[str] | None = None) -> Manifest:
        """Return the files that `cells` name, with this table's labels."""
        files, column, roles = _file_names(cells), str(cells.name), self.metadata.roles
        metadata = replace(self.metadata, roles={**roles, column: roles.get(column) or FILES})
        found = folders.locate(files, self.root, self.name, suffixes)
        return Manifest(self.name, self.labels, self.root, files, found, metadata=metadata)

    def _may_name_files(self, column: str) -> bool:
        """Return whether the column may hold the names of files without their suffix."""
        is_lone_id = self.frame.shape[1] == 1 and column.casefold().endswith(("id", "name"))
        if not (is_lone_id or _FILE_COLUMN.search(column)):
            return False
        cells = self.frame[column].head(SAMPLE)
        return (cells.dtype.kind in "iu" or tables.is_text(cells)) and cells.is_unique

    def listed_files(self, suffixes: Collection[str]) -> Manifest | None:
        """Return the files with these suffixes that a column names, whatever it is called.

        Missing files count too if the table has little else, so that the user hears of them.
        """
        missing = None
        for column, dtype in self.frame.dtypes.items():
            cells = self.frame[column].head(SAMPLE) if dtype.kind in "OU" else ()
            names = [str(cell) if isinstance(cell, str | os.PathLike) else "" for cell in cells]
            has_suffixes = share_of(names, suffixes) > 0.5
            if has_suffixes or self._may_name_files(str(column)):
                listed = self.manifest(self.frame[column], suffixes)
                if listed.found and listed.share(suffixes) > 0.5:
                    return listed
                missing = missing or (listed if has_suffixes else None)
        return missing if self.frame.shape[1] <= 1 + MAX_NUMBERS_BESIDE_FILES else None


@dataclass(frozen=True)
class Array(_Rows):
    """An array. Check `shape` before `load`, since a small compressed file can hold a huge one."""

    key: str | None
    """Its name in an .npz file, or None in memory."""
    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]
    from_torch: bool = False


Container: TypeAlias = Folder | Manifest | Table | Array


# Opening


def open_input(
    given: Any, labelled: bool, reading: Reading, array_keys: Sequence[str], is_source: bool = True
) -> Container:
    """Open a path or data in memory. Unless `labelled`, its labels never leave this function.

    `array_keys` are the names to look for in an .npz file. Of labelled data in several splits, a
    source is the training split, and other inputs must name theirs.
    """
    if isinstance(given, Container):
        return given
    if not isinstance(given, str | os.PathLike):
        content, labels = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        if isinstance(plain := as_plain(content), pd.DataFrame):
            return _open_dataframe(plain, labels, labelled, reading)
        return _open_array(plain, content, labels if labelled else None, reading)
    path = Path(given)
    if not os.path.exists(path):  # Unlike `Path.exists`, this takes a text of any length.
        advice = " To give a text itself, put it in a list." * (len(str(path).split()) > 2)
        shown = str(path) if len(str(path)) < tables.LONGEST_LISTED else listing([path])
        raise AcclimateError(f"{shown} does not exist.{advice}")
    if path.is_dir() or archives.is_archive(path):
        root = path if path.is_dir() else archives.unpacked(path)
        folder = Folder(str(path), root, list(folders.walk(root)), labelled)
        while root != path and (top := folders.wrapper(folder.files)):
            folder = folder.inside(top, folder.name)
        return _open_folder(folder, reading, is_source)
    if path.suffix.lower() == ".npz":
        return _open_npz(path, labelled, reading, array_keys)
    if not table_files.is_table_file(path):
        return Folder(str(path), path.parent, [] if labelled else [path.name], labelled)
    is_large = path.stat().st_size > tables.LARGE_BYTES
    frame = tables.read_large(path, reading) if is_large else tables.read_table(path, reading)
    opened = _open_frame(frame, str(path), path.parent, labelled, reading)
    return replace(opened, as_typed=partial(_cells_as_typed, path, reading)) if is_large else opened


def open_in_parts(path: Path, reading: Reading) -> Iterator[Manifest | Table]:
    """Yield the parts of an unlabelled table in a file or a folder. Any other input has none."""
    if os.path.isdir(path) and (splits := folders.table_parts(path, list(folders.walk(path)))):
        names, root = splits[_split_to_use(str(path), splits, is_source=False)], path
        frames = tables.read_folder(path, names, reading, table_files.CELLS_AT_ONCE)
    elif os.path.isfile(path) and table_files.is_table_file(path):
        frames, root = tables.read_in_parts(path, reading), path.parent
    else:
        return
    start = 0
    for frame, following in pairwise(chain(frames, [None])):
        assert frame is not None
        end, name = start + len(frame), str(path)
        if start or following is not None:
            name += f" (rows {start + 1:,} to {end:,})"
        opened = _open_frame(frame.set_axis(range(start, end)), name, root, False, reading)
        yield replace(opened, first_row=start)
        start = end


def _cells_as_typed(path: Path, reading: Reading) -> pd.DataFrame:
    frame = set_aside(tables.read_table(path, reading), reading)[0]
    return frame.drop(columns=find_column(frame, reading.label_column) or [])


# Data in memory


def _open_dataframe(
    given: pd.DataFrame, labels: Any, labelled: bool, reading: Reading
) -> Manifest | Table:
    name, index = "the DataFrame", given.index
    if labels is None:
        frame = tables.tidy_rows(given, name, reading)
        frame, index = frame.reset_index(drop=True), index[frame.index]
    else:  # No row may be left out, since labels may go by position.
        tables.check_distinct(given, name)
        frame = tables.with_index_columns(given, reading.named_columns)
        if labelled:
            labels = joined_by_index(labels, keys_of(frame, labels, reading), reading, name)
    opened = _open_frame(frame, name, Path(), labelled, reading, labels)
    return replace(opened, metadata=replace(opened.metadata, index=index))


def _open_array(array: np.ndarray, given: Any, labels: Any, reading: Reading) -> Manifest | Array:
    """`array` is what `as_plain` made of `given`."""
    metadata = RowMetadata(index=given.index if isinstance(given, pd.Series) else None)
    if array.dtype == object and array.ndim == 1 and folders.name_files(array, Path()):
        files = [Path(file).as_posix() for file in array]
        index = pd.RangeIndex(len(files)) if metadata.index is None else metadata.index
        labels = joined_by_index(labels, [index, pd.Index(files)], reading, "the list")
        return Manifest("the list", labels, Path(), files, files, metadata=metadata)
    if metadata.index is not None:
        labels = joined_by_index(labels, [metadata.index], reading, "the Series")
    from_torch = hasattr(given[0] if isinstance(given, list) and given else given, "detach")
    opened = Array("the array", labels, None, array.shape, array.dtype, lambda: array, from_torch)
    return replace(opened, metadata=metadata)


# Folders


def _split_to_use(name: str, splits: Collection[str], is_source: bool) -> str:
    if len(splits) == 1:
        return next(iter(splits))
    train, shown = folders.training_split(splits), listing(sorted(splits))
    if train is None or not is_source:
        raise AcclimateError(f"{name} holds the splits {shown}. Give the files of one alone.")
    warn(f"{name} holds the splits {shown}. Learning from {train!r} alone.")
    return train


def _open_folder(folder: Folder, reading: Reading, is_source: bool) -> Container:
    """A folder holds the parts of a table, or splits, or files and perhaps a table of them."""
    name, root, labelled = folder.name, folder.root, folder.labelled
    if parts := folders.table_parts(root, folder.files):
        split = _split_to_use(name, parts, is_source and labelled)
        (frame,) = tables.read_folder(root, parts[split], reading)
        return _open_frame(frame, name, root, labelled, reading)
    if labelled and (splits := folders.split_folders(folder.files)):
        split = _split_to_use(name, splits, is_source)
        return _open_folder(folder.inside(split, f"{name}/{split}"), reading, is_source)
    if (table := folders.label_table(folder.files)) is None:
        return folder
    folder = replace(folder, files=[file for file in folder.files if file != table])
    wanted = reading.label_column if labelled else reading.id_column or reading.group_column
    if not wanted:
        return folder
    frame = tables.read_table(root / table, reading)
    has_classes = len({file.rpartition("/")[0] for file in folder.files}) > 1
    if (has_classes or not labelled) and not find_column(frame, wanted):
        return folder  # The table is about something else.
    opened = _open_frame(frame, f"{name}/{table}", root, labelled, reading)
    suffixes = set(map(suffix_of, folder.files))
    listed = opened.listed_files(suffixes) if isinstance(opened, Table) else opened
    return listed if listed and listed.found else folder


# NumPy's files


@contextmanager
def _npz(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            yield arrays
    except AcclimateError:
        raise
    except (ValueError, KeyError, *archives.DAMAGE) as error:
        raise AcclimateError(
            f"Cannot read {path}: it is damaged or holds Python objects, which are never loaded. "
            "Save plain number and string arrays with numpy.savez."
        ) from error


def _open_npz(path: Path, labelled: bool, reading: Reading, array_keys: Sequence[str]) -> Array:
    with _npz(path) as arrays:
        if not (key := next((key for key in array_keys if key in arrays), None)):
            wanted = " or ".join(map(repr, array_keys))
            raise AcclimateError(f"{path} needs an array named {wanted}; it has {listing(arrays)}.")
        with arrays.zip.open(f"{key}.npy") as member:
            np.lib.format.read_magic(member)
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        labels, metadata = arrays.get("labels") if labelled else None, RowMetadata()
        if (column := reading.group_column) and column in arrays:
            groups = group_names(arrays[column], str(path), shape[0])
            metadata = RowMetadata({column: GROUP}, groups=pd.Series(groups))

    def load() -> np.ndarray:
        with _npz(path) as arrays:
            return arrays[key]

    return Array(str(path), labels, key, shape, dtype, load, metadata=metadata)


# Tables


def _file_names(cells: pd.Series) -> list[str]:
    return [tables.from_text_cell(str(cell)).replace("\\", "/") for cell in cells]


def _embeds_files(frame: pd.DataFrame) -> bool:
    """Return whether cells hold files: as bytes, or as Hugging Face's {bytes, path}."""
    cells = frame.head(1).values.flat
    contents = (cell.get("bytes") if isinstance(cell, dict) else cell for cell in cells)
    return any(isinstance(content, bytes) for content in contents)


def _open_frame(
    frame: pd.DataFrame, name: str, root: Path, labelled: bool, reading: Reading, labels: Any = None
) -> Manifest | Table:
    """Part a table's labels and ids from the rest, which is a manifest if it has a `path`."""
    if frame.shape == (0, 0):
        raise AcclimateError(f"There are no rows in {name}.")
    frame = frame.rename(columns=str)
    if labelled and labels is None:
        labels = frame[tables.named_column(frame, reading.label_column, name, "--label-column")]
    frame, metadata = set_aside(frame, reading)
    frame = frame.drop(columns=find_column(frame, reading.label_column) or [])
    table = Table(name, labels if labelled else None, frame, root, metadata=metadata)
    is_feature = is_among("path", [*reading.categorical, *reading.text_columns])
    if (column := find_column(frame, "path")) and not is_feature and not _embeds_files(frame):
        return table.manifest(frame[column])
    if _ids_may_name_files(table) and (listed := table.manifest(metadata.ids)).found:
        return listed
    if not frame.shape[1]:
        raise AcclimateError(f"There are no feature columns and no 'path' column in {name}.")
    return table


def _ids_may_name_files(table: Table) -> bool:
    """Most ids are not files, so they are searched for only where something says that they are."""
    ids = table.metadata.ids
    if ids is None or (not is_among("path", [ids.name]) and table.has_features):
        return False
    if not table.frame.shape[1] or _FILE_COLUMN.search(str(ids.name)):
        return True
    return bool(folders.in_usual_folder(_file_names(ids.head(SAMPLE)), table.root, table.name))
