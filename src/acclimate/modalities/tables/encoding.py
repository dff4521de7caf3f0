"""Turning a table's columns into numbers, as learned from the source and matched by name."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import warn
from acclimate.data.numbers import MISSING, Numbers, decimal_mark_of, read_numbers
from acclimate.data.options import column_key
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.modalities.tables import cells as categories
from acclimate.modalities.tables import cells as dates
from acclimate.modalities.tables.cells import Column, TableFormat, compared_form, flatten

# Ordinary cells of a short table, read without pandas or Arrow.
#
# Each of their calls costs as much as a hundred cells do here, and a request has one row of many
# columns. A column with anything unusual in it is left to the general readers.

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


# Deciding from the source what each column is: numbers, dates, categories, or of no use.

FEW_VALUES = 12
"""So few numbers lose little as categories, and the words among them keep their meaning."""
SAVED_INDEX = re.compile(r"|unnamed: 0(\.\d+)?|__index_level_\d+__")
_IDENTIFIER_NAME = re.compile(r"^(unnamed: \d+|index|key|row|uuid)$|(^|[\W_])id$")
_NUMBERED_FILE = re.compile(r"\d+\.[A-Za-z]{2}\w{1,2}")
_CODE = re.compile(r"[a-z]{1,4}[-_.]?\d[\w.-]*|\d+[a-z]\w*|\d+(-\d+)+")

_IDENTIFIERS = "Not learning from columns of {table} that identify rows: {names}."
_EMPTY = "Not learning from columns of {table} that are empty: {names}."
_NESTED = "Not learning from columns of {table} that hold bytes, records or uneven lists: {names}."
_MIXED = "Columns of {table} mix numbers with other values, and are read as categories: {names}."
_UNITS = (
    "Columns of {table} hold numbers in several units, and are not read as numbers: {names}. "
    "If they are measurements, convert each column to one unit."
)
_RARE = "In columns of {table} with very many categories, the rarest count as one: {names}."


def _numbers_identify(name: str, values: np.ndarray) -> bool:
    named = bool(_IDENTIFIER_NAME.search(column_key(re.sub(r"(?<=[a-z])(?=I[Dd]$)", "_", name))))
    if not (values == np.round(values)).all():
        return False
    gaps = np.diff(np.sort(values))
    counts_up = len(values) >= 20 and (gaps == 1).all()
    return bool(counts_up or (named and len(gaps) and (gaps > 0).mean() > 0.5))


def _text_identifies(counts: pd.Series) -> bool:
    present = counts.drop("", errors="ignore")
    return bool(present.sum() >= 10 and len(present) > 0.9 * present.sum())


def _names_files(cells: pd.Series) -> bool:
    """Such as 123.wav, which would pass for a number and its unit."""
    sample = cells.head(FEW_VALUES) if cells.dtype.kind == "O" else ()
    return bool(len(sample)) and all(_NUMBERED_FILE.fullmatch(str(cell)) for cell in sample)


def _are_measurements(cells: pd.Series, numbers: Numbers) -> bool:
    """Whether the column is a quantity, in which any words only stand in for a missing value."""
    present = numbers.values[~np.isnan(numbers.values)]
    if len(numbers.units) > 1 or not len(present):
        return False
    if not (numbers.is_word.any() or numbers.has_bounds):
        return True
    distinct = len(pd.unique(present))
    if distinct <= FEW_VALUES:
        return False
    words = categories.distinct_text(cells[numbers.is_word])[1]
    codes = sum(bool(_CODE.fullmatch(word)) for word in words)
    # Codes such as V56 make 428 a code too, unless the numbers hardly ever repeat.
    is_coded = codes > len(words) / 2 and distinct < 0.5 * len(present)
    return not is_coded and distinct > 2 * len(words)


def _valued(name: str, values: np.ndarray, **details: object) -> Column:
    present = values[np.isfinite(values)]
    median = float(np.median(present)) if len(present) else 0
    known = {"name": name, "median": median, "flags_missing": len(present) < len(values)}
    return Column.model_validate(known | details)


def _categorical(name: str, cells: pd.Series, notes: list[str], stated: bool) -> Column | None:
    counts = categories.count_values(cells)
    if len(set(counts.index) - {""}) <= 1 and set(counts.index) <= set(MISSING):
        notes.append(_EMPTY)
        return None
    if not stated and _text_identifies(counts):
        notes[:] = [note for note in notes if note != _MIXED] + [_IDENTIFIERS]
        return None
    kept = categories.commonest(counts)
    if len(kept) < len(counts):
        notes.append(_RARE)
    # Good and Turing: new values will turn up about as often as values seen once.
    unlisted = 1 - kept[kept > 1].sum() / len(cells)
    return Column(name=name, categories=tuple(kept.index), unlisted_share=float(unlisted))


def _learn_column(name: str, cells: pd.Series, mark: str, notes: list[str]) -> Column | None:
    """Adds to `notes` what the user should know about the column."""
    if SAVED_INDEX.fullmatch(column_key(name)):
        notes.append(_IDENTIFIERS)
        return None
    if isinstance(cells.dtype, pd.CategoricalDtype) or _names_files(cells):
        return _categorical(name, cells, notes, stated=False)
    numbers = read_numbers(cells, mark)
    if _are_measurements(cells, numbers):
        if _numbers_identify(name, numbers.values):
            notes.append(_IDENTIFIERS)
            return None
        unit = "".join(numbers.units)
        return _valued(name, numbers.values, unit=unit, decimal_mark=numbers.decimal_mark)
    if numbers.is_word.any() and dates.looks_like_dates(cells):
        days = dates.read_days(cells)
        if days.is_word.mean() < 0.2:
            return _valued(name, days.values, dates=dates.learn_dates(days))
    if (~np.isnan(numbers.values)).sum() > numbers.is_word.sum():
        notes.append(_UNITS if len(numbers.units) > 1 else _MIXED)
    return _categorical(name, cells, notes, stated=False)


def learn_format(
    frame: pd.DataFrame, table: str, categorical: Collection[str] = (), may_be_empty: bool = False
) -> TableFormat:
    """The columns named in `categorical` are categories whatever they hold."""
    frame, ignored = flatten(frame, table)
    mark, columns = decimal_mark_of(frame), []
    noted = defaultdict(list, {_NESTED: list(ignored)} if ignored else {})
    for name, cells in frame.items():
        notes: list[str] = []
        if name in categorical:
            column = _categorical(name, cells, notes, stated=True)
        else:
            column = _learn_column(name, cells, mark, notes)
        if column:
            columns.append(column)
        else:
            ignored.append(name)
        for note in notes:
            noted[note].append(name)
    for note, names in noted.items():
        warn(note.format(table=table, names=listing(names)))
    if not columns and not may_be_empty:
        raise AcclimateError(f"There are no columns to learn from in {table}.")
    return TableFormat(columns=tuple(columns), ignored=tuple(ignored), matches_spellings=True)


# Turning a table's columns into numbers, as learned from the source and matched by name.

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
