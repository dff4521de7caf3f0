"""Learning a table's format from the source: which columns are numbers, dates or categories."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from acclimate.compute import numpy_generator
from acclimate.console import warn
from acclimate.data.dataset import Dataset
from acclimate.data.faults import FEW_CATEGORIES
from acclimate.data.items import Items
from acclimate.data.numbers import MISSING, Numbers, decimal_mark_of, read_numbers
from acclimate.data.options import column_key
from acclimate.data.splitters import BANDS, as_strata
from acclimate.data.tables import is_among, listing
from acclimate.modalities.tables import cells as read
from acclimate.modalities.tables.cells import CYCLE_DAYS, Column, Dates, TableFormat
from acclimate.modalities.tables.encoding import SAVED_INDEX, match_columns

ALWAYS_KEPT, MAX_CATEGORIES = 100, 1000
MAX_CELLS = 25_000_000
"""The most cells in one column's one-hot block. It limits the memory that a long table takes."""
LEAST_ROWS = 5
"""Fewer rows than this say little about a category's classes."""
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
_RARE = "Columns of {table} have very many categories, so the rarest are merged into one: {names}."


def sources_format(dataset: Dataset, wanted: list[str]) -> TableFormat:
    """Learn the format of these columns from all the sources. It has none if none is of use."""
    sources = [items for items in dataset.sources if isinstance(items.content, pd.DataFrame)]
    frames = [_columns(items.content, wanted, items.name) for items in sources]
    frame = pd.concat(frames) if len(frames) > 1 else frames[0]
    categorical = [name for name in wanted if is_among(name, dataset.reading.categorical)]
    layout = learn_format(frame, sources[0].name, categorical)
    return _without_useless_dates(layout, frame, sources, dataset)


def _columns(frame: pd.DataFrame, wanted: list[str], table: str) -> pd.DataFrame:
    if wanted == frame.columns.tolist():
        return frame  # A large table is not copied.
    return frame[list(match_columns(frame, wanted, table).values())].set_axis(wanted, axis=1)


def learn_format(frame: pd.DataFrame, table: str, categorical: Collection[str] = ()) -> TableFormat:
    """Decide what each column is. Those in `categorical` are categories whatever they hold."""
    frame, ignored = read.flatten(frame, table)
    mark, columns = decimal_mark_of(frame), []
    noted = defaultdict(list, {_NESTED: list(ignored)} if ignored else {})
    for name, cells in frame.items():
        column, notes = _categories(cells) if name in categorical else _column(cells, mark)
        if column:
            columns.append(column)
        else:
            ignored.append(name)
        for note in notes:
            noted[note].append(name)
    for note, names in noted.items():
        warn(note.format(table=table, names=listing(names)))
    return TableFormat(columns=tuple(columns), ignored=tuple(ignored), matches_spellings=True)


# One column

Finding = tuple[Column | None, list[str]]
"""The column, or None if it is of no use, and the warnings about it."""


def _column(cells: pd.Series, mark: str) -> Finding:
    """Try the column as numbers, then as dates, then as categories. `mark` is the decimal mark."""
    if SAVED_INDEX.fullmatch(column_key(cells.name)):
        return None, [_IDENTIFIERS]
    if isinstance(cells.dtype, pd.CategoricalDtype) or _names_files(cells):
        return _categories(cells, may_identify=True)
    numbers = read_numbers(cells, mark)
    if _are_measurements(cells, numbers):
        if _numbers_identify(cells.name, numbers.values):
            return None, [_IDENTIFIERS]
        unit = "".join(numbers.units)
        return _valued(cells.name, numbers.values, unit=unit, decimal_mark=numbers.decimal_mark), []
    if numbers.is_word.any() and read.looks_like_dates(cells):
        days = read.read_days(cells)
        if days.is_word.mean() < 0.2:
            return _valued(cells.name, days.values, dates=_dates(days)), []
    column, notes = _categories(cells, may_identify=True)
    has_units = len(numbers.units) > 1
    if (column or has_units) and (~np.isnan(numbers.values)).sum() > numbers.is_word.sum():
        notes.insert(0, _UNITS if has_units else _MIXED)
    return column, notes


def _numbers_identify(name: str, values: np.ndarray) -> bool:
    """Return whether whole numbers count the rows, or are named like ids and seldom repeat."""
    named = bool(_IDENTIFIER_NAME.search(column_key(re.sub(r"(?<=[a-z])(?=I[Dd]$)", "_", name))))
    if not (values == np.round(values)).all():
        return False
    gaps = np.diff(np.sort(values))
    counts_up = len(values) >= 20 and (gaps == 1).all()
    return bool(counts_up or (named and len(gaps) and (gaps > 0).mean() > 0.5))


def _names_files(cells: pd.Series) -> bool:
    """Return whether the cells are like 123.wav, which would pass for a number and its unit."""
    sample = cells.head(FEW_CATEGORIES) if cells.dtype.kind == "O" else ()
    return bool(len(sample)) and all(_NUMBERED_FILE.fullmatch(str(cell)) for cell in sample)


def _are_measurements(cells: pd.Series, numbers: Numbers) -> bool:
    """Return whether the column is a quantity, in which any words stand for a missing value."""
    present = numbers.values[~np.isnan(numbers.values)]
    if len(numbers.units) > 1 or not len(present):
        return False
    if not (numbers.is_word.any() or numbers.has_bounds):
        return True
    distinct = len(pd.unique(present))
    if distinct <= FEW_CATEGORIES:
        return False  # As categories, the words among them keep their meaning.
    words = read.distinct_text(cells[numbers.is_word])[1]
    codes = sum(bool(_CODE.fullmatch(word)) for word in words)
    # Codes such as V56 make 428 a code too, unless the numbers hardly ever repeat.
    is_coded = codes > len(words) / 2 and distinct < 0.5 * len(present)
    return not is_coded and distinct > 2 * len(words)


def _valued(name: str, values: np.ndarray, **details: Any) -> Column:
    """Return a column of numbers or days, whose gaps are filled with the median."""
    present = values[np.isfinite(values)]
    median = float(np.median(present)) if len(present) else 0
    return Column(name=name, median=median, flags_missing=len(present) < len(values), **details)


def _dates(days: read.Days) -> Dates:
    """Return the range of the dates, and the cycles that it covers. Others would extrapolate."""
    present = days.values[~np.isnan(days.values)]
    first, last = float(present.min()), float(present.max())
    cycles = [
        cycle
        for cycle, length in CYCLE_DAYS.items()
        if last - first >= 0.85 * length and np.ptp(present % length) > 0
    ]
    return Dates(first=first, last=last, cycles=tuple(cycles), day_first=days.day_first)


def _counts(cells: pd.Series) -> pd.Series:
    """Count the rows of each value. All spellings of a word count as its commonest one."""
    rows, distinct = read.distinct_text(cells)
    counts = pd.Series(np.bincount(rows), pd.Index(distinct, dtype=object))
    if len(counts) > MAX_CATEGORIES:
        return counts
    counts = counts.sort_index().sort_values(ascending=False, kind="stable")
    usual: dict[str, str] = {}
    words = [text for text in counts.index if text.islower() and text not in MISSING]
    spelt = {word: usual.setdefault(read.loose_key(word, False), word) for word in words}
    names = [spelt.get(text, text) for text in counts.index]
    return counts.groupby(pd.Index(names, dtype=object)).sum()


def _categories(cells: pd.Series, may_identify: bool = False) -> Finding:
    """Keep the commonest values. With `may_identify`, nearly unique ones are taken for ids."""
    counts = _counts(cells)
    present = counts.drop("", errors="ignore")
    if len(present) <= 1 and set(present.index) <= set(MISSING):
        return None, [_EMPTY]
    if may_identify and present.sum() >= 10 and len(present) > 0.9 * present.sum():
        return None, [_IDENTIFIERS]
    room = min(MAX_CATEGORIES, MAX_CELLS // counts.sum(), (counts >= LEAST_ROWS).sum())
    kept = counts.sort_index().nlargest(int(max(ALWAYS_KEPT, room))).sort_index()
    # Good and Turing: new values will turn up about as often as values seen once.
    unlisted = 1 - kept[kept > 1].sum() / len(cells)
    column = Column(name=cells.name, categories=tuple(kept.index), unlisted_share=float(unlisted))
    return column, [_RARE] if len(kept) < len(counts) else []


# Dates that say nothing about the target

SAMPLE = 20_000
BINS = {"year": 12, "week": 7, "day": 12}
PERMUTATIONS, DEVIATIONS = 100, 4


def _without_useless_dates(
    layout: TableFormat, frame: pd.DataFrame, sources: Sequence[Items], dataset: Dataset
) -> TableFormat:
    """Drop each date's trend and cycles if they say nothing about the target's labels.

    Other useless columns are harmless. But the target usually has later dates, so any weight that
    a model gives them by chance pushes all its rows the same way. `frame` holds the `sources`.
    """
    if not any(column.dates for column in layout.columns):
        return layout
    rows = numpy_generator("idle dates").permutation(len(frame))[:SAMPLE]
    labels = np.concatenate([dataset.task.encode(source) for source in sources])
    classes = pd.factorize(as_strata(labels)[rows])[0]
    columns, idle = [], []
    for column in layout.columns:
        if column.dates:
            dates = _useful_part(column, frame[column.name].iloc[rows], classes, dataset.target)
            column = column.model_copy(update={"dates": dates})
            idle += [column.name] if dates.first == dates.last and not dates.cycles else []
        columns.append(column)
    if idle:
        warn(
            f"Not learning from dates in {sources[0].name} that say nothing about the target's "
            f"labels: {listing(idle)}."
        )
    return layout.model_copy(update={"columns": tuple(columns)})


def _useful_part(
    column: Column, cells: pd.Series, classes: np.ndarray, target: Items | None
) -> Dates:
    """Return the column's dates with only the cycles and the trend that the classes depend on."""
    assert column.dates
    days = read.read_days(cells, column.dates.day_first).values
    cycles = tuple(
        cycle
        for cycle in column.dates.cycles
        if _depends(classes, (days / CYCLE_DAYS[cycle] % 1 * BINS[cycle] + 1e-6) // 1)
    )
    # Dates outside the source's range are clipped to it, so the trend is the same for them all.
    is_beyond = _lies_beyond(target, column.name, column.dates)
    periods = np.ceil(pd.Series(days).rank(pct=True).to_numpy() * BANDS)
    has_trend = not is_beyond and _depends(classes, periods)
    flat = {} if has_trend else {"first": column.median, "last": column.median}
    return column.dates.model_copy(update={"cycles": cycles, **flat})


def _lies_beyond(target: Items | None, name: str, source: Dates) -> bool:
    """Return whether nearly all the target is later, or earlier, than the source."""
    if target is None or not isinstance(frame := target.content, pd.DataFrame):
        return False
    if not (found := [column for column in frame.columns if is_among(column, [name])]):
        return False
    cells = frame[name if name in found else found[0]]
    days = read.read_days(cells.iloc[:: 1 + len(cells) // SAMPLE], source.day_first).values
    is_within = (days >= source.first) & (days <= source.last)
    return bool(is_within.sum() < 0.1 * np.isfinite(days).sum())


def _depends(classes: np.ndarray, places: np.ndarray) -> bool:
    """Return whether the class depends on the bin in `places`, by a chi-squared test."""
    bins = pd.factorize(places, use_na_sentinel=False)[0]
    expected = np.outer(np.bincount(bins), np.bincount(classes)).ravel()

    def dependence(numbers: np.ndarray) -> float:
        counts = np.bincount(bins * (classes.max() + 1) + numbers, minlength=len(expected))
        return float((counts**2 / expected).sum())

    return beats_chance(dependence, classes, numpy_generator("idle dates", "chance"))


def beats_chance(
    statistic: Callable[[np.ndarray], float], classes: np.ndarray, generator: np.random.Generator
) -> bool:
    """Return whether a statistic of the classes is far larger than when they are shuffled."""
    chance = [statistic(generator.permutation(classes)) for _ in range(PERMUTATIONS)]
    return bool(statistic(classes) > np.mean(chance) + DEVIATIONS * np.std(chance) + 1e-9)
