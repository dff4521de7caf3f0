"""Whether two samples of one quantity differ, by how much, and in words.

The p-values are bounds that hold for small samples, ties and rare categories alike.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import bdtr

HAIR = 0.01
"""A move of less than this many standard deviations is none, even if every value makes it."""
FEWEST_DIGITS, MOST_DIGITS = 3, 7
NEW_NAMED = 3
SPREAD = " (spread)"
"""Ends the name of a column that says how much a channel varies within each item."""


@dataclass(frozen=True)
class Change:
    name: str
    distance: float
    """From 0, where the samples are spread alike, to 1, where they do not overlap."""
    p_value: float
    before: str
    after: str


def spelling_key(name: str) -> str:
    """The same for spellings that differ only in case, padding or Unicode form."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _number(value: float, digits: int) -> str:
    return f"{value:,.0f}" if 10**digits - 1 <= abs(value) < 1e12 else f"{value:,.{digits}g}"


def _digits(values: np.ndarray) -> int:
    """Enough to show the first two digits of the differences among `values`."""
    if not len(values) or not (reach := np.ptp(values)):
        return FEWEST_DIGITS
    needed = np.floor(np.log10(np.abs(values).max())) - np.floor(np.log10(reach)) + 2
    return int(np.clip(needed, FEWEST_DIGITS, MOST_DIGITS))


def _spreads(samples: list[np.ndarray]) -> list[str]:
    """Each sample in words, with one number of digits."""
    present = [values[np.isfinite(values)] for values in samples]
    is_flag = np.isin(np.concatenate(present), (0, 1)).all()
    quartiles = [np.quantile(part, [0.25, 0.5, 0.75]) if len(part) else part for part in present]
    digits, words = _digits(np.concatenate(quartiles)), []
    for values, part, own in zip(samples, present, quartiles, strict=True):
        if not len(part):
            words.append("missing")
            continue
        low, middle, high = (_number(value, digits) for value in own)
        said = f"{part.mean():.0%} ones" if is_flag else f"{middle} ({low} to {high})"
        if not is_flag and np.array_equal(quartiles[0], quartiles[1]):
            said += f", mean {_number(part.mean(), digits)}"
        gaps = 1 - len(part) / len(values)
        words.append(f"{said}, {gaps:.0%} missing" if gaps >= 0.005 else said)
    return words


def _hair(ordered: np.ndarray) -> float:
    present = ordered[np.isfinite(ordered)]
    tail = len(present) // 100
    return HAIR * float(present[tail : len(present) - tail].std()) if len(present) else 0


def _lead(first: np.ndarray, second: np.ndarray, hair: float) -> float:
    """The most by which the share of `first` below any value exceeds that of `second`."""
    own = np.searchsorted(first, first, "right") / len(first)
    return float((own - np.searchsorted(second, first + hair, "right") / len(second)).max())


def ks_distance(before: np.ndarray, after: np.ndarray) -> float:
    """Kolmogorov and Smirnov's, with a gap as the lowest value."""
    first, second = (np.sort(np.where(np.isnan(part), -np.inf, part)) for part in (before, after))
    hair = _hair(first)
    return max(0, _lead(first, second, hair), _lead(second, first, hair))


def chance_distance(first: int, second: int, level: float = 0.01) -> float:
    """What that distance exceeds with a chance of `level`, between like samples of these sizes."""
    return float(np.sqrt(np.log(2 / level) / 2 * (first + second) / (first * second)))


def _of_numbers(name: str, before: np.ndarray, after: np.ndarray) -> Change:
    """With the DKW bound."""
    gap = ks_distance(before, after)
    bound = 2 * np.exp(-2 * gap**2 * len(before) * len(after) / (len(before) + len(after)))
    return Change(name, gap, min(1, float(bound)), *_spreads([before, after]))


def share_p_values(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """From two rows of counts: is each category's share the same? Corrected for their number."""
    totals, chance = before + after, after.sum() / (before.sum() + after.sum())
    tails = np.minimum(bdtr(after, totals, chance), bdtr(before, totals, 1 - chance))
    return (2 * tails * np.count_nonzero(totals)).clip(0, 1)


def _counts(cells: pd.Series) -> dict[str, int]:
    """Of each category that occurs, in order of appearance."""
    codes, names = pd.factorize(cells, use_na_sentinel=False)
    counted: Counter[str] = Counter()
    for name, count in zip(names.tolist(), np.bincount(codes).tolist(), strict=True):
        counted["empty" if pd.isna(name) else str(name)] += count
    return counted


def _of_categories(name: str, before: Mapping[str, int], after: Mapping[str, int]) -> Change:
    """The total variation distance, described by the category that moved most."""
    names = list({**before, **after})
    counts = [np.array([side.get(value, 0) for value in names]) for side in (before, after)]
    shares = [row / row.sum() for row in counts]
    moves = np.abs(shares[1] - shares[0])
    most = int(moves.argmax())
    words = [f"{row[most]:.0%} {names[most]}" for row in shares]
    return Change(name, float(moves.sum() / 2), float(share_p_values(*counts).min()), *words)


def _of_typed_categories(name: str, before: pd.Series, after: pd.Series) -> Change:
    """People typed these, so case is ignored. Those that `before` does not list are named."""
    spelling = {spelling_key(value): value for value in ["empty", *before.cat.categories.tolist()]}
    respelt: Counter[str] = Counter()
    for value, count in _counts(after).items():
        respelt[spelling.get(spelling_key(value), value)] += count
    found = _of_categories(name, _counts(before), respelt)
    new = [value for value, _ in respelt.most_common() if spelling_key(value) not in spelling]
    if not new:
        return found
    more = f" and {len(new) - NEW_NAMED:,} more" if len(new) > NEW_NAMED else ""
    return replace(found, after=f"{found.after}; new: {', '.join(new[:NEW_NAMED])}{more}")


def change(name: str, before: pd.Series, after: pd.Series) -> Change:
    """Floats are quantities, and anything else is a category."""
    if pd.api.types.is_float_dtype(before):
        return _of_numbers(name, before.to_numpy(np.float64), after.to_numpy(np.float64))
    if isinstance(before.dtype, pd.CategoricalDtype):
        return _of_typed_categories(name, before, after)
    return _of_categories(name, _counts(before), _counts(after))


def distance(before: pd.Series, after: pd.Series) -> float:
    """That of `change`, without the cost of its words."""
    if before.dtype.kind == "f":
        return ks_distance(before.to_numpy(np.float64), after.to_numpy(np.float64))
    return change("", before, after).distance


def column_changes(before: Mapping[str, pd.Series], after: Mapping[str, pd.Series]) -> list[Change]:
    return [change(name, cells, after[name]) for name, cells in before.items() if name in after]


def beyond_chance(changes: Iterable[Change], level: float) -> list[Change]:
    """Largest first. Where nothing changed, any is returned with a chance of at most `level`."""
    tested = list(changes)
    kept = [one for one in tested if one.p_value * len(tested) < level]
    return sorted(kept, key=lambda one: -one.distance)
