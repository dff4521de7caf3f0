"""Deng et al.'s model, reconstructed from their appendix: tasks that share a subspace."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from acclimate.errors import AcclimateError
from acclimate.research.theory.arrays import Array
from acclimate.research.theory.checks import check_count, check_fits_in_memory, check_scale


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
