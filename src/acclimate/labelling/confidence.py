"""Confidence sequences for a bounded mean: intervals that hold however often one looks.

Each labelled item gives an unbiased guess at the mean. A gambler who bets that the guesses exceed
a value that they do not exceed on average multiplies their stake by 1/level with a chance of at
most `level`, ever (Ville's inequality). The values at which they got that rich are ruled out
(Waudby-Smith and Ramdas 2024; with unequal chances, Shekhar et al. 2023).
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from acclimate.labelling.intervals import LEVEL, Interval

HORIZONS = np.array([25, 60, 150, 400, 2000])
STAKES = np.array([0.25, 0.35, 0.25, 0.12, 0.03])
"""The stake is split among bets that are each the best after so many labels."""
MOST_AT_RISK = 0.95
"""Of a bet's capital, on one item."""
BINS = 3
"""Items are grouped by their expected value, and each group's mean is learnt as labels come in."""
PRIOR_ITEMS = 10
ROUNDING = 1e-9
"""The truth lies just on a certain bound if all the items left are right, or all wrong."""


@dataclass(frozen=True)
class Guesses:
    """One for each labelled item. All but the `values` were known before its label."""

    values: np.ndarray
    least: np.ndarray
    most: np.ndarray
    centres: np.ndarray
    """What each value was expected to be."""

    def negated(self) -> "Guesses":
        return Guesses(-self.values, -self.most, -self.least, -self.centres)


def _before(values: np.ndarray) -> np.ndarray:
    """The sum over all earlier rows."""
    return np.asarray(values.cumsum(0) - values)


def _lower_bound(guesses: Guesses, level: float) -> float:
    """It is ever above the true mean with a chance of at most `level`."""
    span = (guesses.most - guesses.least).clip(1e-12)
    surprises = np.square((guesses.values - guesses.centres) / span)
    spread = span * np.sqrt((1 / 8 + _before(surprises)) / np.arange(1, len(span) + 1))
    wanted = np.sqrt(-2 * np.log(level) / HORIZONS)[:, None] / spread

    def excess(mean: float) -> float:
        bets = np.minimum(wanted, MOST_AT_RISK / (mean - guesses.least).clip(1e-12))
        capital = np.log1p(bets * (guesses.values - mean)).cumsum(1)
        return float(np.logaddexp.reduce(capital + np.log(STAKES)[:, None]).max() + np.log(level))

    least, most = float(guesses.least.min()), float(guesses.most.max())
    return least if excess(least) <= 0 else float(brentq(excess, least, most, xtol=1e-5))


def stream_bound(values: np.ndarray, level: float) -> float:
    """A lower bound on the mean of whatever gives these independent `values` between 0 and 1."""
    centres = (0.5 + _before(values)) / np.arange(1, len(values) + 1)
    return _lower_bound(
        Guesses(values, np.zeros(len(values)), np.ones(len(values)), centres), level
    )


def stream_interval(values: np.ndarray) -> Interval:
    low, high = stream_bound(values, LEVEL / 2), 1 - stream_bound(1 - values, LEVEL / 2)
    return Interval(float(values.mean()), low, high).reaching(0)


def _cells(strata: np.ndarray, expected: np.ndarray) -> np.ndarray:
    edges = np.quantile(expected, np.arange(1, BINS) / BINS)
    # Counted from both sides, so that items tied at an edge are a group of their own.
    groups = np.searchsorted(edges, expected) + np.searchsorted(edges, expected, "right")
    return np.unique(strata * 2 * BINS + groups, return_inverse=True)[1]


def _sample_guesses(
    weights: np.ndarray, expected: np.ndarray, drawn: np.ndarray, values: np.ndarray
) -> Guesses:
    """What was seen, what is expected of the rest, and this item's surprise over its chance."""
    cells = _cells(np.unique(weights, return_inverse=True)[1], expected)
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
    return Guesses(*(total / len(weights) for total in totals))


def _estimate(weights: np.ndarray, drawn: np.ndarray, values: np.ndarray) -> float:
    """Items with one weight are a stratum. One that has no label yet gets the others' mean."""
    strata = np.unique(weights, return_inverse=True)[1]
    shares = np.bincount(strata)[strata[drawn]] / np.bincount(strata[drawn])[strata[drawn]]
    return float(np.average(values, weights=shares))


def mean_interval(
    weights: np.ndarray,
    drawn: np.ndarray,
    values: np.ndarray,
    expected: np.ndarray | None = None,
    level: float = LEVEL,
) -> Interval:
    """The mean over all items of a value between 0 and 1, from the `values` of those `drawn`.

    They were drawn in that order without replacement, with chances in proportion to `weights`,
    of which there are a few. `expected` guesses each item's value, and can only cost width.
    """
    if not len(drawn):
        return Interval(0.5, 0.0, 1.0)
    values = values.astype(float)
    expected = np.full(len(weights), 0.5) if expected is None else expected
    guesses = _sample_guesses(weights, expected, drawn, values)
    estimate = _estimate(weights, drawn, values)
    least = float(values.sum() / len(weights)) - ROUNDING
    most = least + 1 - len(drawn) / len(weights) + 2 * ROUNDING
    low = max(least, _lower_bound(guesses, level / 2))
    high = min(most, -_lower_bound(guesses.negated(), level / 2))
    # Even with every label in, the mean says no more than its items can: to half of one.
    return Interval(estimate, low, high).reaching(0.5 / len(weights))


def mean_difference(
    weights: np.ndarray, differ: np.ndarray, drawn: np.ndarray, differences: np.ndarray
) -> Interval:
    """As `mean_interval`, for `differences` from -1 to 1 that are zero outside of `differ`."""
    counts, places = differ[drawn], np.flatnonzero(differ)
    own = np.searchsorted(places, drawn[counts])
    found = mean_interval(weights[places], own, (differences[counts] + 1) / 2)
    share = float(differ.mean())
    ends = (share * (2 * end - 1) for end in (found.estimate, found.low, found.high))
    return Interval(*ends).reaching(0.5 / len(weights), -1)


def labels_for(margin: float, wanted: float, labelled: int, total: int) -> int:
    """About how many of `total` items bring a `margin` from `labelled` of them down to `wanted`."""
    if margin <= wanted or labelled >= total:
        return labelled
    per_label = margin**2 / (1 / labelled - 1 / total)
    return round(1 / (wanted**2 / per_label + 1 / total))
