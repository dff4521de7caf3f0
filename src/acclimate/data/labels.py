"""Labels of any type as the user's own class names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import warn
from acclimate.data import tables
from acclimate.data.options import Reading, column_key
from acclimate.data.table_files import whole_characters
from acclimate.data.tables import find_column, is_among, listing
from acclimate.errors import AcclimateError

# Labels of any type as the user's own class names.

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
        plain = column_key(label).removesuffix(".")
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


# Labels that carry an index or ids go to the rows that those name, whatever their order.


def _as_series(labels: Any, reading: Reading) -> pd.Series | None:
    if isinstance(labels, Mapping):
        return pd.Series(list(labels.values()), list(labels), object)
    if isinstance(labels, pd.DataFrame):
        if labels.shape[1] > 1 and (ids := find_column(labels, reading.id_column or "id")):
            labels = labels.set_index(ids)
        return labels.iloc[:, 0] if labels.shape[1] == 1 else None
    return labels if isinstance(labels, pd.Series) else None


def _only_counts(index: pd.Index) -> bool:
    """Such an index is what pandas gives to values that had none."""
    return index.name is None and index.equals(pd.RangeIndex(len(index)))


def _places(keys: pd.Index, own: pd.Index) -> np.ndarray:
    """Of each key in `own`, or -1. The id 7 may be the text '7' on the other side."""
    if keys.nlevels != own.nlevels:
        return np.full(len(keys), -1)
    if keys.nlevels == 1 and keys.dtype != own.dtype:
        keys, own = keys.map(class_name), own.map(class_name)
    return own.get_indexer(keys) if own.is_unique else np.full(len(keys), -1)


def keys_of(frame: pd.DataFrame, labels: Any, reading: Reading) -> list[pd.Index]:
    """What may name the rows of `frame`: its index, its ids, a column like the labels' index."""
    own = getattr(labels, "index", None)
    names = [reading.id_column, own.name if isinstance(own, pd.Index) else None]
    columns = (name for name in frame.columns if is_among(name, filter(None, names)))
    return [frame.index, *(pd.Index(frame[name]) for name in columns)]


def _candidates(keys: Sequence[pd.Index], own: pd.Index) -> list[pd.Index]:
    if own.name is not None and (alike := [key for key in keys if is_among(key.name, [own.name])]):
        return alike[:1]
    if not _only_counts(own):
        return list(keys)
    # Such labels may be a column of the table that the rows were picked from.
    picked = [] if _only_counts(keys[0]) else [keys[0]]
    return picked + [ids for ids in keys[1:] if ids.nunique() == len(own) < len(ids)]


def _is_whole(places: np.ndarray, count: int) -> bool:
    """As many labels as rows must all be used: concatenated tables repeat their index."""
    return bool((places >= 0).all()) and (len(places) != count or len(set(places)) == count)


def joined(
    labels: Any, keys: Sequence[pd.Index], reading: Reading, name: str, noun: str = "labels"
) -> Any:
    """One label for each row that `keys` name, or `labels` as they are if they go by position.

    The first of `keys` is the rows' own index.
    """
    if (series := _as_series(labels, reading)) is None:
        return labels
    own = series.index
    keys = _candidates(keys, own)
    if not keys or any(map(own.equals, keys)):
        return series
    tried = [_places(key, own) for key in keys]
    whole = [places for places in tried if _is_whole(places, len(own))]
    whole = [places for places in whole if len(set(places)) == len(own)] or whole
    if not whole:
        _check_unrelated(own, keys, tried, name, noun)
        return series
    if any((places != whole[0]).any() for places in whole):
        raise AcclimateError(
            f"The index of the {noun} could hold the ids of {name}, or its index. If it holds "
            f"ids, name it {keys[-1].name!r}; or give an array in the order of the rows."
        )
    if (np.diff(pd.unique(whole[0])) < 0).any():
        warn(
            f"The {noun} of {name} are in another order than its rows, and are joined to them by "
            "their index. To go by position instead, give an array."
        )
    return series.iloc[whole[0]]


def in_row_order(labels: Any, rows: Any) -> Any:
    """For an estimator. In a pipeline one side often loses its index, and position then holds."""
    if not (isinstance(labels, pd.Series) and isinstance(rows, pd.DataFrame | pd.Series)):
        return labels
    if len(labels) != len(rows) or labels.index.equals(rows.index):
        return labels
    if not _is_whole(places := _places(rows.index, labels.index), len(labels)):
        return labels
    if not (_only_counts(labels.index) or _only_counts(rows.index)):
        return labels.iloc[places]
    warn(
        "X and y have the same index in different orders. They are paired by position, as in "
        "scikit-learn; to pair them by index, give y.loc[X.index]."
    )
    return labels


def _check_unrelated(
    own: pd.Index, keys: Sequence[pd.Index], tried: Sequence[np.ndarray], name: str, noun: str
) -> None:
    """Labels may go by position only if the other side's index was reset, or shares nothing."""
    if _only_counts(own):
        return
    for key, places in zip(keys, tried, strict=True):
        if (places >= 0).any() and not _only_counts(key):
            raise AcclimateError(
                f"The index of the {noun} does not match {name}: it lacks "
                f"{listing(key[places < 0].unique(), 3) or 'one for each row'}. Give one for "
                f"each, or an array of {noun} in the order of the rows."
            )
    warn(f"The index of the {noun} does not name the rows of {name}, so they go by position.")
