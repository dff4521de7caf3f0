"""Adapters that reweight: by the target's class priors, or by likeness to the target's items."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from acclimate.adapters.base import NEGLIGIBLE, ONLY_PRIORS, Adapter, Diagnosis
from acclimate.console import warn
from acclimate.models.feature_space import FEWEST, SAMPLE_ITEMS, SMALL_SAMPLE, measure_shift
from acclimate.models.heads import Blend, Head, Mixture
from acclimate.models.learners.base import FeatureSet
from acclimate.models.learners.linear import TOLERANCE, Standardised, ridge_weights
from acclimate.models.priors import balance, likeliest_priors, priors_differ, resampled
from acclimate.models.tasks.regression import as_regression

LARGEST_COST = 0.015
"""The most accuracy that correcting the priors may cost, if they have not in fact changed."""
DOUBTFUL_COSTS = (0.1, 0.4)
"""Stated priors are followed in full below the first `_cost`, and ignored above the second."""
PENALTY, CORRECTION_SAMPLE = 100, 10_000
"""The penalty and the sample size of the ridge regression that corrects the source-only model."""
LARGEST_RESIDUAL = 0.9
"""The quantile at which residuals are capped, so the correction is nearer a median than a mean."""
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


def _cost(probabilities: np.ndarray, odds: np.ndarray) -> float:
    """Return the accuracy that adding these log-odds would cost, if the probabilities are right."""
    chosen = (np.log(probabilities + 1e-30) + odds).argmax(1)
    return float(np.mean(probabilities.max(1) - probabilities[np.arange(len(chosen)), chosen]))


def _limited(probabilities: np.ndarray, odds: np.ndarray) -> np.ndarray:
    """Return as much of a correction as would cost little accuracy if it were not needed.

    More of one class, and a population that has moved towards it, can look exactly alike. In the
    second case the model is still calibrated, so its own probabilities give the cost.
    """
    weaker = (strength * odds for strength in np.linspace(1, 0, 21))
    return next(one for one in weaker if _cost(probabilities, one) <= LARGEST_COST)


class ClassPriors(Adapter):
    """Corrects the source-only model for the target's class priors, as EM estimates them.

    Other shifts mislead EM, so it goes only as far as new priors explain the shift.
    """

    description = "correcting for the target's class shares"

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        is_idle = diagnosis.changed_by_priors < NEGLIGIBLE and not diagnosis.priors_stated
        return ONLY_PRIORS if is_idle else None

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        on_target = source_only.probabilities(data.target[:SAMPLE_ITEMS])
        on_source = source_only.probabilities(data.sampled(SMALL_SAMPLE).source)
        if not priors_differ(on_source, on_target):
            return source_only
        priors = likeliest_priors(on_target, data.source_priors)
        odds = np.log(priors / data.source_priors.clip(1e-9) + 1e-9)
        odds = _limited(on_target, explained_by_priors(data, priors) * odds)
        return Mixture(parts=(source_only,), log_odds=odds)


# Class priors that the user states. They count for less where the target contradicts them.


def stated_odds(probabilities: np.ndarray, priors: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the log-odds that give predictions these priors, and a trust in them from 0 to 1.

    Correct priors mostly change labels that the model is unsure of. Wrong ones can be matched only
    by changing labels that it is sure of. The user is warned if the trust is below 1.
    """
    balanced = balance(probabilities, priors, 1, iterations=100)
    odds = np.median(np.log(balanced + 1e-30) - np.log(probabilities + 1e-12), 0)
    trust = float(np.interp(_cost(probabilities, odds), DOUBTFUL_COSTS, (1, 0)))
    if trust < 1:
        overturned = np.mean(balanced.argmax(1) != probabilities.argmax(1))
        warn(
            "The target does not seem to have the class shares that you stated. Matching them "
            f"would change {overturned:.0%} of the predicted labels, including many that the model "
            f"is sure of. So the shares are {'followed only in part' if trust else 'not used'}. "
            "Check --target-shares, or run acclimate audit to measure the true shares."
        )
    return odds, trust


def with_stated_priors(head: Head, target: np.ndarray, priors: np.ndarray | None) -> Head:
    """Return the head, corrected towards any stated priors as far as the target allows."""
    if priors is None:
        return head
    odds, trust = stated_odds(head.probabilities(target[:SAMPLE_ITEMS]), priors)
    return Mixture(parts=(head,), log_odds=trust * odds)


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
    return (1 - EVEN_SHARE) * capped / capped.mean() + EVEN_SHARE


class ImportanceWeights(Adapter):
    """Adds a ridge regression on the residuals of the source items that resemble the target."""

    description = "giving more weight to the source items that resemble the target"

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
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
