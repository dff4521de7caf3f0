"""Class priors under label shift: estimating the target's, and imposing them on predictions."""

import numpy as np
from scipy.optimize import nnls
from scipy.special import ndtri

LEAST_ALLOWANCE, ALLOWANCE_PER_DOUBT, MOST_ALLOWANCE = 0.02, 3, 0.25
"""How far a classifier's mistakes alone may move its predicted priors, in total variation
distance."""
EM_ROUNDS, IMAGINED_SHARE = 100, 0.005
FALSE_ALARMS = 0.005
"""How often `priors_differ` may say yes of two samples from one domain."""


def balance(
    probabilities: np.ndarray, priors: np.ndarray, strength: float, iterations: int = 20
) -> np.ndarray:
    """Rescale probabilities towards `priors`, by optimal transport with a soft marginal.

    Strength 1 makes the columns average to `priors`; 0 changes nothing; in between, confident
    rows resist and uncertain ones give way.
    """
    scale = np.ones(probabilities.shape[1])
    floored = probabilities.astype(np.float64) + 1e-12
    for _ in range(iterations if strength else 0):
        column_means = (1 / (floored @ scale)) @ floored / len(floored)
        scale = (priors / column_means) ** strength
    scaled = floored * scale
    return np.asarray(scaled / scaled.sum(1, keepdims=True), np.float32)


def mixing_priors(class_means: np.ndarray, target_mean: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the mix of the class means nearest to the target's, and the squared distance left."""
    sum_to_one = 100 * max(float(np.abs(class_means).max()), float(np.abs(target_mean).max()), 1e-9)
    system = np.vstack([class_means.T, np.full(len(class_means), sum_to_one)])
    wanted = np.append(target_mean, sum_to_one)
    priors, residual = nnls(system, wanted, maxiter=50 * len(class_means))
    return priors, float(residual**2)


def supported_priors(
    probabilities: np.ndarray, source_priors: np.ndarray, agreement: float
) -> np.ndarray:
    """Return the source's priors, unless the predicted ones differ by more than errors explain.

    A classifier's mistakes skew its predicted priors too, and balancing towards those would
    entrench them. The allowance grows with the doubt about the predictions.
    """
    count, classes = probabilities.shape
    predicted = np.bincount(probabilities.argmax(1), minlength=classes) / count
    allowance = min(MOST_ALLOWANCE, LEAST_ALLOWANCE + ALLOWANCE_PER_DOUBT * (1 - agreement))
    allowance += 0.4 * np.sqrt(classes / count)  # For sampling noise.
    distance = np.abs(predicted - source_priors).sum() / 2
    trust = np.clip(2 * (distance / allowance - 1), 0, 1)
    return trust * predicted + (1 - trust) * source_priors


def likeliest_priors(probabilities: np.ndarray, source_priors: np.ndarray) -> np.ndarray:
    """Estimate the priors by EM (Saerens et al. 2002), assuming that nothing else has changed.

    A few pseudo-counts with the source's priors keep the estimate near those when the sample is
    small or the model is weak.
    """
    count, classes = probabilities.shape
    prior, priors = source_priors.clip(1e-9), source_priors
    evidence, imagined = probabilities / prior + 1e-30, classes + IMAGINED_SHARE * count
    for _ in range(EM_ROUNDS):
        expected = priors * ((1 / (evidence @ priors)) @ evidence)
        priors = (expected + imagined * prior) / (count + imagined)
    return priors


def resampled(labels: np.ndarray, priors: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return the positions of the largest random sample that has about these class priors."""
    counts = np.bincount(labels, minlength=len(priors))
    wanted = np.where(counts > 0, priors, 0) + 1e-12
    common = (counts > 0) & (wanted >= wanted.max() / 10)
    total = min(len(labels) / wanted.sum(), (counts[common] / wanted[common]).min())
    sizes = np.minimum(np.round(total * wanted), counts).astype(int)
    parts = [generator.permutation(np.flatnonzero(labels == c)) for c in range(len(priors))]
    chosen = np.concatenate([p[:n] for p, n in zip(parts, sizes, strict=True)])
    return generator.permutation(chosen)


def priors_differ(held_out: np.ndarray, target: np.ndarray) -> bool:
    """Return whether a model's mean probabilities differ between the domains beyond chance."""
    error = np.sqrt(held_out.var(0) * (1 / len(held_out) + 1 / len(target))) + 1e-9
    gaps = np.abs(held_out.mean(0) - target.mean(0)) / error
    return bool(gaps.max() > -ndtri(FALSE_ALARMS / 2 / len(gaps)))


def class_overlap(held_out: np.ndarray, labels: np.ndarray, priors: np.ndarray) -> float:
    """Return how often an item seems more like one other class than its own, from 0 to 0.5.

    Unlike accuracy, it depends neither on the number of classes nor on how rare they are.
    """
    evidence = held_out / priors.clip(1e-9)
    true = evidence[np.arange(len(labels)), labels][:, None]
    ahead = ((evidence > true).sum(1) + ((evidence == true).sum(1) - 1) / 2) / (len(priors) - 1)
    counts = np.bincount(labels)
    # A class of a few items cannot be measured, so it counts for less.
    return float(np.average(ahead, weights=(np.minimum(counts, 10) / counts.clip(1))[labels]))
