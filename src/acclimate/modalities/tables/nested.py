"""Columns whose cells are not single values: lists, records and raw bytes."""

import numpy as np
import pandas as pd

from acclimate.data.tables import check_width

_CONTAINERS = (list, tuple, set, dict, np.ndarray)


def _vectors(present: pd.Series) -> np.ndarray | None:
    """(N, length), if the cells are lists of numbers that are all as long."""
    try:
        vectors = np.array(present.tolist(), np.float32)
    except (ValueError, TypeError):
        return None
    return vectors if vectors.ndim == 2 and vectors.size else None


def _is_unusable(present: pd.Series) -> bool:
    kinds = set(map(type, present))
    if bytes not in kinds:
        return any(issubclass(kind, _CONTAINERS) or hasattr(kind, "detach") for kind in kinds)
    try:
        present.astype(object).astype("string")  # Some writers store text as bytes.
    except UnicodeError:
        return True
    return False


def flatten(frame: pd.DataFrame, table: str) -> tuple[pd.DataFrame, list[str]]:
    """A list of numbers becomes columns `name[0]`, `name[1]`...; other such columns are left out.

    Returns the table, and the names left out.
    """
    parts: dict[str, pd.DataFrame] = {}
    left_out = []
    for name, dtype in frame.dtypes.items():
        if dtype.kind not in "OS" or isinstance(dtype, pd.StringDtype):
            continue
        cells = frame[name].reset_index(drop=True)
        if not _is_unusable(present := cells.dropna()):
            continue
        if (vectors := _vectors(present)) is None:
            left_out.append(name)
            continue
        check_width(frame.shape[1] + vectors.shape[1], table)
        names = [f"{name}[{place}]" for place in range(vectors.shape[1])]
        parts[name] = pd.DataFrame(vectors, present.index, names).reindex(cells.index)
    if parts or left_out:
        rest = frame.drop(columns=[*parts, *left_out])
        frame = pd.concat([rest.reset_index(drop=True), *parts.values()], axis=1).set_axis(
            rest.index
        )
    return frame, left_out
