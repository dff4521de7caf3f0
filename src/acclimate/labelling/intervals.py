"""An estimate with its 95% interval, and those for a weighted sample that is looked at once."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv, ndtri

from acclimate.runs.summary import Estimate, Range, Word

LEVEL = 0.05


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float

    @property
    def range(self) -> Range:
        return self.low, self.high

    @property
    def margin(self) -> float:
        return (self.high - self.low) / 2

    def as_accuracy(self) -> Estimate:
        return Estimate(accuracy=self.estimate, interval=self.range)

    def reaching(self, margin: float, least: float = 0) -> "Interval":
        """At least `margin` to each side of the estimate, as far as `least` and 1 allow."""
        low, high = min(self.low, self.estimate - margin), max(self.high, self.estimate + margin)
        return Interval(self.estimate, max(least, low), min(1.0, high))

    def in_points(self) -> str:
        return (
            f"{100 * self.estimate:+.1f} points (95% interval {100 * self.low:+.1f} to "
            f"{100 * self.high:+.1f})"
        )


def gain_word(gain: Interval) -> Word:
    return "helped" if gain.low > 0 else "hurt" if gain.high < 0 else "unsure"


def _effective_size(weights: np.ndarray) -> float:
    """Kish's: how many items of equal weight would tell as much."""
    return float(weights.sum() ** 2 / np.square(weights).sum())


def share_interval(hits: np.ndarray, weights: np.ndarray) -> Interval:
    """Clopper and Pearson's, at the effective size (Korn and Graubard 1998)."""
    share, size = float(np.average(hits, weights=weights)), _effective_size(weights)
    found, missed = share * size, (1 - share) * size
    low = betaincinv(found, missed + 1, LEVEL / 2) if hits.any() else 0
    high = 1 if hits.all() else betaincinv(found + 1, missed, 1 - LEVEL / 2)
    return Interval(share, float(low), float(high))


def difference_interval(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> Interval:
    """The share of hits in `first` less that in `second`, paired (Bonett and Price 2012)."""
    size = _effective_size(weights)
    shares = [float(np.average(won, weights=weights)) for won in (first > second, first < second)]
    wins, losses = ((share * size + 1) / (size + 2) for share in shares)
    margin = float(
        ndtri(1 - LEVEL / 2) * np.sqrt((wins + losses - (wins - losses) ** 2) / (size + 2))
    )
    found = Interval(shares[0] - shares[1], wins - losses - margin, wins - losses + margin)
    return found.reaching(0, -1)
