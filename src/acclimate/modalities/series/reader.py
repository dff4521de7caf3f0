"""Recognising series in arrays, lists, long tables and cells."""

from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import warn
from acclimate.data.inputs import Array, Container, Table
from acclimate.data.items import Items
from acclimate.data.options import Reading
from acclimate.data.tables import listing
from acclimate.modalities.base import Modality, Reader
from acclimate.modalities.series import long_table as arrays
from acclimate.modalities.series import long_table as windows
from acclimate.modalities.series.long_table import TimedItems, as_floats, from_long_table

# Series from a table with one row for each item, and a channel's values in each cell.

CELLS_SAMPLE = 20


def _is_channel(cell: Any) -> bool:
    if not isinstance(cell, pd.Series | np.ndarray | list | tuple):
        return False
    numbers = ("floating", "integer", "mixed-integer-float", "empty")
    return getattr(cell, "ndim", 1) == 1 and pd.api.types.infer_dtype(cell) in numbers


def channel_columns(frame: pd.DataFrame) -> list[str]:
    found = []
    for name, dtype in frame.dtypes.items():
        cells = frame[name].head(CELLS_SAMPLE).dropna() if dtype == np.dtype(object) else ()
        if len(cells) and all(map(_is_channel, cells)) and any(map(len, cells)):
            found.append(str(name))
    return found


def _has_series_cells(frame: pd.DataFrame) -> bool:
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


# Recognising series in arrays, lists, long tables and cells.

LIKELY = 0.5
SAMPLE = 20


def _differ_only_in_length(values: np.ndarray) -> bool:
    """Pictures differ in height too, or are bytes."""
    if not all(isinstance(value, np.ndarray | list | tuple) for value in values):
        return False
    leading = {np.asarray(value, object).shape[:-1] for value in values}
    is_bytes = any(getattr(value, "dtype", None) == np.uint8 for value in values)
    return len(leading) == 1 and len(leading.pop()) <= 1 and not is_bytes


def holds_series(container: Table | Array) -> bool:
    if isinstance(container, Table):
        return _has_series_cells(container.frame)
    is_list = container.dtype == object and len(container.shape) == 1
    return is_list and _differ_only_in_length(container.load()[:SAMPLE])


class SeriesReader(Reader):
    kind = noun = array_key = "series"
    called = "time series"
    cuts_windows = True

    def read(self, container: Container, reading: Reading) -> Items | None:
        items: Items | None = None
        if isinstance(container, Table):
            is_long = reading.time_column or not channel_columns(container.frame)
            if reading.has_rows_of_steps and is_long:
                return from_long_table(container, reading, self.kind)
            items = from_cells(container, self.kind)
        elif isinstance(container, Array) and container.key in (None, self.array_key):
            items = container.items(self.kind, arrays.from_array(container))
        return windows.of_series(items, reading) if items and reading.window else items

    def modality(self) -> Modality[Any]:
        from acclimate.modalities.series.modality import Series

        return Series()
