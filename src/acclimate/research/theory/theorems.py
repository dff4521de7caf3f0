"""Garg et al.'s theorems and the margin bound: their formulas, beside measured values."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import ndtr

from acclimate.errors import AcclimateError
from acclimate.research.theory.numerics import SMALLEST_SCALE, Array
from acclimate.research.theory.shift_model import ShiftModel
from acclimate.research.theory.stoc import Experiment, Training, ViewMoments, spectrum
from acclimate.research.theory.stoc_studies import SADDLE_WARNING, SAMPLE_SIZES, describe
from acclimate.research.theory.study import Lines, Row, Study, over_seeds

# An accuracy this close to a predicted one agrees with it.
TOLERANCE = 1e-3
# A ratio this close to its limit, in relative terms, has reached it.
LIMIT_TOLERANCE = 0.05


@dataclass(frozen=True)
class SignalPlane:
    """The model restricted to span(w_in, w_sp), which holds φ₁ and φ₂.

    Its matrices are 2 by 2 whatever d_sp is, so it can follow the theorems to their limit:
    d_sp grows while K₁ = gamma·√d_sp and K₂ = sigma_sp/√d_sp stay fixed.
    """

    gamma: float
    sigma_sp: float
    d_sp: float
    d_in: int
    sigma_in_sq: float

    @classmethod
    def of(cls, model: ShiftModel) -> "SignalPlane":
        if model.w_star is not None:
            raise AcclimateError("The theorems assume the default w_star. Leave it unset.")
        if model.d_in < 2 or min(model.sigma_sp, model.sigma_in_sq) < SMALLEST_SCALE:
            raise AcclimateError(
                "The theorems divide by the noise in both parts of the input. Use d_in of at "
                f"least 2, and sigma_sp and sigma_in_sq of at least {SMALLEST_SCALE:g}."
            )
        return cls(model.gamma, model.sigma_sp, model.d_sp, model.d_in, model.sigma_in_sq)

    def towards_limit(self, factor: float) -> "SignalPlane":
        """Return the model with `factor` times d_sp and the same K₁ and K₂."""
        root = math.sqrt(factor)
        gamma, sigma_sp = self.gamma / root, self.sigma_sp * root
        return replace(self, gamma=gamma, sigma_sp=sigma_sp, d_sp=self.d_sp * factor)

    @property
    def k1(self) -> float:
        return self.gamma * math.sqrt(self.d_sp)

    @property
    def k2_sq(self) -> float:
        return self.sigma_sp**2 / self.d_sp

    @property
    def coordinate_noise(self) -> float:
        """The variance of one invariant coordinate given the label."""
        return self.sigma_in_sq * (1 - 1 / self.d_in)

    @property
    def amplification(self) -> float:
        """L' of Corollary 6: K₁K₂² / (sigma_in_sq·(1 - 1/d_in))."""
        return self.k1 * self.k2_sq / self.coordinate_noise

    def moments(self) -> ViewMoments:
        """Return Σ_A and Σ̃ in the basis (w_in, w_sp) (Lemma 24)."""
        spurious = (self.d_sp + self.sigma_sp**2) / 2
        pooled = np.array([[self.gamma**2, self.k1 / 2], [self.k1 / 2, spurious]])
        diagonal = [self.gamma**2 / self.d_in + self.coordinate_noise, (1 + self.sigma_sp**2) / 2]
        return ViewMoments(within=pooled / 4 + np.diag(diagonal) / 12, across=pooled / 4)

    def features(self) -> Array:
        """Return [[c₁, c₃], [c₂, c₄]], the weights of φ₁ and φ₂ on w_in and w_sp. c₁, c₂ ≥ 0."""
        _, directions = spectrum(self.moments())
        return np.where(directions[:, :1] < 0, -directions, directions)

    def ratios(self) -> tuple[float, float]:
        """Return the exact c₁/c₃ and |c₂/c₄|."""
        (c1, c3), (c2, c4) = self.features()
        return float(c1 / c3), float(abs(c2 / c4))

    def limiting_ratios(self) -> tuple[float, float]:
        """Theorem 14: c₁/c₃ → L'/2L and |c₂/c₄| → L·√d_sp/gamma, where L = 1 + K₂²."""
        big_l = 1 + self.k2_sq
        return self.amplification / (2 * big_l), big_l * math.sqrt(self.d_sp) / self.gamma

    def cl_ratio(self) -> float:
        """Return the ratio of the weights on w_in and w_sp, for the mean head on φ₁ and φ₂."""
        features = self.features()
        invariant, spurious = features.T @ features @ [self.gamma, math.sqrt(self.d_sp)]
        return float(invariant / spurious)

    def accuracy(self, ratio: float) -> float:
        """Return the target accuracy of the weights ratio·w_in ± w_sp: N(ratio·gamma/sigma_sp)."""
        return float(ndtr(ratio * self.gamma / self.sigma_sp))

    def erm_accuracy(self) -> float:
        """Return N(gamma² / (sigma_sp·√d_sp)), since ERM's weights are the source mean."""
        return self.accuracy(self.gamma / math.sqrt(self.d_sp))

    def cl_lower_bound(self) -> float:
        """Corollary 6, which is asymptotic: N(L'·gamma/sigma_sp)."""
        return self.accuracy(self.amplification)

    def stoc_lower_bound(self) -> float:
        """Theorem 16: N(|c₂/c₄|·gamma/sigma_sp), the accuracy of φ₂ alone."""
        return self.accuracy(self.ratios()[1])

    def meets_theorem_2(self) -> bool:
        return self.sigma_sp >= 1 and self.gamma < 1 / (2 * self.sigma_sp)

    def meets_theorem_9(self) -> bool:
        return self.sigma_sp >= 1 and self.gamma <= 1 / (2 * math.sqrt(self.sigma_sp))

    def theorem_7_largest_d_sp(self) -> float:
        """Theorem 7 assumes d_sp ≤ K₁²·K₂^(2/3)."""
        return self.k1**2 * math.cbrt(self.k2_sq)


def theorems_study(model: ShiftModel, k: int | None) -> Study:
    """Set each theorem's formula beside the measured value, and follow them to their limit."""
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
        f"Theorem 14 and Corollary 6 hold only as d_sp grows. Theorem 14 counts as held if the "
        f"measured value is within {LIMIT_TOLERANCE:.0%} of the formula.",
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


FAILURE_PROBABILITY = 0.05


def margin_bound(head: Array, signed_features: Array) -> float:
    """Bound the error of a unit head (k,) from its n labelled rows y·z (n, k).

    For every margin ξ at once, with probability 1 - δ, the error is at most

        share(y·hᵀz < ξ) + 4R/(ξ√n) + √(log log₂(4R/ξ) / n) + √(log(1/δ) / 2n),

    where R bounds ‖z‖. Gaussian inputs are unbounded, so R is the sample's largest norm. The
    result is the least value over ξ, and says nothing once it reaches 1.
    """
    n = len(signed_features)
    radius = np.linalg.norm(signed_features, axis=1).max()
    margins = np.sort(signed_features @ head)
    # Between two observed margins the first term is constant and the others fall.
    candidates = margins[margins > 0]
    bounds = (
        np.searchsorted(margins, candidates) / n
        + 4 * radius / (candidates * np.sqrt(n))
        + np.sqrt(np.log(np.log2(4 * radius / candidates)) / n)
        + np.sqrt(np.log(1 / FAILURE_PROBABILITY) / (2 * n))
    )
    return float(bounds.min(initial=1.0))


def margin_bound_study(model: ShiftModel, k: int, seeds: int) -> Study:
    """Set the margin bound beside the exact error of ERM and CL, without shift."""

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
        {"labels": n, **over_seeds(partial(measure, n), seeds)} for n in SAMPLE_SIZES
    ]
    columns = ("ERM error", "ERM bound", "CL error", "CL bound")
    panel = Lines(describe(model), rows, "labels", columns, "error rate", log_x=True)
    note = f"The bound holds with probability {1 - FAILURE_PROBABILITY:.0%}, and is capped at 1."
    return Study(f"Margin bound without shift, k = {k}, {seeds} seeds", rows, [panel], [note])
