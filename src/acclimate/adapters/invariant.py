"""Ridge regression that avoids the directions in which the domains differ.

It is the objective of domain-invariant PLS (Nikzad-Langerodi et al. 2018), solved in one step:
each domain is centred, and w' |C_target - C_source| w joins the penalty.
"""

import numpy as np
from scipy import linalg

from acclimate.adapters.base import Adapter, Diagnosis
from acclimate.adapters.scaling import centring_obstacle
from acclimate.models.feature_space import SAMPLE_ITEMS
from acclimate.models.heads import Head, Linear
from acclimate.models.learners.base import FeatureSet
from acclimate.models.learners.linear import Standardised, enough_for_linear
from acclimate.models.tasks.regression import as_regression

COMPONENTS = 200
INVARIANCE, PENALTY = 0.03, 1e-4
"""The weights of the two penalties, relative to the mean squared error of the standardised
label."""


class InvariantRidge(Adapter):
    description = "ignoring the patterns in the features that differ between source and target"

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        return centring_obstacle(diagnosis)

    def _view_penalty(self, data: FeatureSet, axes: np.ndarray) -> np.ndarray | float:
        return 0

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        data = enough_for_linear(data)
        scaled, target = Standardised.of(data), data.target[:SAMPLE_ITEMS].astype(np.float64)
        centre = np.where(data.measured, target.mean(0), scaled.centre)
        source, target = scaled.rows.astype(np.float64), (target - centre) / scaled.spread
        both = np.concatenate([source[:SAMPLE_ITEMS], target])
        axes = linalg.svd(both, full_matrices=False)[2][:COMPONENTS].T
        source, target = source @ axes, target @ axes

        spread = source.T @ source / len(source)
        sizes, directions = linalg.eigh(target.T @ target / len(target) - spread)
        difference = (directions * np.abs(sizes)) @ directions.T
        labels = as_regression(data.task).targets(data.labels)
        covariance = source.T @ (labels - labels.mean()) / len(source)
        penalised = spread + INVARIANCE * difference + PENALTY * np.eye(len(spread))
        penalised += self._view_penalty(data, axes / scaled.spread[:, None])
        weights = linalg.solve(penalised, covariance, assume_a="pos")
        # The penalty is there to choose a direction, and must not flatten the slope along it.
        weights *= weights @ covariance / (weights @ spread @ weights + 1e-12)
        weights = axes @ weights / scaled.spread
        return Linear(weights[None], [labels.mean() - weights @ centre])


class ContrastiveRidge(InvariantRidge):
    """Also penalises the directions in which views change an item, as the contrastive map does."""

    description = "learning to ignore changes that do not affect the label (contrastive learning)"

    def suits(self, data: FeatureSet) -> bool:
        return bool(data.views)

    def _view_penalty(self, data: FeatureSet, axes: np.ndarray) -> np.ndarray | float:
        """Return the mean covariance of the view families that barely change the label."""
        rows = (data.source[:SAMPLE_ITEMS] - data.source[:SAMPLE_ITEMS].mean(0)) @ axes
        labels = as_regression(data.task).targets(data.labels)[:SAMPLE_ITEMS]
        direction = rows.T @ (labels - labels.mean())
        usual = np.mean(np.square(rows @ direction)) / np.square(rows).sum(1).mean()
        each = ((pairs.viewed - pairs.plain) @ axes for pairs in data.views.values())
        kept = [
            moves.T @ moves / len(moves)
            for moves in each
            if np.mean(np.square(moves @ direction)) < usual * np.square(moves).sum(1).mean()
        ]
        return np.mean(kept, 0) if kept else 0
