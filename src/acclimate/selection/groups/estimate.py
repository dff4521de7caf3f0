"""A model's accuracy or error on new groups, from how it varied over the held-out ones.

It is a prediction interval of a line through the groups: how a model did on each, against how
it expected to do by its own predictions. It assumes that the target is one more such group.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from acclimate.runs.summary import Estimate
from acclimate.selection.outputs import HeldOut
from acclimate.selection.regression.estimate import absolute_errors
from acclimate.tasks.base import Task
from acclimate.tasks.classification.task import Classification
from acclimate.tasks.regression.task import as_regression

LEVEL = 0.9
SLOPE_DOUBT = 0.5
"""The slope is 1 for a calibrated model. A few groups may move it only by about this much."""
STEP = 0.1
"""In deviations of the label: a typical error, by which its size in the label's units is told."""


def item_scores(task: Task, held_out: HeldOut) -> np.ndarray:
    """1 or 0 for a right or wrong class, and for a number its absolute error."""
    if isinstance(task, Classification):
        return (task.decision.choose(held_out.probabilities) == held_out.labels).astype(float)
    return absolute_errors(as_regression(task), held_out)


def _expected(task: Task, predictions: np.ndarray) -> float:
    """Mean confidence. For a number, the logarithm of what a small error in score would cost."""
    if isinstance(task, Classification):
        return float(task.decision.confidence(predictions).mean())
    low, high = (as_regression(task).numbers(predictions + step) for step in (-STEP, STEP))
    return float(np.log(np.mean(high - low) + 1e-30))


def _measured(task: Task, held_out: HeldOut) -> tuple[float, float]:
    """Accuracy, or the logarithm of the error; and the variance that one item gives to that."""
    scores = item_scores(task, held_out)
    if task.classes:
        smoothed = (scores.sum() + 2) / (len(scores) + 4)
        return scores.mean(), smoothed * (1 - smoothed)
    mean = scores.mean() + 1e-30
    return np.log(mean), np.var(scores / mean)


def forecast(
    task: Task, groups: Sequence[HeldOut], predictions: np.ndarray | None, count: float = 1
) -> Estimate:
    """For a target of `count` groups with these `predictions`, or else for any one new group."""
    y, noises = np.transpose([_measured(task, one) for one in groups])
    sizes, number = np.array([len(one.labels) for one in groups]), len(groups)
    x, own, items = np.zeros(number), 0.0, np.inf
    if predictions is not None:
        x = np.array([_expected(task, one.probabilities) for one in groups])
        x, own, items = x - x.mean(), _expected(task, predictions) - x.mean(), len(predictions)

    # Groups that happen to agree are still no steadier than their own sampling noise.
    noise = float(np.mean(noises / sizes)) + 1e-12
    prior = max(np.var(y - x, ddof=1), noise) / SLOPE_DOUBT**2
    slope = np.clip((x @ y + prior) / (x @ x + prior), 0, 1.5)
    spread = max(np.var(y - slope * x, ddof=1), noise)
    among = max(spread - noise, noise)
    of_line = spread * (1 / number + own**2 / (x @ x + prior))
    variance = among / count + noises.mean() / items + of_line
    centre = y.mean() + slope * own
    if not task.classes:  # Several groups have the mean error, which lies above the median one.
        centre += among / 2 * (1 - 1 / count)
    three = centre + stdtrit(number - 1, (1 + LEVEL) / 2) * np.sqrt(variance) * np.arange(-1, 2)
    low, middle, high = (three.clip(0, 1) if task.classes else np.exp(three)).tolist()
    return Estimate(**{"accuracy" if task.classes else "error": middle}, interval=(low, high))
