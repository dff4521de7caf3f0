"""Labels: their class names, words that describe those, and joining them to rows by an index."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from acclimate.console import warn
from acclimate.data.options import Reading, column_key
from acclimate.data.table_files import with_whole_characters
from acclimate.data.tables import find_column, from_text_cell, is_among, listing, read_table
from acclimate.errors import AcclimateError

# Class names

LONGEST_LABEL = 1000
_NOT_FINITE = re.compile(r"[-+]?(inf|infinity|nan)", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|", re.IGNORECASE)
_WHOLE = re.compile(r"(-?\d+)\.0+")


def class_name(label: object) -> str:
    """Return a label as text, which is the same whatever type or file it came in."""
    if isinstance(label, float | np.floating) and float(label).is_integer():
        label = int(label)
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    text = text if text.isascii() else with_whole_characters(text)
    # macOS stores folder names decomposed, so the same class can arrive in two spellings.
    return from_text_cell(unicodedata.normalize("NFC", text.strip()))


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that puts class 2 before class 10."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def _only(label: Any, name: str) -> object:
    """Return the label in a list of one, and refuse several."""
    label = label.tolist() if hasattr(label, "tolist") else label
    if not isinstance(label, list | tuple | set | dict):
        return label
    if len(label) > 1 or isinstance(label, dict):
        raise AcclimateError(
            f"An item in {name} has several labels, {str(label)[:60]}. Give one label per item, "
            "not a one-hot row. For a multi-label task, make a separate run for each tag."
        )
    return next(iter(label), None)


def one_each(labels: Any, name: str) -> np.ndarray:
    """Return an array with one object for each item, from any library's column or array."""
    labels = labels.to_pandas() if hasattr(labels, "to_pandas") else labels
    labels = labels.toarray() if hasattr(labels, "toarray") else labels
    labels = labels.tolist() if hasattr(labels, "detach") else labels
    if isinstance(labels, list | tuple):
        labels = np.fromiter(labels, object, len(labels))
    values = np.atleast_1d(np.asarray(labels, object))
    if values.ndim > 1 or pd.api.types.infer_dtype(values).startswith(("mixed", "unknown")):
        return np.fromiter((_only(label, name) for label in values), object, len(values))
    return values


def check_names(
    names: Collection[str], name: str, codes: np.ndarray | None = None, has_infinity: bool = False
) -> None:
    """Refuse labels that are too long, or that a division by zero has left among numbers.

    Among words, inf may be a class, unless it came as a float (`has_infinity`). `codes` are the
    position in `names` of each row's label, so that the message can name the row.
    """
    if long := [label for label in names if len(label) > LONGEST_LABEL]:
        raise AcclimateError(
            f"A label in {name} has {len(long[0]):,} characters, over the limit of "
            f"{LONGEST_LABEL:,}: {long[0][:40]!r}... Check that it is in the right column."
        )
    words = [label for label in names if not _NUMBER.fullmatch(label)]
    odd = list(filter(_NOT_FINITE.fullmatch, words))
    if odd and (has_infinity or len(odd) == len(words) < len(names)):
        if codes is not None:
            name = f"Data row {np.argmax(codes == list(names).index(odd[0])) + 1} of {name}"
        raise AcclimateError(
            f"{name} has the label {odd[0]}, which is infinite or not a number. Correct or remove "
            "such rows."
        )


def class_names(labels: Any, count: int, name: str) -> np.ndarray:
    """Return the labels of `count` items as text, or name the first that cannot be used."""
    values = one_each(labels, name)
    if len(values) != count:
        raise AcclimateError(
            f"There are {count} items in {name} but {len(values)} labels. Give one for each item."
        )
    codes, distinct = pd.factorize(values)
    spelt = list(map(class_name, distinct))
    # 1.0 is the class 1 where both are written. Alone, it stays as typed.
    known, wholes = set(spelt), map(_WHOLE.fullmatch, spelt)
    spelt = [w[1] if w and w[1] in known else one for one, w in zip(spelt, wholes, strict=True)]
    check_names(spelt, name, codes, has_infinity=np.inf in distinct or -np.inf in distinct)
    names = np.array([*spelt, ""], object)[codes]
    if len(blank := np.flatnonzero(names == "")):
        raise AcclimateError(
            f"Data row {blank[0] + 1} of {name} has no label ({len(blank)} in all). Label or "
            "remove such rows. Unlabelled rows belong in the target."
        )
    return names


def check_classes(labels: np.ndarray, name: str) -> None:
    """Warn of classes that look like mistakes, in labels that a model will be trained on."""
    classes = list(pd.unique(labels))
    if odd := list(filter(_NOT_FINITE.fullmatch, classes)):
        warn(f"{name} has a class named {odd[0]!r}. If that is a missing label, remove its rows.")
    alike = defaultdict(list)
    for label in classes:
        plain = column_key(label).removesuffix(".")
        alike[re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", plain)].append(label)
    if clashes := [label for group in alike.values() if len(group) > 1 for label in group]:
        warn(
            f"Classes of {name} differ only in case or spacing: {listing(clashes, 6)}. "
            "They are treated as different classes. If they are one class, spell it in one way."
        )


# Words for each class: the user's descriptions, or else the classes' own names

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
    else:
        name = os.fspath(given)
        frame = read_table(Path(name), Reading(encoding=reading.encoding))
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
            f"There is a description for {listing(others)}, which is not a class, and none for the "
            f"class {listing(bare)}. Check the spelling."
        )


def class_texts(classes: Sequence[str], described: Mapping[str, str]) -> list[str] | None:
    """Return words for each class, or None if one has only a code, such as 7, B or class_2."""
    texts = [
        described.get(name) or _BETWEEN_WORDS.sub(" ", name).strip().lower() for name in classes
    ]
    are_numbered = len({re.sub(r"\d", "", text) for text in texts}) == 1
    return texts if all(map(_WORD.search, texts)) and not are_numbered else None


# Joining by index


def _is_default(index: pd.Index) -> bool:
    """Return whether the index is pandas' default one, which counts from 0."""
    return index.name is None and index.equals(pd.RangeIndex(len(index)))


def _places(keys: pd.Index, index: pd.Index) -> np.ndarray:
    """Return the position of each key in `index`, or -1. The id 7 may be '7' on the other side."""
    if keys.nlevels == index.nlevels == 1 and keys.dtype != index.dtype:
        keys, index = keys.map(class_name), index.map(class_name)
    is_usable = keys.nlevels == index.nlevels and index.is_unique
    return index.get_indexer(keys) if is_usable else np.full(len(keys), -1)


def _is_complete(places: np.ndarray, labels: int) -> bool:
    """Return whether every row has found a label.

    If there are as many labels as rows, each label must be used: concatenated tables repeat their
    index, and would otherwise seem to match.
    """
    return bool((places >= 0).all()) and (len(places) != labels or len(set(places)) == labels)


def keys_of(frame: pd.DataFrame, labels: Any, reading: Reading) -> list[pd.Index]:
    """Return what may name the rows: their index, their ids, a column like the labels' index."""
    names = [reading.id_column, getattr(getattr(labels, "index", None), "name", None)]
    columns = (name for name in frame.columns if is_among(name, filter(None, names)))
    return [frame.index, *(pd.Index(frame[name]) for name in columns)]


def _likely_keys(keys: Sequence[pd.Index], index: pd.Index) -> list[pd.Index]:
    """Return those of `keys` that the labels' `index` may be meant to match."""
    if index.name is not None and (alike := [k for k in keys if is_among(k.name, [index.name])]):
        return alike[:1]
    if not _is_default(index):
        return list(keys)
    # Such labels may be a column of the table that the rows were picked from.
    picked = [] if _is_default(keys[0]) else [keys[0]]
    return picked + [ids for ids in keys[1:] if ids.nunique() == len(index) < len(ids)]


def joined_by_index(
    labels: Any, keys: Sequence[pd.Index], reading: Reading, name: str, noun: str = "labels"
) -> Any:
    """Return labels in the order of the rows. Those without an index go by position.

    Each of `keys` is one way to name the rows, and the first is their own index. Ids that a person
    has typed into a file are matched in `label_files.py` instead.
    """
    if isinstance(labels, Mapping):
        labels = pd.Series(list(labels.values()), list(labels), object)
    if isinstance(labels, pd.DataFrame):
        if labels.shape[1] > 1 and (ids := find_column(labels, reading.id_column or "id")):
            labels = labels.set_index(ids)
        labels = labels.squeeze("columns")
    if not isinstance(labels, pd.Series):
        return labels
    index, keys = labels.index, _likely_keys(keys, labels.index)
    if not keys or any(map(index.equals, keys)):
        return labels
    tried = [_places(key, index) for key in keys]
    fits = [places for places in tried if _is_complete(places, len(index))]
    fits = [places for places in fits if len(set(places)) == len(index)] or fits
    if any((places != fits[0]).any() for places in fits):
        raise AcclimateError(
            f"The index of the {noun} could hold the ids of {name}, or its index. If it holds "
            f"ids, name it {keys[-1].name!r}. Otherwise, give an array in the order of the rows."
        )
    if fits and (np.diff(pd.unique(fits[0])) < 0).any():
        warn(
            f"The {noun} of {name} are in a different order from its rows, so they are matched by "
            "index. To match them by position instead, give an array."
        )
    if fits or _is_default(index):
        return labels.iloc[fits[0]] if fits else labels
    # Position will do only if the rows' index was reset, or shares nothing with the labels'.
    for key, places in zip(keys, tried, strict=True):
        if (places >= 0).any() and not _is_default(key):
            raise AcclimateError(
                f"The index of the {noun} does not match {name}: it lacks "
                f"{listing(key[places < 0].unique(), 3) or 'one for each row'}. Give one for "
                f"each, or an array of {noun} in the order of the rows."
            )
    warn(f"The index of the {noun} does not match {name}, so they are matched by position.")
    return labels


def in_row_order(labels: Any, rows: Any) -> Any:
    """Join an estimator's `y` to its `X`, if both have an index of their own.

    In a scikit-learn pipeline one side often loses its index, and position then holds.
    """
    if not (isinstance(labels, pd.Series) and isinstance(rows, pd.DataFrame | pd.Series)):
        return labels
    places = _places(rows.index, labels.index)
    is_permuted = len(labels) == len(rows) and _is_complete(places, len(labels))
    if not is_permuted or labels.index.equals(rows.index):
        return labels
    if not (_is_default(labels.index) or _is_default(rows.index)):
        return labels.iloc[places]
    warn(
        "X and y have the same index in different orders. They are paired by position, as in "
        "scikit-learn; to pair them by index, give y.loc[X.index]."
    )
    return labels
