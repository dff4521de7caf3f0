"""Every constant of the verdict and the estimate. benchmarks/verdict.py fits and scores them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    """Set by hand. A lead is the adapted model's score with a witness, less the other's."""

    fewest_items: int = 30
    negligible_change: float = 0.02
    least_change: float = 0.05
    """With fewer predictions changed, no gain is large enough to claim without labels."""
    support_per_change: float = 1 / 3
    """The leads must add up to this share of the changed predictions."""
    objection: float = 0.05
    """A witness that favours the source-only model by this much rules out `helped`."""
    clear_loss: float = 0.15
    least_shift: float = 0.25
    crowded: float = 0.5
    plausible: float = 0.5
    sweeping_change: float = 0.2
    grouping_per_change: float = 1 / 5


@dataclass(frozen=True)
class Calibration:
    """Fitted. See `estimate.warning_signs` for what the weights apply to."""

    weights: tuple[float, ...] = (0.31, 0.07, 0.34, 0.84, 0.0)
    below: float = 0.37
    above: float = 0.37
    """The interval's reach, in units of `estimate.doubt`."""
