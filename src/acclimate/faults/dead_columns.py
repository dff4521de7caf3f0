"""Columns that have one value, or none, throughout the target, and that a model must do without.

The worst of them are filled in after the outcome, as a refund is. They give the source's labels
away, so a model learns little else, and they are still empty when it has to predict.
"""

import numpy as np
import pandas as pd

from acclimate.faults.search import FEWEST_ROWS, Columns, is_subgroup
from acclimate.faults.single import CHANCE, FEW_CATEGORIES, rows_like
from acclimate.runs.summary import DataFault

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


def dead_columns(
    source: Columns, target: Columns, labels: np.ndarray, faults: list[DataFault]
) -> list[DataFault]:
    """Return a fault for each column that the model is better without.

    A stuck column is kept if it holds one of a few values that the source has too. The target may
    really be of that country or product, and the model then needs the column.
    """
    known, dead = {fault.column: fault for fault in faults}, []
    for name, cells in target.items():
        if len(cells) < FEWEST_ROWS or cells.nunique() > 1 or source[name].count() == 0:
            continue
        value = cells.dropna().iloc[0] if cells.count() else np.nan
        share, fault = rows_like(source[name], value).mean(), known.get(name)
        is_unlikely = share ** max(cells.count(), len(cells) * pd.isna(value)) < CHANCE
        is_unlikely &= source[name].nunique() > 1 or not cells.count()
        if is_unlikely and gives_label_away(source[name], labels):
            if pd.isna(value) or not is_subgroup(name, source, target):
                detail = "gives the label away in the source, and never varies in the target"
                kind = "emptied" if pd.isna(value) else "stuck"
                dead.append(DataFault(column=name, kind=kind, detail=detail, gives_label_away=True))
        elif fault and (fault.kind == "stuck" or not cells.count()):
            is_amount = cells.dtype.kind == "f" and source[name].nunique() > FEW_CATEGORIES
            dead += [fault] * (is_amount or not share or not cells.count())
    return dead
