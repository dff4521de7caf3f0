"""The four methods on one shift model: with shift, without it, and under the margin bound."""

from dataclasses import replace

import numpy as np

from acclimate.research.theory.margin_bound import FAILURE_PROBABILITY, margin_bound
from acclimate.research.theory.shift_model import ShiftModel
from acclimate.research.theory.stoc import METHODS, Experiment, Training, target_accuracies
from acclimate.research.theory.studies.result import Bars, Lines, Row, Study, seed_range, spreads

ACCURACY = "target accuracy"
SADDLE_WARNING = (
    "The features include noise but not the second signal direction, so STOC starts on a saddle "
    "and rounding error decides its accuracy. Raise k or kappa."
)
BOUND_SAMPLE_SIZES = (30, 100, 300, 1_000, 3_000, 10_000)


def with_shift(model: ShiftModel, training: Training, seed: int) -> Study:
    """The four accuracies, and their course during self-training."""
    experiment = Experiment(model, training, seed)
    features = experiment.contrastive_features()
    raw = experiment.self_trained_weights(experiment.raw_features())
    contrastive = experiment.self_trained_weights(features)

    def accuracies_at(step: int) -> dict[str, float]:
        weights = (raw[0], raw[step], contrastive[0], contrastive[step])
        return dict(zip(METHODS, map(experiment.target.accuracy, weights), strict=True))

    steps = np.unique(np.geomspace(1, training.steps + 1, 80).round().astype(int) - 1).tolist()
    course = [{"self-training step": step, **accuracies_at(step)} for step in steps]
    return Study(
        "Target accuracy under shift",
        [accuracies_at(training.steps)],
        [Lines(describe(model), course, "self-training step", METHODS, ACCURACY, log_x=True)],
        [SADDLE_WARNING] if experiment.starts_on_saddle(features) else [],
    )


def without_shift(model: ShiftModel, training: Training, seeds: int) -> Study:
    """Labels from the target itself, under both definitions of the head."""
    rows: list[Row] = []
    panels = []
    for head in ("descent", "mean"):
        setting = replace(training, shift=False, head=head)
        results = spreads([target_accuracies(model, setting, seed) for seed in seed_range(seeds)])
        rows += [{"head": head, "method": name, ACCURACY: cell} for name, cell in results.items()]
        panels.append(Bars(f"{head} head", results, ACCURACY))
    return Study(f"No shift: {training.labels} target labels, {seeds} seeds", rows, panels)


def margin_bounds(model: ShiftModel, k: int, seeds: int) -> Study:
    """The margin bound beside the exact error of ERM and CL, without shift."""

    def measure(labels: int, seed: int) -> dict[str, float]:
        experiment = Experiment(model, Training(k=k, shift=False, labels=labels), seed)
        encoders = {"ERM": experiment.raw_features(), "CL": experiment.contrastive_features()}
        result = {}
        for name, features in encoders.items():
            head = experiment.head(features)
            result[f"{name} error"] = 1 - experiment.target.accuracy(head @ features)
            result[f"{name} bound"] = margin_bound(head, experiment.signed_inputs @ features.T)
        return result

    rows: list[Row] = [
        {"labels": labels, **spreads([measure(labels, seed) for seed in seed_range(seeds)])}
        for labels in BOUND_SAMPLE_SIZES
    ]
    columns = ("ERM error", "ERM bound", "CL error", "CL bound")
    return Study(
        f"Margin bound without shift, k = {k}, {seeds} seeds",
        rows,
        [Lines(describe(model), rows, "labels", columns, "error rate", log_x=True)],
        [f"The bound has confidence {1 - FAILURE_PROBABILITY:.0%}, and is cut off at 1."],
    )


def describe(model: ShiftModel, without: str = "") -> str:
    """The model's parameters, leaving out one that a sweep varies."""
    names = ("gamma", "sigma_sp", "sigma_in_sq", "d_in", "d_sp")
    return ", ".join(f"{name} = {getattr(model, name):g}" for name in names if name != without)
