"""Studies of the four methods on the shift model, and of what contrastive pretraining learns."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import bisect

from acclimate.research.theory import stoc
from acclimate.research.theory.numerics import Array, check_scale
from acclimate.research.theory.shift_model import ShiftModel
from acclimate.research.theory.stoc import METHODS, Experiment, Training, target_accuracies
from acclimate.research.theory.study import Bars, Lines, Row, Study, over_seeds, seed_range, spreads

ACCURACY = "target accuracy"
SADDLE_WARNING = (
    "The features include noise but not the second signal direction. So STOC starts at a saddle "
    "point of its loss, and rounding error decides its accuracy. Raise k or kappa."
)


def with_shift(model: ShiftModel, seed: int, steps: int, **training: Any) -> Study:
    """Measure the four accuracies during self-training. `training` has fields of `Training`."""
    experiment = Experiment(model, Training(steps=steps, **training), seed)
    features = experiment.contrastive_features()
    raw = experiment.self_trained_weights(experiment.raw_features())
    contrastive = experiment.self_trained_weights(features)

    def accuracies_at(step: int) -> dict[str, float]:
        weights = (raw[0], raw[step], contrastive[0], contrastive[step])
        return dict(zip(METHODS, map(experiment.target.accuracy, weights), strict=True))

    shown = np.unique(np.geomspace(1, steps + 1, 80).round().astype(int) - 1).tolist()
    course = [{"self-training step": step, **accuracies_at(step)} for step in shown]
    panel = Lines(describe(model), course, "self-training step", METHODS, ACCURACY, log_x=True)
    notes = [SADDLE_WARNING] if experiment.starts_on_saddle(features) else []
    return Study("Target accuracy under shift", [accuracies_at(steps)], [panel], notes)


def without_shift(model: ShiftModel, labels: int, seeds: int, **training: Any) -> Study:
    """Measure the methods with labels from the target itself, under both kinds of head."""
    rows: list[Row] = []
    panels = []
    for head in ("descent", "mean"):
        setting = Training(shift=False, labels=labels, head=head, **training)
        results = over_seeds(partial(target_accuracies, model, setting), seeds)
        rows += [{"head": head, "method": name, ACCURACY: cell} for name, cell in results.items()]
        panels.append(Bars(f"{head} head", results, ACCURACY))
    return Study(f"No shift: {labels} target labels, {seeds} seeds", rows, panels)


def describe(model: ShiftModel, without: str = "") -> str:
    """List the model's parameters, leaving out one that a sweep varies."""
    names = ("gamma", "sigma_sp", "sigma_in_sq", "d_in", "d_sp")
    return ", ".join(f"{name} = {getattr(model, name):g}" for name in names if name != without)


def barlow_twins_solution(
    model: ShiftModel, k: int, kappa: float, unlabelled: int, seed: int
) -> Study:
    """Tabulate the top k features' exact and sampled eigenvalues, weights and scales."""
    check_scale("kappa", kappa)
    moments = Experiment(model, Training(k=k)).moments
    eigenvalues, directions = stoc.spectrum(moments)
    sampled, _ = stoc.spectrum(Experiment(model, Training(unlabelled=unlabelled), seed).moments)
    scales = stoc.regularised_scales(eigenvalues[:k], kappa)
    weights = directions[:k] @ np.stack([model.w_in, model.w_sp], axis=1)
    weights[weights[:, 0] < 0] *= -1
    rows: list[Row] = [
        {
            "feature": j + 1,
            "eigenvalue": float(eigenvalues[j]),
            "sampled": float(sampled[j]),
            "on w_in": float(weights[j, 0]),
            "on w_sp": float(weights[j, 1]),
            "scale": float(scales[j]),
        }
        for j in range(k)
    ]
    minimum, _ = stoc.regularised_objective(scales[:, None] * directions[:k], moments, kappa)
    panels = [
        Lines("Agreement between views", rows, "feature", ("sampled", "eigenvalue"), "λ"),
        Lines("Constrained solution", rows, "feature", ("on w_sp", "on w_in"), "weight"),
        Lines(f"Regularised, kappa = {kappa:g}", rows, "feature", ("scale",), "scale"),
    ]
    notes = [
        f"sampled: the eigenvalue, estimated from {unlabelled:,} points per domain.",
        f"scale: the feature's factor with kappa = {kappa:g}. The loss is then {minimum:.6f}.",
    ]
    return Study("Barlow Twins features", rows, panels, notes)


# The four methods as one quantity varies.

MARGINS = (0.1, 0.15, 0.2, 0.25, 0.35, 0.5, 0.7, 0.9, 1.0, 1.4, 2.0, 3.0)
NOISE_LEVELS = (0.1, 0.25, 0.4, 0.6, 1.0, 1.5, 2.0, 3.0, 5.0, 10.0)
FEATURE_COUNTS = (1, 2, 3, 5, 10, 15, 25)
KAPPAS = (0.02, 0.05, 0.1, 0.2, 0.22, 0.25, 0.3, 0.5, 1.0, 2.0, 5.0, 10.0)
CHECKPOINTS = (0, 10, 30, 100, 300, 500, 1_000, 2_000, stoc.DESCENT_STEPS)
SAMPLE_SIZES = (30, 100, 300, 1_000, 3_000, 10_000)
SAMPLED_LABELS = 100
"""The size of a small labelled sample."""
SUCCESS = 0.99


def sweep(over: str, model: ShiftModel, k: int | None) -> Study:
    """Measure the four accuracies against the "margin", the "noise", "k" or "kappa"."""
    counts = [count for count in FEATURE_COUNTS if count < model.dimension] + [model.dimension]
    sweeps: dict[str, tuple[str, str, Sequence[float]]] = {
        "margin": ("gamma", "gamma", MARGINS),
        "noise": ("sigma_sp", "sigma_sp", NOISE_LEVELS),
        "k": ("k", "the number of features", counts),
        "kappa": ("kappa", "the whitening penalty", KAPPAS),
    }
    name, title, values = sweeps[over]

    def experiment(value: Any) -> Experiment:
        if hasattr(model, name):
            return Experiment(replace(model, **{name: value}), Training(k=k))
        return Experiment(model, replace(Training(k=k), **{name: value}))

    rows: list[Row] = [{name: value, **_accuracies(experiment(value))} for value in values]
    notes = []
    if any(row["CL"] is None for row in rows):
        notes.append("CL and STOC are left out where no feature depends on the label.")
    if any(row["STOC"] is None and row["CL"] is not None for row in rows):
        notes.append("STOC is left out where it starts at a saddle point, so rounding decides it.")
    if hasattr(model, name):
        notes += _transitions(rows, name, experiment)
    panel = Lines(describe(model, name), rows, name, METHODS, ACCURACY, log_x=True)
    return Study(f"Accuracy against {title}", rows, [panel], notes)


def pretraining(model: ShiftModel, k: int, kappa: float, seeds: int) -> Study:
    """Measure CL and STOC from checkpoints of gradient descent on objective (7)."""
    experiment = Experiment(model, Training(k=k, kappa=kappa))

    def measure(features: Array) -> dict[str, float]:
        loss, _ = stoc.regularised_objective(features, experiment.moments, kappa)
        before, after = experiment.before_and_after(features)
        return {"loss": loss, "CL": before, "STOC": after}

    optimum = measure(experiment.contrastive_features())
    runs: dict[int, list[dict[str, float]]] = {step: [] for step in CHECKPOINTS}
    for seed in seed_range(seeds):
        iterates = stoc.pretrain(experiment.moments, k, kappa, np.random.default_rng(seed))
        for step, features in enumerate(iterates):
            if step in runs:
                runs[step].append(measure(features))
    rows: list[Row] = [{"step": step, **spreads(results)} for step, results in runs.items()]
    title = f"Accuracy during pretraining: k = {k}, kappa = {kappa:g}, {seeds} seeds"
    panels = [
        Lines("Heads on the checkpoint", rows, "step", ("CL", "STOC"), ACCURACY, log_x=True),
        Lines("Regularised Barlow Twins", rows, "step", ("loss",), "loss", log_x=True),
    ]
    return Study(title, rows, panels, [f"At the optimum: {_listed(optimum)}"])


def sample_size(model: ShiftModel, k: int | None, seeds: int) -> Study:
    """Measure the methods from finite samples, as the unlabelled pool grows."""
    rows: list[Row] = []
    for size in (size for size in SAMPLE_SIZES if size >= model.dimension):
        training = Training(k=k, labels=SAMPLED_LABELS, unlabelled=size)
        results = over_seeds(partial(target_accuracies, model, training), seeds)
        rows.append({"unlabelled": size, **results})
    exact = target_accuracies(model, Training(k=k))
    title = f"Accuracy from samples: {SAMPLED_LABELS} source labels, {seeds} seeds"
    panel = Lines(describe(model), rows, "unlabelled", METHODS, ACCURACY, log_x=True)
    return Study(title, rows, [panel], [f"With infinite data: {_listed(exact)}"])


def _listed(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in values.items())


def _transitions(rows: Sequence[Any], name: str, at: Callable[[float], Experiment]) -> list[str]:
    """Say where between the `rows` of a sweep self-training starts or stops succeeding."""

    def lead(value: float, method: str) -> float:
        return at(value).accuracies()[method] - SUCCESS

    notes = []
    for method, (low, high) in itertools.product(("ST", "STOC"), itertools.pairwise(rows)):
        before, after = low[method], high[method]
        if None not in (before, after) and (before > SUCCESS) != (after > SUCCESS):
            boundary = bisect(lead, low[name], high[name], (method,), rtol=1e-4)
            side = "above" if after > SUCCESS else "below"
            notes.append(f"{method} exceeds {SUCCESS} {side} {name} = {boundary:.3f}.")
    return notes


def _accuracies(experiment: Experiment) -> dict[str, float | None]:
    """Return the four accuracies. One that is undefined is None, so that a sweep goes on."""
    erm, st = experiment.before_and_after(experiment.raw_features())
    try:
        features = experiment.contrastive_features()
        before, after = experiment.before_and_after(features)
    except stoc.UselessFeaturesError:
        return {"ERM": erm, "ST": st, "CL": None, "STOC": None}
    on_saddle = experiment.starts_on_saddle(features)
    return {"ERM": erm, "ST": st, "CL": before, "STOC": None if on_saddle else after}
