"""Turning a table into rows of features, by the format that was learned from the source."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import warn
from acclimate.data.changes import spelling_key
from acclimate.data.faults import FEWEST_ROWS
from acclimate.data.numbers import Numbers, decimal_mark_of, read_numbers
from acclimate.data.options import column_key
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.modalities.tables import cells as read
from acclimate.modalities.tables.cells import SECONDS_A_DAY, YES_AND_NO, Column, TableFormat

LARGEST = float(np.finfo(np.float32).max)
SAVED_INDEX = re.compile(r"|unnamed: 0(\.\d+)?|__index_level_\d+__")
"""The names under which pandas and its readers write an index."""


@dataclass(frozen=True)
class EncodedRows:
    """A value or a category's position for each cell. Rows are laid out only when asked for."""

    layout: TableFormat
    columns: list[np.ndarray]
    count: int

    def __len__(self) -> int:
        return self.count

    def by_feature(self, index: np.ndarray) -> np.ndarray:
        """Return (N, D) rows, with each feature's values next to each other in memory."""
        rows = np.zeros((len(index), *self.layout.shape), np.float32, "F")
        for (column, span), cells in zip(self.layout.spans(), self.columns, strict=False):
            if column.categories is None:
                for place, feature in enumerate(column.features(cells[index]), span.start):
                    rows[:, place] = feature
            else:
                rows[:, span] = (np.arange(column.width)[:, None] == cells[index]).T
        return rows

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self.by_feature(index))


def encode(frame: pd.DataFrame, layout: TableFormat, table: str) -> np.ndarray:
    """Return float32 (N, D) rows. `table` is the frame's name in messages."""
    return read_cells(frame, layout, table)[np.arange(len(frame))]


def decode(rows: np.ndarray, layout: TableFormat) -> pd.DataFrame:
    """Return cells that give these rows, except that float32 has rounded their dates."""
    cells = {}
    for column, span in layout.spans():
        block = rows[:, span]
        if column.categories is not None:
            names = np.array(column.categories, object)
            cells[column.name] = np.where(block.any(1), names[block.argmax(1)], None)
            continue
        values: Any = np.where(column.flags_missing and block[:, 1] > 0, np.nan, block[:, 0])
        if column.dates:
            values = pd.to_datetime(np.round(values.astype(float) * SECONDS_A_DAY), unit="s")
        cells[column.name] = values
    return pd.DataFrame(cells)


def read_cells(frame: pd.DataFrame, layout: TableFormat, table: str) -> EncodedRows:
    """Read the columns that the format names, and warn of whatever differs from the source."""
    if not (short := _short_columns(frame)):
        frame, _ = read.flatten(frame, table)
    names = checked_names(frame, layout, table)
    encoded, empty = EncodedRows(layout, [], len(frame)), []
    if not len(frame):
        return encoded
    has_commas = any(str in kinds and has_separators(cells) for cells, kinds in short.values())
    reader = ColumnReader(layout, table, cache(lambda: decimal_mark_of(frame)), has_commas)
    for column, name in zip(layout.columns, names.values(), strict=True):
        cells = partial(frame.__getitem__, name)
        values, is_empty = reader.read(column, cells, short.get(name, _NOT_SHORT))
        encoded.columns.append(values)
        empty += [column.name] * is_empty
    for message in emptiness(empty, table):
        warn(message)
    return encoded


def emptiness(names: list[str], table: str) -> list[str]:
    """Return the warning about these empty columns, if there are any."""
    problem = "Columns that the model uses are empty throughout"
    return [f"{problem} {table}: {listing(names)}."] if names else []


# Finding the columns


def match_columns(frame: pd.DataFrame, wanted: list[str], table: str) -> dict[str, str]:
    """Return each wanted column's name in `frame`. Case is ignored if that is unambiguous."""
    taken = set(wanted)
    if taken.issubset(frame.columns.tolist()):
        return {name: name for name in wanted}
    keys = Counter(map(column_key, frame.columns))
    others = {column_key(name): name for name in frame.columns if name not in taken}
    found = {name: others.get(key) for name in wanted if keys[key := column_key(name)] == 1}
    found |= {name: name for name in wanted if name in frame.columns}
    if missing := [name for name in wanted if found.get(name) is None]:
        raise AcclimateError(
            f"Columns of the source are missing from {table}: {listing(missing)}. Its input "
            f"columns are {listing(frame.columns, 3)}. Make sure that its header is the first "
            "line, and that the right column was used as the label."
        )
    return {name: str(found[name]) for name in wanted}


def checked_names(frame: pd.DataFrame, layout: TableFormat, table: str) -> dict[str, str]:
    """Return `match_columns` of the format's columns, and report any that the source lacked."""
    wanted, given = [column.name for column in layout.columns], frame.columns.tolist()
    known = [*wanted, *layout.ignored]
    if all(map(str.isdigit, chain(wanted, given))) and len(given) not in (len(known), len(wanted)):
        raise AcclimateError(
            f"There are {len(given)} features in {table}, but {len(known)} in the source."
        )
    names = match_columns(frame, wanted, table)
    if set(known).issuperset(given):
        return names
    keys = set(map(column_key, known))
    others = [name for name in given if column_key(name) not in keys]
    extra = [name for name in others if not SAVED_INDEX.fullmatch(column_key(name))]
    for name in extra:
        if name.endswith("]") and column_key(f"{(lists := name.rpartition('[')[0])}[0]") in keys:
            raise AcclimateError(f"The lists in {lists!r} of {table} are longer than the source's.")
    if extra:
        warn(f"Ignoring columns of {table} that the source lacks: {listing(extra)}.")
    return names


# Reading one column


Short = tuple[list[Any], set[type]]
"""The cells of one column of a short table, and their types."""


@dataclass(frozen=True)
class ColumnReader:
    """Reads the columns of one table, which messages call `table`."""

    layout: TableFormat
    table: str
    mark: Callable[[], str]
    """Returns the table's decimal mark. That is slow to find, so it is asked for only if needed."""
    has_commas: bool = False
    """Whether the table may have decimal commas, in which case 1.200 may mean 1200."""

    def read(
        self, column: Column, cells: Callable[[], pd.Series], short: Short
    ) -> tuple[Any, bool]:
        """Return an array of values or categories, and whether the column is unexpectedly empty.

        The quick readers try `short` first. `cells` is called only if they cannot read it.
        """
        where = f"Column {column.name!r} of {self.table}"
        if column.categories is not None:
            rows, texts = _short_text(*short) or read.distinct_text(cells())
            values = _categories(rows, texts, column, self.layout.matches_spellings, where)
            is_empty = not any(texts)
        else:
            plain = _short_numbers(*short, column, self.has_commas)
            values = _values(cells(), column, self.mark, where) if plain is None else plain
            is_empty = math.isnan(values[0]) and bool(np.isnan(values).all())
        has_gaps = column.flags_missing or "" in (column.categories or ())
        return values, is_empty and (len(values) >= FEWEST_ROWS or not has_gaps)


def _categories(
    rows: np.ndarray, values: np.ndarray, column: Column, loosely: bool, where: str
) -> np.ndarray:
    """Return each cell's category or -1, from its place among the column's distinct `values`."""
    assert column.categories is not None
    positions = read.positions_among(column.categories, values, loosely)
    is_new = (positions < 0) & (values != "")
    expected = column.unlisted_share
    if (share := np.count_nonzero(is_new[rows]) / len(rows)) > expected + (1 - expected) * 0.1:
        rare = "are new, or were too rare in the source to learn,"
        held = rare if expected else "the source lacks"
        warn(
            f"{where} has values that {held} in {share:.0%} of its rows, such as "
            f"{listing(values[is_new][:3])}; the source has {listing(column.categories, 3)}. "
            "They are treated as unknown. If they are only spelled differently, match the source."
        )
    return positions.astype(np.int16)[rows]


def numbers_of(cells: pd.Series, mark: str) -> Numbers:
    """Read a column that held numbers in the source. Yes and no count as 1 and 0."""
    numbers = read_numbers(cells, mark)
    if numbers.is_word.any():
        rows, words = read.distinct_text(cells)
        if set(words) - {""} <= set(YES_AND_NO):
            return read_numbers(pd.Series(words[rows]).map(YES_AND_NO))
    return numbers


def _values(cells: pd.Series, column: Column, mark: Callable[[], str], where: str) -> np.ndarray:
    """Return float64 days or float32 numbers, with NaN for a gap."""
    if column.dates:
        days = read.read_days(cells, column.dates.day_first)
        _report_words(cells, days.is_word, days.values, f"{where} holds dates")
        if days.guessed:
            warn(
                f"{where} has dates that could start with the day or the month. They are read "
                "month first; if that is wrong, write them as 2024-01-31."
            )
        return days.values
    numbers = numbers_of(cells, mark() or column.decimal_mark)
    _report_words(cells, numbers.is_word, numbers.values, f"{where} holds numbers")
    if len(units := {*numbers.units, column.unit} - {""}) > 1:
        raise AcclimateError(
            f"{where} and the same column of the source use different units: "
            f"{listing(sorted(units))}. Convert them to one unit."
        )
    if (numbers.units and not column.unit) or (column.unit == "%" and not numbers.units):
        warn(
            f"{where} and the same column of the source differ: only one has the unit "
            f"{listing(units)}. The numbers are not converted, so check that the scales match."
        )
    if len(numbers.guessed):
        warn(
            f"{where} is ambiguous: {_first(cells, numbers.guessed)}. Its commas are read as "
            "thousands separators. If they are decimal commas, replace them with points."
        )
    if len(huge := np.flatnonzero(np.abs(numbers.values) > LARGEST)):
        raise AcclimateError(
            f"{where} is infinite in {_row(cells, huge[0])}. Correct the value, or leave it empty."
        )
    # A float32 column is shared with the table rather than copied.
    return cells.to_numpy() if cells.dtype == np.float32 else numbers.values.astype(np.float32)


def _row(cells: pd.Series, position: int) -> str:
    return f"data row {(cells.index[position] if cells.index.dtype.kind == 'i' else position) + 1}"


def _first(cells: pd.Series, rows: np.ndarray) -> str:
    return f"{_row(cells, rows[0])} is {str(cells.iloc[rows[0]])[:40]!r}"


def _report_words(cells: pd.Series, is_word: np.ndarray, values: np.ndarray, subject: str) -> None:
    """Warn of words among numbers or dates. It is an error if the column has only words."""
    if not len(rows := np.flatnonzero(is_word)):
        return
    if np.isnan(values).all():
        raise AcclimateError(
            f"{subject} in the source, but {_first(cells, rows)}. Write the values as the source "
            "does, and leave missing ones empty."
        )
    warn(f"{subject}, but {_first(cells, rows)}. Such cells count as missing ({len(rows)} in all).")


# Ordinary cells of a short table, read without pandas or Arrow
#
# One call to those libraries takes as long as a hundred cells do here, and a request often has few
# rows but many columns. A column with anything unusual in it is left to the general readers above.

MOST_CELLS = 100_000
_TEXT_OR_GAP = {str, int, float, NoneType, type(pd.NA)}
SINGLE_VALUES = {*_TEXT_OR_GAP, bool, pd.Timestamp, type(pd.NaT)}
_NOT_SHORT: Short = [], {object}
_BARE_NUMBER = re.compile(r"(?:-?[0-9]+(?:\.[0-9]+)?)?")


def _short_columns(frame: pd.DataFrame) -> dict[str, Short]:
    """Return each column's cells and their types, unless the table is long or has nested cells."""
    columns = frame.to_numpy(object).T.tolist() if frame.size <= MOST_CELLS else []
    kinds = [set(map(type, cells)) for cells in columns]
    names = frame.columns.tolist() if set().union(*kinds) <= SINGLE_VALUES else []
    return dict(zip(names, zip(columns, kinds, strict=True), strict=False))


def has_separators(cells: Iterable[Any]) -> bool:
    """Return whether any cell may show that the table's numbers have decimal commas."""
    return any(type(cell) is str and ("," in cell or cell.count(".") > 1) for cell in set(cells))


def is_bare_number(text: str, column: Column, has_commas: bool) -> bool:
    """Return whether the text is empty, or a number that `float` reads as the table means it."""
    return not has_commas and column.decimal_mark != "," and bool(_BARE_NUMBER.fullmatch(text))


def _short_numbers(cells: list[Any], kinds: set[type], column: Column, has_commas: bool) -> Any:
    """Return what `_values` would, if the cells are bare numbers and gaps, or else None."""
    if not column.is_plain_number:
        return None
    if kinds == {str} and all(is_bare_number(cell, column, has_commas) for cell in set(cells)):
        cells = [float(cell or "nan") for cell in cells]
    elif not kinds <= {int, float, NoneType}:
        return None
    try:
        values = np.array(cells, np.float64)
    except OverflowError:
        return None
    return None if (np.abs(values) > LARGEST).any() else values.astype(np.float32)


def _short_text(cells: list[Any], kinds: set[type]) -> tuple[np.ndarray, np.ndarray] | None:
    """Return what `distinct_text` would, if the cells are text, whole numbers and gaps."""
    if not kinds <= _TEXT_OR_GAP:
        return None
    if float in kinds and any(type(cell) is float and cell == cell for cell in cells):
        return None  # Whether 1.0 is written as 1 depends on the whole column.
    distinct = dict.fromkeys(cells)
    keys = {one: spelling_key(str(one)) if isinstance(one, str | int) else "" for one in distinct}
    places = {key: place for place, key in enumerate(dict.fromkeys(keys.values()))}
    return np.array([places[keys[cell]] for cell in cells]), np.array(list(places), object)
