"""Choosing a column's categories, and finding them again however they are spelt."""

import functools
import re
import unicodedata
from collections import Counter

import numpy as np
import pandas as pd

from acclimate.data.numbers import MISSING

ALWAYS_KEPT = 100
MAX_CATEGORIES = 1000
MAX_CELLS = 25_000_000
"""Of one column's one-hot block, which bounds the memory that a long table takes."""
LEAST_ROWS = 5
"""Fewer rows than this say little about a category's classes."""
YES_AND_NO = dict.fromkeys(("yes", "y", "true", "t"), 1) | dict.fromkeys(
    ("no", "n", "false", "f"), 0
)


def compared_form(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold()


def distinct_text(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each row's position among the distinct values, and those values in their compared form."""
    if pd.api.types.is_float_dtype(cells) and (cells.dropna() % 1 == 0).all():
        cells = cells.astype("Int64")
    rows, values = pd.factorize(cells.astype("string").fillna(""))
    merged, distinct = pd.factorize(np.array(list(map(compared_form, values.tolist())), object))
    return merged[rows], distinct


def count_values(cells: pd.Series) -> pd.Series:
    """The rows of each value. Spellings of one word count for the commonest of them."""
    rows, distinct = distinct_text(cells)
    counts = pd.Series(np.bincount(rows), pd.Index(distinct, dtype=object))
    if len(counts) > MAX_CATEGORIES:
        return counts
    counts = counts.sort_index().sort_values(ascending=False, kind="stable")
    usual: dict[str, str] = {}
    names = [
        usual.setdefault(loose_key(text, False), text)
        if text.islower() and text not in MISSING
        else text
        for text in counts.index
    ]
    return counts.groupby(pd.Index(names, dtype=object)).sum()


def commonest(counts: pd.Series) -> pd.Series:
    room = min(MAX_CATEGORIES, MAX_CELLS // counts.sum(), (counts >= LEAST_ROWS).sum())
    return counts.sort_index().nlargest(int(max(ALWAYS_KEPT, room))).sort_index()


def loose_key(text: str, answers: bool) -> str:
    """The same for 7, 007 and 7.0; for new york and new_york; and with `answers` for Y and yes."""
    if text in MISSING:
        return ""
    if answers and text in YES_AND_NO:
        return str(YES_AND_NO[text])
    if whole := re.fullmatch(r"0*(\d+)(?:\.0*)?", text):
        return whole[1]
    letters = (c for c in unicodedata.normalize("NFD", text) if not "\u0300" <= c <= "\u036f")
    return re.sub(r"(?<=[^\W\d])[\s_-]+(?=\w)|(?<=\w)[\s_-]+(?=[^\W\d])|\.$", "", "".join(letters))


@functools.lru_cache(maxsize=1024)
def _exact_places(categories: tuple[str, ...]) -> dict[str, int]:
    return {category: place for place, category in enumerate(categories)}


@functools.lru_cache(maxsize=1024)
def _loose_places(categories: tuple[str, ...]) -> tuple[dict[str, int], bool]:
    """And whether the categories are answers. A key counts only if it fits a single category."""
    answers = {loose_key(category, True) for category in categories} <= {"", "0", "1"}
    keys = [loose_key(category, answers) for category in categories]
    counts = Counter(keys)
    return {key: place for place, key in enumerate(keys) if counts[key] == 1}, answers


def positions_among(categories: tuple[str, ...], values: np.ndarray, loosely: bool) -> np.ndarray:
    """Each value's category, or -1."""
    exact = _exact_places(categories)

    def position(value: str) -> int:
        if value in exact or not loosely:
            return exact.get(value, -1)
        places, answers = _loose_places(categories)
        return places.get(loose_key(value, answers), -1)

    return np.fromiter(map(position, values), np.int64, len(values))
