"""Robust transfer: the estimators compared, where they stop helping, and their rates."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from acclimate.research.theory.study import Bars, Cell, Lines, Row, Spread, Study, over_seeds
from acclimate.research.theory.transfer import (
    Estimator,
    RankError,
    TransferModel,
    draw_tasks,
    excess_risk,
    transfer_errors,
)

SIN_THETA = "sin_theta"
RISK = "excess_risk"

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
L2_EPSILONS = (0.0, 1.0, 1.5, 1.7, 2.0, 3.0, 5.0, 6.0, 7.0)
LINF_EPSILONS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
POOL_SIZES = (0, 30, 100, 300, 1_000, 3_000, 10_000)
RATE_LABELS = (100, 200, 400, 800, 1_600)
RATE_TASKS = (30, 60, 120, 240, 480)


def mean_errors(model: TransferModel, estimator: Estimator, seeds: int) -> dict[str, Spread]:
    return over_seeds(lambda seed: transfer_errors(model, estimator, seed)._asdict(), seeds)


def baseline_risks(model: TransferModel, seeds: int) -> dict[str, Spread]:
    """Excess risk with no subspace (W = I) and with the true one (W = B)."""

    def measure(seed: int) -> dict[str, float]:
        tasks = draw_tasks(model, np.random.default_rng(seed))
        return {"no transfer": excess_risk(tasks, None), "oracle": excess_risk(tasks, tasks.basis)}

    return over_seeds(measure, seeds)


def reference_settings(seeds: int) -> Study:
    """Five models, each made to show one of the paper's effects."""
    rows: list[Row] = []
    panels = []
    for setting, (model, compared) in SETTINGS.items():
        results = _estimator_rows(model, [STANDARD, *compared], seeds)
        results += _baseline_rows(model, seeds) if model is EQUAL else []
        panels.append(_bars(setting, results, RISK if model is EQUAL else SIN_THETA))
        rows += [{"setting": setting, **row} for row in results]
    return Study(f"Robust transfer in five settings, {seeds} seeds", rows, panels)


def estimators(
    model: TransferModel, l2: float | None, linf: float | None, unlabelled: int, seeds: int
) -> Study:
    """The standard estimator, each requested one and their combinations, on one model."""
    compared = [STANDARD]
    if l2 is not None:
        compared.append(L2(epsilon=l2))
    if linf is not None:
        compared.append(LINF(epsilon=linf))
    if unlabelled:
        compared += [replace(estimator, unlabelled=unlabelled) for estimator in compared]
    results = _estimator_rows(model, compared, seeds)
    rows = results + _baseline_rows(model, seeds)
    return Study(
        f"p = {model.p}, r = {model.r}, {len(model.norms)} tasks, n = {model.n}, {seeds} seeds",
        rows,
        [_bars("Subspace error", results, SIN_THETA), _bars("Target task", rows, RISK)],
    )


def limits(seeds: int) -> Study:
    """Each estimator against its own parameter, on a model it suits and on one it does not."""
    sweeps: dict[str, tuple[dict[str, TransferModel], dict[float, Estimator]]] = {
        "l2 epsilon": (
            {"equal norms": EQUAL, "few strong": FEW_STRONG},
            {size: L2(epsilon=size) for size in L2_EPSILONS},
        ),
        "linf epsilon": (
            {"dense": replace(SPARSE, sparsity=None), "sparse": SPARSE},
            {size: LINF(epsilon=size) for size in LINF_EPSILONS},
        ),
        "unlabelled": (
            {"norms 1": replace(FEW_LABELS, norms=EQUAL.norms), "norms 2": FEW_LABELS},
            {size: Estimator(unlabelled=size) for size in POOL_SIZES},
        ),
    }
    rows: list[Row] = []
    panels = []
    for parameter, (models, grid) in sweeps.items():
        errors = {
            size: {name: _subspace_error(model, estimator, seeds) for name, model in models.items()}
            for size, estimator in grid.items()
        }
        rows += [
            {"model": name, "parameter": parameter, "value": size, SIN_THETA: errors[size][name]}
            for name in models
            for size in grid
        ]
        curve: list[Row] = [{parameter: size, **by_model} for size, by_model in errors.items()]
        log_x = parameter == "unlabelled"
        panels.append(Lines("", curve, parameter, list(models), SIN_THETA, log_x=log_x))
    note = "A value is left out where the attack leaves too few tasks on some seed."
    return Study(f"Where the estimators stop helping, {seeds} seeds", rows, panels, [note])


def rates(seeds: int) -> Study:
    """The standard estimator's errors as labels per task, n, and tasks, T, double."""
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
        slopes = {
            metric: _log_log_slope(list(errors), [run[metric].mean for run in errors.values()])
            for metric in (SIN_THETA, RISK)
        }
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


def _baseline_rows(model: TransferModel, seeds: int) -> list[Row]:
    risks = baseline_risks(model, seeds)
    return [{"method": name, SIN_THETA: None, RISK: risk} for name, risk in risks.items()]


def _bars(title: str, rows: Sequence[Row], metric: str) -> Bars:
    return Bars(title, {str(row["method"]): row[metric] for row in rows}, metric)


def _subspace_error(model: TransferModel, estimator: Estimator, seeds: int) -> Cell:
    try:
        return mean_errors(model, estimator, seeds)[SIN_THETA]
    except RankError:
        return None


def _log_log_slope(x: Sequence[float], y: Sequence[float]) -> float:
    return float(np.polyfit(np.log(x), np.log(y), 1)[0])
