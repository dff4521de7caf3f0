"""What `evaluate` says of a model of a number."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from acclimate.tasks.regression.metrics import Metric, scores

BANDS = 5
POINTS = 500


def quartiles(values: ArrayLike) -> dict[str, float]:
    names = "lowest", "lower_quartile", "median", "upper_quartile", "highest"
    found = np.quantile(np.asarray(values), np.linspace(0, 1, len(names)))
    return dict(zip(names, found.tolist(), strict=True))


def _band(rows: pd.DataFrame) -> dict[str, float]:
    errors = rows["label"] - rows["truth"]
    return {
        "from": float(rows["label"].min()),
        "to": float(rows["label"].max()),
        "count": len(rows),
        "mae": float(errors.abs().mean()),
        "bias": float(errors.mean()),
        "coverage": float(rows["truth"].between(rows["low"], rows["high"]).mean()),
        "width": float((rows["high"] - rows["low"]).mean()),
    }


def evaluation(
    table: pd.DataFrame, truth: np.ndarray, metric: Metric, level: float
) -> dict[str, Any]:
    """`table` has label, low and high. `bands` part the items by the size of their prediction."""
    rows = table[["label", "low", "high"]].assign(truth=truth)
    found, whole = scores(rows["label"].to_numpy(), truth), _band(rows)
    band = np.ceil(BANDS * rows["label"].rank(pct=True))
    return {
        "task": "regression",
        "metric": metric,
        "score": found[metric],
        **found,
        "median_mae": float(np.abs(truth - np.median(truth)).mean()),
        "level": level,
        **{key: whole[key] for key in ("count", "bias", "coverage", "width")},
        "bands": [_band(part) for _, part in rows.groupby(band)],
        "sample": rows.sample(min(POINTS, len(rows)), random_state=0).to_dict("list"),
    }
