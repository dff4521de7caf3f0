"""How numeric predictions are scored."""

from typing import Literal

import numpy as np

from acclimate.errors import AcclimateError

Metric = Literal["mae", "rmse", "r2"]
TITLES: dict[Metric, str] = {
    "mae": "mean absolute error",
    "rmse": "root mean squared error",
    "r2": "R²",
}


def checked_metric(name: str) -> Metric:
    spelling = str(name).lower()
    if spelling not in TITLES:
        raise AcclimateError(
            f"The labels are numbers, so --metric takes {', '.join(TITLES)}, not {name!r}."
        )
    return spelling


def losses(metric: Metric, errors: np.ndarray) -> np.ndarray:
    """Each item's share of the metric. Less is better."""
    return np.abs(errors) if metric == "mae" else np.square(errors)


def scores(predicted: np.ndarray, truth: np.ndarray) -> dict[str, float | None]:
    """R² is None if the true values are all the same."""
    squares, variance = np.mean(np.square(predicted - truth)), np.var(truth)
    return {
        "mae": float(np.mean(np.abs(predicted - truth))),
        "rmse": float(np.sqrt(squares)),
        "r2": float(1 - squares / variance) if np.ptp(truth) else None,
    }


def skill(metric: Metric, predicted: np.ndarray, truth: np.ndarray, known: np.ndarray) -> float:
    """1 if perfect, and 0 at the error that the best constant has on the labels `known`."""
    constant = np.median(known) if metric == "mae" else np.mean(known)
    ratio = losses(metric, predicted - truth).mean() / losses(metric, known - constant).mean()
    return float(1 - (ratio if metric == "mae" else np.sqrt(ratio)))
