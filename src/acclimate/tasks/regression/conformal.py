"""How far intervals reach either side of a prediction, from errors that no fitting has seen."""

import numpy as np


def conformal_reach(errors: np.ndarray, level: float, weights: np.ndarray | None = None) -> float:
    """The split-conformal quantile of the absolute `errors`.

    With `weights` it is that of Tibshirani et al. (2019), for a new item of average weight. Too
    few errors for the level give the largest, which covers N / (N + 1).
    """
    sizes = np.abs(errors)
    order = np.argsort(sizes)
    weights = np.ones(len(sizes)) if weights is None else weights / weights.mean()
    place = int(np.searchsorted(np.cumsum(weights[order]), level * (len(sizes) + 1) - 1e-9))
    return float(sizes[order[min(place, len(sizes) - 1)]])


def fewest_to_calibrate(level: float) -> int:
    return int(np.ceil(level / (1 - level) - 1e-9))
