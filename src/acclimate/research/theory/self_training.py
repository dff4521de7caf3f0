"""Self-training a unit-length head on the loss E exp(-|hᵀz|) of unlabelled features z."""

import math

import numpy as np
from scipy.special import log_ndtr

from acclimate.research.theory.arrays import Array, unit
from acclimate.research.theory.shift_model import Gaussian

SMALLEST_SPREAD = 1e-12
# A unit head that moves less than this has converged to within rounding.
CONVERGED = 1e-15


def population_loss(head: Array, target: Gaussian) -> tuple[float, Array]:
    """The loss and its gradient (k,) when y·z is Gaussian (equations 17 and 18, corrected).

    With μ = hᵀm and s = √(hᵀCh), the loss is exp(s²/2 - μ)·N(μ/s - s) from the points
    labelled correctly plus exp(s²/2 + μ)·N(-μ/s - s) from the rest.
    """
    pull = target.covariance @ head
    margin = float(head @ target.mean)
    spread = math.sqrt(max(float(head @ pull), SMALLEST_SPREAD**2))
    score = margin / spread
    # Each factor alone overflows or underflows, so they are multiplied as logarithms.
    correct = math.exp(spread**2 / 2 - margin + log_ndtr(score - spread))
    wrong = math.exp(spread**2 / 2 + margin + log_ndtr(-score - spread))
    boundary = math.sqrt(2 / math.pi) * math.exp(-(score**2) / 2) / spread
    return correct + wrong, (wrong - correct) * target.mean + (correct + wrong - boundary) * pull


def sample_loss(head: Array, target: Array) -> tuple[float, Array]:
    """The loss and its gradient (k,) on unlabelled features (n, k)."""
    scores = target @ head
    losses = np.exp(-np.abs(scores))
    return float(losses.mean()), -((np.sign(scores) * losses) @ target) / len(target)


def self_train(head: Array, target: Gaussian | Array, step_size: float, steps: int) -> Array:
    """The head before and after each projected gradient step, shape (steps + 1, k)."""
    heads = np.empty((steps + 1, len(head)))
    heads[0] = head
    for step in range(1, steps + 1):
        if isinstance(target, Gaussian):
            _, gradient = population_loss(head, target)
        else:
            _, gradient = sample_loss(head, target)
        head = unit(head - step_size * gradient)
        heads[step] = head
        if np.abs(head - heads[step - 1]).max() < CONVERGED:
            heads[step:] = head
            break
    return heads
