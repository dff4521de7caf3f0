"""Encoding one row at a time, by remembering what `encoding` made of each header and each cell.

In a table of one row, each cell's features and warnings depend only on that cell. So requests can
be read separately, at little cost, and then predicted together without affecting each other.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd

from acclimate.console import collected_warnings
from acclimate.data.table_files import with_whole_characters
from acclimate.errors import AcclimateError
from acclimate.modalities.tables import encoding
from acclimate.modalities.tables.cells import TableFormat

REMEMBERED_CELLS, LONGEST_CELL = 20_000, 100
_NUMBERS = {int, float, np.int32, np.int64, np.float32, np.float64}


class _Cell(NamedTuple):
    places: list[int]
    """The positions in a row of the cell's features that are not zero."""
    values: list[float]
    warnings: list[str]
    empty: list[str]
    """The column's name, if the cell is unexpectedly empty."""


def _needs_whole_row() -> NoReturn:
    """Stop reading a cell that needs the decimal mark, so that its row is read as a table."""
    raise AcclimateError("The decimal mark depends on the other cells.")


class RowEncoder:
    """Gives what `encoding.encode` does for a table of one row, which messages call `table`."""

    def __init__(self, layout: TableFormat, table: str) -> None:
        self._layout, self._table, self._spans = layout, table, list(layout.spans())
        self._width = layout.shape[0]
        self._reader = encoding.ColumnReader(layout, table, _needs_whole_row)
        self._number_places = [span.start if c.is_plain_number else None for c, span in self._spans]
        self._cell = lru_cache(REMEMBERED_CELLS, typed=True)(self._read)

    def _read(self, number: int, cell: Any) -> _Cell:
        """Encode one cell of the column with this number, as if it were a whole table."""
        (column, span), cell = self._spans[number], with_whole_characters(cell)
        cells = partial(pd.Series, [cell], dtype=object)
        with collected_warnings() as warnings:
            values, is_empty = self._reader.read(column, cells, ([cell], {type(cell)}))
        layout = self._layout.model_copy(update={"columns": (column,)})
        (features,) = encoding.EncodedRows(layout, [values], 1).by_feature(np.arange(1))
        (places,), empty = features.nonzero(), [column.name] * is_empty
        return _Cell((span.start + places).tolist(), features[places].tolist(), warnings, empty)

    def encode(self, row: Sequence[Any], order: list[int]) -> tuple[np.ndarray, list[str]] | None:
        """Return the features and warnings, or None if the row must be read as a table.

        `order` has the position in `row` of each of the format's columns.
        """
        if not set(map(type, row)) <= _NUMBERS | encoding.SINGLE_VALUES:
            return None
        has_commas = None
        places, values, warnings, empty = list[int](), list[Any](), list[str](), list[str]()
        for number, (position, place) in enumerate(zip(order, self._number_places, strict=True)):
            cell = row[position]
            if type(cell) is str and len(cell) > LONGEST_CELL:
                return None
            if type(cell) is str and place is not None:
                has_commas = encoding.has_separators(row) if has_commas is None else has_commas
                if not encoding.is_bare_number(cell, self._spans[number][0], has_commas):
                    return None
                cell = float(cell or "nan")
            if type(cell) in _NUMBERS:
                if place is not None and abs(cell) <= encoding.LARGEST:
                    places.append(place)
                    values.append(cell)
                    continue
                cell = cell if cell == cell else None  # A NaN would never be found in the cache.
            try:
                found = self._cell(number, cell)
            except AcclimateError:
                return None
            places += found.places
            values += found.values
            warnings += found.warnings
            empty += found.empty
        features = np.zeros(self._width, np.float32)
        features[places] = values
        return features, [*warnings, *encoding.emptiness(empty, self._table)]
