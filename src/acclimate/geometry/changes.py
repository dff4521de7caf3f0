"""Whether two samples of one quantity differ, by how much, and in words.

The p-values are bounds that hold for small samples, ties and rare categories alike.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import bdtr


@dataclass(frozen=True)
class Change:
    name: str
    distance: float
    """From 0, where the samples are spread alike, to 1, where they do not overlap."""
    p_value: float
    before: str
    after: str


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.3g}"


def _spread(values: np.ndarray, is_flag: bool) -> str:
    if (gaps := np.isnan(values)).all():
        return "missing"
    present = values[~gaps]
    low, middle, high = map(_number, np.quantile(present, [0.25, 0.5, 0.75]))
    words = f"{present.mean():.0%} ones" if is_flag else f"{middle} ({low} to {high})"
    return f"{words}, {gaps.mean():.0%} missing" if gaps.mean() >= 0.005 else words


def _of_numbers(name: str, before: np.ndarray, after: np.ndarray) -> Change:
    """Kolmogorov and Smirnov's distance, with a gap as the lowest value, and the DKW bound."""
    ordered = [np.sort(np.where(np.isnan(values), -np.inf, values)) for values in (before, after)]
    pooled = np.concatenate(ordered)
    first, second = (np.searchsorted(values, pooled, "right") / len(values) for values in ordered)
    distance = float(np.abs(first - second).max())
    bound = 2 * np.exp(-2 * distance**2 * len(before) * len(after) / len(pooled))
    is_flag = bool(np.isin(pooled, (-np.inf, 0, 1)).all())
    words = [_spread(values, is_flag) for values in (before, after)]
    return Change(name, distance, min(1, float(bound)), *words)


def share_p_values(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """From two rows of counts: is each category's share the same? Corrected for their number."""
    totals, chance = before + after, after.sum() / (before.sum() + after.sum())
    tails = np.minimum(bdtr(after, totals, chance), bdtr(before, totals, 1 - chance))
    return (2 * tails * np.count_nonzero(totals)).clip(0, 1)


def _of_categories(name: str, before: pd.Series, after: pd.Series) -> Change:
    """The total variation distance, described by the category that moved most."""
    codes, names = pd.factorize(np.concatenate([before.astype(str), after.astype(str)]))
    counts = [np.bincount(part, minlength=len(names)) for part in np.split(codes, [len(before)])]
    shares = [row / row.sum() for row in counts]
    moves = np.abs(shares[1] - shares[0])
    most = int(moves.argmax())
    words = [f"{row[most]:.0%} {names[most]}" for row in shares]
    return Change(name, float(moves.sum() / 2), float(share_p_values(*counts).min()), *words)


def change(name: str, before: pd.Series, after: pd.Series) -> Change:
    """Floats are quantities, and anything else is a category."""
    if pd.api.types.is_float_dtype(before):
        return _of_numbers(name, before.to_numpy(np.float64), after.to_numpy(np.float64))
    return _of_categories(name, before, after)


def column_changes(before: Mapping[str, pd.Series], after: Mapping[str, pd.Series]) -> list[Change]:
    return [change(name, cells, after[name]) for name, cells in before.items() if name in after]


def beyond_chance(changes: Iterable[Change], level: float) -> list[Change]:
    """Largest first. Where nothing changed, any is returned with a chance of at most `level`."""
    tested = list(changes)
    kept = [one for one in tested if one.p_value * len(tested) < level]
    return sorted(kept, key=lambda one: -one.distance)
