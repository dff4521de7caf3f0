"""Regularised logistic regression that does not depend on the features' units."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import linalg
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from acclimate.data.items import row_keys
from acclimate.data.splitters import FOLDS, ByRow
from acclimate.models.feature_space import Scaler, class_means, sample
from acclimate.models.heads import BoundedLinear, Gated, Linear, LogScale, gate_inputs, on_log_scale
from acclimate.models.learners.base import CrossFit, FeatureSet, Learner, calibrated, losses
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.regression import Regression, as_regression

# Regularised logistic regression that does not depend on the features' units.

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


# A linear learner on the logarithms of the quantities.
#
# A site's own gain or unit multiplies them. On this scale that is a small offset, where on theirs
# it would grow with every value.


@dataclass(frozen=True)
class OnLogScale(Learner):
    linear: Learner

    def suits(self, data: FeatureSet) -> bool:
        """An encoder's features are no quantities."""
        return data.columns is not None and bool(data.measured.any())

    def fit(self, data: FeatureSet, folds: Sequence[np.ndarray]) -> CrossFit:
        typical = np.ma.median(np.ma.masked_equal(np.abs(sample(data.source)), 0), 0).filled(0)
        units = (typical / 2 * data.measured).astype(np.float32)
        fit = self.linear.fit(replace(data, source=on_log_scale(data.source, units)), folds)
        head, *fold_heads = (LogScale(units, parts=(one,)) for one in (fit.head, *fit.fold_heads))
        return replace(
            fit,
            description=f"{fit.description} on a log scale",
            data=replace(data, task=fit.data.task),
            head=head,
            fold_heads=fold_heads,
        )


# A classifier from the words for each class, where the encoder reads words too.

STARTING_SPREAD = 2
"""Of the logits. Calibration rescales them."""
LEAST_SHARE_OF_GAIN = 0.9
"""Of the linear model's gain over guessing. Weaker names are wrong about whole classes."""


def _zero_shot(data: FeatureSet) -> Linear:
    """Some words lie closer to every item than others do, so each score is centred on the source.

    That is all that it takes from there, besides the class priors.
    """
    assert data.class_vectors is not None
    directions = data.class_vectors - data.class_vectors.mean(0)
    centre = class_means(data.source, data.labels).mean(0)
    spread = np.std((data.source[:1000] - centre) @ directions.T) + 1e-12
    weight = directions * STARTING_SPREAD / spread
    return Linear(weight, np.log(data.source_priors.clip(1e-9)) - weight @ centre)


class ClassNames(Learner):
    def suits(self, data: FeatureSet) -> bool:
        return data.class_vectors is not None

    def fit(self, data: FeatureSet, folds: Sequence[np.ndarray]) -> CrossFit:
        fold_heads = [_zero_shot(data.without(held)) for held in folds]
        return calibrated(CrossFit.of("the class names", data, _zero_shot(data), folds, fold_heads))


def balanced_accuracy(fit: CrossFit) -> float:
    """Without the class priors, which would get a lopsided source mostly right by themselves."""
    labels = fit.held_out_labels
    right = (fit.held_out / fit.data.source_priors.clip(1e-9)).argmax(1) == labels
    return float(np.mean([right[labels == label].mean() for label in np.unique(labels)]))


def earn_their_place(names: CrossFit, linear: CrossFit) -> bool:
    """They must beat guessing beyond doubt, and know the source nearly as well as its labels do."""
    counts = np.unique(names.held_out_labels, return_counts=True)[1]
    chance = 1 / names.data.classes
    noise = np.sqrt(chance * (1 - chance) * np.sum(1 / counts)) / len(counts)
    own, rival = (balanced_accuracy(fit) - chance for fit in (names, linear))
    return bool(own >= max(2 * noise, LEAST_SHARE_OF_GAIN * rival))


# Telling the target's groups apart by their features.

MOST_ITEMS = 6000


def fit_gate(groups: Sequence[np.ndarray]) -> tuple[Gated, float]:
    """A head that still lacks each group's part, and how often it places a held-out item."""
    groups = [rows[: MOST_ITEMS // len(groups)] for rows in groups]
    rows = np.concatenate(groups)
    labels, scaler = np.repeat(np.arange(len(groups)), list(map(len, groups))), Scaler.of(rows)
    inputs = gate_inputs(rows, scaler.centre, scaler.scale)
    (gate,) = linear_path(labelled_features(inputs, labels, len(groups)), (1,))
    placed = np.mean(cross_validated(inputs, labels, len(groups)).argmax(1) == labels)
    return Gated(scaler.centre, scaler.scale, parts=(gate,)), float(placed)


# Ridge regression that does not depend on the features' units, and picks the label's scale.

PENALTIES = tuple(np.logspace(-3, 4, 11))


def ridge_weights(
    rows: np.ndarray, targets: np.ndarray, penalties: Sequence[float]
) -> list[np.ndarray]:
    """(D, targets) for each penalty. One Gram matrix, the smaller of the two, serves them all."""
    rows = rows.astype(np.float64)
    is_wide = len(rows) < rows.shape[1]
    gram, right = (rows @ rows.T, targets) if is_wide else (rows.T @ rows, rows.T @ targets)
    identity = np.eye(len(gram))
    solved = [linalg.cho_solve(linalg.cho_factor(gram + p * identity), right) for p in penalties]
    return [rows.T @ dual for dual in solved] if is_wide else solved


def _heads(
    data: FeatureSet, tasks: Sequence[Regression], penalties: Sequence[float]
) -> list[list[BoundedLinear]]:
    """By penalty, then by task."""
    data = enough_for_linear(data)
    scaled = Standardised.of(data)
    targets = np.column_stack([task.targets(data.labels) for task in tasks])
    means, rows, centre = np.average(targets, 0, data.weights), scaled.rows, np.zeros(())
    targets = targets - means
    if data.weights is not None:
        root, centre = np.sqrt(data.weights)[:, None], np.average(rows, 0, data.weights)
        rows, targets = (rows - centre) * root, targets * root
    return [
        [
            scaled.head(own[None], mean[None] - np.sum(own * centre))
            for own, mean in zip(weights.T, means, strict=True)
        ]
        for weights in ridge_weights(rows, targets, penalties)
    ]


@dataclass(frozen=True)
class Ridge(Learner):
    """The penalty and the label's transform are those that score best in the label's own units.

    The fit's `data.task` has that transform.
    """

    def fit(self, data: FeatureSet, folds: Sequence[np.ndarray]) -> CrossFit:
        tasks = as_regression(data.task).with_each_transform(data.labels)
        paths = [_heads(data.without(held), tasks, PENALTIES) for held in folds]
        trials = []
        for place, penalty in enumerate(PENALTIES):
            for number, task in enumerate(tasks):
                heads = [path[place][number] for path in paths]
                own = replace(data, task=task)
                fit = CrossFit.of("a linear model", own, heads[0], folds, heads)
                trials.append((own.score(fit.held_out, fit.held_out_labels), penalty, task, fit))
        _, penalty, task, best = max(trials, key=lambda trial: trial[0])
        return replace(best, head=_heads(data, [task], [penalty])[0][0])
