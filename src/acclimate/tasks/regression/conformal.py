"""How far intervals reach either side of a prediction, from errors that no fitting has seen."""

import numpy as np
from scipy.special import stdtrit


def conformal_reach(errors: np.ndarray, level: float, weights: np.ndarray | None = None) -> float:
    """The split-conformal quantile of the absolute `errors`.

    With `weights` it is that of Tibshirani et al. (2019), for a new item of average weight. With
    too few errors to show the level, it is taken from Student's distribution if that is wider.
    """
    sizes = np.abs(errors)
    order = np.argsort(sizes)
    weights = np.ones(len(sizes)) if weights is None else weights / weights.mean()
    place = int(np.searchsorted(np.cumsum(weights[order]), level * (len(sizes) + 1) - 1e-9))
    if place < len(sizes):
        return float(sizes[order[place]])
    if_normal = stdtrit(len(sizes), (1 + level) / 2) * np.sqrt(np.square(sizes).mean())
    return float(max(sizes.max(), if_normal))


def fewest_to_calibrate(level: float) -> int:
    return int(np.ceil(level / (1 - level) - 1e-9))
