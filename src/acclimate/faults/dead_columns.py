"""Columns that have one value, or none, throughout the target, and that a model must do without.

The worst of them are filled in after the outcome, as a refund is. They give the source's labels
away, so a model learns little else, and they are still empty when it has to predict.
"""

import numpy as np
import pandas as pd

from acclimate.faults.search import FEWEST_ROWS, Columns, Subgroups
from acclimate.faults.single import CHANCE, FEW_CATEGORIES, rows_like
from acclimate.runs.summary import DataFault

BLANKS = ("", "0", "false", "no", "n", "none")
LEFT_VARYING = 0.1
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


def _has_stopped_varying(before: pd.Series, after: pd.Series, value: object) -> bool:
    usual, now = (rows_like(cells, value).mean() for cells in (before, after))
    return bool(1 - now <= LEFT_VARYING * (1 - usual) and usual ** len(after) < CHANCE)


def _is_placeholder(value: object, before: pd.Series) -> bool:
    """Return whether `value` is what an unfilled column holds, or is rare in the source."""
    is_blank = pd.isna(value) or value == 0 or str(value).casefold() in BLANKS
    return bool(is_blank or rows_like(before, value).sum() < FEWEST_ROWS)


def dead_columns(
    source: Columns, target: Columns, labels: np.ndarray, faults: list[DataFault]
) -> list[DataFault]:
    """Return a fault for each dead column. It is `left_out` if the model is better without it.

    A target may really be of one country or product, and the model then needs the column that
    says so. So it is kept, unless the other columns speak against that or it holds a placeholder.
    """
    known, subgroups, dead = {one.column: one for one in faults}, Subgroups(source, target), []
    for name, cells in target.items():
        if len(cells) < FEWEST_ROWS:
            break
        before, value = source[name], cells.value_counts(dropna=False).idxmax()
        if _has_stopped_varying(before, cells, value) and gives_label_away(before, labels):
            detail = "gives the label away in the source, but hardly varies in the target"
            kind = "emptied" if pd.isna(value) else "stuck"
            leak = DataFault(column=name, kind=kind, detail=detail, gives_label_away=True)
            # With other values left, a class may just have become rare, so that takes evidence.
            like = subgroups.resemblance(name, value)
            if like == "whole" or (like is None and rows_like(cells, value).all()):
                is_useless = like == "whole" or _is_placeholder(value, before)
                dead.append(leak.changed(left_out=is_useless or None))
        elif (fault := known.get(name)) and (fault.kind == "stuck" or not cells.count()):
            is_useless = (
                _is_placeholder(value, before) or subgroups.resemblance(name, value) == "whole"
            )
            dead.append(fault.changed(left_out=is_useless or None))
    return dead
