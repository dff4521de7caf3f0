"""Class shares under label shift."""

import numpy as np
from scipy.optimize import nnls

LEAST_ALLOWANCE, ALLOWANCE_PER_DOUBT, MOST_ALLOWANCE = 0.02, 3, 0.25


def balance(
    probabilities: np.ndarray, shares: np.ndarray, strength: float, iterations: int = 20
) -> np.ndarray:
    """Optimal-transport assignment with a soft marginal.

    Strength 1 makes the columns average to `shares`; 0 changes nothing; in between, confident
    rows resist and uncertain ones give way.
    """
    scale = np.ones(probabilities.shape[1])
    floored = probabilities.astype(np.float64) + 1e-12
    for _ in range(iterations if strength else 0):
        column_means = (1 / (floored @ scale)) @ floored / len(floored)
        scale = (shares / column_means) ** strength
    scaled = floored * scale
    return np.asarray(scaled / scaled.sum(1, keepdims=True), np.float32)


def unexplained_by_shares(class_means: np.ndarray, target_mean: np.ndarray) -> float:
    """The squared distance from the target's mean to the nearest mix of the class means."""
    sum_to_one = 100 * max(float(np.abs(class_means).max()), float(np.abs(target_mean).max()), 1e-9)
    system = np.vstack([class_means.T, np.full(len(class_means), sum_to_one)])
    _, residual = nnls(system, np.append(target_mean, sum_to_one), maxiter=50 * len(class_means))
    return float(residual**2)


def supported_shares(
    probabilities: np.ndarray, source_shares: np.ndarray, agreement: float
) -> np.ndarray:
    """The target's class shares: the source's, until predictions differ by more than errors would.

    A classifier's mistakes skew its predicted shares too, and balancing towards those would
    entrench them. The allowance grows with the doubt about the predictions.
    """
    count, classes = probabilities.shape
    predicted = np.bincount(probabilities.argmax(1), minlength=classes) / count
    sampling_noise = 0.4 * np.sqrt(classes / count)
    allowance = (
        min(MOST_ALLOWANCE, LEAST_ALLOWANCE + ALLOWANCE_PER_DOUBT * (1 - agreement))
        + sampling_noise
    )
    distance = np.abs(predicted - source_shares).sum() / 2
    trust = np.clip(2 * (distance / allowance - 1), 0, 1)
    return np.asarray(trust * predicted + (1 - trust) * source_shares)
