"""Turning a table's columns into numbers, as learned from the source and matched by name."""

import re
from typing import Literal

import numpy as np
import pandas as pd

from acclimate.data.tables import column_key, listing
from acclimate.errors import AcclimateError
from acclimate.modalities.tables.vectors import VectorFormat
from acclimate.runtime.progress import warn
from acclimate.runtime.settings import Settings

MAX_CATEGORIES = 100
MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a", "?", "-", "<na>")
_IDENTIFIER_NAME = re.compile(r"^(|unnamed: \d+|index|key|row|uuid)$|(^|[\W_])id$")
# Digits dressed with separators, currency or percent signs: a number, but which one is unclear.
_DRESSED_NUMBER = (
    r"[-+\u2212(]?[$€£]?\s?[-\u2212]?\d[\d.,'\s\u00a0\u202f]*(?:[eE][-+]?\d+)?\s?[%$€£)-]?"
)
_CODE = r"[a-z]{1,3}\d+(?:\.\d+)?"


class Column(Settings):
    name: str
    categories: tuple[str, ...] | None = None
    median: float = 0
    flags_missing: bool = False

    @property
    def width(self) -> int:
        return 1 + self.flags_missing if self.categories is None else len(self.categories)


class TableFormat(VectorFormat):
    kind: Literal["table"] = "table"
    columns: tuple[Column, ...]
    ignored: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(column.width for column in self.columns),)

    @property
    def groups(self) -> dict[str, slice]:
        ends = np.cumsum([column.width for column in self.columns]).tolist()
        return {
            c.name: slice(end - c.width, end) for c, end in zip(self.columns, ends, strict=True)
        }


def _text(cells: pd.Series) -> pd.Series:
    if pd.api.types.is_float_dtype(cells) and (cells.dropna() % 1 == 0).all():
        cells = cells.astype("Int64")
    return cells.astype("string").str.normalize("NFKC").str.strip().str.casefold().fillna("")


def _numbers(cells: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """The column as floats, NaN where missing, and its cells that are not numbers."""
    try:
        parsed = cells if pd.api.types.is_numeric_dtype(cells) else cells.astype("float64[pyarrow]")
        return parsed.to_numpy(np.float64, na_value=np.nan), cells.iloc[:0]
    except (ValueError, TypeError, NotImplementedError):
        text = _text(cells).replace({"true": "1", "false": "0"})
        values = pd.to_numeric(text, errors="coerce").to_numpy(np.float64, na_value=np.nan)
        return values, cells[np.isnan(values) & ~text.isin(MISSING).to_numpy()]


def _not_a_number(column: str, table: str, words: pd.Series) -> AcclimateError:
    return AcclimateError(
        f"Column {column!r} of {table} holds numbers, but data row {words.index[0] + 1} is "
        f"{str(words.iloc[0])!r}. Write plain numbers with a decimal point and no units or "
        "thousands separators, and leave missing ones empty."
    )


def _is_identifier(name: str, values: np.ndarray | pd.Series) -> bool:
    if isinstance(values, pd.Series):
        present = values[values != ""]
        return len(present) >= 10 and bool(present.nunique() > 0.9 * len(present))
    named = bool(_IDENTIFIER_NAME.search(column_key(re.sub(r"(?<=[a-z])(?=I[Dd]$)", "_", name))))
    if not (values == np.round(values)).all():
        return False
    ordered = np.sort(values)
    gaps = np.diff(ordered)
    counts_up = len(values) >= 20 and (gaps == 1).all()
    return bool(counts_up or (named and len(gaps) and (gaps > 0).mean() > 0.5))


def learn_format(frame: pd.DataFrame, table: str) -> TableFormat:
    columns, identifiers = [], []
    for name, cells in frame.items():
        values, words = _numbers(cells)
        present = values[np.isfinite(values)]
        text = _text(words)
        if not text.str.fullmatch(_CODE).all() and (
            len(present) > 2 * len(words) or text.str.fullmatch(_DRESSED_NUMBER).all()
        ):
            raise _not_a_number(name, table, words)
        if _is_identifier(name, _text(cells) if len(words) else values):
            identifiers.append(name)
        elif len(words):
            common = _text(cells).value_counts().sort_index().nlargest(MAX_CATEGORIES)
            columns.append(Column(name=name, categories=tuple(sorted(common.index))))
        else:
            median = float(np.median(present)) if len(present) else 0
            columns.append(
                Column(name=name, median=median, flags_missing=len(present) < len(cells))
            )
    if identifiers:
        warn(f"Not learning from columns of {table} that identify rows: {listing(identifiers)}.")
    if not columns:
        raise AcclimateError(f"There are no columns to learn from in {table}.")
    return TableFormat(columns=tuple(columns), ignored=tuple(identifiers))


def match_columns(frame: pd.DataFrame, wanted: list[str], table: str) -> dict[str, str]:
    """Each wanted column's name in `frame`."""
    found = {column_key(name): name for name in frame.columns}
    if missing := [name for name in wanted if column_key(name) not in found]:
        raise AcclimateError(
            f"Columns of the source are missing from {table}: {listing(missing)}. It has "
            f"{listing(frame.columns, 3)}; check that its header is the first line."
        )
    return {name: found[column_key(name)] for name in wanted}


def encode(frame: pd.DataFrame, layout: TableFormat, table: str) -> np.ndarray:
    """float32 (N, D), unscaled: gaps get the source's median, categories become one-hot."""
    wanted = [column.name for column in layout.columns]
    if all(map(str.isdigit, [*wanted, *frame.columns])):
        expected = len(wanted) + len(layout.ignored)
        if frame.shape[1] != expected:
            raise AcclimateError(
                f"There are {frame.shape[1]} features in {table}, but {expected} in the source."
            )
    names = match_columns(frame, wanted, table)
    known = set(map(column_key, [*wanted, *layout.ignored]))
    if extra := [name for name in frame.columns if column_key(name) not in known]:
        warn(f"Ignoring columns of {table} that the source lacks: {listing(extra)}.")

    encoded = np.empty((len(frame), *layout.shape), np.float32)
    start = 0
    for column in layout.columns:
        cells, block = frame[names[column.name]], encoded[:, start : start + column.width]
        start += column.width
        if column.categories is not None:
            codes = pd.Index(column.categories).get_indexer(_text(cells))
            block[:] = codes[:, None] == np.arange(column.width)
            continue
        values, words = _numbers(cells)
        if len(words):
            raise _not_a_number(column.name, table, words)
        if len(huge := np.flatnonzero(np.abs(values) > np.finfo(np.float32).max)):
            raise AcclimateError(
                f"Column {column.name!r} of {table} is infinite in data row {huge[0] + 1}. "
                "Correct the value, or leave it empty."
            )
        block[:, 0] = np.where(np.isnan(values), column.median, values)
        if column.flags_missing:
            block[:, 1] = np.isnan(values)
    return encoded
