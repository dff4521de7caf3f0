"""Importance weights: the source-only model, corrected where the source resembles the target."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from acclimate.adapters.base import Adapter, Diagnosis
from acclimate.heads.base import Head
from acclimate.heads.blend import Blend
from acclimate.learners.feature_set import FeatureSet
from acclimate.learners.linear import Standardised
from acclimate.learners.regression.ridge import ridge_weights
from acclimate.tasks.regression.task import as_regression

MOST_OUTSIDE = 0.2
SAMPLE = 10_000
PENALTY = 100
LARGEST_RESIDUAL = 0.9
"""A quantile. Beyond it residuals are capped, so the correction is nearer a median than a mean."""
WEIGHING_SAMPLE = 3000
HEAVIEST, EVEN_SHARE = 10, 1 / 6
"""Weights are capped and mixed with even ones, or a few rows would decide everything."""


def importance_weights(data: FeatureSet, rows: np.ndarray) -> np.ndarray:
    """How much likelier each of `rows` is in the target than in the source. Their mean is 1."""
    sample = data.sampled(WEIGHING_SAMPLE)
    scaled, target = Standardised.of(sample), data.target[:WEIGHING_SAMPLE]

    def described(features: np.ndarray) -> np.ndarray:
        standard = scaled.apply(features)  # Absolute values expose a change in spread.
        return np.hstack([standard, np.abs(standard[:, data.measured])])

    in_target = np.repeat([False, True], [len(sample.source), len(target)])
    classifier = LogisticRegression(C=0.1, tol=1e-3, max_iter=200)
    classifier.fit(described(np.concatenate([sample.source, target])), in_target)
    logits = classifier.decision_function(described(rows)).astype(np.float64)
    odds = np.exp(logits - logits.max())
    capped = np.minimum(odds / odds.mean(), HEAVIEST)
    return np.asarray((1 - EVEN_SHARE) * capped / capped.mean() + EVEN_SHARE)


class ImportanceWeights(Adapter):
    description = "weighting the source items that resemble the target"

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        if diagnosis.outside > MOST_OUTSIDE:
            return "too much of the target is unlike any source item for weights to help"
        return None

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        data, task = data.sampled(SAMPLE), as_regression(data.task)
        scaled, weights = Standardised.of(data), importance_weights(data, data.source)
        residuals = task.targets(data.labels) - source_only.all_scores(data.source)[:, 0]
        if task.metric == "mae":
            largest = np.quantile(np.abs(residuals), LARGEST_RESIDUAL)
            residuals = residuals.clip(-largest, largest)
        rows = np.column_stack([scaled.rows, np.ones(len(weights))]) * np.sqrt(weights)[:, None]
        (solved,) = ridge_weights(rows, residuals * np.sqrt(weights), [PENALTY])
        return Blend((1.0, 1.0), parts=(source_only, scaled.head(solved[None, :-1], solved[-1:])))
