"""A table's cells, and the format that says which features each column gives.

`data.numbers` reads numbers. This module reads categories, dates and lists.
"""

from __future__ import annotations

import functools
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import TYPE_CHECKING, Literal, Self
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format
from pydantic import Field

from acclimate.data.changes import spelling_key
from acclimate.data.numbers import MISSING, as_arrow, folded, matching, read_numbers
from acclimate.data.options import column_key
from acclimate.data.table_files import check_width
from acclimate.models.formats import Columns, InputFormat, View, Views
from acclimate.models.heads import Array, library
from acclimate.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

# The format

Cycle = Literal["year", "week", "day"]
CYCLE_DAYS: dict[Cycle, float] = {"year": 365.2425, "week": 7, "day": 1}
SECONDS_A_DAY = 86_400
WAVE_STEPS = 1e6
"""Sines are rounded, or a tree could separate sin(0) from sin(pi) by their rounding errors."""


class Dates(Settings):
    """The source's range in days since 1970, and the cycles that it covers."""

    first: float
    last: float
    cycles: tuple[Cycle, ...]
    day_first: bool | None


class Column(Settings):
    """What was learned about one column of the source. Categories become one-hot features.

    The first four fields make up the repr, which identifies a model in a saved run's settings.
    """

    name: str
    categories: tuple[str, ...] | None = None
    median: float = 0
    flags_missing: bool = False
    unlisted_share: float = Field(0, repr=False)
    """The share of new rows expected to hold none of the categories."""
    unit: str = Field("", repr=False)
    decimal_mark: str = Field("", repr=False)
    dates: Dates | None = Field(None, repr=False)

    @property
    def width(self) -> int:
        if self.categories is not None:
            return len(self.categories)
        return 1 + self.flags_missing + (2 * len(self.dates.cycles) if self.dates else 0)

    @property
    def is_plain_number(self) -> bool:
        """Whether a number in this column is its first feature as it is, with any others zero."""
        return self.categories is None and not (self.unit or self.dates)

    def features(self, values: Array) -> Iterator[Array]:
        """Yield each feature of N numbers or days, as arrays or as ONNX symbols. NaN is a gap.

        The value comes first, then a flag for a gap, then the sine and cosine of each cycle.
        """
        xp, dates = library(values), self.dates
        is_missing = xp.isnan(values)
        # Dates are clipped to the source's range, because a trend may not continue beyond it.
        held = xp.minimum(xp.maximum(values, dates.first), dates.last) if dates else values
        yield xp.where(is_missing, self.median, held)
        if self.flags_missing:
            yield is_missing
        for cycle in dates.cycles if dates else ():
            turns = values / CYCLE_DAYS[cycle]
            for phase in (0, np.pi / 2):  # Not every onnxruntime has a float64 cosine.
                wave = xp.sin((turns - xp.floor(turns)) * (2 * np.pi) + phase)
                yield xp.where(is_missing, 0.0, xp.round(wave * WAVE_STEPS) / WAVE_STEPS)

    @property
    def usual_cell(self) -> str | float:
        """A value for a made-up row."""
        if self.categories is not None:
            return next(filter(None, self.categories), "")
        if self.dates:
            return (date(1970, 1, 1) + timedelta(self.median)).isoformat()
        number = float(f"{self.median:.6g}")
        return f"{number:.0f}%" if self.unit == "%" else number


def make_view(rows: Tensor, view: View, views: Views) -> Tensor:
    """Add noise that is scaled to each column. Strong views also take cells from other rows."""
    import torch

    if view == "plain":
        return rows
    noise = torch.randn_like(rows) * rows.std(0, correction=0) * views.noise
    if view == "weak":
        return rows + noise / 4
    if views.shrink:  # At 1, the augmentation of Garg et al.'s theory.
        rows = rows * (1 - views.shrink * torch.rand_like(rows))
    donors = torch.randint(len(rows), rows.shape, device=rows.device)
    return torch.where(torch.rand_like(rows) < views.swap, rows.gather(0, donors), rows) + noise


class TableFormat(InputFormat):
    """A row holds the features of each column in turn, unscaled."""

    kind: Literal["table"] = "table"
    columns: tuple[Column, ...]
    ignored: tuple[str, ...] = ()
    matches_spellings: bool = Field(False, repr=False)
    """Whether Y counts as the category yes, and 007 as 7."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(column.width for column in self.columns),)

    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        return make_view(inputs, view, views)

    def spans(self) -> Iterator[tuple[Column, slice]]:
        """Yield each column, and where its features lie in a row."""
        start = 0
        for column in self.columns:
            yield column, slice(start, start + column.width)
            start += column.width

    def usual_row(self) -> dict[str, str | float]:
        """Make up a row of typical cells."""
        row = {column.name: column.usual_cell for column in self.columns}
        if not all(map(str.isdigit, [*row, *self.ignored])):
            return row
        # An array must come with its unused columns too.
        return {name: row.get(name, 0.0) for name in sorted([*row, *self.ignored], key=int)}

    @property
    def groups(self) -> dict[str, slice]:
        return {column.name: span for column, span in self.spans()}

    def columns_read(self, names: Sequence[str]) -> list[str]:
        # A column of lists or records is read as several, such as v[0] or v.x.
        read = {
            key[: end.start()]
            for key in map(column_key, self.groups)
            for end in re.finditer(r"[\[.]|$", key)
        }
        return [name for name in names if column_key(name) in read]

    def without_columns(self, names: Collection[str]) -> Self:
        kept = tuple(column for column in self.columns if column.name not in names)
        changes = {"columns": kept, "ignored": (*self.ignored, *names)}
        return self.model_copy(update=changes) if kept else self

    @property
    def native_columns(self) -> Columns:
        spans = list(self.spans())
        return Columns(
            [(span.start, span.stop) for column, span in spans if column.categories is not None],
            [(span.start, span.start + 1) for column, span in spans if column.flags_missing],
        )


# Categories

YES_AND_NO = {"yes": 1, "y": 1, "true": 1, "t": 1, "no": 0, "n": 0, "false": 0, "f": 0}


def as_text(cells: pd.Series) -> pd.Series:
    """Return the cells as strings, with "" for a gap and with whole numbers written whole."""
    if pd.api.types.is_float_dtype(cells):
        known = cells.dropna()
        cells = cells.astype("Int64") if ((known % 1 == 0) & (known.abs() < 2**63)).all() else cells
    return cells.astype("string").fillna("")


def distinct_text(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's position among the distinct values, and their `spelling_key`s."""
    rows, values = pd.factorize(as_text(cells))
    merged, distinct = pd.factorize(np.array(list(map(spelling_key, values.tolist())), object))
    return merged[rows], distinct


def loose_key(text: str, answers: bool) -> str:
    """Return a key that is the same for different spellings of one value.

    Examples are 7, 007 and 7.0, or new york and new_york. With `answers`, Y and yes also match.
    """
    if text in MISSING:
        return ""
    if answers and text in YES_AND_NO:
        return str(YES_AND_NO[text])
    if whole := re.fullmatch(r"0*(\d+)(?:\.0*)?", text):
        return whole[1]
    letters = (c for c in normalize("NFD", text) if not "\u0300" <= c <= "\u036f")
    return re.sub(r"(?<=[^\W\d])[\s_-]+(?=\w)|(?<=\w)[\s_-]+(?=[^\W\d])|\.$", "", "".join(letters))


@functools.lru_cache(maxsize=1024)
def _exact_places(categories: tuple[str, ...]) -> dict[str, int]:
    return {category: place for place, category in enumerate(categories)}


@functools.lru_cache(maxsize=1024)
def loose_places(categories: tuple[str, ...]) -> tuple[dict[str, int], bool]:
    """Return the category's position for each loose key, and whether all are like yes and no.

    A key that several categories share is left out.
    """
    answers = {loose_key(category, True) for category in categories} <= {"", "0", "1"}
    keys = [loose_key(category, answers) for category in categories]
    counts = Counter(keys)
    return {key: place for place, key in enumerate(keys) if counts[key] == 1}, answers


def positions_among(categories: tuple[str, ...], values: np.ndarray, loosely: bool) -> np.ndarray:
    """Return the position of each value among the categories, or -1."""
    exact = _exact_places(categories)

    def position(value: str) -> int:
        if value in exact or not loosely:
            return exact.get(value, -1)
        places, answers = loose_places(categories)
        return places.get(loose_key(value, answers), -1)

    return np.fromiter(map(position, values), np.int64, len(values))


# Dates and times

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_TIME = r"(?:(?:t|,? )\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?)?$"
_ZONE = r"(:\d\d(?:\.\d+)?) ?(?:z|utc|gmt|[-+]\d\d(?::?\d\d)?)$"
_YEAR_FIRST = rf"^\d{{4}}[-/.]\d\d?[-/.]\d\d?{_TIME}"
_YEAR_LAST = rf"^(?:\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d){_TIME}"
_MONTH_NAMED = (
    rf"^(?:[a-z]{{3,9}}, )?(?:\d\d?\.?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ]\d\d(?:\d\d)?{_TIME}"
)


@dataclass(frozen=True)
class Days:
    """A column, read as dates."""

    values: np.ndarray
    """Days since 1970 by the local clock; NaN for gaps and for words."""
    is_word: np.ndarray
    day_first: bool | None = None
    guessed: bool = False
    """Whether the order of day and month, as in 01/02/2024, had to be guessed."""


def _days(moments: pd.Series) -> np.ndarray:
    seconds = moments.dt.tz_localize(None).to_numpy("datetime64[s]")
    return np.asarray((seconds - np.datetime64(0, "s")) / np.timedelta64(1, "D"))


def _parse(text: pa.Array, day_first: bool = False) -> np.ndarray:
    """Return days. Trying the first cell's format on all is far quicker than reading each alone."""
    cells = pd.Series(pc.utf8_upper(text).to_pylist(), dtype=object)
    with warnings.catch_warnings(action="ignore"):
        usual = guess_datetime_format(cells[0], day_first) or "mixed"
        days = _days(pd.to_datetime(cells, format=usual, dayfirst=day_first, errors="coerce"))
        if len(rest := cells[np.isnan(days)]):
            moments = pd.to_datetime(rest, format="mixed", dayfirst=day_first, errors="coerce")
            days[rest.index] = _days(moments)
    return days


def _shown_order(text: pa.Array) -> bool | None:
    """Return whether the day comes before the month, or None if no cell shows it."""
    over_twelve = r"(?:1[3-9]|[23]\d)\D"
    day_first = matching(text, f"^{over_twelve}").sum()
    month_first = matching(text, rf"^\d+\D{over_twelve}").sum()
    if day_first or month_first:
        return bool(day_first > month_first)
    return True if matching(text, r"^\d+\.").all() else None  # Nobody writes month.day.year.


def looks_like_dates(cells: pd.Series) -> bool:
    """Return whether most of a sample of the filled cells are written as dates."""
    if pd.api.types.is_datetime64_any_dtype(cells):
        return True
    present = cells[cells.notna()]
    sample = folded(as_arrow(present.iloc[:: max(1, len(present) // 1000)]))
    sample = pc.replace_substring_regex(sample, _ZONE, r"\1")
    sample = sample.filter(pc.invert(pc.is_in(sample, pa.array(MISSING))))
    is_date = matching(sample, f"{_YEAR_FIRST}|{_YEAR_LAST}|{_MONTH_NAMED}")
    return bool(is_date.sum() > 0.8 * len(sample))


def read_days(cells: pd.Series, day_first: bool | None = None) -> Days:
    """Read a column of dates. `day_first` is the order to assume if its cells do not show one."""
    if pd.api.types.is_datetime64_any_dtype(cells):
        return Days(_days(cells), np.zeros(len(cells), bool))
    distinct = pc.dictionary_encode(as_arrow(cells))
    text = pc.replace_substring_regex(folded(distinct.dictionary), _ZONE, r"\1")
    days, guessed = np.full(len(text), np.nan), False
    if (clear := matching(text, f"{_YEAR_FIRST}|{_MONTH_NAMED}")).any():
        days[clear] = _parse(text.filter(pa.array(clear)))
    if (unclear := matching(text, _YEAR_LAST)).any():
        written = text.filter(pa.array(unclear))
        day_first = day_first if (shown := _shown_order(written)) is None else shown
        days[unclear], guessed = _parse(written, bool(day_first)), day_first is None
    is_word = np.isnan(days) & ~np.isin(text.to_numpy(zero_copy_only=False), MISSING)
    rows = distinct.indices.to_numpy()
    return Days(days[rows], is_word[rows], day_first, guessed)


def read_times(cells: pd.Series, mark: str = "") -> np.ndarray:
    """Read a column that orders rows: numbers as they are, dates and times in seconds, else NaN."""
    if cells.dtype.kind != "M":
        if not read_numbers(cells.head(100), mark).is_word.all():
            return read_numbers(cells, mark).values
        cells = cells.astype("string").str.replace(r"^(\d\d?:\d\d)", r"1970-01-01 \1", regex=True)
    moments = pd.to_datetime(cells, errors="coerce", utc=True, format="ISO8601")
    if moments.isna().all():
        return SECONDS_A_DAY * read_days(cells).values
    return np.asarray((moments - moments.min()).dt.total_seconds())


# Lists, records and raw bytes

_CONTAINERS = (list, tuple, set, dict, np.ndarray)


def _vectors(present: pd.Series) -> np.ndarray | None:
    """Return (N, length) numbers, if the cells are lists of numbers of equal length."""
    try:
        vectors = np.array(present.tolist(), np.float32)
    except (ValueError, TypeError):
        return None
    return vectors if vectors.ndim == 2 and vectors.size else None


def _is_nested(present: pd.Series) -> bool:
    """Return whether any cell is a list, a record, a tensor, or bytes that are not text."""
    kinds = set(map(type, present))
    if bytes not in kinds:
        return any(issubclass(kind, _CONTAINERS) or hasattr(kind, "detach") for kind in kinds)
    try:
        present.astype(object).astype("string")  # Some writers store text as bytes.
    except UnicodeError:
        return True
    return False


def flatten(frame: pd.DataFrame, table: str) -> tuple[pd.DataFrame, list[str]]:
    """Spread each column of lists of numbers over columns `name[0]`, `name[1]` and so on.

    Other nested columns are left out. Returns the table, and the names of those.
    """
    parts: dict[str, pd.DataFrame] = {}
    left_out = []
    for name, dtype in frame.dtypes.items():
        if dtype.kind not in "OS" or isinstance(dtype, pd.StringDtype):
            continue
        cells = frame[name].reset_index(drop=True)
        if not _is_nested(present := cells.dropna()):
            continue
        if (vectors := _vectors(present)) is None:
            left_out.append(name)
            continue
        check_width(frame.shape[1] + vectors.shape[1], table)
        names = [f"{name}[{place}]" for place in range(vectors.shape[1])]
        parts[name] = pd.DataFrame(vectors, present.index, names).reindex(cells.index)
    if parts or left_out:
        rest = frame.drop(columns=[*parts, *left_out]).reset_index(drop=True)
        frame = pd.concat([rest, *parts.values()], axis=1).set_axis(frame.index)
    return frame, left_out
