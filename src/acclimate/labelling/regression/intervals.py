"""Intervals for mean errors. Those have no bound, so these rest on the central limit theorem."""

import numpy as np

from acclimate.labelling.intervals import Interval
from acclimate.runs.summary import Estimate
from acclimate.runtime.wording import amount
from acclimate.tasks.regression.metrics import error_interval, margin


def error_estimate(sizes: np.ndarray, total: float = np.inf, widening: float = 1) -> Estimate:
    return Estimate(error=float(sizes.mean()), interval=error_interval(sizes, total, widening))


def fall(
    before: np.ndarray, after: np.ndarray, total: float = np.inf, widening: float = 1
) -> Interval:
    """In the mean of the same items' losses."""
    gain, reach = float(np.mean(before - after)), widening * margin(before - after, total)
    return Interval(gain, gain - reach, gain + reach)


def described(gain: Interval) -> str:
    """Completes "its mean absolute error is ..."."""
    sign, word = (1, "lower") if gain.estimate >= 0 else (-1, "higher")
    low, high = sorted(sign * end for end in gain.range)
    return f"{amount(abs(gain.estimate))} {word} (95% interval {amount(low)} to {amount(high)})"
