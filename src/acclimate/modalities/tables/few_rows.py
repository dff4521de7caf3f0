"""Ordinary cells of a short table, read without pandas or Arrow.

Each of their calls costs as much as a hundred cells do here, and a request has one row of many
columns. A column with anything unusual in it is left to the general readers.
"""

import re
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pandas as pd

from acclimate.modalities.tables.categories import compared_form
from acclimate.modalities.tables.layout import Column

MOST_CELLS = 100_000
_GAPS = {NoneType, type(pd.NA)}
_SINGLE_VALUES = {str, int, float, bool, pd.Timestamp, type(pd.NaT), *_GAPS}
_BARE_NUMBER = re.compile(r"(?:-?[0-9]+(?:\.[0-9]+)?)?")


class FewRows:
    """Empty if the table is long, or has cells that are not single values."""

    def __init__(self, frame: pd.DataFrame) -> None:
        columns = frame.to_numpy(object).T.tolist() if frame.size <= MOST_CELLS else []
        kinds = [set(map(type, cells)) for cells in columns]
        is_usable = all(own <= _SINGLE_VALUES for own in kinds)
        names = frame.columns.tolist() if is_usable else []
        self._columns: dict[str, tuple[list[Any], set[type]]] = dict(
            zip(names, zip(columns, kinds, strict=True), strict=False)
        )
        self._has_commas: bool | None = None

    def __bool__(self) -> bool:
        return bool(self._columns)

    def _may_have_decimal_commas(self) -> bool:
        if self._has_commas is None:
            texts = chain(*(cells for cells, kinds in self._columns.values() if str in kinds))
            self._has_commas = any(
                "," in cell or cell.count(".") > 1 for cell in set(texts) if isinstance(cell, str)
            )
        return self._has_commas

    def numbers(self, name: str, column: Column) -> np.ndarray | None:
        """float32, NaN for gaps."""
        if name not in self._columns or column.unit or column.dates:
            return None
        cells, kinds = self._columns[name]
        if kinds == {str}:
            if column.decimal_mark == "," or self._may_have_decimal_commas():
                return None
            if not all(map(_BARE_NUMBER.fullmatch, set(cells))):
                return None
            cells = [float(cell or "nan") for cell in cells]
        elif not kinds <= {int, float, NoneType}:
            return None
        try:
            values = np.array(cells, np.float64)
        except OverflowError:
            return None
        is_huge = np.abs(values) > np.finfo(np.float32).max
        return None if is_huge.any() else values.astype(np.float32)

    def distinct_text(self, name: str) -> tuple[np.ndarray, np.ndarray] | None:
        """As `categories.distinct_text`."""
        if name not in self._columns:
            return None
        cells, kinds = self._columns[name]
        if not kinds <= {str, int, float, *_GAPS}:
            return None
        if float in kinds and any(type(cell) is float and cell == cell for cell in cells):
            return None  # Whether 1.0 is written as 1 depends on the whole column.
        distinct: dict[str, int] = {}
        places = {}
        for cell in dict.fromkeys(cells):
            text = compared_form(str(cell)) if isinstance(cell, str | int) else ""
            places[cell] = distinct.setdefault(text, len(distinct))
        return np.array([places[cell] for cell in cells]), np.array(list(distinct), object)
