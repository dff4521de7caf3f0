"""Deng et al.'s model, reconstructed from their appendix: tasks that share a subspace."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from acclimate.errors import AcclimateError
from acclimate.research.theory.numerics import (
    Array,
    check_count,
    check_fits_in_memory,
    check_scale,
    unit,
)


class Tasks(NamedTuple):
    """One draw of the model. An estimate is the mean of y·x over a task's labelled points."""

    basis: Array  # B, (p, r)
    source_means: Array  # (T, p)
    source_estimates: Array  # (T, p)
    target_mean: Array  # (p,)
    target_estimate: Array  # (p,)


@dataclass(frozen=True, kw_only=True)
class TransferModel:
    """Task t has y = ±1 and x = y·B·a_t + Normal(0, I_p), with a_t in a random direction.

    Attributes:
        p: Input dimension.
        r: Dimension of the shared subspace, the number of columns of B.
        norms: ‖a_t‖ for each source task. The target's is 1.
        n: Labels per source task.
        sparsity: Number of nonzero rows of B; None makes it dense.
        target_labels: Labels on the target; None gives its exact mean.
    """

    p: int = 100
    r: int = 3
    norms: tuple[float, ...] = (1.0,) * 60
    n: int = 50
    sparsity: int | None = None
    target_labels: int | None = 100

    def __post_init__(self) -> None:
        check_count("p", self.p)
        check_count("r", self.r, 1, self.p, "it cannot exceed p")
        check_count("n", self.n)
        if len(self.norms) < self.r:
            raise AcclimateError(
                f"{len(self.norms)} source tasks cannot span r = {self.r} dimensions. "
                "Add tasks or lower r."
            )
        check_fits_in_memory("p", self.p, len(self.norms))
        for norm in set(self.norms):
            check_scale("A task's norm", norm, allow_zero=True)
        if self.sparsity is not None:
            check_count("sparsity", self.sparsity, self.r, self.p, "between r and p")
        if self.target_labels is not None:
            check_count("target_labels", self.target_labels)


def draw_tasks(model: TransferModel, rng: np.random.Generator) -> Tasks:
    """Draw B, the tasks and their labelled means, which are exactly Normal(μ, I/n)."""
    support = model.sparsity or model.p
    basis = np.zeros((model.p, model.r))
    basis[:support] = np.linalg.qr(rng.normal(size=(support, model.r)))[0]
    directions = rng.normal(size=(len(model.norms) + 1, model.r))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    target_mean = basis @ directions[0]
    source_means = np.array(model.norms)[:, None] * directions[1:] @ basis.T
    source_estimates = source_means + rng.normal(size=source_means.shape) / np.sqrt(model.n)
    target_noise = 0.0 if model.target_labels is None else model.target_labels**-0.5
    target_estimate = target_mean + target_noise * rng.normal(size=model.p)
    return Tasks(basis, source_means, source_estimates, target_mean, target_estimate)


# Estimating the shared subspace from source tasks, and transferring it to the target.


class RankError(AcclimateError):
    """The attack left too few source tasks to span the subspace."""


@dataclass(frozen=True, kw_only=True)
class Estimator:
    """How each source task's classifier is found. The default is the standard estimator.

    Attributes:
        attack: The norm of the perturbation that training must withstand.
        epsilon: Its size.
        unlabelled: Points per task that are pseudo-labelled first.
        normalise: Whether classifiers have unit length before the SVD, as in the paper.
    """

    attack: Literal["l2", "linf"] | None = None
    epsilon: float = 0.0
    unlabelled: int = 0
    normalise: bool = True

    def __post_init__(self) -> None:
        if self.attack not in (None, "l2", "linf"):
            raise AcclimateError(f"attack is {self.attack!r}. Use 'l2' or 'linf'.")
        check_scale("epsilon", self.epsilon, allow_zero=True)
        if self.epsilon and self.attack is None:
            raise AcclimateError("epsilon is the size of an attack. Set attack to 'l2' or 'linf'.")
        check_count("unlabelled", self.unlabelled, 0)
        check_fits_in_memory("unlabelled", self.unlabelled, 1)


class TransferErrors(NamedTuple):
    sin_theta: float  # ‖B - WWᵀB‖_F
    excess_risk: float  # ‖μ_target‖ - βᵀμ_target


def pseudo_labelled_sum(mean: Array, teacher: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw Σ sign(teacherᵀx)·x, shape (p,), over `count` fresh points x = y·mean + noise.

    The sum is the same for -x, so y can be 1. Only the noise along the teacher affects a label,
    and the rest sums to one Gaussian, so the draw is exact at a cost of count + p, not count·p.
    """
    direction = unit(teacher)
    along = rng.normal(size=count)
    labels = np.sign(direction @ mean + along)
    across = rng.normal(scale=np.sqrt(count), size=len(mean))
    across -= (across @ direction) * direction
    return np.asarray(labels.sum() * mean + (labels @ along) * direction + across)


def source_classifiers(
    tasks: Tasks, n: int, estimator: Estimator, rng: np.random.Generator
) -> Array:
    """One row (T, p) per task, minimising the worst-case linear loss up to scale."""
    rows = tasks.source_estimates
    if estimator.unlabelled:
        sums = [
            pseudo_labelled_sum(mean, teacher, estimator.unlabelled, rng)
            for mean, teacher in zip(tasks.source_means, rows, strict=True)
        ]
        rows = (n * rows + np.array(sums)) / (n + estimator.unlabelled)
    if estimator.attack == "l2":
        rows = rows * (np.linalg.norm(rows, axis=1, keepdims=True) >= estimator.epsilon)
    elif estimator.attack == "linf":
        rows = np.sign(rows) * np.maximum(np.abs(rows) - estimator.epsilon, 0)
    return rows


def shared_subspace(classifiers: Array, r: int, *, normalise: bool = True) -> Array:
    """W (p, r): the top r singular directions of the nonzero classifiers (T, p)."""
    kept = classifiers[classifiers.any(axis=1)]
    if normalise:
        kept = kept / np.linalg.norm(kept, axis=1, keepdims=True)
    _, strengths, directions = np.linalg.svd(kept, full_matrices=False)
    tolerance = strengths.max(initial=0) * max(kept.shape) * np.finfo(float).eps
    rank = int((strengths > tolerance).sum())
    if rank < r:
        raise RankError(
            f"The attack leaves {len(kept)} of {len(classifiers)} source tasks, which span "
            f"{rank} of the r = {r} dimensions needed. Lower epsilon."
        )
    return np.asarray(directions[:r].T)


def excess_risk(tasks: Tasks, subspace: Array | None) -> float:
    """‖μ‖ - βᵀμ on the target, for β ∝ WWᵀμ̂. No subspace means no transfer, W = I."""
    classifier = tasks.target_estimate
    if subspace is not None:
        classifier = subspace @ (subspace.T @ classifier)
    # A subspace orthogonal to the target gives the zero classifier, which gains nothing.
    gain = unit(classifier) @ tasks.target_mean if classifier.any() else 0.0
    return float(np.linalg.norm(tasks.target_mean) - gain)


def transfer_errors(
    model: TransferModel, estimator: Estimator | None = None, seed: int = 0
) -> TransferErrors:
    """Subspace error and excess risk on one draw. A seed gives every estimator the same tasks."""
    check_count("seed", seed, 0)
    estimator = estimator or Estimator()
    rng = np.random.default_rng(seed)
    tasks = draw_tasks(model, rng)
    classifiers = source_classifiers(tasks, model.n, estimator, rng)
    subspace = shared_subspace(classifiers, model.r, normalise=estimator.normalise)
    missed = tasks.basis - subspace @ (subspace.T @ tasks.basis)
    return TransferErrors(float(np.linalg.norm(missed)), excess_risk(tasks, subspace))
