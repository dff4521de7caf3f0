"""Sample weights: how much each source item counts.

The source-only model is fitted with the weights themselves. Whatever only describes the source,
such as a held-out score or a mean, uses a sample that is drawn in proportion to them.
"""

from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.items import Items
from acclimate.data.numbers import read_numbers
from acclimate.data.strata import as_strata
from acclimate.errors import AcclimateError
from acclimate.runtime.seeding import numpy_generator


def checked_weights(cells: Any, where: str) -> np.ndarray:
    """Return the cells as numbers, or name the first that cannot be a weight."""
    cells = pd.Series(cells)
    weights = read_numbers(cells).values.astype(np.float64)
    if len(bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise AcclimateError(
            f"A weight must be a number that is zero or more, but data row {bad[0] + 1} of {where} "
            f"has {str(cells.iloc[bad[0]])[:40]!r} ({len(bad):,} such in all)."
        )
    if not weights.any():
        raise AcclimateError(f"Every weight in {where} is zero, so there is nothing to learn from.")
    return weights


def without_weightless(source: Items) -> Items:
    """An item whose weight is zero is left out, as if the user had removed its row."""
    if source.weights is None or source.weights.all():
        return source
    return source.select(np.flatnonzero(source.weights))


def weighted_sample(weights: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return sorted positions, in which each item appears in proportion to its weight.

    There are as many as the weights' effective sample size, so intervals that are taken from them
    are not too narrow. The draw is systematic, which keeps the class shares exact to one item.
    """
    strata = as_strata(labels)
    order = np.lexsort((numpy_generator("weighted sample").random(len(weights)), strata))
    count = round(weights.sum() ** 2 / np.square(weights).sum())
    steps = (np.arange(count) + 0.5) / count * weights.sum()
    drawn = order[np.searchsorted(np.cumsum(weights[order]), steps)]
    # A class whose weights are all tiny is still a class.
    rare = order[~np.isin(strata[order], strata[drawn])]
    return np.sort(np.concatenate([drawn, rare[np.unique(strata[rare], return_index=True)[1]]]))
