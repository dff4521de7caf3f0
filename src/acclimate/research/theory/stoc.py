"""ERM, self-training (ST), contrastive learning (CL) and STOC on the shift model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import linalg
from scipy.special import log_ndtr

from acclimate.errors import AcclimateError
from acclimate.research.theory import numerics
from acclimate.research.theory.numerics import Array, check_count, check_scale, descend, unit
from acclimate.research.theory.shift_model import Domain, Gaussian, ShiftModel, sample

# Linear Barlow Twins features, where a view scales each coordinate by Uniform[0, 1].

DESCENT_STEPS = 5_000
DESCENT_STEP_SIZE = 0.05
INITIAL_SCALE = 0.1


class UselessFeaturesError(AcclimateError):
    """No learned feature depends on the label, so no head can be fitted."""


class ViewMoments(NamedTuple):
    """For two views a, a' of one input: Σ_A = E aaᵀ and Σ̃ = E aa'ᵀ, both (d, d)."""

    within: Array
    across: Array


def population_moments(domains: Sequence[Gaussian]) -> ViewMoments:
    """Return Σ̃ = M/4 and Σ_A = Σ̃ + diag(M)/12, where M is E xxᵀ over the pooled domains."""
    pooled = np.mean([domain.second_moment() for domain in domains], axis=0)
    return ViewMoments(within=pooled / 4 + np.diag(np.diag(pooled)) / 12, across=pooled / 4)


def sample_moments(inputs: Array, rng: Generator) -> ViewMoments:
    """Estimate the moments from two random views of each row of `inputs` (n, d)."""
    first, second = (inputs * rng.random(inputs.shape) for _ in range(2))
    across = first.T @ second
    within, views = first.T @ first + second.T @ second, 2 * len(inputs)
    return ViewMoments(within=within / views, across=(across + across.T) / views)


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
    """Return the factor √max(0, 1 - (1 - λ)/κ) by which objective (7) shrinks each feature."""
    return np.sqrt(np.maximum(0.0, 1 - (1 - eigenvalues) / kappa))


def optimal_features(moments: ViewMoments, k: int, kappa: float | None = None) -> Array:
    """Return the optimal F (k, d): under the constraint FΣ_AFᵀ = I, or of objective (7) given κ.

    The rows are deliberately not of unit length: their scale decides the head's direction.
    """
    eigenvalues, directions = spectrum(moments)
    if kappa is None:
        return directions[:k]
    if kappa <= 1 - eigenvalues[0]:
        advice = f"Raise it above {1 - eigenvalues[0]:.4g}."
        raise UselessFeaturesError(f"kappa = {kappa:g} shrinks every feature to zero. {advice}")
    return directions[:k] * regularised_scales(eigenvalues[:k], kappa)[:, None]


def regularised_objective(
    features: Array, moments: ViewMoments, kappa: float
) -> tuple[float, Array]:
    """Return objective (7), 2·tr F(Σ_A - Σ̃)Fᵀ + κ‖FΣ_AFᵀ - I‖², and its gradient (k, d)."""
    within = features @ moments.within
    disagreement = within - features @ moments.across
    whitening_error = within @ features.T - np.eye(len(features))
    loss = 2 * np.vdot(disagreement, features) + kappa * np.vdot(whitening_error, whitening_error)
    return float(loss), 4 * disagreement + 4 * kappa * whitening_error @ within


def pretrain(moments: ViewMoments, k: int, kappa: float, rng: Generator) -> Iterator[Array]:
    """Yield F (k, d) at a random start and after each gradient step on objective (7)."""
    objective = partial(regularised_objective, moments=moments, kappa=kappa)
    start = rng.normal(scale=INITIAL_SCALE, size=(k, len(moments.within)))
    return descend(objective, start, DESCENT_STEP_SIZE, DESCENT_STEPS)


# Linear heads without a bias, fitted to labelled features.

HEAD_STEPS, HEAD_STEP_SIZE = 1_000, 0.1
# Below this share of its greatest possible value, a class mean is only rounding error.
NO_SIGNAL = 1e-9


def mean_head(features: Array, signed_inputs: Array) -> Array:
    """Return h = Fm/‖Fm‖, shape (k,), for F (k, d) and the mean m of the rows y·x (n, d).

    The source is separable, so the exponential loss has no minimiser. For uniform w* this is
    the direction that both gradient descent and the maximum margin reach.
    """
    mean = signed_inputs.mean(axis=0)
    if not carries_signal(features, mean).any():
        raise UselessFeaturesError("No feature depends on the label, so there is no head. Raise k.")
    return unit(features @ mean)


def descent_head(features: Array, signed_inputs: Array) -> Array:
    """Return the unit head (k,) from gradient descent on mean exp(-y·hᵀFx), started at zero."""
    signed = signed_inputs @ features.T

    def exponential_loss(head: Array) -> tuple[float, Array]:
        losses = np.exp(-signed @ head)
        return float(losses.mean()), -(losses @ signed) / len(signed)

    *_, head = descend(exponential_loss, np.zeros(len(features)), HEAD_STEP_SIZE, HEAD_STEPS)
    return unit(head)


def carries_signal(features: Array, mean: Array) -> NDArray[np.bool_]:
    """Return which rows of F (k, d) respond to the class mean (d,)."""
    greatest = np.linalg.norm(features, axis=1) * np.linalg.norm(mean)
    return np.asarray(np.abs(features @ mean) > NO_SIGNAL * greatest)


# Self-training a unit-length head on the loss E exp(-|hᵀz|) of unlabelled features z.

# A unit head that moves less than this has converged to within rounding.
CONVERGED = 1e-15


def population_loss(head: Array, target: Gaussian) -> tuple[float, Array]:
    """Return the loss and its gradient (k,) when y·z is Gaussian (equations 17 and 18, corrected).

    With μ = hᵀm and s = √(hᵀCh), the loss is exp(s²/2 - μ)·N(μ/s - s) from the points
    labelled correctly plus exp(s²/2 + μ)·N(-μ/s - s) from the rest.
    """
    pull = target.covariance @ head
    margin = float(head @ target.mean)
    spread = math.sqrt(max(float(head @ pull), numerics.ROUNDING**2))
    score = margin / spread
    # Each factor alone overflows or underflows, so they are multiplied as logarithms.
    correct = math.exp(spread**2 / 2 - margin + log_ndtr(score - spread))
    wrong = math.exp(spread**2 / 2 + margin + log_ndtr(-score - spread))
    boundary = math.sqrt(2 / math.pi) * math.exp(-(score**2) / 2) / spread
    return correct + wrong, (wrong - correct) * target.mean + (correct + wrong - boundary) * pull


def sample_loss(head: Array, target: Array) -> tuple[float, Array]:
    """Return the loss and its gradient (k,) on unlabelled features (n, k)."""
    scores = target @ head
    losses = np.exp(-np.abs(scores))
    return float(losses.mean()), -((np.sign(scores) * losses) @ target) / len(target)


def self_train(head: Array, loss: numerics.Objective, step_size: float, steps: int) -> Array:
    """Return the head before and after each projected gradient step, shape (steps + 1, k)."""
    heads = np.empty((steps + 1, len(head)))
    heads[0] = head
    for step in range(1, steps + 1):
        _, gradient = loss(head)
        head = unit(head - step_size * gradient)
        heads[step] = head
        if np.abs(head - heads[step - 1]).max() < CONVERGED:
            heads[step:] = head
            break
    return heads


# The four methods, side by side.

METHODS = ("ERM", "ST", "CL", "STOC")


@dataclass(frozen=True, kw_only=True)
class Training:
    """How ERM, ST, CL and STOC are trained. By default there is a shift, and infinite data.

    Attributes:
        k: The number of contrastive features. None keeps all d_in + d_sp of them.
        kappa: The weight of the whitening penalty in Barlow Twins (objective 7 of Garg et al.).
            With None, the features are whitened exactly.
        shift: If False, the labels and the pretraining data also come from the target.
        labels: The number of labelled points. None means infinitely many.
        unlabelled: The number of unlabelled points per domain. None means infinitely many.
        head: How the linear head is fitted. "mean" uses the direction of the class mean, and
            "descent" uses gradient descent on the exponential loss. None chooses "descent" if there
            is no shift and `labels` is set, and otherwise "mean".
        step_size: The step size of self-training.
        steps: The number of self-training steps.
    """

    k: int | None = None
    kappa: float | None = None
    shift: bool = True
    labels: int | None = None
    unlabelled: int | None = None
    head: Literal["mean", "descent"] | None = None
    step_size: float = 0.1
    steps: int = 2_000

    def __post_init__(self) -> None:
        for name in ("k", "labels", "unlabelled"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.kappa is not None:
            check_scale("kappa", self.kappa)
        check_scale("step_size", self.step_size)
        check_count("steps", self.steps, 0)
        if self.head not in (None, "mean", "descent"):
            raise AcclimateError(f"head is {self.head!r}. Use 'mean' or 'descent'.")
        if self.head == "descent" and self.labels is None:
            raise AcclimateError("head='descent' needs a finite sample. Set labels to its size.")


class Experiment:
    """One draw of the data, shared by all four methods so that they can be compared."""

    def __init__(self, model: ShiftModel, training: Training, seed: int = 0) -> None:
        self.model, self.training = model, training
        self.k = training.k or model.dimension
        check_count("k", self.k, 1, model.dimension, "it cannot exceed d_in + d_sp")
        check_count("seed", seed, 0)
        numerics.check_fits_in_memory("steps", training.steps, model.dimension)
        rng = np.random.default_rng(seed)
        labelled: Domain = "source" if training.shift else "target"
        pooled: list[Domain] = ["source", "target"] if training.shift else ["target"]
        self.target = model.law("target")

        # Rows y·x. The population's mean head needs nothing but the one row E y·x.
        self.signed_inputs = model.law(labelled).mean[None]
        if training.labels is not None:
            inputs, labels = sample(model, labelled, training.labels, rng)
            self.signed_inputs = labels[:, None] * inputs

        self.target_inputs: Array | None = None
        if training.unlabelled is None:
            self.moments = population_moments([model.law(name) for name in pooled])
        else:
            why = "whitening needs as many points as dimensions"
            check_count("unlabelled", training.unlabelled, model.dimension, why=why)
            pools = {name: sample(model, name, training.unlabelled, rng)[0] for name in pooled}
            self.target_inputs = pools["target"]
            self.moments = sample_moments(np.vstack(list(pools.values())), rng)

    def raw_features(self) -> Array:
        return np.eye(self.model.dimension)

    def contrastive_features(self) -> Array:
        return optimal_features(self.moments, self.k, self.training.kappa)

    def head(self, features: Array) -> Array:
        """Return the unit head (k,) that the labels give on frozen features (k, d)."""
        training = self.training
        default = "mean" if training.shift or training.labels is None else "descent"
        fit = descent_head if (training.head or default) == "descent" else mean_head
        return fit(features, self.signed_inputs)

    def self_trained_weights(self, features: Array) -> Array:
        """Return w = Fᵀh before and after each self-training step, shape (steps + 1, d)."""
        if self.target_inputs is None:
            loss = partial(population_loss, target=self.target.project(features))
        else:
            loss = partial(sample_loss, target=self.target_inputs @ features.T)
        heads = self_train(self.head(features), loss, self.training.step_size, self.training.steps)
        return heads @ features

    def before_and_after(self, features: Array) -> tuple[float, float]:
        """Return the target accuracy on these features, before and after self-training."""
        weights = self.self_trained_weights(features)
        return self.target.accuracy(weights[0]), self.target.accuracy(weights[-1])

    def accuracies(self) -> dict[str, float]:
        contrastive = self.before_and_after(self.contrastive_features())
        raw = self.before_and_after(self.raw_features())
        return dict(zip(METHODS, raw + contrastive, strict=True))

    def starts_on_saddle(self, features: Array) -> bool:
        """Return whether the features hold φ₁ and noise but not φ₂.

        Rounding error then steers STOC.
        """
        informative = carries_signal(features, self.model.w_in)
        informative |= carries_signal(features, self.model.w_sp)
        alive = features.any(axis=1)
        return bool(self.training.shift and informative.sum() == 1 and alive.sum() > 1)


def target_accuracies(
    model: ShiftModel, training: Training | None = None, seed: int = 0
) -> dict[str, float]:
    """Return each method's exact target accuracy, under the keys ERM, ST, CL and STOC.

    An accuracy below 0.5 is not an error. Self-training never sees labels, so it can converge to
    the classifier with the two classes swapped.
    """
    return Experiment(model, training or Training(), seed).accuracies()
