"""Scoring a model on labelled items. Nothing here ever feeds back into training."""

from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.items import Items
from acclimate.data.labels import natural_order
from acclimate.data.numbers import read_numbers
from acclimate.data.splitters import BLANK, group_names
from acclimate.data.tables import find_column
from acclimate.modalities.prediction import predictions_of
from acclimate.models.model import Model

MOST_VALUES, MOST_NUMBERS, BANDS = 40, 12, 4
OTHERS = "(others)"


def column_of(items: Items, name: str) -> pd.Series | None:
    """A feature, or a column that was set aside."""
    for table in (items.content, items.margins.aside):
        if isinstance(table, pd.DataFrame) and (found := find_column(table, name)) is not None:
            return table[found] if len(table) == len(items) else None
    return None


def _subgroups(cells: pd.Series) -> dict[str, np.ndarray]:
    """A mask for each value. Many numbers are cut into quarters, and rare words taken together."""
    names, numbers = pd.Series(group_names(cells)), read_numbers(cells)
    if names.nunique() > MOST_NUMBERS and not numbers.is_word.any():
        values = pd.Series(numbers.values).replace([np.inf, -np.inf], np.nan)
        bands = values.groupby(pd.qcut(values, BANDS, duplicates="drop"), observed=True)
        masks = {
            f"{own.min():.6g} to {own.max():.6g}": values.between(own.min(), own.max())
            for _, own in bands
        } | {BLANK: values.isna()}
    else:
        common = sorted(names.value_counts().index[:MOST_VALUES], key=natural_order)
        masks = {name: names == name for name in common} | {OTHERS: ~names.isin(common)}
    return {name: mask.to_numpy() for name, mask in masks.items() if mask.any()}


def score(
    model: Model,
    items: Items,
    metric: str | None = None,
    positive: object = None,
    by: pd.Series | None = None,
) -> dict[str, Any]:
    """`by` has a cell for each item."""
    results, task = predictions_of(model, items), model.task
    readable = items if len(results.positions) == len(items) else items.select(results.positions)
    scores = task.evaluate(results.values, readable, metric, positive)
    if by is None:
        return scores
    labels = task.encode(readable)
    groups = [
        {"value": name, "count": int(own.sum())}
        | task.subgroup(results.values[own], labels[own], scores)
        for name, own in _subgroups(by.iloc[results.positions]).items()
    ]
    return scores | {"by": {"column": str(by.name), "groups": groups}}
