"""Garg et al.'s model: an invariant feature, and a spurious one that works on the source only."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import ndtr

from acclimate.errors import AcclimateError
from acclimate.research.theory import numerics
from acclimate.research.theory.numerics import Array, check_count, check_scale, unit

Domain = Literal["source", "target"]

# The features come from a dense eigenproblem, whose cost is cubic in the dimension.
LARGEST_DIMENSION = 2_500


class Gaussian(NamedTuple):
    """The distribution of y·x: mean (d,) and covariance (d, d)."""

    mean: Array
    covariance: Array

    def second_moment(self) -> Array:
        return self.covariance + np.outer(self.mean, self.mean)

    def project(self, features: Array) -> "Gaussian":
        """Return the distribution of y·Fx, for features F of shape (k, d)."""
        return Gaussian(features @ self.mean, features @ self.covariance @ features.T)

    def accuracy(self, weights: Array) -> float:
        """Return the accuracy of sign(wᵀx): N(wᵀm / √(wᵀCw)), or its limit at zero variance."""
        margin = float(weights @ self.mean)
        variance = float(weights @ self.covariance @ weights)
        if variance <= 0:
            return 0.5 + 0.5 * float(np.sign(margin))
        return float(ndtr(margin / np.sqrt(variance)))


@dataclass(frozen=True, kw_only=True)
class ShiftModel:
    """The model of a shift that Garg et al. 2023 analyse. The defaults are their Example 1.

    The label y is +1 or -1. An input has `d_in` invariant coordinates x_in, which predict y in both
    domains, and `d_sp` spurious coordinates x_sp, which predict y only on the source.

    In both domains x_in ~ Normal(gamma·y·w*, sigma_in_sq·(I - w*w*ᵀ)). On the source every
    coordinate of x_sp equals y, and on the target x_sp ~ Normal(0, sigma_sp²·I). The direction w*
    is `w_star`, scaled to unit length. By default all its coordinates are equal.
    """

    gamma: float = 0.5
    sigma_sp: float = 1.0
    sigma_in_sq: float = 0.05
    d_in: int = 5
    d_sp: int = 20
    w_star: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        check_scale("gamma", self.gamma)
        check_scale("sigma_sp", self.sigma_sp, allow_zero=True)
        check_scale("sigma_in_sq", self.sigma_in_sq, allow_zero=True)
        check_count("d_in", self.d_in)
        check_count("d_sp", self.d_sp)
        check_count("d_in + d_sp", self.dimension, 2, LARGEST_DIMENSION, "the matrices are dense")
        if self.w_star is not None and not (
            len(self.w_star) == self.d_in and 0 < np.linalg.norm(self.w_star) < np.inf
        ):
            raise AcclimateError(f"w_star must hold d_in = {self.d_in} finite numbers, not all 0.")

    @property
    def dimension(self) -> int:
        return self.d_in + self.d_sp

    @property
    def w_in(self) -> Array:
        """The invariant direction (w*, 0), shape (d,)."""
        w_star = np.ones(self.d_in) if self.w_star is None else np.array(self.w_star, dtype=float)
        return np.concatenate([unit(w_star), np.zeros(self.d_sp)])

    @property
    def w_sp(self) -> Array:
        """The spurious direction (0, 1/√d_sp), shape (d,)."""
        return np.concatenate([np.zeros(self.d_in), unit(np.ones(self.d_sp))])

    def law(self, domain: Domain) -> Gaussian:
        """Return the mean and covariance of y·x in one domain."""
        mean = self.gamma * self.w_in
        variances = np.full(self.dimension, float(self.sigma_in_sq))
        if domain == "source":
            mean[self.d_in :] = 1
            variances[self.d_in :] = 0
        else:
            variances[self.d_in :] = self.sigma_sp**2
        along_w_star = self.sigma_in_sq * np.outer(self.w_in, self.w_in)
        return Gaussian(mean, np.diag(variances) - along_w_star)


class Domains(NamedTuple):
    """Inputs of shape (n, d_in + d_sp), invariant columns first, and ±1 labels of shape (n,)."""

    source: Array
    source_labels: Array
    target: Array
    target_labels: Array


def sample_domains(model: ShiftModel, n: int, seed: int = 0) -> Domains:
    """Draw n points from each domain, as `source`, `source_labels`, `target`, `target_labels`."""
    check_count("seed", seed, 0)
    rng = np.random.default_rng(seed)
    return Domains(*sample(model, "source", n, rng), *sample(model, "target", n, rng))


def sample(model: ShiftModel, domain: Domain, n: int, rng: Generator) -> tuple[Array, Array]:
    """Draw inputs (n, d) and ±1 labels (n,) from one domain."""
    check_count("The sample size", n)
    numerics.check_fits_in_memory("The sample size", n, model.dimension)
    labels = rng.choice([-1.0, 1.0], size=n)
    w_star = model.w_in[: model.d_in]
    noise = rng.normal(scale=np.sqrt(model.sigma_in_sq), size=(n, model.d_in))
    invariant = noise + np.outer(model.gamma * labels - noise @ w_star, w_star)
    if domain == "source":
        return np.hstack([invariant, np.outer(labels, np.ones(model.d_sp))]), labels
    return np.hstack([invariant, rng.normal(scale=model.sigma_sp, size=(n, model.d_sp))]), labels
