"""Whether the columns that moved are ones that matter."""

import numpy as np
import pandas as pd

from acclimate.data.items import Items
from acclimate.geometry.changes import HAIR, Change
from acclimate.models.model import Model
from acclimate.monitoring.drift import LEAST_DISTANCE, Seen
from acclimate.predicting.reliance import can_weigh, reliance

FEW_VALUES = 10


def weighted_shift(
    model: Model, rows: np.ndarray, items: Items, moved: list[Change]
) -> float | None:
    """The columns' distances, averaged by the model's reliance on them. None if that is unknown."""
    if not can_weigh(model, rows, items):
        return None
    shares = reliance(model, rows, items) if moved else {}
    return sum((shares.get(one.name, 1) * one.distance for one in moved), 0.0)


def _has_new_codes(before: pd.Series, after: pd.Series) -> bool:
    """Whether a column of a few numbers now mostly holds others."""
    if not pd.api.types.is_float_dtype(before) or not 1 < before.nunique() <= FEW_VALUES:
        return False
    gaps = np.abs(after.dropna().to_numpy()[:, None] - before.dropna().unique())
    return bool(np.sum(gaps.min(1) > HAIR * before.std()) >= len(after) / 2)


def broken_columns(known: Seen, batch: Seen, moved: list[Change]) -> list[str]:
    """Sentences on changes that point to a fault upstream, however little the column matters."""
    found = []
    for name in (one.name for one in moved):
        before, after = known.columns[name], batch.columns[name]
        if (gaps := after.isna().mean()) - (usual := before.isna().mean()) >= 2 * LEAST_DISTANCE:
            found.append(
                f"{name!r} is missing in {gaps:.0%} of the rows, against {usual:.0%} before."
            )
        elif _has_new_codes(before, after):
            found.append(f"{name!r} had a few fixed values, and now mostly has others.")
    return found[:3]
