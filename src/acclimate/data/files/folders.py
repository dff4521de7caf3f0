"""What the names of a folder's files say about its layout."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from acclimate.data.files.table_files import is_table_file
from acclimate.data.labels import natural_order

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
