"""Reading dates and times, and the features that they give."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from acclimate.data.numbers import MISSING, as_arrow, folded, matching
from acclimate.modalities.tables.layout import Cycle, Dates

CYCLE_DAYS: dict[Cycle, float] = {"year": 365.2425, "week": 7, "day": 1}
WAVE_STEPS = 1e6
"""Sines are rounded, or a tree would tell sin(0) from sin(pi) by their rounding errors."""
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_TIME = r"(?:(?:t|,? )\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?)?$"
_ZONE = r"(:\d\d(?:\.\d+)?) ?(?:z|utc|gmt|[-+]\d\d(?::?\d\d)?)$"
_YEAR_FIRST = rf"^\d{{4}}[-/.]\d\d?[-/.]\d\d?{_TIME}"
_YEAR_LAST = rf"^(?:\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d){_TIME}"
_MONTH_NAMED = (
    rf"^(?:[a-z]{{3,9}}, )?(?:\d\d?\.?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ]\d\d(?:\d\d)?{_TIME}"
)


@dataclass(frozen=True)
class Days:
    values: np.ndarray
    """Days since 1970 by the local clock; NaN for gaps and for words."""
    is_word: np.ndarray
    day_first: bool | None = None
    guessed: bool = False
    """Nothing told whether 01/02/2024 starts with the day."""


def _days(moments: pd.Series) -> np.ndarray:
    seconds = moments.dt.tz_localize(None).to_numpy("datetime64[s]")
    return np.asarray((seconds - np.datetime64(0, "s")) / np.timedelta64(1, "D"))


def _parse(text: pa.Array, day_first: bool = False) -> np.ndarray:
    """Most cells share the first one's format, which is far quicker than reading each alone."""
    cells = pd.Series(pc.utf8_upper(text).to_pylist(), dtype=object)
    with warnings.catch_warnings(action="ignore"):
        usual = guess_datetime_format(cells[0], day_first) or "mixed"
        days = _days(pd.to_datetime(cells, format=usual, dayfirst=day_first, errors="coerce"))
        if (rest := np.isnan(days)).any():
            days[rest] = _days(
                pd.to_datetime(cells[rest], format="mixed", dayfirst=day_first, errors="coerce")
            )
    return days


def _shown_order(text: pa.Array) -> bool | None:
    over_twelve = r"(?:1[3-9]|[23]\d)\D"
    day_first = matching(text, f"^{over_twelve}").sum()
    month_first = matching(text, rf"^\d+\D{over_twelve}").sum()
    if day_first or month_first:
        return bool(day_first > month_first)
    return True if matching(text, r"^\d+\.").all() else None  # Nobody writes month.day.year.


def looks_like_dates(cells: pd.Series) -> bool:
    if pd.api.types.is_datetime64_any_dtype(cells):
        return True
    present = cells[cells.notna()]
    sample = folded(as_arrow(present.iloc[:: max(1, len(present) // 1000)]))
    sample = pc.replace_substring_regex(sample, _ZONE, r"\1")
    sample = sample.filter(pc.invert(pc.is_in(sample, pa.array(MISSING))))
    is_date = matching(sample, f"{_YEAR_FIRST}|{_YEAR_LAST}|{_MONTH_NAMED}")
    return bool(is_date.sum() > 0.8 * len(sample))


def read_days(cells: pd.Series, day_first: bool | None = None) -> Days:
    """`day_first` is the order to assume where the column's own cells do not show it."""
    if pd.api.types.is_datetime64_any_dtype(cells):
        return Days(_days(cells), np.zeros(len(cells), bool))
    distinct = pc.dictionary_encode(as_arrow(cells))
    text = pc.replace_substring_regex(folded(distinct.dictionary), _ZONE, r"\1")
    days, guessed = np.full(len(text), np.nan), False
    if (clear := matching(text, f"{_YEAR_FIRST}|{_MONTH_NAMED}")).any():
        days[clear] = _parse(text.filter(pa.array(clear)))
    if (unclear := matching(text, _YEAR_LAST)).any():
        shown = _shown_order(text.filter(pa.array(unclear)))
        day_first = day_first if shown is None else shown
        days[unclear], guessed = (
            _parse(text.filter(pa.array(unclear)), bool(day_first)),
            day_first is None,
        )
    is_word = np.isnan(days) & ~np.isin(text.to_numpy(zero_copy_only=False), MISSING)
    rows = distinct.indices.to_numpy()
    return Days(days[rows], is_word[rows], day_first, guessed)


def learn_dates(days: Days) -> Dates:
    """A cycle counts only if the source has been round it: the rest would be extrapolation."""
    present = days.values[~np.isnan(days.values)]
    first, last = float(present.min()), float(present.max())
    cycles = [
        cycle
        for cycle, length in CYCLE_DAYS.items()
        if last - first >= 0.85 * length and np.ptp(present % length) > 0
    ]
    return Dates(first=first, last=last, cycles=tuple(cycles), day_first=days.day_first)


def cycle_features(days: np.ndarray, dates: Dates) -> np.ndarray:
    """(N, 2 * cycles): the sine and cosine of each cycle's phase, and zeros for a gap."""
    angles = 2 * np.pi * (days[:, None] / [CYCLE_DAYS[cycle] for cycle in dates.cycles] % 1)
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=2)
    waves = np.round(waves * WAVE_STEPS) / WAVE_STEPS
    return np.nan_to_num(waves.reshape(len(days), 2 * len(dates.cycles)))
