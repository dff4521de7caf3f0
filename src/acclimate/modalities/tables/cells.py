"""Choosing a column's categories, and finding them again however they are spelt."""

from __future__ import annotations

import functools
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format
from pydantic import Field

from acclimate.data.numbers import MISSING, as_arrow, folded, matching, read_numbers
from acclimate.data.options import column_key
from acclimate.data.table_files import check_width
from acclimate.models.formats import Columns, InputFormat, View, Views
from acclimate.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor


# Choosing a column's categories, and finding them again however they are spelt.

ALWAYS_KEPT = 100
MAX_CATEGORIES = 1000
MAX_CELLS = 25_000_000
"""Of one column's one-hot block, which bounds the memory that a long table takes."""
LEAST_ROWS = 5
"""Fewer rows than this say little about a category's classes."""
YES_AND_NO = dict.fromkeys(("yes", "y", "true", "t"), 1) | dict.fromkeys(
    ("no", "n", "false", "f"), 0
)


def compared_form(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold()


def distinct_text(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each row's position among the distinct values, and those values in their compared form."""
    if pd.api.types.is_float_dtype(cells) and (cells.dropna() % 1 == 0).all():
        cells = cells.astype("Int64")
    rows, values = pd.factorize(cells.astype("string").fillna(""))
    merged, distinct = pd.factorize(np.array(list(map(compared_form, values.tolist())), object))
    return merged[rows], distinct


def count_values(cells: pd.Series) -> pd.Series:
    """The rows of each value. Spellings of one word count for the commonest of them."""
    rows, distinct = distinct_text(cells)
    counts = pd.Series(np.bincount(rows), pd.Index(distinct, dtype=object))
    if len(counts) > MAX_CATEGORIES:
        return counts
    counts = counts.sort_index().sort_values(ascending=False, kind="stable")
    usual: dict[str, str] = {}
    names = [
        usual.setdefault(loose_key(text, False), text)
        if text.islower() and text not in MISSING
        else text
        for text in counts.index
    ]
    return counts.groupby(pd.Index(names, dtype=object)).sum()


def commonest(counts: pd.Series) -> pd.Series:
    room = min(MAX_CATEGORIES, MAX_CELLS // counts.sum(), (counts >= LEAST_ROWS).sum())
    return counts.sort_index().nlargest(int(max(ALWAYS_KEPT, room))).sort_index()


def loose_key(text: str, answers: bool) -> str:
    """The same for 7, 007 and 7.0; for new york and new_york; and with `answers` for Y and yes."""
    if text in MISSING:
        return ""
    if answers and text in YES_AND_NO:
        return str(YES_AND_NO[text])
    if whole := re.fullmatch(r"0*(\d+)(?:\.0*)?", text):
        return whole[1]
    letters = (c for c in unicodedata.normalize("NFD", text) if not "\u0300" <= c <= "\u036f")
    return re.sub(r"(?<=[^\W\d])[\s_-]+(?=\w)|(?<=\w)[\s_-]+(?=[^\W\d])|\.$", "", "".join(letters))


@functools.lru_cache(maxsize=1024)
def _exact_places(categories: tuple[str, ...]) -> dict[str, int]:
    return {category: place for place, category in enumerate(categories)}


@functools.lru_cache(maxsize=1024)
def _loose_places(categories: tuple[str, ...]) -> tuple[dict[str, int], bool]:
    """And whether the categories are answers. A key counts only if it fits a single category."""
    answers = {loose_key(category, True) for category in categories} <= {"", "0", "1"}
    keys = [loose_key(category, answers) for category in categories]
    counts = Counter(keys)
    return {key: place for place, key in enumerate(keys) if counts[key] == 1}, answers


def positions_among(categories: tuple[str, ...], values: np.ndarray, loosely: bool) -> np.ndarray:
    """Each value's category, or -1."""
    exact = _exact_places(categories)

    def position(value: str) -> int:
        if value in exact or not loosely:
            return exact.get(value, -1)
        places, answers = _loose_places(categories)
        return places.get(loose_key(value, answers), -1)

    return np.fromiter(map(position, values), np.int64, len(values))


# Views of rows that are float32 vectors.


def make_view(rows: Tensor, view: View, views: Views) -> Tensor:
    """Noise in units of each column's spread; strong views also borrow cells from other rows."""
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


class VectorFormat(InputFormat):
    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        return make_view(inputs, view, views)


# What is learned about each column of the source, and where its features lie in a row.

Cycle = Literal["year", "week", "day"]


class Dates(Settings):
    """The source's range in days since 1970, and the cycles that it covers."""

    first: float
    last: float
    cycles: tuple[Cycle, ...]
    day_first: bool | None


class Column(Settings):
    """Categories are one-hot. Any other column gives its value, then a flag for a gap if
    `flags_missing`, then for dates the sine and cosine of each cycle.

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
    def usual_cell(self) -> str | float:
        if self.categories is not None:
            return next(filter(None, self.categories), "")
        if self.dates:
            return (date(1970, 1, 1) + timedelta(self.median)).isoformat()
        number = float(f"{self.median:.6g}")
        return f"{number:.0f}%" if self.unit == "%" else number


class TableFormat(VectorFormat):
    kind: Literal["table"] = "table"
    columns: tuple[Column, ...]
    ignored: tuple[str, ...] = ()
    matches_spellings: bool = Field(False, repr=False)
    """Whether Y counts as the category yes. Models saved without this key match exactly."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(column.width for column in self.columns),)

    def spans(self) -> Iterator[tuple[Column, slice]]:
        start = 0
        for column in self.columns:
            yield column, slice(start, start + column.width)
            start += column.width

    def usual_row(self) -> dict[str, str | float]:
        row = {column.name: column.usual_cell for column in self.columns}
        if not all(map(str.isdigit, [*row, *self.ignored])):
            return row
        # An array must come with its unused columns too.
        return {name: row.get(name, 0.0) for name in sorted([*row, *self.ignored], key=int)}

    @property
    def groups(self) -> dict[str, slice]:
        """Each column's features in an encoded row."""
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


# Reading dates and times, and the features that they give.

CYCLE_DAYS: dict[Cycle, float] = {"year": 365.2425, "week": 7, "day": 1}
WAVE_STEPS = 1e6
"""Sines are rounded, or a tree would tell sin(0) from sin(pi) by their rounding errors."""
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
    values: np.ndarray
    """Days since 1970 by the local clock; NaN for gaps and for words."""
    is_word: np.ndarray
    day_first: bool | None = None
    guessed: bool = False
    """Nothing told whether 01/02/2024 starts with the day."""


def _days(moments: pd.Series) -> np.ndarray:
    seconds = moments.dt.tz_localize(None).to_numpy("datetime64[s]")
    return np.asarray((seconds - np.datetime64(0, "s")) / np.timedelta64(1, "D"))


def _parse(text: pa.Array, day_first: bool = False) -> np.ndarray:
    """Most cells share the first one's format, which is far quicker than reading each alone."""
    cells = pd.Series(pc.utf8_upper(text).to_pylist(), dtype=object)
    with warnings.catch_warnings(action="ignore"):
        usual = guess_datetime_format(cells[0], day_first) or "mixed"
        days = _days(pd.to_datetime(cells, format=usual, dayfirst=day_first, errors="coerce"))
        if (rest := np.isnan(days)).any():
            days[rest] = _days(
                pd.to_datetime(cells[rest], format="mixed", dayfirst=day_first, errors="coerce")
            )
    return days


def _shown_order(text: pa.Array) -> bool | None:
    over_twelve = r"(?:1[3-9]|[23]\d)\D"
    day_first = matching(text, f"^{over_twelve}").sum()
    month_first = matching(text, rf"^\d+\D{over_twelve}").sum()
    if day_first or month_first:
        return bool(day_first > month_first)
    return True if matching(text, r"^\d+\.").all() else None  # Nobody writes month.day.year.


def looks_like_dates(cells: pd.Series) -> bool:
    if pd.api.types.is_datetime64_any_dtype(cells):
        return True
    present = cells[cells.notna()]
    sample = folded(as_arrow(present.iloc[:: max(1, len(present) // 1000)]))
    sample = pc.replace_substring_regex(sample, _ZONE, r"\1")
    sample = sample.filter(pc.invert(pc.is_in(sample, pa.array(MISSING))))
    is_date = matching(sample, f"{_YEAR_FIRST}|{_YEAR_LAST}|{_MONTH_NAMED}")
    return bool(is_date.sum() > 0.8 * len(sample))


def read_days(cells: pd.Series, day_first: bool | None = None) -> Days:
    """`day_first` is the order to assume where the column's own cells do not show it."""
    if pd.api.types.is_datetime64_any_dtype(cells):
        return Days(_days(cells), np.zeros(len(cells), bool))
    distinct = pc.dictionary_encode(as_arrow(cells))
    text = pc.replace_substring_regex(folded(distinct.dictionary), _ZONE, r"\1")
    days, guessed = np.full(len(text), np.nan), False
    if (clear := matching(text, f"{_YEAR_FIRST}|{_MONTH_NAMED}")).any():
        days[clear] = _parse(text.filter(pa.array(clear)))
    if (unclear := matching(text, _YEAR_LAST)).any():
        shown = _shown_order(text.filter(pa.array(unclear)))
        day_first = day_first if shown is None else shown
        days[unclear], guessed = (
            _parse(text.filter(pa.array(unclear)), bool(day_first)),
            day_first is None,
        )
    is_word = np.isnan(days) & ~np.isin(text.to_numpy(zero_copy_only=False), MISSING)
    rows = distinct.indices.to_numpy()
    return Days(days[rows], is_word[rows], day_first, guessed)


def learn_dates(days: Days) -> Dates:
    """A cycle counts only if the source has been round it: the rest would be extrapolation."""
    present = days.values[~np.isnan(days.values)]
    first, last = float(present.min()), float(present.max())
    cycles = [
        cycle
        for cycle, length in CYCLE_DAYS.items()
        if last - first >= 0.85 * length and np.ptp(present % length) > 0
    ]
    return Dates(first=first, last=last, cycles=tuple(cycles), day_first=days.day_first)


def cycle_features(days: np.ndarray, dates: Dates) -> np.ndarray:
    """(N, 2 * cycles): the sine and cosine of each cycle's phase, and zeros for a gap."""
    angles = 2 * np.pi * (days[:, None] / [CYCLE_DAYS[cycle] for cycle in dates.cycles] % 1)
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=2)
    waves = np.round(waves * WAVE_STEPS) / WAVE_STEPS
    return np.nan_to_num(waves.reshape(len(days), 2 * len(dates.cycles)))


# Columns whose cells are not single values: lists, records and raw bytes.

_CONTAINERS = (list, tuple, set, dict, np.ndarray)


def _vectors(present: pd.Series) -> np.ndarray | None:
    """(N, length), if the cells are lists of numbers that are all as long."""
    try:
        vectors = np.array(present.tolist(), np.float32)
    except (ValueError, TypeError):
        return None
    return vectors if vectors.ndim == 2 and vectors.size else None


def _is_unusable(present: pd.Series) -> bool:
    kinds = set(map(type, present))
    if bytes not in kinds:
        return any(issubclass(kind, _CONTAINERS) or hasattr(kind, "detach") for kind in kinds)
    try:
        present.astype(object).astype("string")  # Some writers store text as bytes.
    except UnicodeError:
        return True
    return False


def flatten(frame: pd.DataFrame, table: str) -> tuple[pd.DataFrame, list[str]]:
    """A list of numbers becomes columns `name[0]`, `name[1]`...; other such columns are left out.

    Returns the table, and the names left out.
    """
    parts: dict[str, pd.DataFrame] = {}
    left_out = []
    for name, dtype in frame.dtypes.items():
        if dtype.kind not in "OS" or isinstance(dtype, pd.StringDtype):
            continue
        cells = frame[name].reset_index(drop=True)
        if not _is_unusable(present := cells.dropna()):
            continue
        if (vectors := _vectors(present)) is None:
            left_out.append(name)
            continue
        check_width(frame.shape[1] + vectors.shape[1], table)
        names = [f"{name}[{place}]" for place in range(vectors.shape[1])]
        parts[name] = pd.DataFrame(vectors, present.index, names).reindex(cells.index)
    if parts or left_out:
        rest = frame.drop(columns=[*parts, *left_out])
        frame = pd.concat([rest.reset_index(drop=True), *parts.values()], axis=1).set_axis(
            rest.index
        )
    return frame, left_out


# The column that puts a table's rows in order.


def read_times(cells: pd.Series, mark: str = "") -> np.ndarray:
    """Numbers as they are; dates and times of day in seconds. NaN for anything else."""
    if cells.dtype.kind == "m":
        return np.asarray(cells.dt.total_seconds())
    if cells.dtype.kind != "M":
        if not read_numbers(cells.head(100), mark).is_word.all():
            return read_numbers(cells, mark).values
        cells = cells.astype("string").str.replace(r"^(\d\d?:\d\d)", r"1970-01-01 \1", regex=True)
    moments = pd.to_datetime(cells, errors="coerce", utc=True, format="ISO8601")
    if moments.isna().all():
        return 86400 * read_days(cells).values
    return np.asarray((moments - moments.min()).dt.total_seconds())
