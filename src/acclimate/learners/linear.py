"""Regularised logistic regression that does not depend on the features' units."""

import warnings

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from acclimate.heads.parts import BoundedLinear
from acclimate.learners.feature_set import FeatureSet

ITERATIONS, TOLERANCE = 100, 1e-3
TAIL = 0.002
MARGIN = 1
"""How many deviations beyond the bulk of the source a value still counts in full."""
NEVER = -30.0
"""The logit of a class with no examples."""


def linear_path(
    problem: FeatureSet, strengths: tuple[float, ...], bounded: bool = True
) -> list[BoundedLinear]:
    """One head for each of `strengths` (scikit-learn's 1 / C), each started from the last."""
    tail = TAIL * bounded
    low, high = np.quantile(problem.source, [tail, 1 - tail], axis=0)
    rare = low == high  # Nearly constant: its few other values are all that it has to say.
    low[rare], high[rare] = problem.source[:, rare].min(0), problem.source[:, rare].max(0)
    spread = problem.source.clip(low, high).std(0, dtype=np.float64)
    low, high = low - MARGIN * spread, high + MARGIN * spread
    rows = problem.source.clip(low, high).astype(np.float32)
    centre = rows.mean(0, dtype=np.float64).astype(np.float32)
    if problem.columns is None and bounded:
        # An encoder's features share a unit, so one that hardly varies must not be magnified.
        spread = spread.clip(0.05 * np.median(spread))
    # Standardising a rare category would exempt it from the penalty.
    spread = np.where(problem.measured, spread, 0.5)
    spread = np.where(spread > 1e-7 * np.abs(centre), spread, np.inf).astype(np.float32)
    rows = (rows - centre) / spread

    solver = LogisticRegression(max_iter=ITERATIONS, tol=TOLERANCE, warm_start=True)
    present, heads = np.unique(problem.labels), []
    for strength in strengths:
        weight = np.zeros((problem.classes, len(centre)))
        bias = np.full(problem.classes, NEVER)
        bias[present] = 0
        if len(present) > 1:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                solver.set_params(C=1 / strength).fit(rows, problem.labels)
            # With two classes scikit-learn keeps the second one's logit only.
            scored = present[-len(solver.coef_) :]
            weight[scored], bias[scored] = solver.coef_ / spread, solver.intercept_
        head = BoundedLinear(len(centre), problem.classes)
        values = {"low": low, "high": high, "centre": centre, "weight": weight, "bias": bias}
        head.load_state_dict({name: torch.from_numpy(value) for name, value in values.items()})
        heads.append(head)
    return heads
