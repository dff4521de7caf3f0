"""Columns that have one value, or none, throughout the target, and that a model must do without.

The worst of them are filled in after the outcome, as a refund is. They give the source's labels
away, so a model learns little else, and they are still empty when it has to predict.
"""

import numpy as np
import pandas as pd

from acclimate.faults.search import FEWEST_ROWS, Columns, resemblance
from acclimate.faults.single import CHANCE, FEW_CATEGORIES, rows_like, usual_value
from acclimate.runs.summary import DataFault

LEFT_VARYING = 0.25
"""Of the rows that differed from the usual value. A few outcomes may be known already."""
TELLING = 0.6
"""The share of the label's variance that a column explains alone, if it gives the label away."""


def gives_label_away(cells: pd.Series, labels: np.ndarray) -> bool:
    """Return whether the column alone nearly decides a class, or the rank of a number."""
    if cells.dtype.kind == "f" and cells.nunique() > FEW_CATEGORIES:
        is_usual = cells == cells.mode()[0]
        cells = np.ceil(cells.mask(is_usual).rank(pct=True) * FEW_CATEGORIES).mask(is_usual, 0)
    bins = pd.factorize(cells, use_na_sentinel=False)[0]
    of_numbers = labels.dtype.kind == "f"
    outcomes = pd.DataFrame(labels).rank() if of_numbers else pd.get_dummies(labels, dtype=float)
    # A class with a handful of items is set apart by many a column, by chance.
    outcomes = outcomes.loc[:, outcomes.sum() >= FEWEST_ROWS]
    left = np.square(outcomes - outcomes.groupby(bins).transform("mean")).sum()
    freedom = len(bins) - bins.max() - 1
    return bool(freedom and (left / freedom < (1 - TELLING) * outcomes.var()).any())


def _is_filled_in_later(name: str, source: Columns, target: Columns, labels: np.ndarray) -> bool:
    """Return whether the column gives the label away, and has (nearly) stopped varying."""
    before, after = source[name], target[name]
    value = after.value_counts(dropna=False).idxmax()
    usual, now = (rows_like(cells, value).mean() for cells in (before, after))
    if 1 - now > LEFT_VARYING * (1 - usual) or usual ** len(after) >= CHANCE:
        return False
    if not gives_label_away(before, labels):
        return False
    # The class may instead have become rare. With some values left, only evidence rules that out.
    like = resemblance(name, source, target, value)
    return like == "whole" or (now == 1 and like is None)


def dead_columns(
    source: Columns, target: Columns, labels: np.ndarray, faults: list[DataFault]
) -> list[DataFault]:
    """Return a fault for each column that the model is better without.

    A column that is stuck at one of a few known values is kept, unless the other columns speak
    against it. The target may really be of that country or product, and the model then needs it.
    """
    known, dead = {fault.column: fault for fault in faults}, []
    for name, cells in target.items():
        if len(cells) < FEWEST_ROWS:
            break
        fault, before = known.get(name), source[name]
        if _is_filled_in_later(name, source, target, labels):
            detail = "gives the label away in the source, but hardly varies in the target"
            kind = "emptied" if cells.isna().mean() > 0.5 else "stuck"
            dead.append(DataFault(column=name, kind=kind, detail=detail, gives_label_away=True))
        elif fault and not cells.count():
            dead.append(fault)
        elif fault and fault.kind == "stuck":
            value = usual_value(cells)
            is_amount = cells.dtype.kind == "f" and before.nunique() > FEW_CATEGORIES
            is_new = not rows_like(before, value).any()
            if is_amount or is_new or resemblance(name, source, target, value) == "whole":
                dead.append(fault)
    return dead
