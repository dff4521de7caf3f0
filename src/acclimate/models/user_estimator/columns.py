"""Converting items to the form that the user's estimator takes, with each column in its type.

A CSV file does not say whether 12 was a number, a text or a pandas category when the estimator was
fitted. The estimator's own encoders and boosters do. The first part of this module inspects them,
the second defines an `InputForm` that converts any input, and the third chooses that form.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from acclimate.data.items import Items
from acclimate.data.labels import class_name
from acclimate.data.numbers import read_numbers
from acclimate.data.tables import find_column
from acclimate.settings import Settings

GAPS = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"])
"""What `pandas.read_csv` takes for a missing value, as it did when the estimator was fitted."""
ROWS_TRIED = 2000
FEWEST_ALIKE = 5
"""A value that occurs in fewer rows than this may be a name or an id, which a run must not
store."""
_WITHOUT_PARTS = (str, bytes, int, float, np.generic, type, FunctionType, ModuleType)


# What a fitted estimator remembers about its columns: their names and their categories.


def _held_by(part: Any) -> list[Any]:
    if isinstance(part, np.ndarray):
        return list(np.asarray(part).flat) if part.dtype == object else []
    if isinstance(part, dict):
        return list(part.values())
    if isinstance(part, list | tuple | set | frozenset):
        return list(part)
    if isinstance(part, partial):
        return [part.func, part.args, part.keywords]
    return list(getattr(part, "__dict__", {}).values())


def parts_of(estimator: Any, skips: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """Yield the estimator and each object inside it once, a pipeline's steps in their order."""
    waiting, seen = [estimator], {}
    while waiting:
        part = waiting.pop()
        if not isinstance(part, _WITHOUT_PARTS) and id(part) not in seen:
            seen[id(part)] = part
            if not skips(part):
                yield part
                waiting += reversed(_held_by(part))


def library_of(part: Any) -> str:
    """Return the top-level package that defines the class of `part`, such as "xgboost"."""
    return type(part).__module__.partition(".")[0]


@dataclass(frozen=True)
class Learnt:
    values: list[Any] = field(default_factory=list)
    """The column's categories in the estimator's order, with None or NaN if it learnt from gaps."""
    is_categorical: bool = False
    """Whether the estimator needs the column as a pandas Categorical."""
    is_ordered: bool = False

    @property
    def known(self) -> list[Any]:
        return [value for value in self.values if not pd.isna(value)]


def column_names(estimator: Any) -> list[str]:
    """Return the names of the columns that the estimator was fitted on, if it kept them."""
    if steps := [step for _, step in getattr(estimator, "steps", ()) if hasattr(step, "fit")]:
        return column_names(steps[0])
    if library_of(estimator) == "catboost":  # It numbers the columns of an array.
        return [name for name in estimator.feature_names_ or () if not name.isdigit()]
    return list(getattr(estimator, "feature_names_in_", ()))


def _encoded_values(part: Any) -> list[Any]:
    """Return each column's categories, if `part` is one of scikit-learn's encoders."""
    return list(getattr(part, "__dict__", {}).get("categories_", ()))


def _of_encoder(names: Iterable[str], encoder: Any) -> dict[str, Learnt]:
    named = zip(names, _encoded_values(encoder), strict=False)
    return {name: Learnt(list(values)) for name, values in named}


def _overlap(cells: pd.Series, categories: list[Any]) -> float:
    """Return how well a column matches some categories, as the Jaccard index of their values.

    A column that is not numeric gets 2 more if any value matches, so that it is preferred.
    """
    distinct = cells.drop_duplicates()
    numbers = read_numbers(distinct)
    here = {class_name(one).lower() for one in (*distinct.dropna(), *numbers.values)} - {"", "nan"}
    there = {class_name(one).lower() for one in categories}
    is_no_number = _is_categorical(cells) or numbers.is_word.any()
    return len(here & there) / max(1, len(here | there)) + 2 * is_no_number * bool(here & there)


def _of_lightgbm(booster: Any, columns: Mapping[str, pd.Series]) -> dict[str, Learnt]:
    """Match columns to LightGBM's lists of categories, which are in order but have no names."""
    lists, names = booster.pandas_categorical, booster.feature_name()
    present = [name for name in names if name in columns]
    if not lists or len(present) < len(lists):
        return {}
    # It writes the range of a number or of an ordered category as [low:high].
    ranges = booster.model_to_string(1).partition("\nfeature_infos=")[2].split()[: len(names)]
    is_range = {name: text.startswith("[") for name, text in zip(names, ranges, strict=True)}

    def likelihood(name: str) -> float:
        return max(_overlap(columns[name], values) for values in lists) - is_range[name] / 2

    chosen = sorted(sorted(present, key=likelihood)[-len(lists) :], key=names.index)
    return {n: Learnt(values, True, is_range[n]) for n, values in zip(chosen, lists, strict=True)}


def _of_xgboost(model: Any) -> dict[str, Learnt]:
    booster, stored = model.get_booster(), {}
    if model.feature_types or "c" not in (booster.feature_types or ()):
        return {}  # A user who states the types gives the codes themselves.
    if hasattr(booster, "get_categories"):  # From version 3.1.
        categories = booster.get_categories(export_to_arrow=True)
        listed = [] if categories.empty() else categories.to_arrow()
        stored = {name: values.to_pylist() for name, values in listed if values is not None}
    kinds = zip(column_names(model), booster.feature_types, strict=False)
    return {name: Learnt(stored.get(name, []), True) for name, kind in kinds if kind == "c"}


def _of_catboost(model: Any, columns: Mapping[str, pd.Series]) -> dict[str, Learnt]:
    """Find codes such as 007 that CatBoost knows. It stores only hashes, so each is tried on it."""
    names, found = column_names(model), {}
    if not names or any(name not in columns for name in names) or model.get_text_feature_indices():
        return {}
    coded = [names[place] for place in model.get_cat_feature_indices()]
    cells = {name: columns[name].head(ROWS_TRIED) for name in names}
    rows = pd.DataFrame({name: read_numbers(one).values for name, one in cells.items()})
    for name in coded:
        rows[name] = list(map(str, cells[name]))
    for name in coded:
        some = rows[~rows[name].str.fullmatch(r"0|-?[1-9]\d*")]
        tried = some, some.assign(**{name: "a new category"})
        if len(some) and not np.array_equal(*(model.predict(x, "RawFormulaVal") for x in tried)):
            found[name] = Learnt(list(some[name].unique()))
    return found


def _of_part(part: Any, columns: Mapping[str, pd.Series]) -> dict[str, Learnt]:
    if library_of(part) == "lightgbm" and hasattr(part, "booster_"):
        return _of_lightgbm(part.booster_, columns)
    if library_of(part) == "xgboost" and hasattr(part, "_Booster"):
        return _of_xgboost(part)
    if library_of(part) == "catboost":
        return _of_catboost(part, columns)
    if str(getattr(part, "categorical_features", None)) == "from_dtype":  # HistGradientBoosting.
        encoded = learnt_categories(getattr(part, "_preprocessor", None), columns)
        return {name: Learnt(one.values, True) for name, one in encoded.items() if one.values}
    for (_, first), (_, second) in pairwise(getattr(part, "steps", ())):
        # An encoder after an imputer gets an array, without the names.
        if hasattr(first, "statistics_") and column_names(first) and _encoded_values(second):
            return _of_encoder(first.get_feature_names_out(), second)
    return _of_encoder(column_names(part), part) if _encoded_values(part) else {}


def learnt_categories(estimator: Any, columns: Mapping[str, pd.Series]) -> dict[str, Learnt]:
    """Return each column's categories, from the first step that treats it as categorical."""
    # LightGBM replaces spaces, and a ColumnTransformer marks the columns that it passes on.
    spelt = {
        prefix + spelling: name
        for name in columns
        for prefix in ("remainder__", "")
        for spelling in (name.replace(" ", "_"), name)
    }
    cells, found = {key: columns[name] for key, name in spelt.items()}, dict[Any, Learnt]()
    for part in (part for part in parts_of(estimator) if hasattr(part, "get_params")):
        for key, learnt in _of_part(part, cells).items():
            found.setdefault(spelt.get(key), learnt)
    return {name: found.get(name, Learnt()) for name in columns}


# Converting items.

Kind = Literal["number", "truth", "text", "category", "date", "interval", "other"]
"""The type of a column's values. "category" is for a Categorical whose values fit no other type."""
Shape = Literal["frame", "matrix", "items"]
_TRUTHS = {"true": True, "false": False}
_TRUTH_VALUES = _TRUTHS | {"1": True, "0": False}
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("integer", "floating", "mixed-integer-float", "decimal"), "number"),
    **dict.fromkeys(("datetime64", "datetime"), "date"),
    "boolean": "truth",
    "string": "text",
    "interval": "interval",
}
_INTERVAL = re.compile(r"([(\[])(\S+), (\S+)([)\]])")
_CLOSED: dict[str, Any] = {"(]": "right", "[)": "left", "[]": "both", "()": "neither"}


class Storage(Settings):
    """How a column holds its values, where that is not how pandas would read them from a file."""

    dtype: Literal["object", "bool", "boolean", "float32", "category", "ordered"] | None = None
    """With a gap, a column of "bool" becomes 1, 0 and NaN."""
    categories: tuple[str, ...] = ()
    """A Categorical's categories in order, or the non-integer numbers that an encoder knows, as
    text."""
    gap_is_none: bool = False
    """scikit-learn's encoders take None and NaN for two categories."""


def _is_as_typed(cells: pd.Series) -> bool:
    """Return whether the cells are raw text from a file, not in a type that the user chose."""
    return isinstance(cells.dtype, pd.StringDtype) and cells.dtype.na_value is pd.NA


def _is_categorical(cells: pd.Series) -> bool:
    return isinstance(cells.dtype, pd.CategoricalDtype)


def _table(items: Items) -> pd.DataFrame:
    """Return the items with the columns that acclimate sets aside, which the estimator may read."""
    table = items.content
    assert isinstance(table, pd.DataFrame)
    if (aside := items.metadata.aside) is not None:
        table = pd.concat([table, aside.set_axis(table.index)], axis=1)
    is_csv_request = all(dtype == np.dtype(object) for dtype in table.dtypes) and all(
        isinstance(cell, str) for cell in table.to_numpy().flat
    )
    return table.astype("string") if is_csv_request else table


def _numbers(cells: pd.Series) -> pd.Series:
    if cells.dtype.kind in "iuf":
        # A large file's whole numbers are held in a few bits, where products would overflow.
        return cells.astype(np.int64) if cells.dtype in (np.int8, np.int16, np.int32) else cells
    try:
        numbers = pd.to_numeric(cells.astype(object).mask(cells.isin(GAPS) | cells.isna()))
        return numbers.astype(np.int64) if numbers.dtype == bool else numbers
    except (ValueError, TypeError):  # Decimal commas, units or words.
        return pd.Series(read_numbers(cells).values, cells.index)


def _truth(cell: Any) -> Any:
    return np.nan if cell in GAPS else _TRUTH_VALUES.get(class_name(cell).lower(), cell)


def _interval(cell: Any) -> Any:
    """Read a bin of `pandas.cut`, such as (0, 5]."""
    if not (found := _INTERVAL.fullmatch(str(cell))):
        return np.nan if cell in GAPS else cell
    return pd.Interval(float(found[2]), float(found[3]), _CLOSED[found[1] + found[4]])


def _converted(cells: pd.Series, kind: Kind, spellings: dict[str, str]) -> pd.Series:
    """Return the cells as values of that kind, with NaN for gaps."""
    if kind == "number":
        return _numbers(cells)
    if kind == "date":
        return pd.to_datetime(cells, errors="coerce")
    if kind == "other":
        return cells
    values = cells.astype(object).to_numpy(object, na_value=np.nan)
    if kind in ("truth", "interval"):
        read = _truth if kind == "truth" else _interval
        return pd.Series([read(cell) if cell == cell else cell for cell in values], cells.index)
    if kind == "text":  # Codes may look like numbers here.
        values = [c if isinstance(c, str) or c != c else class_name(c) for c in values]
    spelt = dict.fromkeys(GAPS if _is_as_typed(cells) else (), np.nan) | spellings
    return pd.Series([spelt.get(word, word) for word in values], cells.index, object)


def _rounded_to(known: pd.Series, cells: pd.Series) -> pd.Series:
    """Make 0.1 the category 0.1, whichever of the two has been through float32."""
    exact = dict(zip(known.astype(np.float32), known, strict=True))
    cells = cells.astype(float)
    return cells.where(cells.isin(known), cells.astype(np.float32).map(exact)).fillna(cells)


def _stored(cells: pd.Series, kind: Kind, storage: Storage) -> pd.Series:
    if storage.dtype in ("category", "ordered"):
        known = _converted(pd.Series(storage.categories, dtype=object), kind, {}).tolist()
        # A new value stays itself, since to an encoder it is not the same as a gap.
        new = sorted(set(cells.dropna().tolist()).difference(known), key=str)
        dtype = pd.CategoricalDtype([*known, *new], storage.dtype == "ordered")
        return cells.astype(object).astype(dtype)
    if storage.categories:
        cells = _rounded_to(pd.Series(list(map(float, storage.categories))), cells)
    if storage.dtype == "bool":
        cells = cells.astype(float) if cells.hasnans else cells
    elif storage.dtype:
        cells = cells.astype(storage.dtype)
    return cells.astype(object).where(cells.notna(), None) if storage.gap_is_none else cells


class InputForm(Settings):
    """How to convert items for the estimator.

    Each column keeps the source's type, so that one row is read as it would be among many.
    """

    shape: Shape
    columns: dict[str, Kind] = Field(default_factory=dict)
    storage: dict[str, Storage] = Field(default_factory=dict)
    spellings: dict[str, str] = Field(default_factory=dict)
    """The estimator's categories that reading would change: " Private", or "None"."""
    typical: dict[str, str | float] = Field(default_factory=dict)
    """For each column, a value that the estimator knows and that reveals no individual row."""

    def _column(self, cells: pd.Series, name: str) -> pd.Series:
        kind, is_categorical = self.columns[name], _is_categorical(cells)
        if kind == "category" and is_categorical:
            return cells
        cells = _converted(cells.astype(object) if is_categorical else cells, kind, self.spellings)
        if name in self.storage:
            return _stored(cells, kind, self.storage[name])
        return cells.astype("category") if kind == "category" else cells

    def typed(self, items: Items) -> pd.DataFrame:
        """Return the columns that the estimator reads, each in its own type."""
        if isinstance(items.content, np.ndarray):
            table = pd.DataFrame({next(iter(self.columns)): items.content})
        else:
            table = _table(items)
        # Only the estimator knows whether it needs a column that this input lacks.
        found = _found(table, self.columns)
        return pd.DataFrame({name: self._column(table[found[name]], name) for name in found})

    def of(self, items: Items) -> Any:
        """Return what the estimator is called with: a table, a matrix, texts or files' names."""
        content = items.content
        if isinstance(content, list):
            return [_text_or_name(path, items.encoding) for path in content]
        if self.shape != "items":
            return self.typed(items).to_numpy() if self.shape == "matrix" else self.typed(items)
        if isinstance(content, np.ndarray):
            return content
        name = find_column(content, next(iter(self.columns), "")) or content.columns[0]
        return content[name].to_numpy(object, na_value="")


def _found(table: pd.DataFrame, names: Collection[str]) -> dict[str, str]:
    """Return the table's column for each of the names that it has."""
    found = {name: name if name in table else find_column(table, name) for name in names}
    return {name: column for name, column in found.items() if column is not None}


def _text_or_name(path: Path, encoding: str | None) -> str:
    is_text = path.suffix.lower() == ".txt"
    return path.read_text(encoding or "utf-8-sig", "replace") if is_text else str(path)


# Choosing the form.


def _kind_of(values: Any) -> Kind:
    return _KINDS.get(pd.api.types.infer_dtype(pd.Series(values).dropna()), "other")


def _kind_in_file(cells: pd.Series, learnt: list[Any], words: set[str]) -> Kind:
    """Return the kind that the estimator has learnt, or else the one that pandas would read."""
    filled = cells[~cells.isin(GAPS)].dropna().drop_duplicates()
    known = pd.Series(learnt, dtype=object).dropna()
    kind = _kind_of(known)
    # An earlier step may have changed the values before the encoder saw them.
    if kind != "other" and _converted(filled, kind, {}).astype(object).isin(known).any():
        return kind
    if len(filled) and filled.str.lower().isin(_TRUTHS).all():
        return "truth"
    # Codes such as 007 are text to an estimator that was fitted on them as text.
    is_coded = filled.str.fullmatch(r"0\d+").any() and filled.isin(words).mean() > 0.5
    return "text" if is_coded or read_numbers(filled).is_word.any() else "number"


def _kind(cells: pd.Series, learnt: Learnt, words: set[str]) -> Kind:
    if _is_as_typed(cells):
        return _kind_in_file(cells, learnt.known, words)
    if learnt.is_categorical and learnt.known:
        return _kind_of(learnt.known)
    if _is_categorical(cells):
        return "category" if (kind := _kind_of(cells.cat.categories)) == "other" else kind
    return _kind_of(cells)


def _categorical_storage(cells: pd.Series, kind: Kind, learnt: Learnt) -> Storage:
    """Return a Categorical's storage. A booster's categories come first, for their positions."""
    known = learnt.known
    typed = cells if _is_categorical(cells) else _converted(cells, kind, {}).astype("category")
    is_shared = len(typed.cat.categories) * FEWEST_ALIKE <= len(cells)
    if is_shared and not (learnt.is_categorical and known):
        known = list(typed.cat.categories)
    is_ordered = learnt.is_ordered or typed.cat.ordered
    return Storage(dtype="ordered" if is_ordered else "category", categories=tuple(map(str, known)))


def _storage(cells: pd.Series, kind: Kind, learnt: Learnt, is_fitted: bool) -> Storage:
    if kind in ("category", "other"):
        return Storage()
    if learnt.is_categorical or _is_categorical(cells):
        return _categorical_storage(cells, kind, learnt)
    known = learnt.known
    gaps = [value for value in learnt.values if pd.isna(value)] or cells[cells.isna()].tolist()
    is_none = bool(gaps) and all(gap is None for gap in gaps)
    if kind == "truth":
        if cells.dtype == "boolean":
            return Storage(dtype="boolean")
        is_object = is_none or object in (cells.dtype, _converted(cells, kind, {}).dtype)
        return Storage(dtype="object" if is_object else "bool", gap_is_none=is_none)
    if kind != "number":
        return Storage(gap_is_none=is_none)
    if cells.dtype == object:
        return Storage(dtype="object", gap_is_none=is_none)
    if _kind_of(known) == "number" and any(value % 1 for value in known):
        return Storage(categories=tuple(str(float(value)) for value in known))
    # A large file is read into float32 too, so that says nothing of how a fitted one was fitted.
    return Storage(dtype="float32" if cells.dtype == np.float32 and not is_fitted else None)


def _for_boosters(form: InputForm, table: dict[str, pd.Series]) -> InputForm:
    """Return the form without columns of objects, which boosted trees refuse."""
    storage = dict(form.storage)
    for name, kind in form.columns.items():
        if kind == "text" and not storage.get(name, Storage()).categories:
            storage[name] = _categorical_storage(table[name], kind, Learnt())
        elif kind == "truth" and storage[name].dtype == "object":
            storage[name] = Storage(dtype="boolean")
    return form.model_copy(update={"storage": storage})


def _typical(cells: pd.Series, kind: Kind) -> str | float | None:
    """Return a value for made-up example rows, or None if every value would reveal a real row."""
    cells = cells.head(ROWS_TRIED)
    if kind == "number":
        numbers = pd.Series(read_numbers(cells).values)
        # One of its common values if it can be, since the estimator may take them for categories.
        middle = numbers.quantile(0.5, interpolation="lower")
        median = middle if (numbers == middle).sum() >= FEWEST_ALIKE else numbers.median()
        return float(median) if np.isfinite(median) else None
    counts = cells[~cells.isin(GAPS)].value_counts()
    is_common = kind != "other" and len(counts) and counts.iloc[0] >= FEWEST_ALIKE
    return str(counts.index[0]) if is_common else None


def likely_forms(estimator: Any, source: Items, is_fitted: bool) -> list[InputForm]:
    """Return the forms to try, likeliest first. An estimator does not always say which it wants."""
    if not isinstance(source.content, pd.DataFrame):
        return [InputForm(shape="items")]
    table = _table(source)
    # LightGBM replaces the spaces in names, and wrappers around it pass its names on.
    spaced = {name.replace(" ", "_"): name for name in table} | {name: name for name in table}
    found = _found(table, [spaced.get(name, name) for name in column_names(estimator)])
    cells = {n: table[column] for n, column in (found or {n: n for n in source.content}).items()}
    learnt = learnt_categories(estimator, cells)
    lists = [values for part in parts_of(estimator) for values in _encoded_values(part)]
    lists += [one.values for one in learnt.values()]
    words = {value for values in lists for value in values if isinstance(value, str)}
    stripped = {word.strip() for word in words}
    columns = {name: _kind(cells[name], learnt[name], stripped) for name in cells}
    storage = {n: _storage(cells[n], columns[n], learnt[n], is_fitted) for n in cells}
    form = InputForm(
        shape="frame",
        columns=columns,
        storage={name: one for name, one in storage.items() if one != Storage()},
        spellings={w.strip(): w for w in words if w in GAPS or w.strip() not in words},
        typical={n: v for n in found if (v := _typical(cells[n], columns[n])) is not None},
    )
    forms = [form] if (other := _for_boosters(form, cells)) == form else [form, other]
    if not found and list(columns.values()) == ["text"]:
        return [form.model_copy(update={"shape": "items"}), *forms]
    if not found and (is_fitted or all(map(str.isdigit, columns))):
        matrix = form.model_copy(update={"shape": "matrix"})
        saw_names = any(hasattr(part, "feature_names_in_") for part in parts_of(estimator))
        return [*forms, matrix] if saw_names and not column_names(estimator) else [matrix, *forms]
    return forms
