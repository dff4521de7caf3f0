"""What the names of a folder's files say about its layout."""

import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from acclimate.data.labels import natural_order
from acclimate.data.table_files import PARSERS, is_table_file
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError

# What the names of a folder's files say about its layout.

CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini"})
_SPLIT = re.compile(
    r"(?:.*[_ -])?(?:(?P<train>train(?:ing)?)|val(?:id(?:ation)?)?|dev|eval|test(?:ing)?)"
    r"[_ -]?(?:set|data|images|\d+)?",
    re.IGNORECASE,
)
_SHARD = re.compile(r"(?P<split>.*)-\d+-of-\d+")
_PART = re.compile(r"(?:part|data|chunk|shard)[-_.]?\d|\d+[_.]|[0-9a-f-]{32}")


def walk(folder: Path, ancestors: frozenset[Path] = frozenset(), prefix: str = "") -> Iterator[str]:
    """Relative names of the files below `folder`, following links but not loops."""
    if (real := folder.resolve()) in ancestors:
        return
    with os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name.casefold() in CLUTTER:
                continue
            if entry.is_dir():
                yield from walk(Path(entry), ancestors | {real}, f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name


def below(top: str, files: list[str]) -> list[str]:
    return [file.removeprefix(f"{top}/") for file in files if file.startswith(f"{top}/")]


def wrapper(files: list[str]) -> str | None:
    """The one folder that holds everything, as archives usually have."""
    top, slash, _ = files[0].partition("/") if files else ("", "", "")
    return top if slash and "=" not in top and len(below(top, files)) == len(files) else None


def training_split(names: set[str]) -> str | None:
    """The one name among these that is like `train`."""
    found = [name for name in names if (split := _SPLIT.fullmatch(name)) and split["train"]]
    return found[0] if len(found) == 1 else None


def split_folders(files: list[str]) -> set[str]:
    """Top folders such as train, val and test. Beside `bus`, a flat `train` is a class."""
    tops = {file.partition("/")[0] for file in files if "/" in file}
    splits = set(filter(_SPLIT.fullmatch, tops))
    train = training_split(splits)
    if train is None:
        return set()
    has_classes = any("/" in file for file in below(train, files))
    signs = (splits == tops) + (len(splits) > 1) + has_classes
    return splits if signs >= 2 else set()


def table_parts(folder: Path, files: list[str]) -> dict[str, list[str]]:
    """The files of a table that Spark, Dask or Hugging Face wrote in parts, under each split."""
    notes = ("dataset_infos.json", "dataset_info.json", "state.json", "readme.md")
    parts = [file for file in files if not (file.startswith("_") or file.lower() in notes)]
    splits: dict[str, list[str]] = {}
    for part in parts:
        *folders, name = part.split("/")
        is_keyed = bool(folders) and all("=" in step for step in folders)
        shard = _SHARD.match(name)
        is_named_so = len(parts) == 1 or is_table_file(folder) or _PART.match(name)
        if not is_table_file(Path(name)) or not (
            shard or is_keyed or (is_named_so and not folders)
        ):
            return {}
        split = "/".join([*folders, shard["split"]]) if shard and not is_keyed else ""
        splits.setdefault(split.removeprefix("data/"), []).append(part)
    return {split: sorted(names, key=natural_order) for split, names in splits.items()}


def label_table(files: list[str]) -> str | None:
    """A table that may list the files beside it, such as Hugging Face's metadata.csv."""
    named = (file for file in files if file.lower().startswith(("metadata.", "labels.")))
    return next((file for file in named if "/" not in file and is_table_file(Path(file))), None)


# Finding the files that a table's column names.

SAMPLE = 20
"""How many cells tell whether a column or list names files."""
DEEPEST, MOST_FOLDERS = 4, 20_000
"""A table may lie in a home folder, so the search has an end."""
_FOLDER_OF_TABLES = re.compile(r"meta|label|annot|ground|csv|split|list", re.IGNORECASE)
_SIDECARS = (*PARSERS, ".txt", ".xml")


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def name_files(names: Sequence[Any] | np.ndarray, root: Path) -> bool:
    if not all(isinstance(name, str | os.PathLike) for name in names):
        return False
    sample = names[:: max(1, len(names) // SAMPLE)]
    return sum(os.path.isfile(root / name) for name in sample) > len(sample) / 2


def _files_below(top: Path) -> Iterator[str]:
    """The nearest first."""
    waiting = deque([""])
    for _ in range(MOST_FOLDERS):
        if not waiting:
            return
        prefix = waiting.popleft()
        _, folders, files = next(os.walk(top / prefix), ("", [], []))
        yield from (prefix + file for file in sorted(files))
        if prefix.count("/") < DEEPEST:
            shown = (name for name in folders if name[0] != "." and name.casefold() not in CLUTTER)
            waiting.extend(f"{prefix}{name}/" for name in sorted(shown))


def _matches(
    names: list[str], top: Path, suffixes: Collection[str] | None
) -> dict[str, dict[str, str]]:
    """For each name, the file that it would mean from each folder. It may lack its suffix."""
    wanted, found = set(names), defaultdict[str, dict[str, str]](dict)
    for file in _files_below(top):
        stem, suffix = os.path.splitext(file)
        is_of_kind = suffix.lower() in suffixes if suffixes else suffix.lower() not in _SIDECARS
        for spelling in (file, stem) if is_of_kind else (file,):
            steps = spelling.split("/")
            for depth in range(len(steps)):
                if (name := "/".join(steps[depth:])) in wanted:
                    found[name].setdefault("/".join(steps[:depth]), file)
    return found


def _searched(
    names: list[str], top: Path, table: str, suffixes: Collection[str] | None
) -> list[str] | None:
    matches = _matches(names, top, suffixes)
    if len(matches) <= len(set(names)) / 2:
        return None
    stem = Path(table).name.partition(".")[0].casefold()
    counts = Counter(folder for files in matches.values() for folder in files)
    rank = {folder: (count, stem in folder.casefold()) for folder, count in counts.items()}
    chosen = {}
    for name, files in matches.items():
        best = max(map(rank.__getitem__, files))
        first, *others = (file for folder, file in files.items() if rank[folder] == best)
        if others:
            raise AcclimateError(
                f"{name!r} in {table} could be any of {listing([first, *others], 3)}. Write each "
                "file's path from the table's folder."
            )
        chosen[name] = first
    return [chosen.get(name, name) for name in names]


def in_usual_folder(names: list[str], root: Path, table: str) -> list[str] | None:
    for prefix in ("", Path(table).name.partition(".")[0], "images"):
        if name_files(names, root / prefix):
            return [os.path.join(prefix, name) for name in names]
    return None


def locate(
    names: list[str], root: Path, table: str, suffixes: Collection[str] | None = None
) -> list[str] | None:
    """The path from `root`, the table's folder, of each named file. None if most are missing."""
    if found := in_usual_folder(names, root, table) or _searched(names, root, table, suffixes):
        return found
    if _FOLDER_OF_TABLES.match(root.resolve().name):  # As in meta/clips.csv beside audio/.
        found = _searched(names, root / "..", table, suffixes)
    return found and [os.path.join("..", file) for file in found]
