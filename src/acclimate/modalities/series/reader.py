"""Series as the user gives them: in arrays, lists, long tables and a table's cells."""

from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import warn
from acclimate.data.inputs import Array, Table
from acclimate.data.items import Items
from acclimate.data.options import Reading
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.modalities.base import Modality, Reader
from acclimate.modalities.files import as_objects, columns_where, first_cells
from acclimate.modalities.series.long_table import (
    MOST_VALUES,
    as_timed,
    from_long_table,
    windows_of,
)

SHAPES = "Series are (items, channels, time), or (items, time) for one channel."

# Arrays and lists


def _as_floats(values: np.ndarray, name: str) -> np.ndarray:
    try:
        if np.iscomplexobj(values):
            raise TypeError("give the real and imaginary parts as two channels")
        with np.errstate(over="ignore"):  # What becomes infinite is reported as such.
            return np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise AcclimateError(f"The series in {name} must be real numbers: {error}.") from error


def _of_any_length(values: np.ndarray, name: str) -> np.ndarray:
    series = [np.atleast_2d(_as_floats(one, name)) for one in values]
    for position, one in enumerate(series):
        if one.ndim != 2 or len(one) != len(series[0]):
            raise AcclimateError(
                f"Series {position} in {name} has shape {one.shape}, and the first has "
                f"{series[0].shape}. Each must be (channels, time), with the same channels."
            )
    return as_objects(series)


def _from_array(array: Array) -> np.ndarray:
    """Return float32 (N, C, T), or N objects of (C, T)."""
    name, shape = array.name, array.shape
    if array.dtype == object and len(shape) == 1:
        return _of_any_length(array.load(), name)
    if len(shape) not in (2, 3) or 0 in shape[1:]:
        raise AcclimateError(f"The series in {name} have shape {shape}. {SHAPES}")
    if np.prod(shape, dtype=float) > MOST_VALUES:
        raise AcclimateError(f"{name} is over the limit of {MOST_VALUES:,} values.")
    if len(shape) == 3 and shape[1] > shape[2]:
        warn(
            f"{name} is read as {shape[1]:,} channels of {shape[2]:,} steps. If it is (items, "
            "time, channels), give array.transpose(0, 2, 1) instead."
        )
    values = _as_floats(array.load(), name)
    return values if len(shape) == 3 else values[:, None]


# A table with one row for each item, and a channel's values in each cell


def _is_channel(cell: Any) -> bool:
    if not isinstance(cell, pd.Series | np.ndarray | list | tuple):
        return False
    numbers = ("floating", "integer", "mixed-integer-float", "empty")
    return getattr(cell, "ndim", 1) == 1 and pd.api.types.infer_dtype(cell) in numbers


def _are_channels(cells: np.ndarray) -> bool:
    return all(map(_is_channel, cells)) and any(map(len, cells))


def _values(cell: Any, name: str) -> np.ndarray:
    if isinstance(cell, pd.Series):
        cell = cell.sort_index(kind="stable").to_numpy(na_value=np.nan)
    return _as_floats(np.ravel(np.nan if cell is None or cell is pd.NA else cell), name)


def _series(cells: np.ndarray, name: str) -> np.ndarray:
    """Return one row's cells as (C, T), with NaN at the end of the shorter ones."""
    channels = [_values(cell, name) for cell in cells]
    series = np.full((len(channels), max(1, *map(len, channels))), np.nan, np.float32)
    for row, values in zip(series, channels, strict=True):
        row[: len(values)] = values
    return series


def _from_cells(table: Table, columns: list[str]) -> Items:
    if len(others := table.frame.columns.drop(columns)):
        warn(f"Ignoring columns of {table.name} that hold no series: {listing(others)}.")
    rows = table.frame[columns].to_numpy(object)
    content = as_objects(_series(cells, table.name) for cells in rows)
    return as_timed(table.items("series", content), tuple(columns))


def holds_series(container: Table | Array) -> bool:
    """Return whether a list's items, or a table's cells, are series rather than anything else.

    Lists in cells that are all as long are more likely embeddings, which a table takes. Arrays in
    a list are more likely pictures if they are bytes, or differ in more than their length.
    """
    if isinstance(container, Table):
        if not (columns := list(columns_where(container, _are_channels))):
            return False
        cells = container.frame[columns[0]].dropna()
        is_uneven = len(columns) == container.frame.shape[1] and cells.map(np.size).nunique() > 1
        return isinstance(cells.iloc[0], pd.Series) or is_uneven
    values = first_cells(container)
    if not all(isinstance(value, np.ndarray | list | tuple) for value in values):
        return False
    leading = {np.asarray(value, object).shape[:-1] for value in values}
    is_bytes = any(getattr(value, "dtype", None) == np.uint8 for value in values)
    return len(leading) == 1 and len(leading.pop()) <= 1 and not is_bytes


class SeriesReader(Reader):
    kind = noun = array_key = "series"
    called = "time series"

    def read(self, container: Table | Array, reading: Reading) -> Items | None:
        items = None
        if isinstance(container, Table):
            columns = list(columns_where(container, _are_channels))
            if reading.has_rows_of_steps and (reading.time_column or not columns):
                return from_long_table(container, reading)
            items = _from_cells(container, columns) if columns else None
        elif container.key in (None, self.array_key):
            items = container.items(self.kind, _from_array(container))
        return windows_of(items, reading) if items and reading.window else items

    def modality(self) -> Modality[Any]:
        from acclimate.modalities.series.modality import Series

        return Series()
