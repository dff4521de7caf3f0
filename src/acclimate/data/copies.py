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
from acclimate.runtime.seeding import numpy_generator

SAMPLE = 2000
CONFLICTING, MANY_DRAWS = 0.2, 20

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


def recur_in_new_data(source: Pool, target_keys: np.ndarray, blocks: Blocks | None) -> bool:
    """Return whether the target or the columns show that new data has the source's own rows."""
    first = np.flatnonzero(~pd.Index(source.keys).duplicated())
    is_the_source = np.array_equal(np.sort(source.keys), np.sort(target_keys))
    is_repeated = 2 * np.isin(target_keys, source.keys).sum() > len(target_keys)
    if len(first) < 2 * FOLDS or (
        len(first) < len(source) / 4 and is_repeated and not is_the_source
    ):
        return True
    return blocks is not None and _fills_its_columns(
        source.take(first[:SAMPLE]), len(first), blocks
    )


def labels_conflict(keys: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether equal rows often differ in their label, which a join would have copied too."""
    kinds = pd.Series(labels).groupby(keys).agg(["size", "nunique"]).query("size > 1")
    return bool((kinds["nunique"] > 1).sum() > CONFLICTING * len(kinds))


def repeat_by_nature(
    source: Pool, labels: np.ndarray, target_keys: np.ndarray, blocks: Blocks | None
) -> bool:
    """Return whether equal rows are different items. `blocks` is None unless this is a table."""
    if pd.Index(source.keys).is_unique:
        return False
    if recur_in_new_data(source, target_keys, blocks):
        return True
    if len(target_keys):
        return False
    # With no target to ask, the marks of a catalogue must do: few rows, each drawn again and again.
    counts = pd.Series(source.keys).value_counts()
    if counts.mean() <= 4:
        return False
    is_drawn = bool(counts.nunique() > 1 and counts.median() >= MANY_DRAWS)
    return is_drawn or (labels.dtype.kind != "f" and labels_conflict(source.keys, labels))


def in_one_group(identities: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return a mask that leaves each item in just one of the groups that have a copy of it."""
    order = numpy_generator("copies").permutation(len(groups))
    home = pd.Series(groups[order]).groupby(identities[order]).first()
    return np.asarray(home[identities].to_numpy() == groups)


def thinned(identities: np.ndarray) -> np.ndarray:
    """Return a mask that undoes the repetition which most items share.

    If the typical item is there six times, one copy in six is kept. Items that are repeated more
    than the others stay so, as that may be meant.
    """
    copies = pd.Series(identities).groupby(identities, sort=False)
    return np.asarray(copies.cumcount() % int(copies.size().median()) == 0)
