"""Labels that carry an index or ids go to the rows that those name, whatever their order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.labels import class_name
from acclimate.data.reading_options import Reading
from acclimate.data.tables import find_column, is_among, listing
from acclimate.errors import AcclimateError
from acclimate.runtime.progress import warn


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
