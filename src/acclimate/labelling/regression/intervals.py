"""Intervals for mean errors.

An error has no bound, so no sample limits its mean from above without an assumption. Ours is that
no error exceeds the largest that has been seen, on the source or among the labels.
"""

import numpy as np

from acclimate.labelling.confidence import mean_difference, mean_interval, stream_interval
from acclimate.labelling.intervals import Interval
from acclimate.runs.summary import Estimate
from acclimate.runtime.wording import amount
from acclimate.saved.features import Stored
from acclimate.selection.regression.estimate import absolute_errors
from acclimate.tasks.base import Task
from acclimate.tasks.regression.metrics import margin
from acclimate.tasks.regression.task import as_regression


def largest_error(task: Task, stored: Stored | None, *sizes: np.ndarray) -> float:
    """Return the largest of `sizes` and of the errors on held-out source items, if still stored."""
    held_out = [absolute_errors(as_regression(task), stored.held_out)] if stored else []
    return float(np.concatenate([*held_out, *sizes]).max(initial=0))


def _in_units(found: Interval, unit: float) -> Estimate:
    return Estimate(error=found.estimate * unit, interval=(found.low * unit, found.high * unit))


def bounded_error(
    weights: np.ndarray, drawn: np.ndarray, sizes: np.ndarray, largest: float
) -> Estimate:
    """Return the mean of all errors from the `sizes` of those drawn, if none exceeds `largest`."""
    found = mean_interval(weights, drawn, sizes / (largest or 1), np.zeros(len(weights)))
    return _in_units(found, largest)


def bounded_fall(
    weights: np.ndarray, drawn: np.ndarray, falls: np.ndarray, gaps: np.ndarray
) -> Interval:
    """Return the mean fall in absolute error, from the `falls` of the items drawn.

    An item's error cannot fall by more than the gap between its two predictions, however wild its
    label is. All the `gaps` are known, so this needs no assumption.
    """
    if not (widest := float(gaps.max())):
        return Interval(0, 0, 0)
    found = mean_difference(weights, gaps > 0, drawn, (falls / widest).clip(-1, 1))
    return Interval(found.estimate * widest, found.low * widest, found.high * widest)


def error_estimate(sizes: np.ndarray, largest: float) -> Estimate:
    """As `bounded_error`, for independent items from a population of unknown size."""
    return _in_units(stream_interval(sizes / (largest or 1)), largest)


def fall(
    before: np.ndarray, after: np.ndarray, total: float = np.inf, widening: float = 1
) -> Interval:
    """Return the fall in the same items' mean loss, with an approximate interval."""
    gain, reach = float(np.mean(before - after)), widening * margin(before - after, total)
    return Interval(gain, gain - reach, gain + reach)


def described(gain: Interval) -> str:
    """Completes "its mean absolute error is ..."."""
    sign, word = (1, "lower") if gain.estimate >= 0 else (-1, "higher")
    low, high = sorted(sign * end for end in gain.range)
    return f"{amount(abs(gain.estimate))} {word} (95% interval {amount(low)} to {amount(high)})"
