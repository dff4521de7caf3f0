"""Opening folders, manifests, tables, .npz files and in-memory data, whatever they hold."""

import os
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import pandas as pd

from acclimate.console import warn
from acclimate.data import archives, folders, large_tables, tables
from acclimate.data.folders import SAMPLE, in_usual_folder, locate, name_files, suffix_of
from acclimate.data.in_memory import as_plain
from acclimate.data.items import FILES, GROUP, Items, Margins, set_aside
from acclimate.data.labels import class_name as class_name
from acclimate.data.labels import class_names as class_names
from acclimate.data.labels import joined, keys_of
from acclimate.data.labels import natural_order as natural_order
from acclimate.data.options import Reading
from acclimate.data.splitters import group_names
from acclimate.data.table_files import is_table_file
from acclimate.errors import AcclimateError

Input: TypeAlias = (
    str | os.PathLike[str] | np.ndarray | pd.DataFrame | Mapping[Any, Any] | tuple[Any, Any] | Items
)
"""A path, data in memory (see `as_plain`), or a pair (data in memory, labels)."""

MAX_NUMBERS_BESIDE_FILES = 3
"""A manifest may give a width, a height and a number. A table with more holds features."""
MISSING_FILES_CLAIM = 0.55
"""Above a plain table's, so that the user hears of the files, and below a text's."""
_FILE_COLUMN = re.compile(r"file|fname|path|clip|audio|sound|image|img|recording", re.IGNORECASE)
"""Only under such a name may cells be files' names without their suffix."""


@dataclass(frozen=True)
class Folder:
    """A tree of files, or one file. When `labelled`, the top folders name the classes."""

    name: str
    root: Path
    files: list[str]
    labelled: bool

    def share(self, suffixes: Collection[str]) -> float:
        return sum(suffix_of(file) in suffixes for file in self.files) / max(1, len(self.files))

    def inside(self, top: str, name: str) -> "Folder":
        return Folder(name, self.root / top, folders.below(top, self.files), self.labelled)

    def items(self, kind: str, suffixes: Collection[str], noun: str) -> Items | None:
        own = [file for file in self.files if suffix_of(file) in suffixes]
        if not own:
            return None
        if others := [file for file in self.files if suffix_of(file) not in suffixes]:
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
        if self.margins.groups is not None:
            items = replace(items, groups=group_names(self.margins.groups, self.name))
        return (
            replace(items, as_typed=self.as_typed) if isinstance(content, pd.DataFrame) else items
        )


@dataclass(frozen=True)
class Manifest(_Listed):
    """Files that a column or a list names."""

    root: Path
    files: list[str]
    """As they are written."""
    found: list[str] | None
    """Their paths from `root`, or None if most are missing."""

    def share(self, suffixes: Collection[str]) -> float:
        files = self.found or self.files
        return sum(suffix_of(file) in suffixes for file in files) / max(1, len(files))

    def listed(self, kind: str) -> Items:
        paths = [self.root / file for file in self.found or self.files]
        return self.items(kind, paths, np.array(self.files, object))


@dataclass(frozen=True)
class Table(_Listed):
    frame: pd.DataFrame
    """Without the label, the id and the dropped columns."""
    root: Path = Path()

    def count_number_columns(self) -> int:
        sample = self.frame.head(SAMPLE)
        is_number = (
            pd.to_numeric(cells.map(str), errors="coerce").notna().any()
            for _, cells in sample.iloc[:, : 10 * SAMPLE].items()
        )
        return int(sum(is_number))

    @property
    def has_features(self) -> bool:
        return self.count_number_columns() > MAX_NUMBERS_BESIDE_FILES

    def manifest(self, cells: pd.Series, suffixes: Collection[str] | None = None) -> Manifest:
        files, margins = _file_names(cells), self.margins.with_role(str(cells.name), FILES)
        found = locate(files, self.root, self.name, suffixes)
        return Manifest(self.name, self.labels, self.root, files, found, margins=margins)

    def _may_name_files(self, column: str) -> bool:
        is_lone_id = self.frame.shape[1] == 1 and column.casefold().endswith(("id", "name"))
        if not (is_lone_id or _FILE_COLUMN.search(column)):
            return False
        cells = self.frame[column].head(SAMPLE)
        return (cells.dtype.kind in "iu" or tables.is_text(cells)) and cells.is_unique

    def listed_files(self, suffixes: Collection[str]) -> Manifest | None:
        """The files that a column names, whatever it is called.

        Missing files count too, if the table has little else.
        """
        missing = None
        for column, dtype in self.frame.dtypes.items():
            cells = self.frame[column].head(SAMPLE) if dtype.kind in "OU" else ()
            names = (str(cell) for cell in cells if isinstance(cell, str | os.PathLike))
            has_suffixes = sum(suffix_of(name) in suffixes for name in names) > len(cells) / 2
            if has_suffixes or self._may_name_files(str(column)):
                listed = self.manifest(self.frame[column], suffixes)
                if listed.found and listed.share(suffixes) > 0.5:
                    return listed
                missing = missing or (listed if has_suffixes else None)
        return missing if self.frame.shape[1] <= 1 + MAX_NUMBERS_BESIDE_FILES else None

    def claim_by_files(
        self, suffixes: Collection[str], most_numbers: int = MAX_NUMBERS_BESIDE_FILES
    ) -> float:
        """The claim of a kind whose files have these suffixes."""
        if not (listed := self.listed_files(suffixes)):
            return 0
        if (count := self.count_number_columns()) > most_numbers:
            warn(
                f"{self.name} lists files such as {listed.files[0]!r}, but has {count} columns of "
                "numbers, so it is read as a table. To learn from the files, name their column "
                "'path'."
            )
            return 0
        return 1 if listed.found else MISSING_FILES_CLAIM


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
            if labelled:
                labels = joined(labels, keys_of(frame, labels, reading), reading, name)
        opened = _open_frame(frame, name, Path(), labelled, reading, labels)
        return replace(opened, margins=replace(opened.margins, index=index))
    labels = labels if labelled else None
    margins = Margins(index=content.index if isinstance(content, pd.Series) else None)
    keys = [] if margins.index is None else [margins.index]
    if plain.dtype == object and plain.ndim == 1 and name_files(plain, Path()):
        files = [Path(file).as_posix() for file in plain]
        keys = keys or [pd.RangeIndex(len(files))]
        labels = joined(labels, [*keys, pd.Index(files)], reading, "the list")
        return Manifest("the list", labels, Path(), files, files, margins=margins)
    labels = joined(labels, keys, reading, "the Series") if keys else labels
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
    if not isinstance(given, str | os.PathLike) or not os.path.exists(given):
        return False
    path = Path(given)
    if path.is_dir():
        return bool(folders.table_parts(path, list(folders.walk(path))))
    return path.is_file() and is_table_file(path) and not archives.is_archive(path)


def _open_path(
    path: Path, labelled: bool, reading: Reading, array_keys: Sequence[str], is_source: bool
) -> Container:
    if not os.path.exists(path):  # Unlike `Path.exists`, this takes a text of any length.
        advice = " To give a text itself, put it in a list." * (len(str(path).split()) > 2)
        shown = str(path) if len(str(path)) < tables.LONGEST_LISTED else tables.listing([path])
        raise AcclimateError(f"{shown} does not exist.{advice}")
    if path.is_dir():
        whole = Folder(str(path), path, list(folders.walk(path)), labelled)
        return _open_folder(whole, reading, is_source)
    if path.suffix.lower() == ".npz":
        return _open_npz(path, labelled, reading, array_keys)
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
    is_needed = labelled or reading.id_column or reading.group_column
    return (_listed_by(table, folder, reading) if is_needed else None) or folder


def _listed_by(table: str, folder: Folder, reading: Reading) -> Manifest | None:
    """None if the table is about something else, and the folders may name the classes."""
    frame = tables.read_table(folder.root / table, reading)
    has_classes = len({file.rpartition("/")[0] for file in folder.files}) > 1
    wanted = (
        reading.label_column if folder.labelled else str(reading.id_column or reading.group_column)
    )
    if (has_classes or not folder.labelled) and not tables.find_column(frame, wanted):
        return None
    opened = _open_frame(frame, f"{folder.name}/{table}", folder.root, folder.labelled, reading)
    if isinstance(opened, Table):
        listed = opened.listed_files(set(map(suffix_of, folder.files)))
        return listed if listed and listed.found else None
    return opened if opened.found else None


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


def _open_npz(path: Path, labelled: bool, reading: Reading, array_keys: Sequence[str]) -> Array:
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
        margins = Margins()
        if reading.group_column and reading.group_column in arrays:
            groups = pd.Series(group_names(arrays[reading.group_column], str(path)))
            if len(groups) != shape[0]:
                raise AcclimateError(
                    f"{path} has {shape[0]:,} items, but {len(groups):,} groups in "
                    f"{reading.group_column!r}. Give one group for each item."
                )
            margins = Margins({reading.group_column: GROUP}, groups=groups)

    def load() -> np.ndarray:
        with _npz(path) as arrays:
            return arrays[key]

    return Array(str(path), labels, key, shape, dtype, load, margins=margins)


def _file_names(cells: pd.Series) -> list[str]:
    return [tables.from_text_cell(str(cell)).replace("\\", "/") for cell in cells]


def _embeds_files(frame: pd.DataFrame) -> bool:
    """As bytes, or in Hugging Face's cells of {bytes, path}."""
    cells = frame.head(1).values.flat
    contents = (cell.get("bytes") if isinstance(cell, dict) else cell for cell in cells)
    return any(isinstance(content, bytes) for content in contents)


def _open_frame(
    frame: pd.DataFrame, name: str, root: Path, labelled: bool, reading: Reading, labels: Any = None
) -> Manifest | Table:
    if frame.shape == (0, 0):
        raise AcclimateError(f"There are no rows in {name}.")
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
    table = Table(name, labels, frame, root, margins=margins)
    if column and not is_feature and not _embeds_files(frame):
        return table.manifest(frame[column])
    if listed := _files_named_by_ids(table):
        return listed
    if not frame.shape[1]:
        raise AcclimateError(f"There are no feature columns and no 'path' column in {name}.")
    return table


def _files_named_by_ids(table: Table) -> Manifest | None:
    """The id column may be the one that lists the files."""
    if (ids := table.margins.ids) is None:
        return None
    if not tables.is_among("path", [ids.name]) and table.has_features:
        return None
    # Most ids are not files, so they are searched for only where something says that they are.
    is_likely = not table.frame.shape[1] or _FILE_COLUMN.search(str(ids.name))
    if not (is_likely or in_usual_folder(_file_names(ids.head(SAMPLE)), table.root, table.name)):
        return None
    listed = table.manifest(ids)
    return listed if listed.found else None
