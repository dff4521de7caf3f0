"""95% intervals for a mean, or for the difference of two, from a sample of labelled items.

Most are confidence sequences, which hold however often one looks. Each labelled item gives an
unbiased guess at the mean. Imagine a gambler who bets that the guesses exceed some value. If on
average they do not, the chance that the stake is ever multiplied by 1/level is at most `level`
(Ville's inequality). The values at which the gambler got that rich are ruled out (Waudby-Smith and
Ramdas 2024; with unequal chances, Shekhar et al. 2023).
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import betaincinv, ndtr, ndtri

from acclimate.models.tasks.regression import margin
from acclimate.store.summary import LEVEL, Range, Word

STAKES = {25: 0.25, 60: 0.35, 150: 0.25, 400: 0.12, 2000: 0.03}
"""The stake is split among several bets. Each key is the number of labels that one is tuned for."""
MOST_AT_RISK = 0.95
"""The share of a bet's capital that may be lost on one item."""
BINS = 3
"""Items are grouped by their expected value, and each group's mean is learned as labels come in."""
PRIOR_ITEMS = 10
"""The expected values weigh as much as this many labels."""
ROUNDING = 1e-9
"""Bounds are widened by this much, since the true mean may lie exactly on one of them."""
ANY_TIME = 1.5
"""A confidence sequence is about this much wider than an interval for one look. A metric that is
not a mean gets an approximate sequence by this widening (Waudby-Smith et al. 2024)."""


@dataclass(frozen=True)
class Interval:
    """An estimate with its 95% interval."""

    estimate: float
    low: float
    high: float

    @property
    def range(self) -> Range:
        return self.low, self.high

    @property
    def margin(self) -> float:
        return (self.high - self.low) / 2

    @property
    def verdict(self) -> Word:
        """The verdict on adapting, if this is the interval of its gain."""
        return "helped" if self.low > 0 else "hurt" if self.high < 0 else "unsure"

    @property
    def chance(self) -> float | None:
        """About how likely it is that the quantity is above 0. None if it is 0 for certain."""
        if not (self.estimate or self.margin):
            return None
        reach = self.estimate - self.low if self.estimate > 0 else self.high - self.estimate
        return float(ndtr(ndtri(1 - LEVEL / 2) * self.estimate / (reach + 1e-12)))

    def mapped(self, factor: float, offset: float = 0.0) -> "Interval":
        """Return the interval of `factor` times the quantity, plus `offset`."""
        ends = sorted(factor * end + offset for end in self.range)
        return Interval(factor * self.estimate + offset, *ends)

    def reaching(self, margin: float, least: float = 0) -> "Interval":
        """Widen it to `margin` on each side of the estimate, but keep it from `least` to 1."""
        low, high = min(self.low, self.estimate - margin), max(self.high, self.estimate + margin)
        return Interval(self.estimate, max(least, low), min(1.0, high))


def labels_for(margin: float, wanted: float, labelled: int, total: float) -> int:
    """Return about how many of `total` items must be labelled to narrow `margin` to `wanted`."""
    if margin <= wanted or labelled >= total:
        return labelled
    wanted = max(wanted, margin / 100)
    per_label = margin**2 / (1 / labelled - 1 / total)
    return round(1 / (wanted**2 / per_label + 1 / total))


# Confidence sequences


def _before(values: np.ndarray) -> np.ndarray:
    """Return, for each row, the sum of all earlier rows."""
    return np.asarray(values.cumsum(0) - values)


def _lower_bound(
    guesses: np.ndarray, least: np.ndarray, most: np.ndarray, centres: np.ndarray, level: float
) -> float:
    """Return a lower bound on the mean. The chance that it is ever wrong is at most `level`.

    There is one guess for each labelled item. Its range, from `least` to `most`, and its expected
    value in `centres` must have been known before that item's label was.
    """
    horizons, stakes = np.array(list(STAKES.items())).T[:, :, None]
    span = (most - least).clip(1e-12)
    surprises = np.square((guesses - centres) / span)
    spread = span * np.sqrt((1 / 8 + _before(surprises)) / np.arange(1, len(span) + 1))
    wanted = np.sqrt(-2 * np.log(level) / horizons) / spread

    def excess(mean: float) -> float:
        bets = np.minimum(wanted, MOST_AT_RISK / (mean - least).clip(1e-12))
        capital = np.log1p(bets * (guesses - mean)).cumsum(1)
        return float(np.logaddexp.reduce(capital + np.log(stakes)).max() + np.log(level))

    lowest = float(least.min())
    return lowest if excess(lowest) <= 0 else float(brentq(excess, lowest, most.max(), xtol=1e-5))


def stream_bound(values: np.ndarray, level: float) -> float:
    """Return a lower bound on the mean of a population, from independent `values` in [0, 1]."""
    centres = (0.5 + _before(values)) / np.arange(1, len(values) + 1)
    return _lower_bound(values, np.zeros(len(values)), np.ones(len(values)), centres, level)


def stream_interval(values: np.ndarray, largest: float = 1) -> Interval:
    """Estimate the mean of a population, from independent `values` between 0 and `largest`.

    Each end of the interval assumes the worst of a value of NaN.
    """
    values = values / (largest or 1)
    low, rest = (stream_bound(np.nan_to_num(one), LEVEL / 2) for one in (values, 1 - values))
    return Interval(float(np.nanmean(values)), low, 1 - rest).reaching(0).mapped(largest)


def _sample_guesses(
    weights: np.ndarray, expected: np.ndarray, drawn: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Return the guesses of a weighted sample, with their least, most and expected values.

    A guess adds up what was seen so far, what is expected of the other items, and this item's
    surprise divided by its chance to be drawn.
    """
    edges = np.quantile(expected, np.arange(1, BINS) / BINS)
    # Counted from both sides, so that items tied at an edge are a group of their own.
    groups = np.searchsorted(edges, expected) + np.searchsorted(edges, expected, "right")
    cells = np.unique(strata_of(weights) * 2 * BINS + groups, return_inverse=True)[1]
    sizes, turns = np.bincount(cells), np.arange(len(drawn))
    weight, prior = (np.bincount(cells, one) / sizes for one in (weights, expected))
    hits = np.eye(len(sizes))[cells[drawn]]
    seen, left = _before(hits), sizes - _before(hits)
    chances = weight / (left @ weight)[:, None]

    # The control variates: the expected values, moved towards what the labels have shown so far.
    offsets = _before(values - prior[cells[drawn]]) / (turns + PRIOR_ITEMS / 2)
    priors = (prior + offsets[:, None]).clip(0, 1)
    controls = (_before(hits * values[:, None]) + PRIOR_ITEMS * priors) / (seen + PRIOR_ITEMS)
    centres = _before(values) + (left * controls).sum(1)
    surprises = (hits * (values[:, None] - controls) / chances).sum(1)
    least, most = (np.where(left > 0, (end - controls) / chances, 0) for end in (0, 1))
    totals = centres + surprises, centres + least.min(1), centres + most.max(1), centres
    return np.array(totals) / len(weights)


def strata_of(weights: np.ndarray) -> np.ndarray:
    """Number the strata of a sample, which are the sets of items with equal weight."""
    return np.unique(weights, return_inverse=True)[1]


def stands_for(weights: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Return how many items each drawn one stands for: an equal part of its stratum."""
    strata = strata_of(weights)
    return np.bincount(strata)[strata[drawn]] / np.bincount(strata[drawn])[strata[drawn]]


def _least_mean(
    weights: np.ndarray, drawn: np.ndarray, values: np.ndarray, expected: np.ndarray, level: float
) -> float:
    """Return a lower bound for `mean_interval`. Whatever is not known counts as 0."""
    values, is_random = np.nan_to_num(values), np.isfinite(weights)
    total, counts = values.sum(), is_random[drawn]
    if counts.any():
        places = (is_random.cumsum() - 1)[drawn[counts]]
        sample = weights[is_random], expected[is_random], places, values[counts]
        guesses, least, most, centres = _sample_guesses(*sample)
        of_the_rest = is_random.sum() * _lower_bound(guesses, least, most, centres, level)
        total = max(total, values[~counts].sum() + of_the_rest)
    return float(total / len(weights)) - ROUNDING


def mean_interval(
    weights: np.ndarray,
    drawn: np.ndarray,
    values: np.ndarray,
    expected: np.ndarray | None = None,
    largest: float = 1,
    level: float = LEVEL,
) -> Interval:
    """Estimate the mean over all items of a value between 0 and `largest`.

    `values` are those of the items at the positions `drawn`. They were drawn in that order, without
    replacement, and with chances in proportion to `weights`, which take only a few values. An item
    of infinite weight was not drawn at random, so it counts only for itself. A value of NaN is
    unknown, so each end of the interval assumes the worst of it.
    `expected` guesses each item's value as a share of `largest`. Bad guesses only cost width.
    """
    values, total = values / (largest or 1), len(weights)
    expected = np.full(total, 0.5) if expected is None else expected
    low = _least_mean(weights, drawn, values, expected, level / 2)
    high = 1 - _least_mean(weights, drawn, 1 - values, 1 - expected, level / 2)
    known, estimate = ~np.isnan(values), (low + high) / 2
    if known.any():  # A stratum that has no label yet gets the mean of the others.
        estimate = float(np.average(values[known], weights=stands_for(weights, drawn[known])))
    # Even with every label in, the mean is known only to half an item.
    return Interval(estimate, low, high).reaching(0.5 / total).mapped(largest)


def mean_difference(
    weights: np.ndarray,
    differ: np.ndarray,
    drawn: np.ndarray,
    differences: np.ndarray,
    largest: float = 1,
) -> Interval:
    """As `mean_interval`, for `differences` from -`largest` to `largest`.

    They are known to be zero outside the mask `differ`, so only the items inside it count.
    """
    counts, places, share = differ[drawn], np.flatnonzero(differ), float(differ.mean())
    if not share:
        return Interval(0, 0, 0).reaching(0.5 / len(weights), -1).mapped(largest)
    values = (differences[counts] / (largest or 1)).clip(-1, 1)
    found = mean_interval(weights[places], np.searchsorted(places, drawn[counts]), (values + 1) / 2)
    return found.mapped(2 * share, -share).reaching(0.5 / len(weights), -1).mapped(largest)


# Intervals for one look


def _effective_size(weights: np.ndarray) -> float:
    """Return how many items of equal weight would be as informative (Kish)."""
    return float(weights.sum() ** 2 / np.square(weights).sum())


def share_interval(hits: np.ndarray, weights: np.ndarray) -> Interval:
    """Return Clopper and Pearson's interval, at the effective size (Korn and Graubard 1998)."""
    share, size = float(np.average(hits, weights=weights)), _effective_size(weights)
    found, missed = share * size, (1 - share) * size
    low = betaincinv(found, missed + 1, LEVEL / 2) if hits.any() else 0
    high = 1 if hits.all() else betaincinv(found + 1, missed, 1 - LEVEL / 2)
    return Interval(share, float(low), float(high))


def share_difference(differences: np.ndarray, weights: np.ndarray) -> Interval:
    """Estimate the mean of paired `differences` of -1, 0 or 1 (Bonett and Price 2012)."""
    size = _effective_size(weights)
    shares = [float(np.average(differences == way, weights=weights)) for way in (1, -1)]
    wins, losses = ((share * size + 1) / (size + 2) for share in shares)
    variance = (wins + losses - (wins - losses) ** 2) / (size + 2)
    reach = float(ndtri(1 - LEVEL / 2) * np.sqrt(variance))
    found = Interval(shares[0] - shares[1], wins - losses - reach, wins - losses + reach)
    return found.reaching(0, -1)


def student_interval(values: np.ndarray, total: float = np.inf, widening: float = 1) -> Interval:
    """Estimate the mean of `total` items from unbounded `values`. The interval is approximate."""
    mean, reach = float(values.mean()), widening * margin(values, total)
    return Interval(mean, mean - reach, mean + reach)
