"""The row of totals that a spreadsheet often has above or below its data."""

import re

import numpy as np
import pandas as pd

from acclimate.data.items import Items
from acclimate.data.numbers import read_numbers
from acclimate.runtime.progress import warn

FEWEST_SUMMED, LONGEST_FOOTER = 5, 3
ROUNDING = 0.005
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


def without_totals(items: Items) -> Items:
    """Leave out a first row or a short footer with the sum of the labels, or the word "total"."""
    if not isinstance(items.content, pd.DataFrame) or len(items) <= FEWEST_SUMMED + LONGEST_FOOTER:
        return items
    codes, labels = pd.factorize(items.known_labels)
    rows = np.arange(len(items))
    ends = [*(rows[-count:] for count in range(LONGEST_FOOTER, 0, -1)), rows[:1]]
    if not (ends := [end for end in ends if np.sum(codes == codes[end[0]]) == 1]):
        return items
    numbers = read_numbers(pd.Series(labels, dtype=object)).values[codes]
    for end in ends:
        own, others = numbers[end[0]], np.delete(numbers, end)
        is_sum = abs(others.sum() - own) <= ROUNDING * abs(own)
        is_sum &= np.count_nonzero(others) >= FEWEST_SUMMED and abs(own) > np.abs(others).max()
        if is_sum or _TOTAL.fullmatch(labels[codes[end[0]]]):
            below = ", and the rows below it" * (len(end) > 1)
            warn(f"Leaving out data row {end[0] + 1:,} of {items.name}, which holds totals{below}.")
            return items.select(np.delete(rows, end))
    return items
