"""Finding the files that a table's column names."""

import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from acclimate.data.files.folders import CLUTTER
from acclimate.data.files.table_files import PARSERS
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError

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
