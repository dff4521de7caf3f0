"""What contrastive pretraining learns, and how the theorems about it compare."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from acclimate.research.theory import stoc as barlow_twins
from acclimate.research.theory.numerics import Array, check_scale
from acclimate.research.theory.shift_model import FAILURE_PROBABILITY, ShiftModel, margin_bound
from acclimate.research.theory.stoc import (
    METHODS,
    Experiment,
    SignalPlane,
    Training,
    regularised_objective,
    regularised_scales,
    spectrum,
    target_accuracies,
)
from acclimate.research.theory.study import Bars, Lines, Row, Study, seed_range, spreads

# The four methods on one shift model: with shift, without it, and under the margin bound.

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


# What contrastive pretraining learns, and how the theorems about it compare.

# An accuracy this close to a predicted one agrees with it.
TOLERANCE = 1e-3
# A ratio this close to its limit, in relative terms, has reached it.
LIMIT_TOLERANCE = 0.05


def barlow_twins_solution(
    model: ShiftModel, k: int, kappa: float, unlabelled: int, seed: int
) -> Study:
    """The top k features: exact and sampled eigenvalues, weights, and regularised scales."""
    check_scale("kappa", kappa)
    moments = Experiment(model, Training(k=k)).moments
    eigenvalues, directions = spectrum(moments)
    sampled, _ = spectrum(Experiment(model, Training(unlabelled=unlabelled), seed).moments)
    scales = regularised_scales(eigenvalues[:k], kappa)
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
    minimum, _ = regularised_objective(scales[:, None] * directions[:k], moments, kappa)
    return Study(
        "Barlow Twins features",
        rows,
        [
            Lines("Agreement between views", rows, "feature", ("sampled", "eigenvalue"), "λ"),
            Lines("Constrained solution", rows, "feature", ("on w_sp", "on w_in"), "weight"),
            Lines(f"Regularised, kappa = {kappa:g}", rows, "feature", ("scale",), "scale"),
        ],
        [
            f"sampled: the eigenvalue from {unlabelled:,} points per domain.",
            f"scale: the factor under kappa = {kappa:g}, where the least loss is {minimum:.6f}.",
        ],
    )


def theorems(model: ShiftModel, k: int | None) -> Study:
    """Each theorem's formula beside the measured value, and the approach to their limit."""
    plane = SignalPlane.of(model)
    experiment = Experiment(model, Training(k=k))
    erm, st, cl, stoc = experiment.accuracies().values()

    def row(claim: str, formula: float, measured: float, held: bool | None) -> Row:
        verdict = "not covered" if held is None else "yes" if held else "no"
        return {"claim": claim, "formula": formula, "measured": measured, "held": verdict}

    def equal(claim: str, formula: float, measured: float, *, covered: bool = True) -> Row:
        held = abs(measured - formula) <= TOLERANCE
        return row(claim, formula, measured, held if covered else None)

    def at_least(claim: str, formula: float, measured: float) -> Row:
        return row(claim, formula, measured, measured >= formula - TOLERANCE)

    def near(claim: str, formula: float, measured: float) -> Row:
        return row(claim, formula, measured, abs(measured / formula - 1) <= LIMIT_TOLERANCE)

    (first, second), (first_limit, second_limit) = plane.ratios(), plane.limiting_ratios()
    rows = [
        equal("ERM accuracy", plane.erm_accuracy(), erm),
        equal("Theorem 2: ST is at chance", 0.5, st, covered=plane.meets_theorem_2()),
        equal("Theorem 9: ST is at chance", 0.5, st, covered=plane.meets_theorem_9()),
        near("Theorem 14: c1/c3 tends to", first_limit, first),
        near("Theorem 14: |c2/c4| tends to", second_limit, second),
        at_least("Corollary 6: CL at least", plane.cl_lower_bound(), cl),
        at_least("Theorem 16: STOC at least", plane.stoc_lower_bound(), stoc),
    ]
    approach = [_ratios_to_limits(plane.towards_limit(10 ** (half / 2))) for half in range(11)]
    columns = ("c1/c3", "|c2/c4|", "CL's w_in/w_sp")
    far = ", ".join(f"{name} {approach[-1][name]:.3f}" for name in columns)
    notes = [
        f"Theorem 14 and Corollary 6 are asymptotic. Within {LIMIT_TOLERANCE:.0%} counts as held.",
        f"Measured / formula at d_sp = {approach[-1]['d_sp']:,.0f}: {far}.",
        "Theorem 16's bound is shown whether or not its hypotheses are met.",
        f"Theorem 7 assumes d_sp ≤ {plane.theorem_7_largest_d_sp():.3g}; here it is {model.d_sp}.",
    ]
    if experiment.starts_on_saddle(experiment.contrastive_features()):
        notes.append(SADDLE_WARNING)
    title = "Towards the limit: gamma·√d_sp and sigma_sp/√d_sp fixed"
    panel = Lines(title, approach, "d_sp", columns, "measured / formula", log_x=True)
    return Study("The theorems beside measured values", rows, [panel], notes)


def _ratios_to_limits(plane: SignalPlane) -> dict[str, float]:
    (first, second), (first_limit, second_limit) = plane.ratios(), plane.limiting_ratios()
    return {
        "d_sp": plane.d_sp,
        "c1/c3": first / first_limit,
        "|c2/c4|": second / second_limit,
        "CL's w_in/w_sp": plane.cl_ratio() / plane.amplification,
    }


# The four methods as one quantity varies.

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
