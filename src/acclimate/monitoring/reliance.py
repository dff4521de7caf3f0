"""Whether the columns that moved are ones that matter."""

import numpy as np
import pandas as pd

from acclimate.data.pool import Pool
from acclimate.geometry.changes import HAIR, Change
from acclimate.geometry.scaling import sample
from acclimate.models.model import Model
from acclimate.monitoring.drift import LEAST_DISTANCE, Seen

MOST_PREDICTIONS, FEWEST_ROWS, MOST_ROWS = 10_000, 10, 200
FEW_VALUES = 10


def reliance(model: Model, rows: np.ndarray) -> dict[str, float]:
    """Each column's share in how far the predictions move when that column is shuffled."""
    groups = model.layout.groups
    rows = sample(rows, min(MOST_ROWS, MOST_PREDICTIONS // len(groups)))
    versions = np.repeat(rows[None], 1 + len(groups), 0)
    for version, span in zip(versions[1:], groups.values(), strict=True):
        version[:, span] = np.roll(rows[:, span], 1, 0)
    flat = np.concatenate(versions)
    keys = pd.util.hash_pandas_object(pd.DataFrame(flat, copy=False), index=False).to_numpy()
    predictions = model.on_pool(Pool.of(flat, keys), "Weighing the columns")
    usual, *shuffled = np.split(predictions, len(versions))
    moves = np.array([np.abs(one - usual).mean() for one in shuffled], float)
    return dict(zip(groups, (moves / max(moves.sum(), 1e-12)).tolist(), strict=True))


def weighted_shift(model: Model, rows: np.ndarray, moved: list[Change]) -> float | None:
    """The columns' distances, averaged by the model's reliance on them. None if that is unknown."""
    groups = model.layout.groups
    if model.encoder.own or not (len(rows) and 0 < len(groups) <= MOST_PREDICTIONS // FEWEST_ROWS):
        return None
    shares = reliance(model, rows) if moved else {}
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
