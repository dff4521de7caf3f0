"""The row of totals that a spreadsheet often has above or below its data."""

import re

import numpy as np
import pandas as pd

from acclimate.data.items import Items
from acclimate.data.numbers import read_numbers
from acclimate.runtime.progress import warn

FEWEST_SUMMED = 5
ROUNDING = 0.005
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


def without_totals(items: Items) -> Items:
    """Leave out a first or last row whose label is the sum of the others, or the word "total"."""
    if not isinstance(items.content, pd.DataFrame) or len(items) <= FEWEST_SUMMED:
        return items
    codes, labels = pd.factorize(items.known_labels)
    if not (ends := [row for row in (len(items) - 1, 0) if np.sum(codes == codes[row]) == 1]):
        return items
    numbers = read_numbers(pd.Series(labels, dtype=object)).values[codes]
    for row in ends:
        own, others = numbers[row], np.delete(numbers, row)
        is_sum = abs(others.sum() - own) <= ROUNDING * abs(own)
        is_sum &= np.count_nonzero(others) >= FEWEST_SUMMED and abs(own) > np.abs(others).max()
        if is_sum or _TOTAL.fullmatch(labels[codes[row]]):
            warn(f"Leaving out data row {row + 1:,} of {items.name}, which holds the totals.")
            return items.select(np.delete(np.arange(len(items)), row))
    return items
