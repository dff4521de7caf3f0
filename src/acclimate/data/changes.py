"""Testing whether two samples of one column differ, measuring by how much, and describing it.

Floats are quantities, and anything else is a category. The p-values are bounds that hold for small
samples, ties and rare categories alike.
"""

import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import bdtr

from acclimate.data.tables import first_few

HAIR = 0.01
"""A change of less than this many standard deviations is ignored, even if every value has it."""
SPREAD = " (spread)"
"""Ends the name of a column that says how much a channel varies within each item."""


@dataclass(frozen=True)
class Change:
    name: str
    distance: float
    """From 0, where the samples have the same distribution, to 1, where they do not overlap."""
    p_value: float
    before: str
    after: str


def change(name: str, before: pd.Series, after: pd.Series) -> Change:
    """Measure, test and describe how a column has changed."""
    if before.dtype.kind == "f":
        gap, sizes = distance(before, after), (len(before), len(after))
        bound = 2 * np.exp(-2 * gap**2 * np.prod(sizes) / sum(sizes))  # Dvoretzky-Kiefer-Wolfowitz
        return Change(name, gap, min(1, float(bound)), *_spreads(before, after))
    # A categorical column was typed by people, so case is ignored and new values are pointed out.
    is_typed = isinstance(before.dtype, pd.CategoricalDtype)
    listed = ["empty", *before.cat.categories.tolist()] if is_typed else []
    spelling = {spelling_key(value): value for value in listed}
    old, new = _counts(before, {}), _counts(after, spelling)
    names = list(old | new)
    counts = np.array([[side[value] for value in names] for side in (old, new)])
    shares = counts / counts.sum(1, keepdims=True)
    moves = np.abs(shares[1] - shares[0])
    was, now = (f"{share:.0%} {names[moves.argmax()]}" for share in shares[:, moves.argmax()])
    commonest = (value for value, _ in new.most_common())
    if is_typed and (unlisted := [one for one in commonest if spelling_key(one) not in spelling]):
        now += f"; new: {first_few(unlisted, 3)}"
    return Change(name, float(moves.sum() / 2), float(share_p_values(*counts).min()), was, now)


def column_changes(before: Mapping[str, pd.Series], after: Mapping[str, pd.Series]) -> list[Change]:
    """Return the change in each column that both samples have."""
    return [change(name, cells, after[name]) for name, cells in before.items() if name in after]


def beyond_chance(changes: list[Change], level: float) -> list[Change]:
    """Return the significant changes, largest first. `level` is the chance of any false alarm."""
    kept = [one for one in changes if one.p_value * len(changes) < level]
    return sorted(kept, key=lambda one: -one.distance)


def distance(before: pd.Series, after: pd.Series, rows: np.ndarray | slice = slice(None)) -> float:
    """Return the Kolmogorov-Smirnov distance of numbers, or the total variation of categories.

    Only the `rows` of `before` count.
    """
    if before.dtype.kind == "f":
        return ks_distance(before.to_numpy(np.float64)[rows], after.to_numpy(np.float64))
    return change("", before[rows], after).distance


# Quantities


def ks_distance(before: np.ndarray, after: np.ndarray) -> float:
    """Return the Kolmogorov-Smirnov distance, with a missing value as the lowest.

    Changes below `HAIR` are ignored. SciPy's version gives a large distance for a tiny change, if
    there are few distinct values and all of them change.
    """
    first, second = (np.sort(np.where(np.isnan(part), -np.inf, part)) for part in (before, after))
    present = first[np.isfinite(first)]
    tail = len(present) // 100
    hair = HAIR * float(present[tail : len(present) - tail].std()) if len(present) else 0

    def lead(one: np.ndarray, other: np.ndarray) -> float:
        below = np.searchsorted(one, one, "right") / len(one)
        return float((below - np.searchsorted(other, one + hair, "right") / len(other)).max())

    return max(0, lead(first, second), lead(second, first))


def chance_distance(first: int, second: int, level: float = 0.01) -> float:
    """Return the distance that two samples of one distribution exceed with chance `level`."""
    return float(np.sqrt(np.log(2 / level) / 2 * (first + second) / (first * second)))


def _spreads(*samples: pd.Series) -> list[str]:
    """Describe each sample by its quartiles, with enough digits to show how those differ."""
    present = [values[np.isfinite(values)] for values in (s.to_numpy(float) for s in samples)]
    is_flag = np.isin(np.concatenate(present), (0, 1)).all()
    quartiles = [np.quantile(part, [0.25, 0.5, 0.75]) if len(part) else part for part in present]
    shown, digits, words = np.concatenate(quartiles), 3, []
    if len(shown) and np.ptp(shown):
        needed = np.floor(np.log10(np.abs(shown).max())) - np.floor(np.log10(np.ptp(shown))) + 2
        digits = int(np.clip(needed, 3, 7))

    def number(value: float) -> str:
        return f"{value:,.0f}" if 10**digits - 1 <= abs(value) < 1e12 else f"{value:,.{digits}g}"

    for cells, part, three in zip(samples, present, quartiles, strict=True):
        if not len(part):
            words.append("missing")
            continue
        low, middle, high = map(number, three)
        said = f"{part.mean():.0%} ones" if is_flag else f"{middle} ({low} to {high})"
        if not is_flag and np.array_equal(quartiles[0], quartiles[1]):
            said += f", mean {number(part.mean())}"
        gaps = 1 - len(part) / len(cells)
        words.append(f"{said}, {gaps:.0%} missing" if gaps >= 0.005 else said)
    return words


# Categories


def spelling_key(name: str) -> str:
    """Return one key for all spellings that differ only in case, padding or Unicode form."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def share_p_values(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return a Bonferroni-corrected p-value for each category having the same share in both."""
    totals, chance = before + after, after.sum() / (before.sum() + after.sum())
    tails = np.minimum(bdtr(after, totals, chance), bdtr(before, totals, 1 - chance))
    return (2 * tails * np.count_nonzero(totals)).clip(0, 1)


def _counts(cells: pd.Series, spelling: Mapping[str, str]) -> Counter[str]:
    """Count each category, in order of appearance. `spelling` has the name for a `spelling_key`."""
    codes, values = pd.factorize(cells, use_na_sentinel=False)
    counted: Counter[str] = Counter()
    for value, count in zip(values.tolist(), np.bincount(codes).tolist(), strict=True):
        name = "empty" if pd.isna(value) else str(value)
        counted[spelling.get(spelling_key(name), name) if spelling else name] += count
    return counted
