"""Series from a table with one row for each item, and a channel's values in each cell."""

from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.inputs import Table
from acclimate.data.tables import listing
from acclimate.modalities.series.reading import TimedItems, as_floats
from acclimate.runtime.progress import warn

SAMPLE = 20


def _is_channel(cell: Any) -> bool:
    if not isinstance(cell, pd.Series | np.ndarray | list | tuple):
        return False
    numbers = ("floating", "integer", "mixed-integer-float", "empty")
    return getattr(cell, "ndim", 1) == 1 and pd.api.types.infer_dtype(cell) in numbers


def channel_columns(frame: pd.DataFrame) -> list[str]:
    found = []
    for name, dtype in frame.dtypes.items():
        cells = frame[name].head(SAMPLE).dropna() if dtype == np.dtype(object) else ()
        if len(cells) and all(map(_is_channel, cells)) and any(map(len, cells)):
            found.append(str(name))
    return found


def holds_series(frame: pd.DataFrame) -> bool:
    """Lists that are all as long are more likely embeddings, which a table takes."""
    if not (columns := channel_columns(frame)):
        return False
    cells = frame[columns[0]].dropna()
    is_uneven = len(columns) == frame.shape[1] and cells.map(np.size).nunique() > 1
    return isinstance(cells.iloc[0], pd.Series) or is_uneven


def _values(cell: Any, name: str) -> np.ndarray:
    if isinstance(cell, pd.Series):
        cell = cell.sort_index(kind="stable").to_numpy(na_value=np.nan)
    return as_floats(np.ravel(np.nan if cell is None or cell is pd.NA else cell), name)


def _series(cells: np.ndarray, name: str) -> np.ndarray:
    channels = [_values(cell, name) for cell in cells]
    series = np.full((len(channels), max(1, *map(len, channels))), np.nan, np.float32)
    for row, values in zip(series, channels, strict=True):
        row[: len(values)] = values
    return series


def from_cells(table: Table, kind: str) -> TimedItems | None:
    if not (columns := channel_columns(table.frame)):
        return None
    if len(others := table.frame.columns.drop(columns)):
        warn(f"Ignoring columns of {table.name} that hold no series: {listing(others)}.")
    rows = table.frame[columns].to_numpy(object)
    content = np.fromiter((_series(cells, table.name) for cells in rows), object, len(rows))
    return TimedItems(**vars(table.items(kind, content)), channels=tuple(columns))
