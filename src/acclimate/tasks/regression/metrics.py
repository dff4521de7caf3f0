"""How numeric predictions are scored."""

from typing import Literal

import numpy as np
from scipy.special import stdtrit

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


def margin(values: np.ndarray, total: float = np.inf) -> float:
    """Of a 95% interval for the mean of `total` items. Half an item is always in doubt."""
    if (count := len(values)) < 2:
        return float(np.abs(values).sum())
    error = values.std(ddof=1) * np.sqrt(max(1 / count - 1 / total, 0))
    return float(max(stdtrit(count - 1, 0.975) * error, np.abs(values).mean() / total / 2))


def error_interval(sizes: np.ndarray) -> tuple[float, float]:
    """For the mean of absolute errors. It is taken on the log scale, as they are skewed."""
    mean = float(sizes.mean())
    factor = float(np.exp(margin(sizes) / (mean or 1)))
    return mean / factor, mean * factor


def skill(metric: Metric, predicted: np.ndarray, truth: np.ndarray, known: np.ndarray) -> float:
    """1 if perfect, and 0 at the error that the best constant has on the labels `known`."""
    constant = np.median(known) if metric == "mae" else np.mean(known)
    ratio = losses(metric, predicted - truth).mean() / losses(metric, known - constant).mean()
    return float(1 - (ratio if metric == "mae" else np.sqrt(ratio)))
