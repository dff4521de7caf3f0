"""Adapters that reweight: by the target's class priors, or by likeness to the target's items."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from acclimate.adapters.base import NEGLIGIBLE, ONLY_PRIORS, Adapter, Diagnosis
from acclimate.models.feature_space import FEWEST, SAMPLE_ITEMS, SMALL_SAMPLE, measure_shift
from acclimate.models.heads import Blend, Head, Mixture
from acclimate.models.learners.base import FeatureSet
from acclimate.models.learners.linear import TOLERANCE, Standardised, ridge_weights
from acclimate.models.priors import balance, likeliest_priors, priors_differ, resampled
from acclimate.models.tasks.regression import as_regression

MOST_AT_STAKE = 0.015
"""The accuracy that a correction of the priors may cost if they have not changed after all."""
MOST_OUTSIDE = 0.2
"""The largest `Shift.outside` at which reweighting the source can imitate the target."""
PENALTY, CORRECTION_SAMPLE = 100, 10_000
"""Of the ridge regression that corrects the source-only model."""
LARGEST_RESIDUAL = 0.9
"""A quantile. Beyond it residuals are capped, so the correction is nearer a median than a mean."""
HEAVIEST, EVEN_SHARE = 10, 1 / 6
"""Weights are capped and mixed with even ones, or a few rows would decide everything."""


# Label-shift correction: the source-only model, with the target's class priors.


def explained_by_priors(data: FeatureSet, priors: np.ndarray) -> float:
    """Return how much of the shift goes away, from 0 to 1, once the source has these priors."""
    if not data.shift.significant:
        return 1
    like = resampled(data.labels, priors, np.random.default_rng(data.seed))
    rest = measure_shift(data.source[like], data.target, data.measured)
    explained = max(0, 1 - rest.size / data.shift.size) * (len(like) >= FEWEST)
    return 1 if explained > 0.5 and not rest.significant else explained


def _hedged(probabilities: np.ndarray, odds: np.ndarray) -> np.ndarray:
    """Return as much of a correction as would cost little accuracy if it were not needed.

    More of one class, and a population that has moved towards it, can look exactly alike. In the
    second case the model is still calibrated, so its own probabilities give the cost.
    """
    logarithms, items = np.log(probabilities + 1e-30), np.arange(len(probabilities))
    for strength in np.linspace(1, 0, 21):
        kept = probabilities[items, (logarithms + strength * odds).argmax(1)]
        if np.mean(probabilities.max(1) - kept) <= MOST_AT_STAKE:
            break
    return np.asarray(strength * odds)


class ClassPriors(Adapter):
    """Corrects the source-only model for the target's class priors, stated or estimated by EM.

    Other shifts mislead EM, so it goes only as far as new priors explain the shift.
    """

    description = "correcting the class shares"

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        return ONLY_PRIORS if diagnosis.changed_by_priors < NEGLIGIBLE else None

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        on_target = source_only.probabilities(data.target[:SAMPLE_ITEMS])
        if data.stated_priors is not None:
            balanced = balance(on_target, data.stated_priors, 1, iterations=100)
            odds = np.median(np.log(balanced + 1e-30) - np.log(on_target + 1e-12), 0)
        elif priors_differ(source_only.probabilities(data.sampled(SMALL_SAMPLE).source), on_target):
            priors = likeliest_priors(on_target, data.source_priors)
            odds = np.log(priors / data.source_priors.clip(1e-9) + 1e-9)
            odds = _hedged(on_target, explained_by_priors(data, priors) * odds)
        else:
            return source_only
        return Mixture(parts=(source_only,), log_odds=odds)


# Importance weights: the source-only model, corrected where the source resembles the target.


def importance_weights(data: FeatureSet, rows: np.ndarray) -> np.ndarray:
    """Return how much likelier each row is in the target than in the source, with a mean of 1."""
    sample = data.sampled(SAMPLE_ITEMS)
    scaled, target = Standardised.of(sample), data.target[:SAMPLE_ITEMS]

    def described(features: np.ndarray) -> np.ndarray:
        standard = scaled.apply(features)  # Absolute values expose a change in spread.
        return np.hstack([standard, np.abs(standard[:, data.measured])])

    in_target = np.repeat([False, True], [len(sample.source), len(target)])
    classifier = LogisticRegression(C=0.1, tol=TOLERANCE, max_iter=200)
    classifier.fit(described(np.concatenate([sample.source, target])), in_target)
    logits = classifier.decision_function(described(rows)).astype(np.float64)
    odds = np.exp(logits - logits.max())
    capped = np.minimum(odds / odds.mean(), HEAVIEST)
    return np.asarray((1 - EVEN_SHARE) * capped / capped.mean() + EVEN_SHARE)


class ImportanceWeights(Adapter):
    """Adds a ridge regression on the residuals of the source items that resemble the target."""

    description = "weighting the source items that resemble the target"

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        if diagnosis.outside > MOST_OUTSIDE:
            return "too much of the target is unlike any source item for weights to help"
        return None

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        data, task = data.sampled(CORRECTION_SAMPLE), as_regression(data.task)
        scaled, weights = Standardised.of(data), importance_weights(data, data.source)
        residuals = task.targets(data.labels) - source_only.all_scores(data.source)[:, 0]
        if task.metric == "mae":
            largest = np.quantile(np.abs(residuals), LARGEST_RESIDUAL)
            residuals = residuals.clip(-largest, largest)
        rows = np.column_stack([scaled.rows, np.ones(len(weights))]) * np.sqrt(weights)[:, None]
        (solved,) = ridge_weights(rows, residuals * np.sqrt(weights), [PENALTY])
        return Blend((1.0, 1.0), parts=(source_only, scaled.head(solved[None, :-1], solved[-1:])))
