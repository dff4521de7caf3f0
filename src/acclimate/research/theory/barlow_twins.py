"""Linear Barlow Twins features, where a view scales each coordinate by Uniform[0, 1]."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from acclimate.errors import AcclimateError
from acclimate.research.theory.arrays import Array
from acclimate.research.theory.descent import descend
from acclimate.research.theory.shift_model import Gaussian

DESCENT_STEPS = 5_000
DESCENT_STEP_SIZE = 0.05
INITIAL_SCALE = 0.1


class UselessFeaturesError(AcclimateError):
    """No learnt feature depends on the label, so no head can be fitted."""


class ViewMoments(NamedTuple):
    """For two views a, a' of one input: Σ_A = E aaᵀ and Σ̃ = E aa'ᵀ, both (d, d)."""

    within: Array
    across: Array


def population_moments(domains: Sequence[Gaussian]) -> ViewMoments:
    """Σ̃ = M/4 and Σ_A = Σ̃ + diag(M)/12, where M is E xxᵀ over the pooled domains."""
    pooled = np.mean([domain.second_moment() for domain in domains], axis=0)
    return ViewMoments(within=pooled / 4 + np.diag(np.diag(pooled)) / 12, across=pooled / 4)


def sample_moments(inputs: Array, rng: np.random.Generator) -> ViewMoments:
    """Estimate the moments from two random views of each row of `inputs` (n, d)."""
    first, second = (inputs * rng.random(inputs.shape) for _ in range(2))
    across = first.T @ second
    return ViewMoments(
        within=(first.T @ first + second.T @ second) / (2 * len(inputs)),
        across=(across + across.T) / (2 * len(inputs)),
    )


def spectrum(moments: ViewMoments) -> tuple[Array, Array]:
    """Solve Σ̃φ = λΣ_Aφ: λ (d,) in falling order, and rows φ (d, d) with φᵀΣ_Aφ = 1."""
    try:
        eigenvalues, eigenvectors = linalg.eigh(moments.across, moments.within)
    except linalg.LinAlgError as error:
        raise AcclimateError(
            "Some input coordinate never varies, so the features cannot be whitened. "
            "Raise sigma_sp and sigma_in_sq above 0."
        ) from error
    return eigenvalues[::-1], eigenvectors.T[::-1]


def regularised_scales(eigenvalues: Array, kappa: float) -> Array:
    """The factor √max(0, 1 - (1 - λ)/κ) by which objective (7) shrinks each feature."""
    return np.sqrt(np.maximum(0.0, 1 - (1 - eigenvalues) / kappa))


def optimal_features(moments: ViewMoments, k: int, kappa: float | None = None) -> Array:
    """The optimal F (k, d): under the constraint FΣ_AFᵀ = I, or of objective (7) given κ.

    The rows are deliberately not of unit length: their scale decides the head's direction.
    """
    eigenvalues, directions = spectrum(moments)
    if kappa is None:
        return directions[:k]
    if kappa <= 1 - eigenvalues[0]:
        raise UselessFeaturesError(
            f"kappa = {kappa:g} shrinks every feature to zero. "
            f"Raise it above {1 - eigenvalues[0]:.4g}."
        )
    return directions[:k] * regularised_scales(eigenvalues[:k], kappa)[:, None]


def regularised_objective(
    features: Array, moments: ViewMoments, kappa: float
) -> tuple[float, Array]:
    """Objective (7), 2·tr F(Σ_A - Σ̃)Fᵀ + κ‖FΣ_AFᵀ - I‖², and its gradient (k, d)."""
    within = features @ moments.within
    disagreement = within - features @ moments.across
    whitening_error = within @ features.T - np.eye(len(features))
    loss = 2 * np.vdot(disagreement, features) + kappa * np.vdot(whitening_error, whitening_error)
    return float(loss), 4 * disagreement + 4 * kappa * whitening_error @ within


def pretrain(
    moments: ViewMoments, k: int, kappa: float, rng: np.random.Generator
) -> Iterator[Array]:
    """Yield F (k, d) at a random start and after each gradient step on objective (7)."""
    return descend(
        lambda features: regularised_objective(features, moments, kappa),
        rng.normal(scale=INITIAL_SCALE, size=(k, len(moments.within))),
        DESCENT_STEP_SIZE,
        DESCENT_STEPS,
    )
