"""Making held-out probabilities mean what they say."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from acclimate.data.splitters import FOLDS
from acclimate.heads.base import LEAST_PROBABILITY
from acclimate.heads.mixture import Mixture
from acclimate.learners.base import CrossFit

SHARPNESS_RANGE = (0.02, 8)


def _logarithms(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.clip(LEAST_PROBABILITY), dtype=np.float64)


def sharpened(probabilities: np.ndarray, sharpness: float, priors: np.ndarray) -> np.ndarray:
    """Log-probabilities, with the evidence beyond the class shares scaled by `sharpness`."""
    prior = _logarithms(priors)
    return np.asarray(log_softmax(prior + sharpness * (_logarithms(probabilities) - prior), 1))


def losses(logarithms: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Cross-entropy, allowing one mistake in N, or a flawless sample would justify certainty."""
    doubt = 1 / (len(labels) + 2)
    own = logarithms[np.arange(len(labels)), labels]
    return np.asarray(-(1 - doubt) * own - doubt * logarithms.mean(1))


def best_sharpness(
    probabilities: np.ndarray, labels: np.ndarray, priors: np.ndarray, counts: np.ndarray
) -> float:
    """`counts` are the source's items in each class."""
    # An item whose class its fold never saw would favour the head that is least sure of anything.
    if not (fair := counts[labels] >= FOLDS).any():
        return 1.0
    probabilities, labels = probabilities[fair], labels[fair]

    def loss(exponent: float) -> float:
        return float(losses(sharpened(probabilities, np.exp(exponent), priors), labels).mean())

    found = minimize_scalar(loss, bounds=np.log(SHARPNESS_RANGE), options={"xatol": 0.01})
    return float(np.exp(found.x))


def calibrated(fit: CrossFit) -> CrossFit:
    """By one temperature, which is fitted to the held-out predictions."""
    priors, counts = fit.data.source_priors, np.bincount(fit.data.labels)
    sharpness = best_sharpness(fit.held_out, fit.held_out_labels, priors, counts)
    odds = (1 - sharpness) * _logarithms(priors)
    head, *fold_heads = (
        Mixture(parts=(head,), sharpness=sharpness, log_odds=odds)
        for head in (fit.head, *fit.fold_heads)
    )
    held_out = np.exp(sharpened(fit.held_out, sharpness, priors)).astype(np.float32)
    return replace(fit, head=head, fold_heads=fold_heads, held_out=held_out)
