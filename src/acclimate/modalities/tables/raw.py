"""A table's columns as they came, before gaps are filled or categories encoded."""

import numpy as np
import pandas as pd

from acclimate.data.numbers import decimal_mark_of, read_numbers
from acclimate.geometry.changes import spelling_key
from acclimate.modalities.tables import categories, dates
from acclimate.modalities.tables.columns import match_columns
from acclimate.modalities.tables.layout import Column, TableFormat
from acclimate.modalities.tables.nested import flatten

MOST_NAMES = 10_000
"""A column with more values than this is nearly an id, and only those sampled are listed."""


def row_cells(frame: pd.DataFrame, position: int) -> list[tuple[str, str]]:
    if frame.dtypes.nunique() == 1:
        cells = list(frame.iloc[position].to_numpy())
    else:  # Taken as one row, whole numbers beside fractions would gain a ".0".
        cells = [column.iloc[0] for _, column in frame.iloc[[position]].items()]
    shown = ["" if pd.isna(cell) is True else str(cell) for cell in cells]
    return [(str(name), text or "(empty)") for name, text in zip(frame, shown, strict=True)]


def _as_text(cells: pd.Series) -> pd.Series:
    if pd.api.types.is_float_dtype(cells) and (cells.dropna() % 1 == 0).all():
        cells = cells.astype("Int64")
    return cells.astype("string").fillna("")


def _categories(
    cells: pd.Series, positions: np.ndarray, column: Column, loosely: bool
) -> pd.Series:
    """Spellings that the model takes for one category get one name."""
    assert column.categories is not None
    text = _as_text(cells)
    sampled = text.iloc[positions]
    typed = text.value_counts().index
    if len(typed) > MOST_NAMES:
        typed = sampled.value_counts().index
    keys = np.array([spelling_key(value) for value in typed], object)
    known = categories.positions_among(column.categories, keys, loosely)
    commonest: dict[str, str] = {}
    names = {}
    for value, key, place in zip(typed, keys, known, strict=True):
        own = column.categories[place] if place >= 0 else key
        names[value] = commonest.setdefault(own, value.strip() if own == key else own)
    listed = [name for name in commonest.values() if name]
    values = pd.Index(listed, dtype=object).get_indexer(sampled.map(names).astype(object))
    return pd.Series(pd.Categorical.from_codes(values, listed))


def _numbers(cells: pd.Series, mark: str) -> pd.Series:
    numbers = read_numbers(cells, mark)
    values = numbers.values
    if numbers.is_word.any():
        rows, words = categories.distinct_text(cells)
        if set(words) - {""} <= set(categories.YES_AND_NO):
            values = np.array([categories.YES_AND_NO.get(word, np.nan) for word in words])[rows]
    # As the model has them: 0.1 from a CSV file and from a float32 array are then one value.
    with np.errstate(over="ignore"):
        return pd.Series(values.astype(np.float32))


def _dates(cells: pd.Series, day_first: bool | None) -> pd.Series:
    """Later data has later dates, which is no news. Only their absence is."""
    is_empty = np.isnan(dates.read_days(cells, day_first).values)
    return pd.Series(pd.Categorical.from_codes(np.where(is_empty, -1, 0), ["dated"]))


def raw_columns(
    frame: pd.DataFrame, layout: TableFormat, positions: np.ndarray, table: str
) -> dict[str, pd.Series]:
    some, _ = flatten(frame.iloc[positions], table)
    names = match_columns(some, [column.name for column in layout.columns], table)
    mark, found = decimal_mark_of(some), {}
    for column in layout.columns:
        name = names[column.name]
        if column.categories is not None:
            loosely = layout.matches_spellings
            found[column.name] = _categories(frame[name], positions, column, loosely)
        elif column.dates:
            found[column.name] = _dates(some[name], column.dates.day_first)
        else:
            found[column.name] = _numbers(some[name], mark or column.decimal_mark)
    return found
