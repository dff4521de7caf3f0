"""Label-shift correction: the source-only model, with the target's class priors."""

import numpy as np

from acclimate.adapters.base import NEGLIGIBLE, ONLY_PRIORS, Adapter, Diagnosis
from acclimate.geometry.priors import balance, likeliest_priors, priors_differ, resampled
from acclimate.geometry.shift import FEWEST, measure_shift
from acclimate.heads.base import Head
from acclimate.heads.mixture import Mixture
from acclimate.learners.feature_set import FeatureSet

SAMPLE = 3000
MOST_AT_STAKE = 0.015


def explained_by_priors(data: FeatureSet, priors: np.ndarray) -> float:
    """How much of the shift goes away, from 0 to 1, once the source has these class priors."""
    if not data.shift.significant:
        return 1
    like = resampled(data.labels, priors, np.random.default_rng(data.seed))
    rest = measure_shift(data.source[like], data.target, data.measured)
    explained = max(0, 1 - rest.size / data.shift.size) * (len(like) >= FEWEST)
    return 1 if explained > 0.5 and not rest.significant else explained


def _hedged(probabilities: np.ndarray, odds: np.ndarray) -> np.ndarray:
    """As much of a correction as would cost little accuracy if it were not needed at all.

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
    """By EM, which other shifts mislead, so it goes only as far as new priors explain the shift."""

    description = "correcting the class shares"

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        return ONLY_PRIORS if diagnosis.changed_by_priors < NEGLIGIBLE else None

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        own, before = source_only.probabilities(data.target[:SAMPLE]), data.source_priors
        if data.stated_priors is not None:
            balanced = balance(own, data.stated_priors, 1, iterations=100)
            odds = np.median(np.log(balanced + 1e-30) - np.log(own + 1e-12), 0)
        elif priors_differ(source_only.probabilities(data.sampled(SAMPLE // 3).source), own):
            priors = likeliest_priors(own, before)
            odds = np.log(priors / before.clip(1e-9) + 1e-9)
            odds = _hedged(own, explained_by_priors(data, priors) * odds)
        else:
            return source_only
        return Mixture(parts=(source_only,), log_odds=odds)
