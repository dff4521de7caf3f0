"""Intervals for mean errors. Those have no bound, so these rest on the central limit theorem."""

import numpy as np
from scipy.special import stdtrit

from acclimate.labelling.intervals import LEVEL, Interval
from acclimate.runs.summary import Estimate
from acclimate.runtime.wording import amount


def _margin(values: np.ndarray, total: float, widening: float) -> float:
    """For a sample of `total` items. As for a share, half an item is always in doubt."""
    count = len(values)
    if count < 2:
        return float(np.abs(values).sum())
    error = values.std(ddof=1) * np.sqrt(max(1 / count - 1 / total, 0))
    least = np.abs(values).mean() / total / 2
    return float(max(widening * stdtrit(count - 1, 1 - LEVEL / 2) * error, least))


def error_estimate(sizes: np.ndarray, total: float = np.inf, widening: float = 1) -> Estimate:
    """Of absolute errors. It is taken on the log scale, as they are skewed."""
    mean = float(sizes.mean())
    factor = np.exp(_margin(sizes, total, widening) / (mean or 1))
    return Estimate(error=mean, interval=(mean / factor, mean * factor))


def fall(
    before: np.ndarray, after: np.ndarray, total: float = np.inf, widening: float = 1
) -> Interval:
    """In the mean of the same items' losses."""
    gain, margin = float(np.mean(before - after)), _margin(before - after, total, widening)
    return Interval(gain, gain - margin, gain + margin)


def described(gain: Interval) -> str:
    """Completes "its mean absolute error is ..."."""
    sign, word = (1, "lower") if gain.estimate >= 0 else (-1, "higher")
    low, high = sorted(sign * end for end in gain.range)
    return f"{amount(abs(gain.estimate))} {word} (95% interval {amount(low)} to {amount(high)})"
