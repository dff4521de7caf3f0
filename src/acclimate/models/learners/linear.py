"""Logistic and ridge regression that do not depend on the features' units."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import linalg
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from acclimate.data.items import row_keys
from acclimate.data.splitters import FOLDS, ByRow
from acclimate.models.feature_space import INDICATOR_SPREAD, Scaler, divisors
from acclimate.models.heads import BoundedLinear, Gated, Head, Linear, gate_inputs
from acclimate.models.learners.base import CrossFit, FeatureSet, Folds, calibrated, cross_entropy
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.regression import Regression, as_regression

STRENGTHS = (100, 10, 1, 0.1)
"""The penalties that logistic regression tries, as scikit-learn's 1 / C."""
PENALTIES = tuple(np.logspace(-3, 4, 11))
"""The penalties that ridge regression tries."""
MOST_CELLS = 10_000_000
"""A linear model gains little from more rows than fill this many cells."""
TOLERANCE = 1e-3
TAIL = 0.002
"""Values are clipped one standard deviation beyond the quantiles TAIL and 1 - TAIL."""
NEVER = -30.0
"""The logit of a class with no examples."""
GATE_ITEMS = 6000
IMITATION_STRENGTH = 10


@dataclass(frozen=True)
class Standardised:
    """The source standardised so that one penalty suits all features, and how to undo that."""

    low: np.ndarray
    high: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, data: FeatureSet, bounded: bool = True) -> Self:
        tail = TAIL * bounded
        low, high = np.quantile(data.source, [tail, 1 - tail], axis=0)
        rare = low == high  # Nearly constant, so its few other values must not be clipped.
        low[rare], high[rare] = data.source[:, rare].min(0), data.source[:, rare].max(0)
        spread = data.source.clip(low, high).std(0, dtype=np.float64)
        low, high = low - spread, high + spread
        rows = data.source.clip(low, high).astype(np.float32)
        centre = rows.mean(0, dtype=np.float64).astype(np.float32)
        if data.columns is None and bounded:
            # An encoder's features share a unit, so one that hardly varies must not be magnified.
            spread = spread.clip(0.05 * np.median(spread))
        # Standardising a rare category would exempt it from the penalty.
        spread = np.where(data.measured, spread, INDICATOR_SPREAD)
        spread = divisors(spread, centre).astype(np.float32)
        return cls(low, high, centre, spread, (rows - centre) / spread)

    def apply(self, features: np.ndarray) -> np.ndarray:
        return (features.clip(self.low, self.high) - self.centre) / self.spread

    def head(self, weight: np.ndarray, bias: np.ndarray) -> BoundedLinear:
        return BoundedLinear(weight / self.spread, bias, self.low, self.high, self.centre)


def enough_for_linear(data: FeatureSet) -> FeatureSet:
    return data.sampled(MOST_CELLS // int(np.clip(data.source.shape[1], 200, 500)))


# Logistic regression.


def linear_path(
    data: FeatureSet, strengths: Sequence[float], bounded: bool = True
) -> list[BoundedLinear]:
    """Return a logistic head for each of `strengths`, which are scikit-learn's 1 / C.

    Each fit starts from the one before. A class without examples gets a very low logit.
    """
    scaled, present = Standardised.of(data, bounded), np.unique(data.labels)
    solver, heads = LogisticRegression(tol=TOLERANCE, warm_start=True), []
    for strength in strengths:
        weight, bias = np.zeros((data.classes, len(scaled.centre))), np.full(data.classes, NEVER)
        bias[present] = 0
        if len(present) > 1:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                # With few items in each class, scikit-learn suspects that they are quantities.
                warnings.filterwarnings("ignore", "The number of unique classes")
                solver.set_params(C=1 / strength).fit(scaled.rows, data.labels, data.weights)
            # With two classes scikit-learn keeps the second one's logit only.
            scored = present[-len(solver.coef_) :]
            weight[scored], bias[scored] = solver.coef_, solver.intercept_
        heads.append(scaled.head(weight, bias))
    return heads


def labelled_features(features: np.ndarray, labels: np.ndarray, classes: int) -> FeatureSet:
    """Return a set without a target, whose classes are numbered."""
    task = Classification(tuple(map(str, range(classes))))
    copies = row_keys(pd.DataFrame(features, copy=False))
    return FeatureSet(features, labels, np.zeros_like(labels), features[:0], task, copies=copies)


def cross_validated(
    features: np.ndarray, labels: np.ndarray, classes: int, folds: int = FOLDS
) -> np.ndarray:
    """Return (N, classes) probabilities, each from a logistic head that did not see that row."""
    data = replace(labelled_features(features, labels, classes), splitter=ByRow(folds))
    found = np.empty((len(labels), classes), np.float32)
    for held in data.folds(whole=True):
        found[held] = linear_path(data.without(held), [1])[0].probabilities(features[held])
    return found


def imitating(chances: np.ndarray, features: np.ndarray, start: Head) -> Linear:
    """Fit a plain linear head to (N, classes) `chances`, which scikit-learn cannot take as labels.

    The penalty holds it near the linear head `start`, which keeps a class that the items lack.
    """
    assert isinstance(start, Linear)
    centre, spread = features.mean(0), features.std(0)
    spread = spread.clip(0.05 * np.median(spread) + 1e-6)
    rows = np.column_stack([(features - centre) / spread, np.ones(len(features), np.float32)])
    before = start.all_scores(features)

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        change = flat.reshape(rows.shape[1], -1).astype(np.float32)
        logarithms = log_softmax(before + rows @ change, 1)
        value = IMITATION_STRENGTH / 2 * flat @ flat - np.sum(chances * logarithms)
        return value, (rows.T @ (np.exp(logarithms) - chances)).ravel() + IMITATION_STRENGTH * flat

    blank = np.zeros(rows.shape[1] * chances.shape[1])
    found = minimize(loss, blank, jac=True, method="L-BFGS-B", options={"maxiter": 100}).x
    change = found.reshape(rows.shape[1], -1)
    weight = change[:-1].T / spread
    return Linear(start.weight + weight, start.bias + change[-1] - weight @ centre)


def fit_gate(groups: Sequence[np.ndarray]) -> tuple[Gated, float]:
    """Fit a classifier that predicts an item's group in the target from its features.

    Returns a head that still lacks each group's part, and its accuracy on held-out items.
    """
    groups = [rows[: GATE_ITEMS // len(groups)] for rows in groups]
    rows = np.concatenate(groups)
    labels, scaler = np.repeat(np.arange(len(groups)), list(map(len, groups))), Scaler.of(rows)
    inputs = gate_inputs(rows, scaler.centre, scaler.scale)
    (gate,) = linear_path(labelled_features(inputs, labels, len(groups)), [1])
    accuracy = np.mean(cross_validated(inputs, labels, len(groups)).argmax(1) == labels)
    return Gated(scaler.centre, scaler.scale, parts=(gate,)), float(accuracy)


# Ridge regression.


def ridge_weights(
    rows: np.ndarray, targets: np.ndarray, penalties: Sequence[float]
) -> list[np.ndarray]:
    """Return (features, targets) weights for each penalty.

    One Gram matrix, the smaller of the two, serves them all, where scikit-learn would make each.
    """
    rows = rows.astype(np.float64)
    is_wide = len(rows) < rows.shape[1]
    gram, right = (rows @ rows.T, targets) if is_wide else (rows.T @ rows, rows.T @ targets)
    identity = np.eye(len(gram))
    solved = [linalg.cho_solve(linalg.cho_factor(gram + p * identity), right) for p in penalties]
    return [rows.T @ dual for dual in solved] if is_wide else solved


def _ridge_path(
    data: FeatureSet, tasks: Sequence[Regression], penalties: Sequence[float]
) -> list[BoundedLinear]:
    """Return a head for each penalty and, within that, for each task's transform of the label."""
    scaled = Standardised.of(data)
    targets = np.column_stack([task.targets(data.labels) for task in tasks])
    means, rows, centre = np.average(targets, 0, data.weights), scaled.rows, np.zeros(())
    targets = targets - means
    if data.weights is not None:
        root, centre = np.sqrt(data.weights)[:, None], np.average(rows, 0, data.weights)
        rows, targets = (rows - centre) * root, targets * root
    return [
        scaled.head(weight[None], mean[None] - np.sum(weight * centre))
        for weights in ridge_weights(rows, targets, penalties)
        for weight, mean in zip(weights.T, means, strict=True)
    ]


# Choosing the penalty on the folds.


def _trials(
    sets: Sequence[FeatureSet], folds: Folds, paths: list[list[BoundedLinear]]
) -> list[CrossFit]:
    """Return a fit for each penalty. The first fold's head is a placeholder for the final one."""
    pairs = zip(sets, zip(*paths, strict=True), strict=True)
    return [CrossFit.of("a linear model", data, heads[0], folds, heads) for data, heads in pairs]


def _fit_logistic(data: FeatureSet, folds: Folds) -> CrossFit:
    """Fit with the strongest penalty within one standard error of the best.

    A strongly penalised model transfers better to the target.
    """
    paths = [linear_path(enough_for_linear(data.without(held)), STRENGTHS) for held in folds]
    trials = _trials([data] * len(STRENGTHS), folds, paths)
    labels = trials[0].held_out_labels
    logarithms = (np.log(calibrated(trial).held_out.clip(1e-6)) for trial in trials)
    losses = np.array([cross_entropy(one, labels) for one in logarithms])
    excess = losses - losses[losses.mean(1).argmin()]
    place = int(np.argmax(excess.mean(1) <= excess.std(1) / np.sqrt(len(labels))))
    (head,) = linear_path(enough_for_linear(data), [STRENGTHS[place]])
    return calibrated(replace(trials[place], head=head))


def _fit_ridge(data: FeatureSet, folds: Folds) -> CrossFit:
    """Fit with the best penalty and label transform. The fit's task has that transform."""
    tasks = as_regression(data.task).with_each_transform(data.labels)
    paths = [_ridge_path(enough_for_linear(data.without(held)), tasks, PENALTIES) for held in folds]
    trials = _trials([replace(data, task=task) for task in tasks] * len(PENALTIES), folds, paths)
    best = int(np.argmax([one.data.score(one.held_out, one.held_out_labels) for one in trials]))
    penalty, task = PENALTIES[best // len(tasks)], tasks[best % len(tasks)]
    return replace(trials[best], head=_ridge_path(enough_for_linear(data), [task], [penalty])[0])


def fit_linear(data: FeatureSet, folds: Folds) -> CrossFit:
    return _fit_logistic(data, folds) if data.task.classes else _fit_ridge(data, folds)
