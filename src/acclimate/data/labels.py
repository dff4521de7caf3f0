"""Labels of any type as the user's own class names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data import tables
from acclimate.data.files.encodings import whole_characters
from acclimate.errors import AcclimateError
from acclimate.runtime.progress import warn

_WHOLE = re.compile(r"(-?\d+)\.0+")
_NOT_FINITE = re.compile(r"[-+]?(inf|infinity|nan)", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|", re.IGNORECASE)
LONGEST_LABEL = 1000
_SEVERAL = (list, tuple, set, dict, np.ndarray)


def class_name(label: object) -> str:
    if isinstance(label, float | np.floating) and float(label).is_integer():
        label = int(label)
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    text = text if text.isascii() else whole_characters(text)
    # macOS stores folder names decomposed, so the same class can arrive in two spellings.
    return tables.from_text_cell(unicodedata.normalize("NFC", text.strip()))


def _only(label: Any, name: str) -> object:
    label = label.tolist() if hasattr(label, "tolist") else label
    if not isinstance(label, _SEVERAL):
        return label
    if len(label) > 1 or isinstance(label, dict):
        raise AcclimateError(
            f"An item in {name} has several labels, {str(label)[:60]}. Give one label an item: "
            "a class name rather than a one-hot row, and a run for each tag of a multi-label task."
        )
    return next(iter(label), None)


def one_each(labels: Any, name: str) -> np.ndarray:
    """As objects. A label may come in a list of one."""
    labels = labels.to_pandas() if hasattr(labels, "to_pandas") else labels
    labels = labels.toarray() if hasattr(labels, "toarray") else labels
    labels = labels.tolist() if hasattr(labels, "detach") else labels
    if isinstance(labels, list | tuple):
        values = np.fromiter(labels, object, len(labels))
    else:
        values = np.atleast_1d(np.asarray(labels, object))
    if values.ndim > 1 or pd.api.types.infer_dtype(values).startswith(("mixed", "unknown")):
        return np.fromiter((_only(label, name) for label in values), object, len(values))
    return values


def _merge_spellings(names: list[str]) -> list[str]:
    """1.0 is the class 1 where both are written. Alone, it stays as typed."""
    known = set(names)
    wholes = map(_WHOLE.fullmatch, names)
    return [w[1] if w and w[1] in known else name for name, w in zip(names, wholes, strict=True)]


def check_names(names: Collection[str], name: str, codes: np.ndarray | None = None) -> None:
    """Among words, inf may be a class. Among numbers it is what a division by zero leaves.

    `codes` are the position in `names` of each row's label.
    """
    if long := [label for label in names if len(label) > LONGEST_LABEL]:
        raise AcclimateError(
            f"A label in {name} has {len(long[0]):,} characters, over the limit of "
            f"{LONGEST_LABEL:,}: {long[0][:40]!r}... Check that it is in the right column."
        )
    words = [label for label in names if not _NUMBER.fullmatch(label)]
    if words and len(words) < len(names) and all(map(_NOT_FINITE.fullmatch, words)):
        raise _not_finite(words[0], name, list(names).index(words[0]), codes)


def _not_finite(label: object, name: str, code: int, codes: np.ndarray | None) -> AcclimateError:
    where = name if codes is None else f"Data row {np.argmax(codes == code) + 1} of {name}"
    return AcclimateError(
        f"{where} has the label {label}, which is infinite or not a number. Correct or remove "
        "such rows."
    )


def class_names(labels: Any, count: int, name: str) -> np.ndarray:
    values = one_each(labels, name)
    if len(values) != count:
        raise AcclimateError(
            f"There are {count} items in {name} but labels of shape {values.shape}."
        )
    codes, distinct = pd.factorize(values)
    for code, label in enumerate(distinct):
        if isinstance(label, float | np.floating) and np.isinf(label):
            raise _not_finite(label, name, code, codes)
    spelt = _merge_spellings([*map(class_name, distinct)])
    check_names(spelt, name, codes)
    names = np.array([*spelt, ""], object)[codes]
    if len(blank := np.flatnonzero(names == "")):
        raise AcclimateError(
            f"Data row {blank[0] + 1} of {name} has no label ({len(blank)} in all). Label or "
            "remove such rows; unlabelled rows belong in the target."
        )
    return names


def check_classes(labels: np.ndarray, name: str) -> None:
    """For labels that are to be learned."""
    classes = list(pd.unique(labels))
    if odd := [label for label in classes if _NOT_FINITE.fullmatch(label)]:
        warn(f"{name} has a class named {odd[0]!r}. If that is a missing label, remove its rows.")
    alike = defaultdict(list)
    for label in classes:
        plain = tables.column_key(label).removesuffix(".")
        alike[re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", plain)].append(label)
    if clashes := [label for group in alike.values() if len(group) > 1 for label in group]:
        warn(
            f"Classes of {name} differ only in case or spacing: {tables.listing(clashes, 6)}. "
            "They are kept apart; if they are one class, spell it one way."
        )


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts class 2 before class 10."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name
