"""Faults that show in a column by itself: emptied, stuck and respelled."""

import re

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from acclimate.geometry.changes import spelling_key
from acclimate.runs.summary import DataFault

CHANCE = 1e-4
"""What a sound column would do more often than this is no fault."""
USUAL = 0.9
"""A column that is this often empty, or holds one value, may be so throughout at another site."""
MANY_GAPS = 0.2
LEAST_RESPELLED, ALL_RESPELLED = 0.1, 0.98
FEW_CATEGORIES, ALIKE_SHARES = 12, 0.1


def _is_unlikely(share: float, count: int) -> bool:
    return share <= USUAL and share**count < CHANCE


def _comes_in_runs(cells: pd.Series) -> bool:
    """Such as a month in rows that are in order of time. A batch may well lie within one run."""
    codes = pd.factorize(cells.dropna())[0]
    if_shuffled = 1 - np.square(np.bincount(codes) / len(codes)).sum()
    return bool(np.mean(codes[1:] != codes[:-1]) < 0.1 * if_shuffled)


def _share(cells: pd.Series, value: object) -> float:
    """Never 0, since a small sample rules nothing out."""
    return float(((cells == value).sum() + 1) / (len(cells) + 2))


def usual_value(cells: pd.Series) -> object:
    """Return the commonest value, or a gap if there is nothing else."""
    return cells.value_counts().idxmax() if cells.count() else np.nan


def rows_like(cells: pd.Series, value: object) -> np.ndarray:
    """Return a mask of the cells that hold `value`, which may be a gap."""
    return np.asarray(cells.isna() if pd.isna(value) else cells.astype(object) == value)


def emptied(name: str, known: pd.Series, batch: pd.Series) -> DataFault | None:
    """Of a text or a date only its presence is recorded, and losing many is a fault too."""
    gaps, usual = batch.isna().mean(), _share(known.isna(), True)
    if gaps == 1 and _is_unlikely(usual, len(batch)):
        detail = "has no values"
    elif known.nunique() == 1 and known.dtype.kind != "f" and gaps - usual >= MANY_GAPS:
        if bdtrc(batch.isna().sum() - 1, len(batch), usual) > CHANCE:
            return None
        detail = f"is empty in {gaps:.0%} of the items"
    else:
        return None
    filled = f"{detail}, and was {known.notna().mean():.0%} filled"
    return DataFault(column=name, kind="emptied", detail=filled)


def stuck(name: str, known: pd.Series, batch: pd.Series) -> DataFault | None:
    if batch.nunique() != 1:
        return None
    known, batch = known.dropna(), batch.dropna()
    if known.nunique() < 2 or _comes_in_runs(known):
        return None
    value = batch.iloc[0]
    if isinstance(value, str):
        share, shown = _share(known.map(spelling_key), spelling_key(value)), repr(value)
    else:
        share, shown = _share(known, value), f"{value:g}"
    commonest = known.value_counts(normalize=True).max()
    if not _is_unlikely(share, len(batch)) or commonest ** (len(batch) - 1) > CHANCE > share:
        return None
    return DataFault(column=name, kind="stuck", detail=f"is always {shown}, and used to vary")


def _resembles(old: str, new: str) -> bool:
    """code_18 and 18, or Male and M, but not soil_1 and soil_10."""
    numbers = [[int(run) for run in re.findall(r"\d+", text)] for text in (old, new)]
    short, long = sorted(
        (re.sub(r"[\W\d_]", "", spelling_key(text)) for text in (old, new)), key=len
    )
    is_part = long.startswith(short) or long.endswith(short)
    if all(numbers):
        return numbers[0] == numbers[1] and is_part
    return bool(short) and is_part


def _have_one_profile(before: pd.Series, after: pd.Series) -> bool:
    """Whether the shares match in their order, as they do if only the names changed."""
    common = min(len(before), len(after))
    return bool(1 - np.minimum(before.values[:common], after.values[:common]).sum() < ALIKE_SHARES)


def respelled(name: str, known: pd.Series, batch: pd.Series) -> DataFault | None:
    if batch.count() < 2:
        return None
    before, after = (cells.value_counts(normalize=True) for cells in (known, batch))
    listed, present = set(map(spelling_key, before.index)), after[after > 0]
    new = present[[spelling_key(value) not in listed for value in present.index]]
    if new.sum() < LEAST_RESPELLED or not known.count():
        return None
    kept, before = set(map(spelling_key, present.index)), before[before > 0]
    gone = before[[spelling_key(value) not in kept for value in before.index]]
    if not _is_unlikely(max(1 - gone.sum(), 1 / known.count()), batch.count()):
        return None
    olds = {
        value: next((old for old in gone.index[:200] if _resembles(old, value)), None)
        for value in new.index[:200]
    }
    matched = [value for value, old in olds.items() if old is not None]
    if new[matched].sum() >= max(LEAST_RESPELLED, new.sum() / 2):
        return DataFault(
            column=name,
            kind="respelled",
            detail=f"has {matched[0]!r} where it had {olds[matched[0]]!r}",
        )
    if new.sum() < ALL_RESPELLED or len(before) < 2 or _comes_in_runs(known):
        return None
    if len(before) > FEW_CATEGORIES and not _have_one_profile(before, present):
        return None  # Other towns or other products, which is a shift.
    detail = f"has only new values, such as {new.index[0]!r}, where it had {gone.index[0]!r}"
    return DataFault(column=name, kind="respelled", detail=detail)


def renumbered(name: str, known: pd.Series, batch: pd.Series) -> DataFault | None:
    """Codes that count from 1 where they counted from 0, or the other way round."""
    before, after = (np.unique(cells.dropna()) for cells in (known, batch))
    if not 1 < len(before) == len(after) <= FEW_CATEGORIES or {before[0], after[0]} != {0, 1}:
        return None
    shares = (cells.value_counts(normalize=True).sort_index() for cells in (known, batch))
    if np.ptp(after - before) or not _have_one_profile(*shares):
        return None
    detail = f"counts from {after[0]:g} where it counted from {before[0]:g}"
    return DataFault(column=name, kind="respelled", detail=detail)
