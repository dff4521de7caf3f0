"""Labels of any type as the user's own class names, and labels that cannot be classes."""

import re
import unicodedata
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data import tables
from acclimate.errors import AcclimateError
from acclimate.runtime.progress import warn

_WHOLE = re.compile(r"(-?\d+)\.0+")
_SEVERAL = (list, tuple, set, dict, np.ndarray)


def class_name(label: object) -> str:
    if isinstance(label, float | np.floating) and float(label).is_integer():
        label = int(label)
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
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


def _one_each(labels: Any, name: str) -> np.ndarray:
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


def class_names(labels: Any, count: int, name: str) -> np.ndarray:
    values = _one_each(labels, name)
    if len(values) != count:
        raise AcclimateError(
            f"There are {count} items in {name} but labels of shape {values.shape}."
        )
    codes, distinct = pd.factorize(values)
    names = np.array([*_merge_spellings([*map(class_name, distinct)]), ""], object)[codes]
    if len(blank := np.flatnonzero(names == "")):
        raise AcclimateError(
            f"Data row {blank[0] + 1} of {name} has no label ({len(blank)} in all). Label or "
            "remove such rows; unlabelled rows belong in the target."
        )
    return names


def _check_not_measured(classes: list[str], count: int, name: str) -> None:
    written = pd.Series(classes, dtype=object).str.replace(r"[\s$€£%]", "", regex=True)
    numbers = pd.to_numeric(written.str.replace(",", "."), errors="coerce").dropna()
    if len(numbers) < 0.9 * len(classes) or len(classes) <= 20:
        return
    has_fractions = bool((numbers % 1 != 0).any())
    is_numbering = not has_fractions and np.ptp(numbers) < 1.1 * len(numbers)
    problem = (
        f"The labels of {name} look like a measurement: {len(classes):,} different numbers in "
        f"{count:,} items. acclimate classifies, and does no regression. Name the right column "
        "with --label-column, or group the numbers into classes."
    )
    if not is_numbering and count / len(classes) < (10 if has_fractions else 2):
        raise AcclimateError(problem)
    if has_fractions or count / len(classes) < 5:
        warn(problem)


def check_classes(labels: np.ndarray, name: str) -> None:
    """For labels that are to be learned."""
    classes = list(pd.unique(labels))
    _check_not_measured(classes, len(labels), name)
    alike = defaultdict(list)
    for label in classes:
        alike[re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", label.casefold())].append(label)
    if clashes := [label for group in alike.values() if len(group) > 1 for label in group]:
        warn(
            f"Classes of {name} differ only in case or spacing: {tables.listing(clashes, 6)}. "
            "They are kept apart; if they are one class, spell it one way."
        )


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts class 2 before class 10."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name
