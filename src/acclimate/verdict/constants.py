"""Every constant of the verdict and the estimate. benchmarks/verdict.py fits and scores them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    """Set by hand. Leads are shares of the items, as the two witnesses count them."""

    fewest_items: int = 30
    negligible_change: float = 0.02
    least_change: float = 0.05
    """With fewer predictions changed, no gain is large enough to claim without labels."""
    objection: float = 0.05
    """A witness that favours the source-only model by this much rules out `helped`."""
    clear_loss: float = 0.15
    crowded: float = 0.5


@dataclass(frozen=True)
class Calibration:
    """Fitted. See `estimate.warning_signs` for what the weights apply to."""

    weights: tuple[float, ...] = (0.3, 0.3, 0.3, 0.3, 0.0)
    below: float = 0.6
    above: float = 0.4
    """The interval's reach, in units of `estimate.doubt`."""
