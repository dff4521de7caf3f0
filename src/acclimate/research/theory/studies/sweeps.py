"""The four methods as one quantity varies."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from acclimate.research.theory import barlow_twins
from acclimate.research.theory.arrays import Array
from acclimate.research.theory.shift_model import ShiftModel
from acclimate.research.theory.stoc import METHODS, Experiment, Training, target_accuracies
from acclimate.research.theory.studies.methods import ACCURACY, describe
from acclimate.research.theory.studies.result import Lines, Row, Study, seed_range, spreads

MARGINS = (0.1, 0.15, 0.2, 0.25, 0.35, 0.5, 0.7, 0.9, 1.0, 1.4, 2.0, 3.0)
NOISE_LEVELS = (0.1, 0.25, 0.4, 0.6, 1.0, 1.5, 2.0, 3.0, 5.0, 10.0)
FEATURE_COUNTS = (1, 2, 3, 5, 10, 15, 25)
KAPPAS = (0.02, 0.05, 0.1, 0.2, 0.22, 0.25, 0.3, 0.5, 1.0, 2.0, 5.0, 10.0)
CHECKPOINTS = (0, 10, 30, 100, 300, 500, 1_000, 2_000, barlow_twins.DESCENT_STEPS)
SAMPLE_SIZES = (30, 100, 300, 1_000, 3_000, 10_000)
SAMPLED_LABELS = 100
SUCCESS = 0.99
BISECTIONS = 10


def margin(model: ShiftModel, k: int | None) -> Study:
    return _model_sweep("gamma", MARGINS, lambda value: replace(model, gamma=value), k)


def noise(model: ShiftModel, k: int | None) -> Study:
    return _model_sweep("sigma_sp", NOISE_LEVELS, lambda value: replace(model, sigma_sp=value), k)


def feature_count(model: ShiftModel) -> Study:
    counts = [k for k in FEATURE_COUNTS if k < model.dimension] + [model.dimension]
    rows: list[Row] = [{"k": k, **_accuracies(Experiment(model, Training(k=k)))} for k in counts]
    panel = Lines(describe(model), rows, "k", METHODS, ACCURACY, log_x=True)
    return Study("Accuracy against the number of features", rows, [panel], _gap_notes(rows))


def regulariser(model: ShiftModel, k: int | None) -> Study:
    rows: list[Row] = [
        {"kappa": kappa, **_accuracies(Experiment(model, Training(k=k, kappa=kappa)))}
        for kappa in KAPPAS
    ]
    panel = Lines(describe(model), rows, "kappa", METHODS, ACCURACY, log_x=True)
    return Study("Accuracy against the whitening penalty", rows, [panel], _gap_notes(rows))


def pretraining(model: ShiftModel, k: int | None, kappa: float, seeds: int) -> Study:
    """CL and STOC from checkpoints of gradient descent on objective (7)."""
    experiment = Experiment(model, Training(k=k, kappa=kappa))

    def measure(features: Array) -> dict[str, float]:
        loss, _ = barlow_twins.regularised_objective(features, experiment.moments, kappa)
        cl, stoc = experiment.before_and_after(features)
        return {"loss": loss, "CL": cl, "STOC": stoc}

    optimum = measure(experiment.contrastive_features())
    runs: dict[int, list[dict[str, float]]] = {step: [] for step in CHECKPOINTS}
    for seed in seed_range(seeds):
        rng = np.random.default_rng(seed)
        iterates = barlow_twins.pretrain(experiment.moments, experiment.k, kappa, rng)
        for step, features in enumerate(iterates):
            if step in runs:
                runs[step].append(measure(features))
    rows: list[Row] = [{"step": step, **spreads(results)} for step, results in runs.items()]
    return Study(
        f"Accuracy during pretraining: k = {experiment.k}, kappa = {kappa:g}, {seeds} seeds",
        rows,
        [
            Lines("Heads on the checkpoint", rows, "step", ("CL", "STOC"), ACCURACY, log_x=True),
            Lines("Regularised Barlow Twins", rows, "step", ("loss",), "loss", log_x=True),
        ],
        ["At the optimum: " + ", ".join(f"{name} {value:.4f}" for name, value in optimum.items())],
    )


def sample_size(model: ShiftModel, k: int | None, seeds: int) -> Study:
    """Every stage from finite samples, as the unlabelled pool grows."""
    rows: list[Row] = []
    for size in (size for size in SAMPLE_SIZES if size >= model.dimension):
        training = Training(k=k, labels=SAMPLED_LABELS, unlabelled=size)
        runs = [target_accuracies(model, training, seed) for seed in seed_range(seeds)]
        rows.append({"unlabelled": size, **spreads(runs)})
    exact = target_accuracies(model, Training(k=k))
    return Study(
        f"Accuracy from samples: {SAMPLED_LABELS} source labels, {seeds} seeds",
        rows,
        [Lines(describe(model), rows, "unlabelled", METHODS, ACCURACY, log_x=True)],
        ["In the population: " + ", ".join(f"{name} {value:.4f}" for name, value in exact.items())],
    )


def transition(succeeds: Callable[[float], bool], low: float, high: float) -> float:
    """Bisect for the value between `low` and `high` at which `succeeds` changes."""
    at_low = succeeds(low)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if succeeds(middle) == at_low else (low, middle)
    return (low + high) / 2


def _model_sweep(
    name: str, values: Sequence[float], vary: Callable[[float], ShiftModel], k: int | None
) -> Study:
    training = Training(k=k)
    results = {value: _accuracies(Experiment(vary(value), training)) for value in values}
    rows: list[Row] = [{name: value, **result} for value, result in results.items()]
    notes = _gap_notes(rows)
    for method, (low, high) in itertools.product(("ST", "STOC"), itertools.pairwise(values)):
        before, after = results[low][method], results[high][method]
        if before is None or after is None or (before > SUCCESS) == (after > SUCCESS):
            continue

        def succeeds(value: float, method: str = method) -> bool:
            return target_accuracies(vary(value), training)[method] > SUCCESS

        side, boundary = "above" if after > SUCCESS else "below", transition(succeeds, low, high)
        notes.append(f"{method} exceeds {SUCCESS} {side} {name} = {boundary:.3f}.")
    panel = Lines(describe(vary(values[0]), name), rows, name, METHODS, ACCURACY, log_x=True)
    return Study(f"Accuracy against {name}", rows, [panel], notes)


def _accuracies(experiment: Experiment) -> dict[str, float | None]:
    """The four accuracies, with a gap where one is undefined instead of ending the sweep."""
    erm, st = experiment.before_and_after(experiment.raw_features())
    try:
        features = experiment.contrastive_features()
        cl, stoc = experiment.before_and_after(features)
    except barlow_twins.UselessFeaturesError:
        return {"ERM": erm, "ST": st, "CL": None, "STOC": None}
    on_saddle = experiment.starts_on_saddle(features)
    return {"ERM": erm, "ST": st, "CL": cl, "STOC": None if on_saddle else stoc}


def _gap_notes(rows: Sequence[Row]) -> list[str]:
    notes = []
    if any(row["CL"] is None for row in rows):
        notes.append("CL and STOC are left out where no feature depends on the label.")
    if any(row["STOC"] is None and row["CL"] is not None for row in rows):
        notes.append("STOC is left out where it starts on a saddle, so that rounding decides it.")
    return notes
