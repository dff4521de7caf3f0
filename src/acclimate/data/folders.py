"""What the names of files say about a folder's layout, and finding the files that a table lists."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from acclimate.data.labels import natural_order
from acclimate.data.table_files import PARSERS, is_table_file
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError

# Layouts

CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini"})
_SPLIT = re.compile(
    r"(?:.*[_ -])?(?:(?P<train>train(?:ing)?)|val(?:id(?:ation)?)?|dev|eval|test(?:ing)?)"
    r"[_ -]?(?:set|data|images|\d+)?",
    re.IGNORECASE,
)
_SHARD = re.compile(r"(?P<split>.*)-\d+-of-\d+")
_PART = re.compile(r"(?:part|data|chunk|shard)[-_.]?\d|\d+[_.]|[0-9a-f-]{32}")


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.casefold() in CLUTTER


def walk(folder: Path, ancestors: frozenset[Path] = frozenset(), prefix: str = "") -> Iterator[str]:
    """Yield the relative names of the files below `folder`, following links but not loops."""
    if (real := folder.resolve()) in ancestors:
        return
    entries = (entry for entry in os.scandir(folder) if not _is_clutter(entry.name))
    for entry in sorted(entries, key=lambda entry: entry.name):
        if entry.is_dir():
            yield from walk(Path(entry), ancestors | {real}, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name


def below(top: str, files: list[str]) -> list[str]:
    """Return the files in the folder `top`, named from there."""
    return [file.removeprefix(f"{top}/") for file in files if file.startswith(f"{top}/")]


def wrapper(files: list[str]) -> str | None:
    """Return the one folder that holds everything, as archives usually have."""
    top = files[0].partition("/")[0] if files else ""
    return top if "=" not in top and len(below(top, files)) == len(files) else None


def training_split(names: Collection[str]) -> str | None:
    """Return the one name among these that is like `train`."""
    found = [name for name in names if (split := _SPLIT.fullmatch(name)) and split["train"]]
    return found[0] if len(found) == 1 else None


def split_folders(files: list[str]) -> set[str]:
    """Return top folders such as train, val and test. Beside `bus`, a flat `train` is a class."""
    tops = {file.partition("/")[0] for file in files if "/" in file}
    splits = set(filter(_SPLIT.fullmatch, tops))
    if (train := training_split(splits)) is None:
        return set()
    has_classes = any("/" in file for file in below(train, files))
    return splits if sum([splits == tops, len(splits) > 1, has_classes]) >= 2 else set()


def table_parts(folder: Path, files: list[str]) -> dict[str, list[str]]:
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


def label_table(files: list[str]) -> str | None:
    """Return a table that may list the files beside it, such as Hugging Face's metadata.csv."""
    named = (file for file in files if file.lower().startswith(("metadata.", "labels.")))
    return next((file for file in named if "/" not in file and is_table_file(Path(file))), None)


# Finding listed files

SAMPLE = 20
"""How many cells tell what a column or a list holds."""
DEEPEST, MOST_FOLDERS = 4, 20_000
"""A table may lie in a home folder, so the search has an end."""
_FOLDER_OF_TABLES = re.compile(r"meta|label|annot|ground|csv|split|list", re.IGNORECASE)
_SIDECARS = (*PARSERS, ".txt", ".xml")


def name_files(names: Sequence[Any] | np.ndarray, root: Path) -> bool:
    """Return whether most of these are the paths of files, from `root`."""
    if not all(isinstance(name, str | os.PathLike) for name in names):
        return False
    sample = names[:: max(1, len(names) // SAMPLE)]
    return sum(os.path.isfile(root / name) for name in sample) > len(sample) / 2


def in_usual_folder(names: list[str], root: Path, table: str) -> list[str] | None:
    """Look for the files beside the table, in a folder of its name, and in images/."""
    for prefix in ("", Path(table).name.partition(".")[0], "images"):
        if name_files(names, root / prefix):
            return [os.path.join(prefix, name) for name in names]
    return None


def _files_below(top: Path) -> Iterator[str]:
    """Yield the files that are not too far down, the nearest first."""
    prefixes = [""]
    for prefix in islice(prefixes, MOST_FOLDERS):
        _, folders, files = next(os.walk(top / prefix), ("", [], []))
        yield from (prefix + file for file in sorted(files))
        if prefix.count("/") < DEEPEST:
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
                f"{name!r} in {table} could be any of {listing([chosen[name], *others], 3)}. Write "
                "each file's path from the table's folder."
            )
    return [chosen.get(name, name) for name in names]


def locate(
    names: list[str], root: Path, table: str, suffixes: Collection[str] | None = None
) -> list[str] | None:
    """Return each named file's path from `root`, the table's folder. None if most are missing."""
    found = in_usual_folder(names, root, table) or _searched(names, root, table, suffixes)
    if found or not _FOLDER_OF_TABLES.match(root.resolve().name):
        return found
    found = _searched(names, root / "..", table, suffixes)  # As in meta/clips.csv beside audio/.
    return found and [os.path.join("..", file) for file in found]
