"""The target's error and the intervals' reach, from the source's held-out errors."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from acclimate.adapters.regression.weighting import importance_weights
from acclimate.learners.feature_set import FeatureSet
from acclimate.runs.summary import Estimate
from acclimate.selection.outputs import HeldOut
from acclimate.tasks.regression.conformal import conformal_reach
from acclimate.tasks.regression.metrics import error_interval
from acclimate.tasks.regression.task import Regression

WIDENING = 0.6
"""Errors grow by this share where a classifier always tells the domains apart. Weights alone would
do if labels followed features alike in both, which real shifts seldom respect."""
UNSEEN_BIAS = 0.7
"""In deviations of the label: how far a shift may move labels without the features showing it."""
LUCK = 0.8
"""A target may hold the easier items, and have this share of the source's error."""
QUANTILES, MOST_PREDICTIONS = 100, 1000


def absolute_errors(task: Regression, held_out: HeldOut) -> np.ndarray:
    return np.asarray(np.abs(task.numbers(held_out.probabilities[:, 0]) - held_out.labels))


@dataclass(frozen=True)
class Errors:
    """A model's errors on items with labels, and how they are expected to carry over."""

    task: Regression
    held_out: HeldOut
    weights: np.ndarray | None = None
    widening: float = 1
    bias: float = 0
    """The likely size of an error in score that all the target's items share."""

    @classmethod
    def under_shift(
        cls, task: Regression, held_out: HeldOut, data: FeatureSet, held: np.ndarray
    ) -> Self:
        """`held` are the features of the held-out items."""
        if not data.shift.significant:
            return cls(task, held_out)
        return cls(task, held_out, importance_weights(data, held), 1 + WIDENING * data.shift.size)

    @property
    def scores(self) -> np.ndarray:
        return self.task.errors(self.held_out.probabilities, self.held_out.labels)

    def reach(self) -> float:
        own = self.widening * conformal_reach(self.scores, self.task.level, self.weights)
        return float(np.hypot(own, ndtri((1 + self.task.level) / 2) * self.bias))

    def _in_units(
        self, predictions: np.ndarray, weights: np.ndarray | None, factor: float
    ) -> float:
        """The mean absolute error, if `predictions` erred `factor` times as the held-out ones."""
        order = np.argsort(errors := self.scores)
        shares = np.cumsum(np.ones(len(errors)) if weights is None else weights[order])
        typical = np.interp(
            (np.arange(QUANTILES) + 0.5) / QUANTILES, shares / shares[-1], errors[order]
        )
        some = predictions[:: max(1, len(predictions) // MOST_PREDICTIONS)]
        return float(
            np.abs(self.task.numbers(some + factor * typical) - self.task.numbers(some)).mean()
        )

    def estimate(self, predictions: np.ndarray) -> Estimate:
        sizes = absolute_errors(self.task, self.held_out)
        low, high = error_interval(sizes)
        if not sizes.any():
            return Estimate(error=0, interval=(0, 0))
        usual, typical = (
            self._in_units(self.held_out.probabilities, None, 1),
            np.abs(self.scores).mean(),
        )

        def growth(widening: float, bias: float) -> float:
            factor = float(np.hypot(widening, bias / typical))
            return self._in_units(predictions, self.weights, factor) / (usual or 1)

        error = sizes.mean() * growth(self.widening, self.bias)
        if self.widening == 1 and not self.bias:
            return Estimate(error=error, interval=(low * growth(1, 0), high * growth(1, 0)))
        worst = growth(self.widening, float(np.hypot(UNSEEN_BIAS, 2 * self.bias)))
        return Estimate(error=error, interval=(LUCK * low * growth(1, 0), high * worst))
