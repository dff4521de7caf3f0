"""Words for each class: the user's descriptions, or else the classes' own names."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from acclimate.console import warn
from acclimate.data.labels import class_name
from acclimate.data.options import Reading
from acclimate.data.tables import find_column, listing, read_table
from acclimate.errors import AcclimateError

ClassDescriptions: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Mapping[Any, str]
_BETWEEN_WORDS = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W\d_]{2}|[^\W\x00-\x7f]")
"""Two letters, or one of a script in which that may be a whole word."""


def read_descriptions(given: ClassDescriptions, reading: Reading) -> dict[str, str]:
    """Return the description of each class name. A blank one counts as none."""
    name = "class_descriptions"
    if isinstance(given, Mapping):
        frame = pd.DataFrame(list(given.items()), columns=["label", "description"], dtype=object)
    elif isinstance(given, pd.DataFrame):
        frame = given
    elif os.path.isfile(name := os.fspath(given)):
        frame = read_table(Path(name), Reading(encoding=reading.encoding))
    else:
        raise AcclimateError(f"There is no file {name}, for the class descriptions.")
    columns = [find_column(frame, column) for column in ("label", "description")]
    if None in columns:
        raise AcclimateError(
            f"{name} needs the columns label and description, but has {listing(frame.columns)}."
        )
    described: dict[str, str] = {}
    for cell, description in frame[columns].dropna().itertuples(index=False):
        label, text = class_name(cell), str(description).strip()
        if text and described.setdefault(label, text) != text:
            raise AcclimateError(f"{name} describes {label!r} twice. Give each class one line.")
    if not described:
        raise AcclimateError(f"{name} describes no class.")
    return described


def check_descriptions(described: Mapping[str, str], classes: Sequence[str]) -> None:
    """Check that descriptions fit the classes. One file may also describe other tasks' classes."""
    others = [label for label in described if label not in classes]
    if len(others) == len(described):
        raise AcclimateError(
            f"The class descriptions are for {listing(others)}, but the classes are "
            f"{listing(classes, 10)}."
        )
    if others and (bare := [name for name in classes if name not in described]):
        warn(
            f"{listing(others)} is described but is no class, and {listing(bare)} is not described."
        )


def class_texts(classes: Sequence[str], described: Mapping[str, str]) -> list[str] | None:
    """Return words for each class, or None if one has only a code, such as 7, B or class_2."""
    texts = [
        described.get(name) or _BETWEEN_WORDS.sub(" ", name).strip().lower() for name in classes
    ]
    are_numbered = len({re.sub(r"\d", "", text) for text in texts}) == 1
    return texts if all(map(_WORD.search, texts)) and not are_numbered else None
