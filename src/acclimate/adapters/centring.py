"""A logistic head on an encoder's features, with each domain about its own centre."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from acclimate.adapters.base import Adapter, Diagnosis, embedding_obstacle
from acclimate.adapters.ensemble.adapter import first_priors, space_of
from acclimate.data.domains import FROM_TARGET
from acclimate.geometry.space import Space, plane_height
from acclimate.heads.base import Head, on_sphere, softmax
from acclimate.heads.kernel import KernelHead
from acclimate.learners.feature_set import FeatureSet
from acclimate.learners.linear import ITERATIONS, NEVER, TOLERANCE

INVERSE_PENALTY = 10
"""scikit-learn's C, for rows of unit length."""


class CentredLogistic:
    """The target's mean is put where a source with the class shares `priors` would have its own."""

    def __init__(self, space: Space, priors: np.ndarray) -> None:
        self.space, self.height = space, plane_height(space.labelled)
        self.offset = (priors @ space.means).astype(np.float32)
        from_target = (space.sample_domain == FROM_TARGET)[:, None]
        self.labelled = on_sphere(space.labelled + self.offset * from_target, self.height)
        self.solver = LogisticRegression(
            C=INVERSE_PENALTY, max_iter=ITERATIONS, tol=TOLERANCE, warm_start=True
        )
        self.refit(space.target[:0], space.labels[:0])

    def _points(self, target: np.ndarray) -> np.ndarray:
        return np.asarray(on_sphere(target + self.offset, self.height))

    def refit(self, target: np.ndarray, labels: np.ndarray) -> None:
        """On the labelled items and these rows of the target, starting from the last fit."""
        solver, rows = self.solver, np.concatenate([self.labelled, self._points(target)])
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            solver.fit(rows, np.concatenate([self.space.labels, labels]))
        self.weight = np.zeros((len(self.space.means), rows.shape[1]), np.float32)
        self.bias = np.full(len(self.weight), NEVER, np.float32)
        self.bias[solver.classes_] = 0
        # With two classes scikit-learn keeps the second one's logit only.
        scored = solver.classes_[-len(solver.coef_) :]
        self.weight[scored], self.bias[scored] = solver.coef_, solver.intercept_

    def on_target(self) -> np.ndarray:
        return np.asarray(softmax(self._points(self.space.target) @ self.weight.T + self.bias))

    def head(self) -> KernelHead:
        space = self.space
        return KernelHead(
            rooted=space.rooted,
            centre=space.target_centre - np.linalg.lstsq(space.axes.T, self.offset)[0],
            projection=space.axes / self.height,
            landmarks=self.weight[:0],
            sharpness=1.0,
            weight=self.weight,
            bias=self.bias,
        )


class Centring(Adapter):
    """Another camera or sensor moves all of an encoder's features much the same way."""

    description = "centring each domain"

    def suits(self, data: FeatureSet) -> bool:
        return bool(data.views)

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        return embedding_obstacle(diagnosis)

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        return CentredLogistic(space_of(data), first_priors(data)).head()
