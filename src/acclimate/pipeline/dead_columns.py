"""Columns that have one value, or none, throughout the target, and that a model must do without."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from acclimate.data.faults import (
    CHANCE,
    FEW_CATEGORIES,
    FEWEST_ROWS,
    SearchColumns,
    Subgroups,
    rows_like,
)
from acclimate.store.summary import DataFault, Estimate, Role, Summary, Word

# Columns that have one value, or none, throughout the target, and that a model must do without.
#
# The worst of them are filled in after the outcome, as a refund is. They give the source's labels
# away, so a model learns little else, and they are still empty when it has to predict.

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
    source: SearchColumns, target: SearchColumns, labels: np.ndarray, faults: list[DataFault]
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


# What may still be claimed, without labels, about a target whose feed looks broken.

UNJUDGED = (
    "The target's feed looks broken, so the checks that use no labels cannot be trusted. Mend the "
    "feed, or measure the model with an audit."
)


def _open_ended(estimate: Estimate, label_range: float) -> Estimate:
    """Return an estimate that allows for any harm. Its figure is only the interval's middle."""
    low, high = estimate.interval
    if np.isnan(estimate.error):
        return Estimate(accuracy=high / 2, interval=(0, high))
    high = max(high, label_range)
    return Estimate(error=(low + high) / 2, interval=(low, high))


def doubted_word(word: Word, faults: Sequence[DataFault]) -> Word:
    return "unsure" if faults and word == "helped" else word


def doubted_estimate(
    estimate: Estimate, faults: Sequence[DataFault], label_range: float, is_users: bool = False
) -> Estimate:
    """A column that acclimate left out cannot harm its model, but it can harm the user's."""
    is_exposed = any(is_users or not fault.left_out for fault in faults)
    return _open_ended(estimate, label_range) if is_exposed else estimate


def with_faults(summary: Summary, faults: list[DataFault]) -> Summary:
    """Return the summary with its target's faults, and with no claim that they undermine."""
    summary = summary.changed(data_faults=faults)
    if not faults or summary.cross_validated:
        return summary
    labels = list((summary.source_labels or {"": 0}).values())

    def doubted(estimates: dict[Role, Estimate]) -> dict[Role, Estimate]:
        users = "baseline" if summary.own_estimator else None
        return {
            role: doubted_estimate(one, faults, np.ptp(labels), role == users)
            for role, one in estimates.items()
        }

    estimates, word = doubted(summary.estimates), doubted_word(summary.verdict, faults)
    if estimates == summary.estimates and word == summary.verdict:
        return summary
    if groups := summary.groups:
        each = [group.changed(estimates=doubted(group.estimates)) for group in groups.target]
        groups = groups.changed(target=each)
    return summary.changed(
        verdict=word,
        reasons=[UNJUDGED],
        estimates=estimates,
        groups=groups,
        **estimates[summary.runnable].stated,
    )
