"""Recognising series in arrays, lists, long tables and cells."""

from typing import Any

import numpy as np

from acclimate.data.inputs import Array, Container, Table
from acclimate.data.items import Items
from acclimate.data.reading_options import Reading
from acclimate.modalities.base import Modality, Reader
from acclimate.modalities.series import reading as arrays
from acclimate.modalities.series import windows
from acclimate.modalities.series.cells import channel_columns, from_cells, holds_series
from acclimate.modalities.series.long_table import from_long_table

LIKELY = 0.5
SAMPLE = 20


def _differ_only_in_length(values: np.ndarray) -> bool:
    """Pictures differ in height too, or are bytes."""
    if not all(isinstance(value, np.ndarray | list | tuple) for value in values):
        return False
    leading = {np.asarray(value, object).shape[:-1] for value in values}
    is_bytes = any(getattr(value, "dtype", None) == np.uint8 for value in values)
    return len(leading) == 1 and len(leading.pop()) <= 1 and not is_bytes


class SeriesReader(Reader):
    kind = noun = array_key = "series"
    called = "time series"
    cuts_windows = True

    def claim(self, container: Container, reading: Reading) -> float:
        if isinstance(container, Table):
            return float(reading.has_rows_of_steps or holds_series(container.frame))
        if not isinstance(container, Array):
            return 0
        if container.key:
            return float(container.key == self.array_key)
        if reading.window and container.dtype.kind in "fiu":
            return 1
        if container.dtype == object and len(container.shape) == 1:
            return float(_differ_only_in_length(container.load()[:SAMPLE]))
        # Bytes, and anything square, are more likely pictures.
        shape = container.shape
        return LIKELY * (len(shape) == 3 and shape[1] != shape[2] and container.dtype != np.uint8)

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
