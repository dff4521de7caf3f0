"""What contrastive pretraining learns, and how the theorems about it compare."""

import numpy as np

from acclimate.research.theory.barlow_twins import (
    regularised_objective,
    regularised_scales,
    spectrum,
)
from acclimate.research.theory.checks import check_scale
from acclimate.research.theory.shift_model import ShiftModel
from acclimate.research.theory.stoc import Experiment, Training
from acclimate.research.theory.studies.methods import SADDLE_WARNING
from acclimate.research.theory.studies.result import Lines, Row, Study
from acclimate.research.theory.theorems import SignalPlane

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
