"""Regularised logistic regression that does not depend on the features' units."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from acclimate.data.items import row_keys
from acclimate.data.splitters import FOLDS, ByRow
from acclimate.heads.linear import BoundedLinear
from acclimate.learners.base import CrossFit, Learner
from acclimate.learners.calibration import calibrated, losses
from acclimate.learners.feature_set import FeatureSet
from acclimate.tasks.classification.task import Classification

STRENGTHS = (100, 10, 1, 0.1)
MOST_CELLS = 10_000_000
"""A linear model gains little from more rows than fill this many cells."""
ITERATIONS, TOLERANCE = 100, 1e-3
TAIL = 0.002
MARGIN = 1
"""How many deviations beyond the bulk of the source a value still counts in full."""
NEVER = -30.0
"""The logit of a class with no examples."""


@dataclass(frozen=True)
class Standardised:
    """The source in units that one penalty suits, and the way from weights on it to a head."""

    low: np.ndarray
    high: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, data: FeatureSet, bounded: bool = True) -> Self:
        tail = TAIL * bounded
        low, high = np.quantile(data.source, [tail, 1 - tail], axis=0)
        rare = low == high  # Nearly constant: its few other values are all that it has to say.
        low[rare], high[rare] = data.source[:, rare].min(0), data.source[:, rare].max(0)
        spread = data.source.clip(low, high).std(0, dtype=np.float64)
        low, high = low - MARGIN * spread, high + MARGIN * spread
        rows = data.source.clip(low, high).astype(np.float32)
        centre = rows.mean(0, dtype=np.float64).astype(np.float32)
        if data.columns is None and bounded:
            # An encoder's features share a unit, so one that hardly varies must not be magnified.
            spread = spread.clip(0.05 * np.median(spread))
        # Standardising a rare category would exempt it from the penalty.
        spread = np.where(data.measured, spread, 0.5)
        spread = np.where(spread > 1e-7 * np.abs(centre), spread, np.inf).astype(np.float32)
        return cls(low, high, centre, spread, (rows - centre) / spread)

    def apply(self, features: np.ndarray) -> np.ndarray:
        return np.asarray((features.clip(self.low, self.high) - self.centre) / self.spread)

    def head(self, weight: np.ndarray, bias: np.ndarray) -> BoundedLinear:
        return BoundedLinear(weight / self.spread, bias, self.low, self.high, self.centre)


def linear_path(
    data: FeatureSet, strengths: tuple[float, ...], bounded: bool = True
) -> list[BoundedLinear]:
    """One head for each of `strengths` (scikit-learn's 1 / C), each started from the last."""
    scaled = Standardised.of(data, bounded)
    solver = LogisticRegression(max_iter=ITERATIONS, tol=TOLERANCE, warm_start=True)
    present, heads = np.unique(data.labels), []
    for strength in strengths:
        weight = np.zeros((data.classes, len(scaled.centre)))
        bias = np.full(data.classes, NEVER)
        bias[present] = 0
        if len(present) > 1:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                solver.set_params(C=1 / strength).fit(scaled.rows, data.labels, data.weights)
            # With two classes scikit-learn keeps the second one's logit only.
            scored = present[-len(solver.coef_) :]
            weight[scored], bias[scored] = solver.coef_, solver.intercept_
        heads.append(scaled.head(weight, bias))
    return heads


def enough_for_linear(data: FeatureSet) -> FeatureSet:
    return data.sampled(MOST_CELLS // int(np.clip(data.source.shape[1], 200, 500)))


class Logistic(Learner):
    """It takes the strongest penalty within one standard error of the best, which shifts better."""

    def fit(self, data: FeatureSet, folds: Sequence[np.ndarray]) -> CrossFit:
        paths = [linear_path(enough_for_linear(data.without(held)), STRENGTHS) for held in folds]
        trials = [
            CrossFit.of("a linear model", data, heads[0], folds, heads)
            for heads in zip(*paths, strict=True)
        ]
        labels = trials[0].held_out_labels
        each = np.array([losses(np.log(calibrated(t).held_out.clip(1e-6)), labels) for t in trials])
        excess = each - each[each.mean(1).argmin()]
        place = int(np.argmax(excess.mean(1) <= excess.std(1) / np.sqrt(len(labels))))
        (head,) = linear_path(enough_for_linear(data), STRENGTHS[place : place + 1])
        return calibrated(replace(trials[place], head=head))


def labelled_features(features: np.ndarray, labels: np.ndarray, classes: int) -> FeatureSet:
    task = Classification(tuple(map(str, range(classes))))
    copies = row_keys(pd.DataFrame(features, copy=False))
    return FeatureSet(features, labels, np.zeros_like(labels), features[:0], task, copies=copies)


def cross_validated(
    features: np.ndarray, labels: np.ndarray, classes: int, folds: int = FOLDS
) -> np.ndarray:
    """(N, classes) probabilities, each from a head that did not see that row."""
    data = replace(labelled_features(features, labels, classes), splitter=ByRow(folds))
    found = np.empty((len(labels), classes), np.float32)
    for held in data.folds(whole=True):
        (head,) = linear_path(data.without(held), (1,))
        found[held] = head.probabilities(features[held])
    return found
