"""ERM, self-training (ST), contrastive learning (CL) and STOC on the shift model."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from acclimate.errors import AcclimateError
from acclimate.research.theory import barlow_twins
from acclimate.research.theory.arrays import Array
from acclimate.research.theory.checks import check_count, check_fits_in_memory, check_scale
from acclimate.research.theory.heads import carries_signal, descent_head, mean_head
from acclimate.research.theory.self_training import self_train
from acclimate.research.theory.shift_model import Domain, ShiftModel, sample

METHODS = ("ERM", "ST", "CL", "STOC")


@dataclass(frozen=True, kw_only=True)
class Training:
    """How the four methods are trained. The defaults are the population under shift.

    Attributes:
        k: Number of contrastive features; None keeps all d_in + d_sp.
        kappa: Weight of the whitening penalty in objective (7); None makes it a constraint.
        shift: If False, the labels and the pretraining data come from the target too.
        labels: Number of labelled points; None uses the population.
        unlabelled: Number of unlabelled points per domain; None uses the population.
        head: The class mean, or gradient descent on the exponential loss. None chooses descent
            for a labelled sample without shift, and otherwise the mean.
        step_size: Step size of self-training.
        steps: Number of self-training steps.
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
            raise AcclimateError("The descent head is fitted to a sample. Set labels.")


class Experiment:
    """One draw of the data, shared by all four methods so that they can be compared."""

    def __init__(self, model: ShiftModel, training: Training, seed: int = 0) -> None:
        self.model, self.training = model, training
        self.k = training.k or model.dimension
        check_count("k", self.k, 1, model.dimension, "it cannot exceed d_in + d_sp")
        check_count("seed", seed, 0)
        check_fits_in_memory("steps", training.steps, model.dimension)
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
            self.moments = barlow_twins.population_moments([model.law(name) for name in pooled])
        else:
            why = "whitening needs as many points as dimensions"
            check_count("unlabelled", training.unlabelled, model.dimension, why=why)
            pools = {name: sample(model, name, training.unlabelled, rng)[0] for name in pooled}
            self.target_inputs = pools["target"]
            self.moments = barlow_twins.sample_moments(np.vstack(list(pools.values())), rng)

    def raw_features(self) -> Array:
        return np.eye(self.model.dimension)

    def contrastive_features(self) -> Array:
        return barlow_twins.optimal_features(self.moments, self.k, self.training.kappa)

    def head(self, features: Array) -> Array:
        """The unit head (k,) that the labels give on frozen features (k, d)."""
        training = self.training
        default = "mean" if training.shift or training.labels is None else "descent"
        fit = descent_head if (training.head or default) == "descent" else mean_head
        return fit(features, self.signed_inputs)

    def self_trained_weights(self, features: Array) -> Array:
        """w = Fᵀh before and after each self-training step, shape (steps + 1, d)."""
        target = (
            self.target.project(features)
            if self.target_inputs is None
            else self.target_inputs @ features.T
        )
        training = self.training
        heads = self_train(self.head(features), target, training.step_size, training.steps)
        return heads @ features

    def before_and_after(self, features: Array) -> tuple[float, float]:
        """Target accuracy of the head on these features, before and after self-training."""
        weights = self.self_trained_weights(features)
        return self.target.accuracy(weights[0]), self.target.accuracy(weights[-1])

    def accuracies(self) -> dict[str, float]:
        contrastive = self.before_and_after(self.contrastive_features())
        raw = self.before_and_after(self.raw_features())
        return dict(zip(METHODS, raw + contrastive, strict=True))

    def starts_on_saddle(self, features: Array) -> bool:
        """Whether the features hold φ₁ and noise but not φ₂, so that rounding steers STOC."""
        informative = carries_signal(features, self.model.w_in)
        informative |= carries_signal(features, self.model.w_sp)
        alive = features.any(axis=1)
        return bool(self.training.shift and informative.sum() == 1 and alive.sum() > 1)


def target_accuracies(
    model: ShiftModel, training: Training | None = None, seed: int = 0
) -> dict[str, float]:
    """Exact target accuracy of each method, under the keys ERM, ST, CL and STOC.

    An accuracy below 0.5 is real: self-training never sees labels, and can converge to -w_in.
    """
    return Experiment(model, training or Training(), seed).accuracies()
