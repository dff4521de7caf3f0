"""Linear heads without a bias, fitted to labelled features."""

import numpy as np
from numpy.typing import NDArray

from acclimate.research.theory.arrays import Array, unit
from acclimate.research.theory.barlow_twins import UselessFeaturesError
from acclimate.research.theory.descent import descend

DESCENT_STEPS = 1_000
DESCENT_STEP_SIZE = 0.1
# Below this share of its greatest possible value, a class mean is only rounding error.
NO_SIGNAL = 1e-9


def mean_head(features: Array, signed_inputs: Array) -> Array:
    """h = Fm/‖Fm‖, shape (k,), for F (k, d) and the mean m of the rows y·x (n, d).

    The source is separable, so the exponential loss has no minimiser. For uniform w* this is
    the direction that both gradient descent and the maximum margin reach.
    """
    mean = signed_inputs.mean(axis=0)
    if not carries_signal(features, mean).any():
        raise UselessFeaturesError("No feature depends on the label, so there is no head. Raise k.")
    return unit(features @ mean)


def descent_head(features: Array, signed_inputs: Array) -> Array:
    """The unit head (k,) from gradient descent on mean exp(-y·hᵀFx), started at zero."""
    signed = signed_inputs @ features.T

    def exponential_loss(head: Array) -> tuple[float, Array]:
        losses = np.exp(-signed @ head)
        return float(losses.mean()), -(losses @ signed) / len(signed)

    *_, head = descend(exponential_loss, np.zeros(len(features)), DESCENT_STEP_SIZE, DESCENT_STEPS)
    return unit(head)


def carries_signal(features: Array, mean: Array) -> NDArray[np.bool_]:
    """Which rows of F (k, d) respond to the class mean (d,)."""
    greatest = np.linalg.norm(features, axis=1) * np.linalg.norm(mean)
    return np.asarray(np.abs(features @ mean) > NO_SIGNAL * greatest)
