"""Repeated rows: copies of one item, as a join leaves them, or items that are alike by nature.

Copies must be held out together, and they count as one piece of evidence. But a table with three
yes-or-no columns has only eight possible rows, so new data repeats the source's rows too. There,
holding out all that are alike would test the model on a task that it never meets.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import entr

from acclimate.data.pool import Pool
from acclimate.data.splitters import FOLDS

SAMPLE = 2000

Blocks = Sequence[tuple[int, int]]
"""The start and stop of each one-hot block among a table's features."""


def _fills_its_columns(rows: np.ndarray, distinct: int, blocks: Blocks) -> bool:
    """Return whether the table holds at least half of the rows that its columns' values allow."""
    codes = [rows[:, start:stop] @ np.arange(1, 1 + stop - start) for start, stop in blocks]
    numbers = np.delete(rows, [place for block in blocks for place in range(*block)], 1)
    entropy = sum(
        entr(np.unique(values, return_counts=True)[1] / len(rows)).sum()
        for values in [*codes, *numbers.T]
    )
    return bool(np.log(2 * distinct) >= entropy)


def repeat_by_nature(source: Pool, target_keys: np.ndarray, blocks: Blocks | None) -> bool:
    """Return whether new data would repeat the source's rows. `blocks` is None unless a table."""
    first = np.flatnonzero(~pd.Index(source.keys).duplicated())
    if len(first) < 2 * FOLDS or len(first) == len(source):
        return len(first) < len(source)
    is_the_source = np.array_equal(np.sort(source.keys), np.sort(target_keys))
    is_repeated = 2 * np.isin(target_keys, source.keys).sum() > len(target_keys)
    if len(first) < len(source) / 4 and is_repeated and not is_the_source:
        return True
    return blocks is not None and _fills_its_columns(
        source.take(first[:SAMPLE]), len(first), blocks
    )


def thinned(identities: np.ndarray) -> np.ndarray:
    """Return a mask that undoes the repetition which most items share.

    If the typical item is there six times, one copy in six is kept. Items that are repeated more
    than the others stay so, as that may be meant.
    """
    copies = pd.Series(identities).groupby(identities, sort=False)
    return np.asarray(copies.cumcount() % int(copies.size().median()) == 0)
