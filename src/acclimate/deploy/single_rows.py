"""Reading a request or a dict of one ordinary row, at a small part of the cost of a table.

What follows from the columns' names is worked out once, by the general code. Any row that is not
ordinary, or that has a mistake, is left to that code too.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from acclimate.console import collected_warnings
from acclimate.data.options import Reading
from acclimate.data.roles import report_missing_ids
from acclimate.data.table_files import with_whole_characters
from acclimate.data.tables import check_distinct, find_column, is_among
from acclimate.deploy.requests import Cells, items_of
from acclimate.errors import AcclimateError
from acclimate.modalities.reading import TABLE
from acclimate.modalities.tables.cells import TableFormat
from acclimate.modalities.tables.encoding import checked_names
from acclimate.modalities.tables.single_rows import RowEncoder

HEADERS = 32


class Row(NamedTuple):
    sent: Cells
    ids: Any
    """An array of its one id."""
    features: np.ndarray
    warnings: list[str]


class _Header(NamedTuple):
    order: list[int]
    """The place among the cells of each column that the model reads."""
    id_place: int | None
    warnings: list[str]


class RowReader:
    """`name` is what messages call the input."""

    def __init__(self, layout: TableFormat, reading: Reading, name: str) -> None:
        self._layout, self._reading, self._name = layout, reading, name
        self._encoder = RowEncoder(layout, name)
        self._header = lru_cache(HEADERS)(self._read_header)

    def _read_header(self, names: tuple[Any, ...], warns_of_ids: bool) -> _Header | None:
        if not all(type(name) is str for name in names) or is_among("path", names):
            return None
        frame = Cells(with_whole_characters(list(names)), [[None] * len(names)]).frame()
        try:
            with collected_warnings() as warnings:
                check_distinct(frame, self._name)
                items = items_of(frame, TABLE, self._reading, self._name)
                if warns_of_ids:
                    report_missing_ids(items, self._reading)
                used = checked_names(items.content, self._layout, self._name).values()
        except AcclimateError:
            return None
        places, stated = {name: place for place, name in enumerate(frame)}, self._reading.id_column
        id_place = places.get(find_column(frame, stated)) if stated else None
        return _Header([places[name] for name in used], id_place, warnings)

    def read(self, sent: Cells, warns_of_ids: bool = False) -> Row | None:
        if len(sent.rows) != 1 or not isinstance(row := sent.rows[0], list | tuple):
            return None
        try:
            header = self._header(tuple(sent.columns), warns_of_ids)
        except TypeError:  # A name is a list.
            return None
        if not header or len(row) != len(sent.columns):
            return None
        if not (encoded := self._encoder.encode(row, header.order)):
            return None
        ids = sent.ids if header.id_place is None else with_whole_characters([row[header.id_place]])
        return Row(sent, ids or [0], encoded[0], header.warnings + encoded[1])

    def read_frame(self, frame: pd.DataFrame) -> Row | None:
        """Do as `read` for a DataFrame, whose id keeps its type. A named index may be a column."""
        if len(frame) != 1 or frame.index.nlevels > 1 or frame.index.name is not None:
            return None
        names = frame.columns.tolist()
        if not (row := self.read(Cells(names, frame.to_numpy(object).tolist()), True)):
            return None
        header = self._header(tuple(names), True)
        assert header
        ids = frame.index if header.id_place is None else frame.iloc[:, header.id_place]
        return row._replace(ids=ids.array.copy())
