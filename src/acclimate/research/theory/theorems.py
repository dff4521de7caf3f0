"""What Garg et al.'s theorems predict, for w* equal in every coordinate."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from acclimate.errors import AcclimateError
from acclimate.research.theory.arrays import Array
from acclimate.research.theory.barlow_twins import ViewMoments, spectrum
from acclimate.research.theory.checks import SMALLEST_SCALE
from acclimate.research.theory.shift_model import ShiftModel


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
        """The model with `factor` times d_sp and the same K₁ and K₂."""
        root = math.sqrt(factor)
        return SignalPlane(
            self.gamma / root, self.sigma_sp * root, self.d_sp * factor, self.d_in, self.sigma_in_sq
        )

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
        """Σ_A and Σ̃ in the basis (w_in, w_sp) (Lemma 24)."""
        spurious = (self.d_sp + self.sigma_sp**2) / 2
        pooled = np.array([[self.gamma**2, self.k1 / 2], [self.k1 / 2, spurious]])
        diagonal = [self.gamma**2 / self.d_in + self.coordinate_noise, (1 + self.sigma_sp**2) / 2]
        return ViewMoments(within=pooled / 4 + np.diag(diagonal) / 12, across=pooled / 4)

    def features(self) -> Array:
        """[[c₁, c₃], [c₂, c₄]]: the weights of φ₁ and φ₂ on w_in and w_sp, with c₁, c₂ ≥ 0."""
        _, directions = spectrum(self.moments())
        return np.where(directions[:, :1] < 0, -directions, directions)

    def ratios(self) -> tuple[float, float]:
        """The exact c₁/c₃ and |c₂/c₄|."""
        (c1, c3), (c2, c4) = self.features()
        return float(c1 / c3), float(abs(c2 / c4))

    def limiting_ratios(self) -> tuple[float, float]:
        """Theorem 14: c₁/c₃ → L'/2L and |c₂/c₄| → L·√d_sp/gamma, where L = 1 + K₂²."""
        big_l = 1 + self.k2_sq
        return self.amplification / (2 * big_l), big_l * math.sqrt(self.d_sp) / self.gamma

    def cl_ratio(self) -> float:
        """The weight on w_in over the weight on w_sp of the mean head on φ₁ and φ₂."""
        features = self.features()
        invariant, spurious = features.T @ features @ [self.gamma, math.sqrt(self.d_sp)]
        return float(invariant / spurious)

    def accuracy(self, ratio: float) -> float:
        """Target accuracy of the weights ratio·w_in ± w_sp: N(ratio·gamma/sigma_sp)."""
        return float(ndtr(ratio * self.gamma / self.sigma_sp))

    def erm_accuracy(self) -> float:
        """N(gamma² / (sigma_sp·√d_sp)), since ERM's weights are the source mean."""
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
