"""The gentle candidates: the reference itself, with new class shares or new units."""

import numpy as np
from torch import nn

from acclimate.data.domains import FROM_TARGET
from acclimate.geometry.priors import balance, likeliest_priors, priors_differ, resampled
from acclimate.geometry.shift import FEWEST, measure_shift
from acclimate.learners.feature_set import FeatureSet, mixture, probabilities

SAMPLE = 3000
TAIL = 0.01
MOST_AT_STAKE = 0.015


def explained_by_shares(problem: FeatureSet, priors: np.ndarray) -> float:
    """How much of the shift goes away, from 0 to 1, once the source has these class shares."""
    like = resampled(problem.labels, priors, np.random.default_rng(problem.seed))
    whole, rest = (
        measure_shift(source, problem.target, problem.measured)
        for source in (problem.source, problem.source[like])
    )
    if not whole.significant:
        return 1
    explained = max(0, 1 - rest.size / whole.size) * (len(like) >= FEWEST)
    return 1 if explained > 0.5 and not rest.significant else explained


def _hedged(probabilities: np.ndarray, odds: np.ndarray) -> np.ndarray:
    """As much of a correction as would cost little accuracy if it were not needed at all.

    More of one class, and a population that has moved towards it, can look exactly alike. In the
    second case the reference is still calibrated, so its own probabilities give the cost.
    """
    logarithms, items = np.log(probabilities + 1e-30), np.arange(len(probabilities))
    for strength in np.linspace(1, 0, 21):
        kept = probabilities[items, (logarithms + strength * odds).argmax(1)]
        if np.mean(probabilities.max(1) - kept) <= MOST_AT_STAKE:
            break
    return np.asarray(strength * odds)


def correct_shares(problem: FeatureSet, reference: nn.Module) -> nn.Module:
    """Label-shift correction. Other shifts mislead EM, so it goes only as far as it explains."""
    own, before = probabilities(reference, problem.target[:SAMPLE]), problem.source_priors
    if problem.stated_priors is None:
        if not priors_differ(probabilities(reference, problem.sampled(SAMPLE // 3).source), own):
            return reference
        priors = likeliest_priors(own, before)
        odds = np.log(priors / before.clip(1e-9) + 1e-9)
        odds = _hedged(own, explained_by_shares(problem, priors) * odds)
    else:
        balanced = balance(own, problem.stated_priors, 1, iterations=100)
        odds = np.median(np.log(balanced + 1e-30) - np.log(own + 1e-12), 0)
    return mixture(problem, [reference], log_odds=odds)


def _moments(problem: FeatureSet, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(2, D) means and deviations of the cells that are not missing. Outliers are reined in."""
    rows = rows.clip(*np.quantile(rows, [TAIL, 1 - TAIL], axis=0, method="nearest"))
    cells = np.repeat(weights[:, None], rows.shape[1], 1)
    for value, flag in problem.columns.gaps if problem.columns else ():
        cells[:, value] *= 1 + 1e-9 - rows[:, flag]
    mean = np.average(rows, 0, cells)
    return np.stack([mean, np.sqrt(np.average(np.square(rows - mean), 0, cells))])


def to_source_units(problem: FeatureSet) -> tuple[np.ndarray, np.ndarray]:
    """(2, D) scales and offsets that map the target onto the source: by means, and spreads too."""
    priors = problem.stated_priors
    generator = np.random.default_rng(problem.seed)
    chosen = generator.permutation(np.flatnonzero(problem.sample_domain != FROM_TARGET))[:SAMPLE]
    weights = np.ones(len(chosen))
    if priors is not None:
        weights = (priors / problem.source_priors.clip(1e-9))[problem.labels[chosen]] + 1e-9
    target = problem.target[:SAMPLE]
    source_mean, source_spread = _moments(problem, problem.source[chosen], weights)
    target_mean, target_spread = _moments(problem, target, np.ones(len(target)))
    ratio = source_spread / (target_spread + 1e-30)
    # A column that is constant in either domain has no scale to compare.
    varies = (source_spread > 1e-6 * abs(source_mean)) & (target_spread > 1e-6 * abs(target_mean))
    ratio = np.where(varies & problem.measured, ratio, 1)
    scales = np.stack([np.ones(len(ratio)), ratio])
    return scales, (source_mean - scales * target_mean) * problem.measured


def normalise(problem: FeatureSet, reference: nn.Module) -> nn.Module:
    """Per-domain normalisation. A change in spread may be real or not, so both readings vote."""
    scales, offsets = to_source_units(problem)
    return mixture(problem, [reference], scales=scales, offsets=offsets)
