"""Deciding from the source what each column is: numbers, dates, categories, or of no use."""

import re
from collections import defaultdict
from collections.abc import Collection

import numpy as np
import pandas as pd

from acclimate.data.numbers import MISSING, Numbers, decimal_mark_of, read_numbers
from acclimate.data.tables import column_key, listing
from acclimate.errors import AcclimateError
from acclimate.modalities.tables import categories, dates
from acclimate.modalities.tables.layout import Column, TableFormat
from acclimate.modalities.tables.nested import flatten
from acclimate.runtime.progress import warn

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
