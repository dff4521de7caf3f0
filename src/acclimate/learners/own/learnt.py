"""What a fitted estimator remembers about its columns: their names and their categories.

A CSV file does not say whether 12 was a number, a text or a pandas category when the estimator was
fitted. The estimator's own encoders and boosters do.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.labels import class_name
from acclimate.data.numbers import read_numbers
from acclimate.learners.own.parts import library_of, parts_of

ROWS_TRIED, NEW = 500, "a new category"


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


def known_words(estimator: Any) -> set[str]:
    """Return the categories that are text, of all of the estimator's encoders."""
    lists = (values for part in parts_of(estimator) for values in _encoded_values(part))
    return {value for values in lists for value in values if isinstance(value, str)}


def _encoded_values(part: Any) -> list[Any]:
    return list(getattr(part, "__dict__", {}).get("categories_", ()))


def _overlap(cells: pd.Series, categories: list[Any]) -> float:
    """Return the share of all values that are in both. A column that is no number gets 2 more."""
    distinct = cells.drop_duplicates()
    numbers = read_numbers(distinct)
    here = {class_name(one).lower() for one in (*distinct.dropna(), *numbers.values)} - {"", "nan"}
    there = {class_name(one).lower() for one in categories}
    is_no_number = isinstance(cells.dtype, pd.CategoricalDtype) or numbers.is_word.any()
    return len(here & there) / max(1, len(here | there)) + 2 * is_no_number * bool(here & there)


def _of_lightgbm(model: Any, columns: Mapping[str, pd.Series]) -> Iterator[tuple[str, Learnt]]:
    """LightGBM lists each Categorical's values in the columns' order, but not whose they are."""
    booster = model.booster_
    if not (lists := booster.pandas_categorical):
        return
    names = booster.feature_name()
    # It writes the range of a number or of an ordered category as [low:high].
    ranges = booster.model_to_string(1).partition("\nfeature_infos=")[2].split()[: len(names)]
    is_range = {name: text.startswith("[") for name, text in zip(names, ranges, strict=True)}
    likelihood = {
        name: max(_overlap(columns[name], values) for values in lists) - is_range[name] / 2
        for name in names
        if name in columns
    }
    chosen = sorted(likelihood, key=likelihood.__getitem__)[-len(lists) :]
    if len(chosen) == len(lists):
        for name, values in zip(sorted(chosen, key=names.index), lists, strict=True):
            yield name, Learnt(values, True, is_range[name])


def _of_xgboost(model: Any) -> Iterator[tuple[str, Learnt]]:
    booster, stored = model.get_booster(), {}
    if model.feature_types or "c" not in (booster.feature_types or ()):
        return  # A user who states the types gives the codes themselves.
    if hasattr(booster, "get_categories"):  # From version 3.1.
        categories = booster.get_categories(export_to_arrow=True)
        stored = {} if categories.empty() else dict(categories.to_arrow())
    for name, kind in zip(column_names(model), booster.feature_types, strict=False):
        if kind == "c":
            yield name, Learnt(stored[name].to_pylist() if name in stored else [], True)


def _of_catboost(model: Any, columns: Mapping[str, pd.Series]) -> Iterator[tuple[str, Learnt]]:
    """CatBoost keeps only hashes. It knows a code such as 007 if it treats it unlike a new one."""
    names = column_names(model)
    if not names or any(name not in columns for name in names) or model.get_text_feature_indices():
        return
    coded = [names[place] for place in model.get_cat_feature_indices()]
    cells = {name: columns[name].head(ROWS_TRIED) for name in names}
    rows = pd.DataFrame({name: read_numbers(one).values for name, one in cells.items()})
    rows[coded] = pd.DataFrame({name: list(map(str, cells[name])) for name in coded})
    for name in coded:
        some = rows[~rows[name].str.fullmatch(r"0|-?[1-9]\d*")]
        tried = (model.predict(one, "RawFormulaVal") for one in (some, some.assign(**{name: NEW})))
        if len(some) and not np.array_equal(*tried):
            yield name, Learnt(list(some[name].unique()))


def _of_part(part: Any, columns: Mapping[str, pd.Series]) -> Iterator[tuple[str, Learnt]]:
    if hasattr(part, "steps"):  # An encoder after an imputer gets an array, without the names.
        for (_, first), (_, second) in pairwise(part.steps):
            if hasattr(first, "statistics_") and column_names(first):
                named = zip(first.get_feature_names_out(), _encoded_values(second), strict=False)
                yield from ((name, Learnt(list(values))) for name, values in named)
    elif library_of(part) == "lightgbm" and hasattr(part, "booster_"):
        yield from _of_lightgbm(part, columns)
    elif library_of(part) == "xgboost" and hasattr(part, "_Booster"):
        yield from _of_xgboost(part)
    elif library_of(part) == "catboost":
        yield from _of_catboost(part, columns)
    elif str(getattr(part, "categorical_features", None)) == "from_dtype":
        encoders = parts_of(getattr(part, "_preprocessor", None))  # Of HistGradientBoosting.
        for name, learnt in (pair for one in encoders for pair in _of_part(one, columns)):
            yield name, Learnt(learnt.values, True)
    elif lists := _encoded_values(part):
        named = zip(column_names(part), lists, strict=False)
        yield from ((name, Learnt(list(values))) for name, values in named)


def learnt_categories(estimator: Any, columns: Mapping[str, pd.Series]) -> dict[str, Learnt]:
    """Return what the first step to take each column for a category has learnt about it."""
    # LightGBM replaces spaces, and a ColumnTransformer marks the columns that it passes on.
    spelt = {
        prefix + spelling: name
        for name in columns
        for prefix in ("remainder__", "")
        for spelling in (name.replace(" ", "_"), name)
    }
    cells, found = {key: columns[name] for key, name in spelt.items()}, dict[str, Learnt]()
    for part in parts_of(estimator):
        if hasattr(part, "get_params"):
            for key, learnt in _of_part(part, cells):
                if key in spelt:
                    found.setdefault(spelt[key], learnt)
    return {name: found.get(name, Learnt()) for name in columns}
