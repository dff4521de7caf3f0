"""Deng et al.'s model of tasks that share a subspace, its estimators, and the studies of them.

The model is reconstructed from the paper's appendix.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.random import Generator

from acclimate.errors import AcclimateError
from acclimate.research.theory import numerics
from acclimate.research.theory.numerics import Array, check_count, check_scale, unit
from acclimate.research.theory.study import Bars, Cell, Lines, Row, Spread, Study, over_seeds


class Tasks(NamedTuple):
    """One draw of the model. An estimate is the mean of y·x over a task's labelled points."""

    basis: Array  # B, (p, r)
    source_means: Array  # (T, p)
    source_estimates: Array  # (T, p)
    target_mean: Array  # (p,)
    target_estimate: Array  # (p,)


@dataclass(frozen=True, kw_only=True)
class TransferModel:
    """The model of Deng et al. 2021, in which the signals of many tasks lie in one subspace.

    Task t has the label y = ±1 and the input x = y·B·a_t + Normal(0, I_p). The columns of B span
    the shared subspace, and a_t has a random direction.

    Attributes:
        p: The dimension of the inputs.
        r: The dimension of the shared subspace, which is the number of columns of B.
        norms: The strength ‖a_t‖ of each source task's signal. The target task's is 1.
        n: The number of labels per source task.
        sparsity: The number of nonzero rows of B. With None, all rows are nonzero.
        target_labels: The number of labels for the target task. None means infinitely many.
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
        numerics.check_fits_in_memory("p", self.p, len(self.norms))
        for norm in set(self.norms):
            check_scale("A task's norm", norm, allow_zero=True)
        if self.sparsity is not None:
            check_count("sparsity", self.sparsity, self.r, self.p, "between r and p")
        if self.target_labels is not None:
            check_count("target_labels", self.target_labels)


def draw_tasks(model: TransferModel, rng: Generator) -> Tasks:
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
        attack: The norm of the attack in adversarial training. With None, there is no attack.
        epsilon: The size of the attack.
        unlabelled: The number of unlabelled points per task that get pseudo-labels first.
        normalise: Whether the classifiers are scaled to unit length before the shared subspace is
            estimated from them, as in the paper.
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
        numerics.check_fits_in_memory("unlabelled", self.unlabelled, 1)


class TransferErrors(NamedTuple):
    sin_theta: float  # ‖B - WWᵀB‖_F
    excess_risk: float  # ‖μ_target‖ - βᵀμ_target


def pseudo_labelled_sum(mean: Array, teacher: Array, count: int, rng: Generator) -> Array:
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


def source_classifiers(tasks: Tasks, n: int, estimator: Estimator, rng: Generator) -> Array:
    """Return one row (T, p) per task, minimising the worst-case linear loss up to scale."""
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
    """Return W (p, r), the top r singular directions of the nonzero classifiers (T, p)."""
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
    """Return ‖μ‖ - βᵀμ on the target, for β ∝ WWᵀμ̂. Without a subspace, W = I."""
    classifier = tasks.target_estimate
    if subspace is not None:
        classifier = subspace @ (subspace.T @ classifier)
    # A subspace orthogonal to the target gives the zero classifier, which gains nothing.
    gain = unit(classifier) @ tasks.target_mean if classifier.any() else 0.0
    return float(np.linalg.norm(tasks.target_mean) - gain)


def transfer_errors(
    model: TransferModel, estimator: Estimator | None = None, seed: int = 0
) -> TransferErrors:
    """Draw tasks from the model, and return the estimator's `sin_theta` and `excess_risk`.

    `sin_theta` is the error of the estimated subspace. `excess_risk` is how much higher the loss on
    the target task is than the best classifier's. For both, 0 is perfect. With the same seed, every
    estimator gets the same tasks.
    """
    check_count("seed", seed, 0)
    estimator = estimator or Estimator()
    rng = np.random.default_rng(seed)
    tasks = draw_tasks(model, rng)
    classifiers = source_classifiers(tasks, model.n, estimator, rng)
    subspace = shared_subspace(classifiers, model.r, normalise=estimator.normalise)
    missed = tasks.basis - subspace @ (subspace.T @ tasks.basis)
    return TransferErrors(float(np.linalg.norm(missed)), excess_risk(tasks, subspace))


# The studies: the estimators compared, where they stop helping, and their rates.

SIN_THETA, RISK = TransferErrors._fields

EQUAL = TransferModel()
FEW_STRONG = TransferModel(norms=(0.5,) * 50 + (6.0,) * 10)
SPARSE = TransferModel(p=400, sparsity=10, n=100)
FEW_LABELS = TransferModel(n=20, norms=(2.0,) * 60)
HALF_STRONG = TransferModel(norms=(0.5,) * 30 + (2.0,) * 30)

STANDARD = Estimator()
PSEUDO = Estimator(unlabelled=1_000)
L2, LINF = partial(Estimator, attack="l2"), partial(Estimator, attack="linf")
SETTINGS = {
    "equal norms": (EQUAL, []),
    "few strong": (FEW_STRONG, [L2(epsilon=3), Estimator(normalise=False)]),
    "sparse": (SPARSE, [LINF(epsilon=0.15)]),
    "few labels": (FEW_LABELS, [PSEUDO]),
    "half strong": (HALF_STRONG, [L2(epsilon=2), PSEUDO, L2(epsilon=1.5, unlabelled=1_000)]),
}
"""Each model, with the estimators that are compared with the standard one on it."""
SWEPT_ESTIMATORS: dict[str, dict[float, Estimator]] = {
    "l2 epsilon": {e: L2(epsilon=e) for e in (0.0, 1.0, 1.5, 1.7, 2.0, 3.0, 5.0, 6.0, 7.0)},
    "linf epsilon": {e: LINF(epsilon=e) for e in (0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)},
    "unlabelled": {n: Estimator(unlabelled=n) for n in (0, 30, 100, 300, 1_000, 3_000, 10_000)},
}
SWEPT_MODELS = {
    "l2 epsilon": {"equal norms": EQUAL, "few strong": FEW_STRONG},
    "linf epsilon": {"dense": replace(SPARSE, sparsity=None), "sparse": SPARSE},
    "unlabelled": {"norms 1": replace(FEW_LABELS, norms=EQUAL.norms), "norms 2": FEW_LABELS},
}
"""For each parameter, a model on which it helps little or not at all, and one on which it helps."""
RATE_LABELS = (100, 200, 400, 800, 1_600)
RATE_TASKS = (30, 60, 120, 240, 480)
MOST_TASKS = 100_000


def mean_errors(model: TransferModel, estimator: Estimator, seeds: int) -> dict[str, Spread]:
    return over_seeds(lambda seed: transfer_errors(model, estimator, seed)._asdict(), seeds)


def reference_settings(seeds: int) -> Study:
    """Compare the estimators on five models, each made to show one of the paper's effects."""
    rows: list[Row] = []
    panels = []
    for setting, (model, compared) in SETTINGS.items():
        results = _estimator_rows(model, [STANDARD, *compared], seeds)
        results += _bounding_rows(model, seeds) if model is EQUAL else []
        panels.append(_bars(setting, results, RISK if model is EQUAL else SIN_THETA))
        rows += [{"setting": setting, **row} for row in results]
    return Study(f"Robust transfer in five settings, {seeds} seeds", rows, panels)


def estimators(
    tasks: str, l2: float | None, linf: float | None, unlabelled: int, seeds: int, **parameters: Any
) -> Study:
    """Compare the standard estimator, those requested and their combinations, on one model.

    `tasks` gives that `TransferModel` its norms, and `parameters` are its other fields.
    """
    model, attacks = TransferModel(norms=_parse_norms(tasks), **parameters), {L2: l2, LINF: linf}
    compared = [STANDARD, *(one(epsilon=size) for one, size in attacks.items() if size is not None)]
    if unlabelled:
        compared += [replace(estimator, unlabelled=unlabelled) for estimator in compared]
    results = _estimator_rows(model, compared, seeds)
    rows = results + _bounding_rows(model, seeds)
    title = f"p = {model.p}, r = {model.r}, {len(model.norms)} tasks, n = {model.n}, {seeds} seeds"
    panels = [_bars("Subspace error", results, SIN_THETA), _bars("Target task", rows, RISK)]
    return Study(title, rows, panels)


def _parse_norms(text: str) -> tuple[float, ...]:
    """Return the norm of each task, from groups that are written like "50x0.5,10x6"."""
    with suppress(ValueError):
        pairs = (group.split("x") for group in text.split(","))
        groups = [(int(count), float(norm)) for count, norm in pairs]
        if all(1 <= count <= MOST_TASKS for count, _ in groups):
            return tuple(norm for count, norm in groups for _ in range(count))
    raise AcclimateError(
        f"Cannot use --tasks {text!r}. Write groups as COUNTxNORM, such as 50x0.5,10x6, "
        f"with counts from 1 to {MOST_TASKS:,}."
    )


def limits(seeds: int) -> Study:
    """Sweep each estimator's parameter, on a model that it suits and on one that it does not."""
    rows: list[Row] = []
    panels = []
    for parameter, models in SWEPT_MODELS.items():
        curve: dict[float, dict[str, Cell]] = {}
        for name, (size, estimator) in product(models, SWEPT_ESTIMATORS[parameter].items()):
            error = _subspace_error(models[name], estimator, seeds)
            rows.append({"model": name, "parameter": parameter, "value": size, SIN_THETA: error})
            curve.setdefault(size, {parameter: size})[name] = error
        log_x = parameter == "unlabelled"
        panels.append(Lines("", [*curve.values()], parameter, [*models], SIN_THETA, log_x=log_x))
    note = "A value is missing if, for some seed, the attack removes too many source tasks."
    return Study(f"Where the estimators stop helping, {seeds} seeds", rows, panels, [note])


def rates(seeds: int) -> Study:
    """Measure the standard estimator's errors as labels per task, n, and tasks, T, double."""
    # With a sampled target mean, that sample's own error would put a floor under the risk.
    base = TransferModel(n=100, target_labels=None)
    sweeps = {
        "n": {n: replace(base, n=n) for n in RATE_LABELS},
        "T": {tasks: replace(base, norms=(1.0,) * tasks) for tasks in RATE_TASKS},
    }
    rows: list[Row] = []
    panels = []
    for name, models in sweeps.items():
        errors = {size: mean_errors(model, STANDARD, seeds) for size, model in models.items()}
        slopes = {metric: _log_log_slope(errors, metric) for metric in (SIN_THETA, RISK)}
        rows += [{"sweep": name, "size": size, **run} for size, run in errors.items()]
        rows.append({"sweep": name, "size": "log-log slope", **slopes})
        curve: list[Row] = [{name: size, **run} for size, run in errors.items()]
        title = f"slopes {slopes[SIN_THETA]:.2f} and {slopes[RISK]:.2f}"
        panels.append(Lines(title, curve, name, list(slopes), "error", log_x=True, log_y=True))
    return Study(f"Rates in labels per task (n) and tasks (T), {seeds} seeds", rows, panels)


def _name(estimator: Estimator) -> str:
    parts = ["pseudo"] if estimator.unlabelled else []
    if estimator.attack:
        parts.append(f"{estimator.attack}({estimator.epsilon:g})")
    if not estimator.normalise:
        parts.append("unnormalised")
    return " + ".join(parts) or "standard"


def _estimator_rows(model: TransferModel, compared: Sequence[Estimator], seeds: int) -> list[Row]:
    return [{"method": _name(each), **mean_errors(model, each, seeds)} for each in compared]


def _bounding_rows(model: TransferModel, seeds: int) -> list[Row]:
    """Return the excess risk with no subspace (W = I) and with the true one (W = B)."""

    def measure(seed: int) -> dict[str, float]:
        tasks = draw_tasks(model, np.random.default_rng(seed))
        return {"no transfer": excess_risk(tasks, None), "oracle": excess_risk(tasks, tasks.basis)}

    risks = over_seeds(measure, seeds)
    return [{"method": name, SIN_THETA: None, RISK: risk} for name, risk in risks.items()]


def _bars(title: str, rows: Sequence[Row], metric: str) -> Bars:
    return Bars(title, {str(row["method"]): row[metric] for row in rows}, metric)


def _subspace_error(model: TransferModel, estimator: Estimator, seeds: int) -> Cell:
    """Return the mean sin θ, or None if on some seed the attack leaves too few tasks."""
    try:
        return mean_errors(model, estimator, seeds)[SIN_THETA]
    except RankError:
        return None


def _log_log_slope(errors: dict[int, dict[str, Spread]], metric: str) -> float:
    """Return the slope of a metric's mean against the size of the sweep, on log-log axes."""
    means = [run[metric].mean for run in errors.values()]
    return float(np.polyfit(np.log(list(errors)), np.log(means), 1)[0])
