"""A sample of any input's columns as they came, to describe it and to compare others with."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from acclimate.data.items import Items
from acclimate.modalities.registry import modality_of
from acclimate.models.formats import InputFormat

MOST_CELLS, MOST_ROWS, FEWEST_ROWS = 2_000_000, 2000, 200


def _joined(parts: list[pd.Series]) -> pd.Series:
    if isinstance(parts[0].dtype, pd.CategoricalDtype):
        named = [part.cat.set_categories(part.cat.categories.astype(object)) for part in parts]
        return pd.Series(union_categoricals(named))
    return pd.concat(parts, ignore_index=True)


def sampled_positions(count: int, layout: InputFormat, most: int = MOST_ROWS) -> np.ndarray:
    most = min(most, max(MOST_CELLS // max(1, len(layout.groups)), FEWEST_ROWS))
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def sampled_columns(
    inputs: Sequence[Items], layout: InputFormat, most: int = MOST_ROWS
) -> dict[str, pd.Series]:
    """Of the items of all `inputs` together. It is empty for data that has no named parts."""
    sizes = [len(items) for items in inputs]
    chosen, parts = sampled_positions(sum(sizes), layout, most), []
    for items, start in zip(inputs, np.cumsum([0, *sizes]), strict=False):
        if len(own := chosen[(chosen >= start) & (chosen < start + len(items))] - start):
            parts.append(modality_of(layout.kind).raw_columns(items, layout, own))
    if len(parts) <= 1:
        return parts[0] if parts else {}
    return {name: _joined([part[name] for part in parts]) for name in parts[0]}
