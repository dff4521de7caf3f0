"""Items in the form that the user's estimator takes: a file's cells, as pandas would read them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from acclimate.data.items import Items
from acclimate.data.labels import class_name
from acclimate.data.numbers import read_numbers
from acclimate.data.tables import find_column
from acclimate.runtime.settings import Settings

Kind = Literal["number", "truth", "text", "category", "date", "other"]
Shape = Literal["frame", "matrix", "items"]
GAPS = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"])
"""What `pandas.read_csv` takes for a missing value."""
TYPICAL_ROWS, FEWEST_ALIKE = 2000, 5
_TRUTHS = {"true": True, "false": False}


def _is_as_typed(cells: pd.Series) -> bool:
    """Files are read into this type. Any other column has the type that its owner gave it."""
    return isinstance(cells.dtype, pd.StringDtype) and cells.dtype.na_value is pd.NA


def _known_words(part: Any) -> Iterator[str]:
    """The categories of every encoder in a fitted estimator."""
    if isinstance(part, list | tuple):
        for each in part:
            yield from _known_words(each)
    elif hasattr(part, "get_params") and not isinstance(part, type):
        for values in getattr(part, "categories_", ()):
            yield from (value for value in values if isinstance(value, str))
        yield from _known_words(list(vars(part).values()))


def _kind(cells: pd.Series, words: set[str]) -> Kind:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "category"
    if not _is_as_typed(cells):
        by_code: dict[str, Kind] = {"b": "truth", "M": "date", **dict.fromkeys("iuf", "number")}
        is_text = pd.api.types.infer_dtype(cells) == "string"
        return "text" if is_text else by_code.get(cells.dtype.kind, "other")
    filled = cells[~cells.isin(GAPS)].dropna().drop_duplicates()
    if len(filled) and filled.str.lower().isin(_TRUTHS).all():
        return "truth"
    # Codes such as 007 are text to an estimator that was fitted on them as text.
    is_coded = filled.str.fullmatch(r"0\d+").any() and filled.isin(words).mean() > 0.5
    return "text" if is_coded or read_numbers(filled).is_word.any() else "number"


def _table(items: Items) -> pd.DataFrame:
    """With the columns that acclimate sets aside, since the estimator may read those too."""
    assert isinstance(items.content, pd.DataFrame)
    aside = items.margins.aside
    if aside is None:
        return items.content
    return pd.concat([items.content, aside.set_axis(items.content.index)], axis=1)


class InputForm(Settings):
    """Each column keeps the source's type, so that one row is read as it would be among many."""

    shape: Shape
    columns: dict[str, Kind] = Field(default_factory=dict)
    spellings: dict[str, str] = Field(default_factory=dict)
    """The estimator's categories that reading would change: " Private", or "None"."""
    typical: dict[str, str | float] = Field(default_factory=dict)
    """A value that the estimator knows for each column, and that gives no one's row away."""

    def _typed(self, cells: pd.Series, kind: Kind) -> pd.Series:
        is_typed = not _is_as_typed(cells)
        if kind == "number" and (cells.dtype.kind not in "iuf"):
            try:
                return pd.to_numeric(cells.astype(object).mask(cells.isin(GAPS)))
            except (ValueError, TypeError):  # Decimal commas, units or words.
                return pd.Series(read_numbers(cells).values, cells.index)
        if kind == "truth" and not is_typed:
            return cells.str.lower().astype(object).map(_TRUTHS)
        if kind == "date":
            return pd.to_datetime(cells, errors="coerce")
        if kind not in ("text", "category") or isinstance(cells.dtype, pd.CategoricalDtype):
            return cells
        words = cells.to_numpy(object, na_value=np.nan)
        if kind == "text" and cells.dtype.kind != "O":  # Codes that look like numbers here.
            words = np.array([word if word != word else class_name(word) for word in words], object)
        spelt = dict.fromkeys(() if is_typed else GAPS, np.nan) | self.spellings
        words = np.array([spelt.get(word, word) for word in words], object)
        return pd.Series(words, cells.index, object if kind == "text" else "category")

    def of(self, items: Items) -> Any:
        content = items.content
        if isinstance(content, list):
            return [_text_or_name(path, items.encoding) for path in content]
        if self.shape == "items":
            if isinstance(content, np.ndarray):
                return content
            cells = content[
                find_column(content, next(iter(self.columns), "")) or content.columns[0]
            ]
            return cells.to_numpy(object, na_value="")
        if isinstance(content, np.ndarray):
            table = pd.DataFrame({next(iter(self.columns)): content})
        else:
            table = _table(items)
        # Only the estimator knows whether it needs a column that this input lacks.
        names = {name: name if name in table else find_column(table, name) for name in self.columns}
        frame = pd.DataFrame(
            {
                name: self._typed(table[found], self.columns[name])
                for name, found in names.items()
                if found is not None
            }
        )
        return frame.to_numpy() if self.shape == "matrix" else frame


def _text_or_name(path: Path, encoding: str | None) -> str:
    is_text = path.suffix.lower() == ".txt"
    return path.read_text(encoding or "utf-8-sig", "replace") if is_text else str(path)


def likely_forms(estimator: Any, source: Items, is_fitted: bool) -> list[InputForm]:
    """Likeliest first. An estimator without column names does not say which it wants."""
    if not isinstance(source.content, pd.DataFrame):
        return [InputForm(shape="items")]
    table, words = _table(source), set(_known_words(estimator))
    named = {str(name): find_column(table, name) for name in _names_in(estimator)}
    found = {name: column for name, column in named.items() if column is not None}
    stripped = {word.strip() for word in words}
    columns = {
        name: _kind(table[column], stripped)
        for name, column in (found or {name: name for name in source.content}).items()
    }
    spellings = {w.strip(): w for w in words if w in GAPS or w.strip() not in words}
    shapes: list[Shape] = ["frame"]
    if not found and list(columns.values()) == ["text"]:
        shapes = ["items", "frame"]
    elif not found and (is_fitted or all(map(str.isdigit, columns))):
        shapes = ["matrix", "frame"]
    typical = {
        name: value
        for name, column in found.items()
        if (value := _typical(table[column], columns[name])) is not None
    }
    parts: dict[str, Any] = {"columns": columns, "spellings": spellings, "typical": typical}
    return [InputForm(shape=shape, **parts) for shape in shapes]


def _typical(cells: pd.Series, kind: Kind) -> str | float | None:
    cells = cells.head(TYPICAL_ROWS)
    if kind == "number":
        median = pd.Series(read_numbers(cells).values).median()
        return float(median) if np.isfinite(median) else None
    counts = cells[~cells.isin(GAPS)].value_counts()
    is_common = kind in ("text", "category") and len(counts) and counts.iloc[0] >= FEWEST_ALIKE
    return str(counts.index[0]) if is_common else None


def _names_in(estimator: Any) -> list[str]:
    return list(getattr(estimator, "feature_names_in_", ()))
