"""Opening an input, whatever it holds.

A path or data in memory becomes one of four containers: a `Folder`, a `Manifest`, a `Table` or an
`Array`. `modalities/reading.py` then decides which kind of data is inside.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from acclimate.console import warn
from acclimate.data import archives, table_files, tables
from acclimate.data.in_memory import as_plain, from_torch_data, is_splits
from acclimate.data.items import FILES, GROUP, Items, RowMetadata, set_aside, written_ids
from acclimate.data.labels import class_names, joined_by_index, keys_of, natural_order
from acclimate.data.numbers import is_text
from acclimate.data.options import Reading
from acclimate.data.splitters import group_names
from acclimate.data.table_files import PARSERS, is_table_file
from acclimate.data.tables import find_column, is_among, listing
from acclimate.errors import AcclimateError

Input: TypeAlias = (
    str | os.PathLike[str] | np.ndarray | pd.DataFrame | Mapping[Any, Any] | tuple[Any, Any] | Items
)
"""A path, data in memory (see `as_plain`), or a pair (data in memory, labels)."""

SAMPLE = 20
"""How many cells are examined to decide what a column or a list holds."""
MAX_NUMBERS_BESIDE_FILES = 3
"""A manifest may give a width, a height and a number. A table with more holds features."""
_FILE_COLUMN = re.compile(r"file|fname|path|clip|audio|sound|image|img|recording", re.IGNORECASE)
"""Only in a column with such a name may the cells be file names without their suffix."""


def _suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _share_of(files: Sequence[str], suffixes: Collection[str]) -> float:
    """Return the share of the files that have one of the suffixes."""
    return sum(_suffix_of(file) in suffixes for file in files) / max(1, len(files))


# The containers


@dataclass(frozen=True)
class Folder:
    """A tree of files, or one file. When `labelled`, the top folders name the classes."""

    name: str
    root: Path
    files: list[str]
    labelled: bool

    def share(self, suffixes: Collection[str]) -> float:
        return _share_of(self.files, suffixes)

    def inside(self, top: str, name: str) -> "Folder":
        return Folder(name, self.root / top, _below(top, self.files), self.labelled)

    def unwrapped(self) -> "Folder":
        """Step into any folder that holds everything, as archives usually have."""
        top = self.files[0].partition("/")[0] if self.files else ""
        inner = self.inside(top, self.name)
        is_wrapper = top and "=" not in top and len(inner.files) == len(self.files)
        return inner.unwrapped() if is_wrapper else self

    def items(self, kind: str, suffixes: Collection[str], noun: str) -> Items | None:
        """Return an item for each file with one of the suffixes, or None if there is none."""
        if not (files := [file for file in self.files if _suffix_of(file) in suffixes]):
            return None
        if others := [file for file in self.files if _suffix_of(file) not in suffixes]:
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
        """Return an item for each row. Ids come from the id column, `ids` or the row numbers."""
        metadata, count = self.metadata, len(content)
        if metadata.ids is not None:
            ids = written_ids(metadata.ids)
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
    """The files whose names are in a table's column or in a list."""

    root: Path
    files: list[str]
    """As they are written."""
    found: list[str] | None
    """Their paths from `root`, or None if most are missing."""

    def share(self, suffixes: Collection[str]) -> float:
        return _share_of(self.found or self.files, suffixes)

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
        found = _locate(files, self.root, self.name, suffixes)
        return Manifest(self.name, self.labels, self.root, files, found, metadata=metadata)

    def _may_name_files(self, column: str) -> bool:
        """Return whether the column may hold the names of files without their suffix."""
        is_lone_id = self.frame.shape[1] == 1 and column.casefold().endswith(("id", "name"))
        if not (is_lone_id or _FILE_COLUMN.search(column)):
            return False
        cells = self.frame[column].head(SAMPLE)
        return (cells.dtype.kind in "iu" or is_text(cells)) and cells.is_unique

    def listed_files(self, suffixes: Collection[str]) -> Manifest | None:
        """Return the files with these suffixes that a column names, whatever it is called.

        Missing files count too if the table has little else, so that the user hears of them.
        """
        missing = None
        for column, dtype in self.frame.dtypes.items():
            cells = self.frame[column].head(SAMPLE) if dtype.kind in "OU" else ()
            names = [str(cell) if isinstance(cell, str | os.PathLike) else "" for cell in cells]
            has_suffixes = _share_of(names, suffixes) > 0.5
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
    if is_splits(given):
        given = given[_split_to_use("the DatasetDict", given, is_source and labelled)]
    if not isinstance(given, str | os.PathLike):
        given = from_torch_data(given)
        content, labels = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        if isinstance(plain := as_plain(content), pd.DataFrame):
            return _open_dataframe(plain, labels, labelled, reading)
        return _open_array(plain, content, labels if labelled else None, reading)
    path = Path(given)
    if not os.path.exists(path):  # Unlike `Path.exists`, this takes a text of any length.
        advice = " To give a text itself, put it in a list." * (len(str(path).split()) > 2)
        shown = str(path) if len(str(path)) < tables.LONGEST_LISTED else listing([path])
        raise AcclimateError(f"{shown} does not exist.{advice}")
    if path.is_dir() or path.name.lower().endswith(archives.ARCHIVES):
        root = path if path.is_dir() else archives.unpacked(path)
        folder = Folder(str(path), root, list(_walk(root)), labelled)
        return _open_folder(folder if root == path else folder.unwrapped(), reading, is_source)
    if path.suffix.lower() == ".npz":
        return _open_npz(path, labelled, reading, array_keys)
    if not is_table_file(path):
        return Folder(str(path), path.parent, [] if labelled else [path.name], labelled)
    is_large = path.stat().st_size > tables.LARGE_BYTES
    frame = tables.read_large(path, reading) if is_large else tables.read_table(path, reading)
    opened = _open_frame(frame, str(path), path.parent, labelled, reading)
    return replace(opened, as_typed=partial(_cells_as_typed, path, reading)) if is_large else opened


def open_in_parts(path: Path, reading: Reading) -> Iterator[Manifest | Table]:
    """Yield the parts of an unlabelled table in a file or a folder. Any other input has none."""
    if os.path.isdir(path) and (splits := _table_parts(path, list(_walk(path)))):
        names, root = splits[_split_to_use(str(path), splits, is_source=False)], path
        frames = tables.read_folder(path, names, reading, table_files.CELLS_AT_ONCE)
    elif os.path.isfile(path) and is_table_file(path):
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
    """Read a large table's features again, without turning any cell into a number."""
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
    """Open an array, or a list of files. `array` is what `as_plain` made of `given`."""
    metadata = RowMetadata(index=given.index if isinstance(given, pd.Series) else None)
    if array.dtype == object and array.ndim == 1 and _name_files(array, Path()):
        files = [Path(file).as_posix() for file in array]
        index = pd.RangeIndex(len(files)) if metadata.index is None else metadata.index
        labels = joined_by_index(labels, [index, pd.Index(files)], reading, "the list")
        return Manifest("the list", labels, Path(), files, files, metadata=metadata)
    if metadata.index is not None:
        labels = joined_by_index(labels, [metadata.index], reading, "the Series")
    from_torch = hasattr(given[0] if isinstance(given, list) and given else given, "detach")
    opened = Array("the array", labels, None, array.shape, array.dtype, lambda: array, from_torch)
    return replace(opened, metadata=metadata)


# Folders, whose layout shows in the names of their files

CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini"})
_SPLIT = re.compile(
    r"(?:.*[_ -])?(?:(?P<train>train(?:ing)?)|val(?:id(?:ation)?)?|dev|eval|test(?:ing)?)"
    r"[_ -]?(?:set|data|images|\d+)?",
    re.IGNORECASE,
)
_SHARD = re.compile(r"(?P<split>.*)-\d+-of-\d+")
_PART = re.compile(r"(?:part|data|chunk|shard)[-_.]?\d|\d+[_.]|[0-9a-f-]{32}")


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.casefold() in CLUTTER


def _walk(folder: Path, above: frozenset[Path] = frozenset(), prefix: str = "") -> Iterator[str]:
    """Yield the relative names of the files below `folder`, following links but not loops."""
    if (real := folder.resolve()) in above:
        return
    entries = (entry for entry in os.scandir(folder) if not _is_clutter(entry.name))
    for entry in sorted(entries, key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _walk(Path(entry), above | {real}, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name


def _below(top: str, files: list[str]) -> list[str]:
    """Return the files in the folder `top`, named from there."""
    return [file.removeprefix(f"{top}/") for file in files if file.startswith(f"{top}/")]


def _training_split(names: Collection[str]) -> str | None:
    """Return the one name among these that is like `train`."""
    found = [name for name in names if (split := _SPLIT.fullmatch(name)) and split["train"]]
    return found[0] if len(found) == 1 else None


def _split_folders(files: list[str]) -> set[str]:
    """Return top folders such as train, val and test. Beside `bus`, a flat `train` is a class."""
    tops = {file.partition("/")[0] for file in files if "/" in file}
    splits = set(filter(_SPLIT.fullmatch, tops))
    if (train := _training_split(splits)) is None:
        return set()
    has_classes = any("/" in file for file in _below(train, files))
    return splits if sum([splits == tops, len(splits) > 1, has_classes]) >= 2 else set()


def _table_parts(folder: Path, files: list[str]) -> dict[str, list[str]]:
    """Return the files of a table that Spark, Dask or Hugging Face wrote in parts, by split."""
    notes = ("dataset_infos.json", "dataset_info.json", "state.json", "readme.md")
    parts = [file for file in files if not (file.startswith("_") or file.lower() in notes)]
    splits = defaultdict(list)
    for part in parts:
        *folders, name = part.split("/")
        is_keyed, shard = folders and all("=" in step for step in folders), _SHARD.match(name)
        is_flat = not folders and (len(parts) == 1 or is_table_file(folder) or _PART.match(name))
        if not (is_table_file(Path(name)) and (shard or is_keyed or is_flat)):
            return {}
        split = "/".join([*folders, shard["split"]]) if shard and not is_keyed else ""
        splits[split.removeprefix("data/")].append(part)
    return {split: sorted(names, key=natural_order) for split, names in splits.items()}


def _split_to_use(name: str, splits: Collection[str], is_source: bool) -> str:
    if len(splits) == 1:
        return next(iter(splits))
    train, shown = _training_split(splits), listing(sorted(splits))
    if train is None or not is_source:
        raise AcclimateError(f"{name} holds the splits {shown}. Give only one of them.")
    warn(f"{name} holds the splits {shown}. Only {train!r} is used for training.")
    return train


def _open_folder(folder: Folder, reading: Reading, is_source: bool) -> Container:
    """Open a folder of a table's parts, of splits, or of files and perhaps a table of them."""
    name, root, labelled = folder.name, folder.root, folder.labelled
    if parts := _table_parts(root, folder.files):
        split = _split_to_use(name, parts, is_source and labelled)
        (frame,) = tables.read_folder(root, parts[split], reading)
        return _open_frame(frame, name, root, labelled, reading)
    if labelled and (splits := _split_folders(folder.files)):
        split = _split_to_use(name, splits, is_source)
        return _open_folder(folder.inside(split, f"{name}/{split}"), reading, is_source)
    # A table such as Hugging Face's metadata.csv may list the files beside it.
    named = (file for file in folder.files if file.lower().startswith(("metadata.", "labels.")))
    table = next((file for file in named if "/" not in file and is_table_file(Path(file))), None)
    folder = replace(folder, files=[file for file in folder.files if file != table])
    wanted = reading.label_column if labelled else reading.id_column or reading.group_column
    if not (table and wanted):
        return folder
    frame = tables.read_table(root / table, reading)
    has_classes = len({file.rpartition("/")[0] for file in folder.files}) > 1
    if (has_classes or not labelled) and not find_column(frame, wanted):
        return folder  # The table is about something else.
    opened = _open_frame(frame, f"{name}/{table}", root, labelled, reading)
    suffixes = set(map(_suffix_of, folder.files))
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
            "Save plain arrays of numbers or strings with numpy.savez."
        ) from error


def _open_npz(path: Path, labelled: bool, reading: Reading, array_keys: Sequence[str]) -> Array:
    with _npz(path) as arrays:
        if not (key := next((key for key in array_keys if key in arrays), None)):
            wanted = " or ".join(map(repr, array_keys))
            raise AcclimateError(f"{path} needs an array named {wanted}; it has {listing(arrays)}.")
        with arrays.zip.open(f"{key}.npy") as member:
            if np.lib.format.read_magic(member) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(member)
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


def _open_frame(
    frame: pd.DataFrame, name: str, root: Path, labelled: bool, reading: Reading, labels: Any = None
) -> Manifest | Table:
    """Separate a table's labels and ids from the rest, which is a manifest if it has a `path`."""
    if frame.shape == (0, 0):
        raise AcclimateError(f"There are no rows in {name}.")
    frame = tables.renamed(frame)
    if labelled and labels is None:
        labels = frame[tables.named_column(frame, reading.label_column, name, "--label-column")]
    frame, metadata = set_aside(frame, reading)
    if label := find_column(frame, reading.label_column):
        frame = frame.drop(columns=label)
    table = Table(name, labels if labelled else None, frame, root, metadata=metadata)
    is_feature = is_among("path", [*reading.categorical, *reading.text_columns])
    if (column := find_column(frame, "path")) and not is_feature:
        # Cells may hold the files themselves: as bytes, or as Hugging Face's {bytes, path}.
        row = frame.head(1).values.flat
        cells = (cell.get("bytes") if isinstance(cell, dict) else cell for cell in row)
        if not any(isinstance(cell, bytes) for cell in cells):
            return table.manifest(frame[column])
    if _ids_may_name_files(table) and (listed := table.manifest(metadata.ids)).found:
        return listed
    if not frame.shape[1]:
        raise AcclimateError(f"There are no feature columns and no 'path' column in {name}.")
    return table


def _ids_may_name_files(table: Table) -> bool:
    """Return whether the ids are worth searching for as files. Most ids are not files."""
    ids = table.metadata.ids
    if ids is None or (not is_among("path", [ids.name]) and table.has_features):
        return False
    if not table.frame.shape[1] or _FILE_COLUMN.search(str(ids.name)):
        return True
    return bool(_in_usual_folder(_file_names(ids.head(SAMPLE)), table.root, table.name))


# Finding the files that a table lists

MAX_DEPTH, MAX_FOLDERS = 4, 20_000
"""Limits on the search, since a table may be in a home folder with a huge tree below it."""
_FOLDER_OF_TABLES = re.compile(r"meta|label|annot|ground|csv|split|list", re.IGNORECASE)
_SIDECARS = (*PARSERS, ".txt", ".xml")


def _name_files(names: Sequence[Any] | np.ndarray, root: Path) -> bool:
    """Return whether most of these are the paths of files, from `root`."""
    if not all(isinstance(name, str | os.PathLike) for name in names):
        return False
    sample = names[:: max(1, len(names) // SAMPLE)]
    return sum(os.path.isfile(root / name) for name in sample) > len(sample) / 2


def _in_usual_folder(names: list[str], root: Path, table: str) -> list[str] | None:
    """Look for the files beside the table, in a folder of its name, and in images/."""
    for prefix in ("", Path(table).name.partition(".")[0], "images"):
        if _name_files(names, root / prefix):
            return [os.path.join(prefix, name) for name in names]
    return None


def _files_below(top: Path) -> Iterator[str]:
    """Yield the files that are not too far down, the nearest first."""
    prefixes = [""]
    for prefix in islice(prefixes, MAX_FOLDERS):
        _, folders, files = next(os.walk(top / prefix), ("", [], []))
        yield from (prefix + file for file in sorted(files))
        if prefix.count("/") < MAX_DEPTH:
            prefixes += [f"{prefix}{name}/" for name in sorted(folders) if not _is_clutter(name)]


def _searched(
    names: list[str], top: Path, table: str, suffixes: Collection[str] | None
) -> list[str] | None:
    """Look for the files in every folder below `top`. A name may lack its suffix."""
    wanted = set(names)
    matches = defaultdict[str, dict[str, str]](dict)  # What each name would mean in each folder.
    for file in _files_below(top):
        stem, suffix = os.path.splitext(file)
        is_of_kind = suffix.lower() in suffixes if suffixes else suffix.lower() not in _SIDECARS
        for steps in (spelling.split("/") for spelling in (file, stem if is_of_kind else file)):
            for depth in range(len(steps)):
                if (name := "/".join(steps[depth:])) in wanted:
                    matches[name].setdefault("/".join(steps[:depth]), file)
    if len(matches) <= len(wanted) / 2:
        return None
    # The folder that has most of the names wins, and then one that is named after the table.
    stem, chosen = Path(table).name.partition(".")[0].casefold(), {}
    counts = Counter(folder for files in matches.values() for folder in files)
    rank = {folder: (count, stem in folder.casefold()) for folder, count in counts.items()}
    for name, files in matches.items():
        best = max(rank[folder] for folder in files)
        chosen[name], *others = (file for folder, file in files.items() if rank[folder] == best)
        if others:
            raise AcclimateError(
                f"{name!r} in {table} could be any of {listing([chosen[name], *others], 3)}. "
                "Write each file's path relative to the folder that the table is in."
            )
    return [chosen.get(name, name) for name in names]


def _locate(
    names: list[str], root: Path, table: str, suffixes: Collection[str] | None = None
) -> list[str] | None:
    """Return each named file's path from `root`, the table's folder. None if most are missing."""
    found = _in_usual_folder(names, root, table) or _searched(names, root, table, suffixes)
    if found or not _FOLDER_OF_TABLES.match(root.resolve().name):
        return found
    found = _searched(names, root / "..", table, suffixes)  # As in meta/clips.csv beside audio/.
    return found and [os.path.join("..", file) for file in found]
