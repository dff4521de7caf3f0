"""Turning a table's columns into numbers, as learned from the source and matched by name."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd

from acclimate.data.numbers import decimal_mark_of, read_numbers
from acclimate.data.tables import column_key, listing
from acclimate.errors import AcclimateError
from acclimate.modalities.tables import categories, dates
from acclimate.modalities.tables.few_rows import FewRows
from acclimate.modalities.tables.layout import Column as Column
from acclimate.modalities.tables.layout import TableFormat as TableFormat
from acclimate.modalities.tables.learning import SAVED_INDEX
from acclimate.modalities.tables.learning import learn_format as learn_format
from acclimate.modalities.tables.nested import flatten
from acclimate.runtime.progress import warn

ROWS_TO_CALL_EMPTY = 10
"""In fewer rows, a column that has gaps in the source may be empty by chance."""


def match_columns(frame: pd.DataFrame, wanted: list[str], table: str) -> dict[str, str]:
    """Each wanted column's name in `frame`. Case matters only where it tells columns apart."""
    taken = set(wanted)
    if taken.issubset(frame.columns.tolist()):
        return {name: name for name in wanted}
    keys = Counter(map(column_key, frame.columns))
    others = {column_key(name): name for name in frame.columns if name not in taken}
    found = {
        name: name if name in frame.columns else others.get(column_key(name))
        for name in wanted
        if name in frame.columns or keys[column_key(name)] == 1
    }
    if missing := [name for name in wanted if found.get(name) is None]:
        raise AcclimateError(
            f"Columns of the source are missing from {table}: {listing(missing)}. It has "
            f"{listing(frame.columns, 3)}; check that its header is the first line."
        )
    return {name: str(found[name]) for name in wanted}


def _check_extra_columns(frame: pd.DataFrame, layout: TableFormat, table: str) -> None:
    known = [*(column.name for column in layout.columns), *layout.ignored]
    if set(known).issuperset(frame.columns.tolist()):
        return
    keys = set(map(column_key, known))
    extra = [
        name
        for name in frame.columns
        if column_key(name) not in keys and not SAVED_INDEX.fullmatch(column_key(name))
    ]
    for name in extra:
        if name.endswith("]") and column_key(f"{(lists := name.rpartition('[')[0])}[0]") in keys:
            raise AcclimateError(f"The lists in {lists!r} of {table} are longer than the source's.")
    if extra:
        warn(f"Ignoring columns of {table} that the source lacks: {listing(extra)}.")


def _row(cells: pd.Series, position: int) -> str:
    return f"data row {(cells.index[position] if cells.index.dtype.kind == 'i' else position) + 1}"


def _first(cells: pd.Series, rows: np.ndarray) -> str:
    return f"{_row(cells, rows[0])} is {str(cells.iloc[rows[0]])[:40]!r}"


def _report_words(cells: pd.Series, is_word: np.ndarray, values: np.ndarray, subject: str) -> None:
    if not len(rows := np.flatnonzero(is_word)):
        return
    if np.isnan(values).all():
        raise AcclimateError(
            f"{subject} in the source, but {_first(cells, rows)}. Write the values as the source "
            "does, and leave missing ones empty."
        )
    warn(f"{subject}, but {_first(cells, rows)}. Such cells count as missing ({len(rows)} in all).")


def _numbers(cells: pd.Series, column: Column, mark: str, where: str) -> np.ndarray:
    numbers = read_numbers(cells, mark or column.decimal_mark)
    if numbers.is_word.any():
        rows, words = categories.distinct_text(cells)
        if set(words) - {""} <= set(categories.YES_AND_NO):  # The source has 1 and 0.
            return np.array([categories.YES_AND_NO.get(word, np.nan) for word in words])[rows]
    _report_words(cells, numbers.is_word, numbers.values, f"{where} holds numbers")
    if len(units := {*numbers.units, column.unit} - {""}) > 1:
        raise AcclimateError(
            f"{where} and the source's are in different units: {listing(sorted(units))}. "
            "Convert them to one."
        )
    if (numbers.units and not column.unit) or (column.unit == "%" and not numbers.units):
        warn(
            f"{where} and the source's differ in that only one is marked {listing(units)}. The "
            "numbers are taken as written, so check that they are on one scale."
        )
    if len(numbers.guessed):
        warn(
            f"{where} is ambiguous: {_first(cells, numbers.guessed)}. Its commas are taken to "
            "separate thousands; if they are decimal commas, write points."
        )
    if len(huge := np.flatnonzero(np.abs(numbers.values) > np.finfo(np.float32).max)):
        raise AcclimateError(
            f"{where} is infinite in {_row(cells, huge[0])}. Correct the value, or leave it empty."
        )
    return numbers.values


def _days(cells: pd.Series, day_first: bool | None, where: str) -> np.ndarray:
    days = dates.read_days(cells, day_first)
    _report_words(cells, days.is_word, days.values, f"{where} holds dates")
    if days.guessed:
        warn(
            f"{where} has dates that could start with the day or the month. They are read month "
            "first; if that is wrong, write them as 2024-01-31."
        )
    return days.values


def _fill_values(block: np.ndarray, values: np.ndarray, column: Column) -> None:
    is_missing = np.isnan(values)
    if column.dates:
        block[:, 1 + column.flags_missing :] = dates.cycle_features(values, column.dates)
        # A target is often later than its source, and no trend is known to go on.
        values = values.clip(column.dates.first, column.dates.last)
    block[:, 0] = np.where(is_missing, column.median, values)
    if column.flags_missing:
        block[:, 1] = is_missing


@dataclass(frozen=True)
class EncodedRows:
    """A value or a category's number for each cell. Rows are laid out only when asked for."""

    layout: TableFormat
    columns: list[np.ndarray]
    count: int

    def __len__(self) -> int:
        return self.count

    def by_feature(self, index: np.ndarray) -> np.ndarray:
        """(N, D), with each feature's values next to each other in memory."""
        rows = np.zeros((len(index), *self.layout.shape), np.float32, "F")
        for (column, span), cells in zip(self.layout.spans(), self.columns, strict=False):
            if column.categories is None:
                _fill_values(rows[:, span], cells[index], column)
            else:
                rows[:, span] = (np.arange(column.width)[:, None] == cells[index]).T
        return rows

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self.by_feature(index))


def _categories(
    rows: np.ndarray, values: np.ndarray, column: Column, loosely: bool, where: str
) -> np.ndarray:
    """Each cell's category or -1, from its place among the column's distinct `values`."""
    assert column.categories is not None
    positions = categories.positions_among(column.categories, values, loosely)
    is_new = (positions < 0) & (values != "")
    expected = column.unlisted_share
    if (share := np.count_nonzero(is_new[rows]) / len(rows)) > expected + (1 - expected) * 0.1:
        held = (
            "are new, or were too rare in the source to learn," if expected else "the source lacks"
        )
        warn(
            f"{where} has values that {held} in {share:.0%} of its rows, such as "
            f"{listing(values[is_new][:3])}; the source has {listing(column.categories, 3)}. "
            "They count as no category. If they are other spellings, use the source's."
        )
    return positions.astype(np.int16)[rows]


def _amounts(cells: pd.Series, column: Column, mark: Callable[[], str], where: str) -> np.ndarray:
    if column.dates:
        return _days(cells, column.dates.day_first, where)
    values = _numbers(cells, column, mark(), where)
    # A float32 column is shared with the table rather than copied.
    return cells.to_numpy() if cells.dtype == np.float32 else values.astype(np.float32)


def encode(frame: pd.DataFrame, layout: TableFormat, table: str) -> np.ndarray:
    """float32 (N, D), unscaled: gaps get the source's median, categories become one-hot."""
    return read_cells(frame, layout, table)[np.arange(len(frame))]


def read_cells(frame: pd.DataFrame, layout: TableFormat, table: str) -> EncodedRows:
    if not (few := FewRows(frame)):
        frame, _ = flatten(frame, table)
    wanted = [column.name for column in layout.columns]
    if all(map(str.isdigit, chain(wanted, frame.columns))):
        expected = len(wanted) + len(layout.ignored)
        if frame.shape[1] not in (expected, len(wanted)):
            raise AcclimateError(
                f"There are {frame.shape[1]} features in {table}, but {expected} in the source."
            )
    names = match_columns(frame, wanted, table)
    _check_extra_columns(frame, layout, table)

    encoded = EncodedRows(layout, [], len(frame))
    if not len(frame):
        return encoded
    mark, empty = functools.cache(lambda: decimal_mark_of(frame)), []
    for column in layout.columns:
        name, where = names[column.name], f"Column {column.name!r} of {table}"
        if column.categories is not None:
            rows, texts = few.distinct_text(name) or categories.distinct_text(frame[name])
            values = _categories(rows, texts, column, layout.matches_spellings, where)
            is_empty = not any(texts)
        else:
            plain = few.numbers(name, column)
            values = _amounts(frame[name], column, mark, where) if plain is None else plain
            is_empty = bool(np.isnan(values).all())
        encoded.columns.append(values)
        has_gaps = column.flags_missing or "" in (column.categories or ())
        if is_empty and (len(frame) >= ROWS_TO_CALL_EMPTY or not has_gaps):
            empty.append(column.name)
    if empty:
        warn(f"Columns that the model uses are empty throughout {table}: {listing(empty)}.")
    return encoded
