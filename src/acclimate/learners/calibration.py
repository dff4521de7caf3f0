"""Making held-out probabilities mean what they say."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from acclimate.heads.parts import LEAST_PROBABILITY

SHARPNESS_RANGE = (0.02, 8)


def _logarithms(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.clip(LEAST_PROBABILITY), dtype=np.float64)


def sharpened(probabilities: np.ndarray, sharpness: float, priors: np.ndarray) -> np.ndarray:
    """Log-probabilities, with the evidence beyond the class shares scaled by `sharpness`."""
    prior = _logarithms(priors)
    return np.asarray(log_softmax(prior + sharpness * (_logarithms(probabilities) - prior), 1))


def log_odds(sharpness: float, priors: np.ndarray) -> np.ndarray:
    """What a `Mixture` adds to act as `sharpened` does."""
    return (1 - sharpness) * _logarithms(priors)


def losses(logarithms: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Cross-entropy, allowing one mistake in N, or a flawless sample would justify certainty."""
    doubt = 1 / (len(labels) + 2)
    own = logarithms[np.arange(len(labels)), labels]
    return np.asarray(-(1 - doubt) * own - doubt * logarithms.mean(1))


def best_sharpness(probabilities: np.ndarray, labels: np.ndarray, priors: np.ndarray) -> float:
    def loss(exponent: float) -> float:
        return float(losses(sharpened(probabilities, np.exp(exponent), priors), labels).mean())

    found = minimize_scalar(loss, bounds=np.log(SHARPNESS_RANGE), options={"xatol": 0.01})
    return float(np.exp(found.x))
