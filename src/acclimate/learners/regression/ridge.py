"""Ridge regression that does not depend on the features' units, and picks the label's scale."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from acclimate.heads.linear import BoundedLinear
from acclimate.learners.base import CrossFit, Learner
from acclimate.learners.feature_set import FeatureSet
from acclimate.learners.linear import Standardised, enough_for_linear
from acclimate.tasks.regression.task import Regression, as_regression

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
