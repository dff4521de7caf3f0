"""Confidence sequences for a bounded mean: intervals that hold however often one looks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import betaincinv, ndtri

from acclimate.console import amount
from acclimate.data.domains import class_numbers
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.classification import findings
from acclimate.models.tasks.decision import checked_metric, rare_class
from acclimate.models.tasks.metrics import Decision, weighted_scores
from acclimate.models.tasks.regression import as_regression, margin
from acclimate.selection.regression import absolute_errors
from acclimate.selection.verdict import HeldOut
from acclimate.store.features import Stored
from acclimate.store.summary import DecisionRule, Estimate, Range, Summary, Word

# An estimate with its 95% interval, and those for a weighted sample that is looked at once.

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


# Confidence sequences for a bounded mean: intervals that hold however often one looks.
#
# Each labelled item gives an unbiased guess at the mean. A gambler who bets that the guesses exceed
# a value that they do not exceed on average multiplies their stake by 1/level with a chance of at
# most `level`, ever (Ville's inequality). The values at which they got that rich are ruled out
# (Waudby-Smith and Ramdas 2024; with unequal chances, Shekhar et al. 2023).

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


# The audit for another metric than accuracy: whom to ask about, and the intervals.
#
# A plain sample holds hardly any item of a rare class. So the items on which the two models agree
# are divided further, by how much their labels would tell, and each part is sampled at random.

AGREEING_PARTS = 3
DRAWS, MOST_CELLS = 2000, 4_000_000
LEAST_MARGIN = 0.001
"""Saved probabilities are rounded, which can break a tie between two equal rankings."""
IMAGINED = 8
"""Items in each part, half of them mistaken, that weigh as one label together: Jeffreys' prior."""
ANY_TIME = 1.5
"""A confidence sequence is about this much wider than an interval for one look. These metrics are
no means, so their sequences are approximate (Waudby-Smith et al. 2024)."""


@dataclass(frozen=True)
class Predictions:
    """One model's, for every item."""

    probabilities: np.ndarray
    predicted: np.ndarray

    @classmethod
    def of(cls, table: pd.DataFrame, classes: Sequence[str]) -> "Predictions":
        """From rows of a predictions file."""
        each = table.reindex(columns=[f"p_{name}" for name in classes], fill_value=0)
        return cls(each.to_numpy(float), class_numbers(table["label"].to_numpy(object), classes))


def parts_for(disagree: np.ndarray, probabilities: np.ndarray, positive: int | None) -> np.ndarray:
    """Part 1 holds the disagreements, as it does for accuracy. The others hold equal information.

    An item of a class with share s moves the metric by 1/s, so Neyman's allocation is in
    proportion to the root of the expected 1/s**2.
    """
    if positive is not None:
        probabilities = np.column_stack([own := probabilities[:, positive], 1 - own])
    worth = np.sqrt(probabilities @ probabilities.mean(0).clip(1 / len(disagree)) ** -2.0)
    order = np.flatnonzero(~disagree)[np.argsort(worth[~disagree], kind="stable")]
    before = worth[order].cumsum() - worth[order]
    levels = (AGREEING_PARTS * before / worth[order].sum()).astype(int)
    parts = np.ones(len(disagree), int)
    parts[order] = levels + (levels > 0)
    return parts


def _imagined(
    members: np.ndarray,
    predictions: Predictions,
    positive: int | None,
    generator: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Some of a part's items, each once with its predicted label and once with a rival."""
    ordered = members[np.argsort(predictions.probabilities[members, positive or 0], kind="stable")]
    items = ordered[(len(members) * (np.arange(IMAGINED // 2) + 0.5) / (IMAGINED // 2)).astype(int)]
    own, classes = predictions.predicted[items], predictions.probabilities.shape[1]
    rivals = (own + generator.integers(1, classes, len(items))) % classes
    if positive is not None:
        rivals = np.where(own == positive, rivals, positive)
    return np.tile(items, 2), np.concatenate([own, rivals])


def metric_intervals(
    decision: Decision,
    models: Mapping[str, Predictions],
    parts: np.ndarray,
    positions: np.ndarray,
    truth: np.ndarray,
    widening: float = 1,
) -> dict[str, Interval] | None:
    """For each of `models`, and the "gain" of "adapted" over "baseline", on the whole target.

    The unlabelled items of each part are drawn again and again from its labelled ones (a Polya
    urn; Ghosh and Meeden 1997). None if the sample lacks a class that the metric needs.
    """
    generator = np.random.default_rng(0)
    draws = int(np.clip(MOST_CELLS // len(positions), 200, DRAWS))
    items, labels, weights = [], [], []
    for part in np.unique(parts):
        members, sampled = np.flatnonzero(parts == part), parts[positions] == part
        extra, guesses = _imagined(members, models["baseline"], decision.positive, generator)
        real = np.repeat([1.0, 0.0], [sampled.sum(), IMAGINED])
        urn = np.where(real, 1, 1 / IMAGINED)
        unseen = generator.multinomial(
            len(members) - sampled.sum(), generator.dirichlet(urn, draws)
        )
        items += [positions[sampled], extra]
        labels += [truth[sampled], guesses]
        weights.append(np.vstack([real * len(members) / max(1, sampled.sum()), real + unseen]))
    cases = np.concatenate(items)
    scores = {
        name: weighted_scores(
            decision.metric,
            decision.positive,
            predictions.probabilities[cases],
            predictions.predicted[cases],
            np.concatenate(labels),
            np.hstack(weights),
        )
        for name, predictions in models.items()
    }
    if len(np.unique(truth)) < 2 or np.isnan(scores["baseline"][0]):
        return None
    scores["gain"] = scores["adapted"] - scores["baseline"]
    found = {}
    for name, (estimate, *simulated) in scores.items():
        low, middle, high = np.nanquantile(simulated, [LEVEL / 2, 0.5, 1 - LEVEL / 2])
        ends = (float(middle + widening * (end - middle)) for end in (low, high))
        least = -1 if name == "gain" else 0
        found[name] = Interval(float(estimate), *ends).reaching(LEAST_MARGIN, least)
    return found


# Intervals for mean errors.
#
# An error has no bound, so no sample limits its mean from above without an assumption. Ours is that
# no error exceeds the largest that has been seen, on the source or among the labels.


def largest_error(task: Task, stored: Stored | None, *sizes: np.ndarray) -> float:
    """Return the largest of `sizes` and of the errors on held-out source items, if still stored."""
    held_out = [absolute_errors(as_regression(task), stored.held_out)] if stored else []
    return float(np.concatenate([*held_out, *sizes]).max(initial=0))


def _in_units(found: Interval, unit: float) -> Estimate:
    return Estimate(error=found.estimate * unit, interval=(found.low * unit, found.high * unit))


def bounded_error(
    weights: np.ndarray, drawn: np.ndarray, sizes: np.ndarray, largest: float
) -> Estimate:
    """Return the mean of all errors from the `sizes` of those drawn, if none exceeds `largest`."""
    found = mean_interval(weights, drawn, sizes / (largest or 1), np.zeros(len(weights)))
    return _in_units(found, largest)


def bounded_fall(
    weights: np.ndarray, drawn: np.ndarray, falls: np.ndarray, gaps: np.ndarray
) -> Interval:
    """Return the mean fall in absolute error, from the `falls` of the items drawn.

    An item's error cannot fall by more than the gap between its two predictions, however wild its
    label is. All the `gaps` are known, so this needs no assumption.
    """
    if not (widest := float(gaps.max())):
        return Interval(0, 0, 0)
    found = mean_difference(weights, gaps > 0, drawn, (falls / widest).clip(-1, 1))
    return Interval(found.estimate * widest, found.low * widest, found.high * widest)


def error_estimate(sizes: np.ndarray, largest: float) -> Estimate:
    """As `bounded_error`, for independent items from a population of unknown size."""
    return _in_units(stream_interval(sizes / (largest or 1)), largest)


def fall(
    before: np.ndarray, after: np.ndarray, total: float = np.inf, widening: float = 1
) -> Interval:
    """Return the fall in the same items' mean loss, with an approximate interval."""
    gain, reach = float(np.mean(before - after)), widening * margin(before - after, total)
    return Interval(gain, gain - reach, gain + reach)


def described(gain: Interval) -> str:
    """Completes "its mean absolute error is ..."."""
    sign, word = (1, "lower") if gain.estimate >= 0 else (-1, "higher")
    low, high = sorted(sign * end for end in gain.range)
    return f"{amount(abs(gain.estimate))} {word} (95% interval {amount(low)} to {amount(high)})"


# The user's metric in a run's summary.


def held_out_findings(
    decision: Decision, held_out: HeldOut, classes: Sequence[str], shares: np.ndarray
) -> dict[str, Any] | None:
    """None if accuracy is the metric and tells the whole story."""
    if decision == Decision():
        if (rare := rare_class(shares)) is None:
            return None
        decision = Decision(positive=rare)
    return findings(decision, held_out.probabilities, held_out.labels, classes, decision)


def by_metric_described(
    decision: Decision, classes: Sequence[str], held_out: Mapping[str, Any] | None
) -> DecisionRule:
    return DecisionRule(
        metric=decision.metric,
        positive=None if decision.positive is None else classes[decision.positive],
        threshold=decision.threshold,
        weights=decision.weights,
        held_out={key: held_out[key] for key in held_out if key != "curves"} if held_out else None,
    )


def aim_of(summary: Summary) -> Decision:
    """A finished run's metric and positive class."""
    positive = summary.decision.positive
    return Decision(
        metric=checked_metric(summary.decision.metric),
        positive=None if positive is None else summary.classes.index(positive),
    )
