"""How the target differs from the source, in the two ways that matter to a model of a number."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
from scipy.special import ndtri

from acclimate.adapters.base import Adapter, Diagnosis
from acclimate.adapters.registry import REGRESSION_ADAPTERS
from acclimate.adapters.reweighting import importance_weights
from acclimate.adapters.scaling import MOST_DOUBT, RescaledTarget, to_source_units
from acclimate.console import amount
from acclimate.models.heads import Head
from acclimate.models.learners.base import CrossFit, FeatureSet
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.regression import (
    Regression,
    as_regression,
    conformal_reach,
    error_interval,
    losses,
)
from acclimate.selection.delivery import Candidate, Checks, Validation, failure
from acclimate.selection.selector import Judged, Selector
from acclimate.selection.validation import Scenario, Scenarios
from acclimate.selection.verdict import FEWEST_ITEMS, NO_TARGET, Comparison, HeldOut, Verdict
from acclimate.store.summary import Estimate, Word

# How the target differs from the source, in the two ways that matter to a model of a number.
#
# Another population moves along the directions in which the source itself varies, and the model
# has learnt what that means. Another instrument also moves in directions in which the source hardly
# varies. The model was never told what those mean, so what it makes of them is arbitrary.

SAMPLE, PROBES, MOVES = 1000, 200, 24
FAMILIAR = 0.99
"""The share of the source's variance that lies in its familiar directions."""
FEWEST_HELD_OUT = 20


def unfamiliar_moves(data: FeatureSet, head: Head) -> np.ndarray:
    """(MOVES, D) offsets like the target's unfamiliar one, each direction's sign at random."""
    generator, moves = np.random.default_rng(data.seed), np.zeros((MOVES, data.source.shape[1]))
    source = data.source[generator.permutation(len(data.source))[:SAMPLE]]
    used = data.measured & (np.ptp(source, axis=0) > 0)
    if not used.any():
        return moves
    offset = -to_source_units(data)[1][0, used]
    rows = source[:, used] - source[:, used].mean(0, dtype=np.float64)
    # A true change in the label moves the features too, perhaps along a faint direction.
    scores = head.all_scores(source)[:, 0]
    change = head.all_scores(data.target[:SAMPLE]).mean() - scores.mean()
    offset = offset - change * (scores - scores.mean()) @ rows / (len(rows) * scores.var() + 1e-12)

    spread = rows.std(0)
    _, lengths, axes = np.linalg.svd(rows / spread, full_matrices=False)
    familiar = np.searchsorted(np.cumsum(lengths**2) / np.sum(lengths**2), FAMILIAR) + 1
    axes = axes[familiar:]
    signs = generator.choice([-1, 1], (MOVES, len(axes)))
    moves[:, used] = (signs * (axes @ (offset / spread))) @ axes * spread
    return moves


def misleading(data: FeatureSet, head: Head, moves: np.ndarray) -> float:
    """How far such moves typically take the mean score."""
    probes = data.source[np.random.default_rng(data.seed).permutation(len(data.source))[:PROBES]]
    before = head.all_scores(probes).mean()
    changes = [head.all_scores(probes + move).mean() - before for move in moves]
    return float(np.sqrt(np.mean(np.square(changes))))


def diagnose(fit: CrossFit, moves: np.ndarray) -> Diagnosis:
    data, head = fit.data, fit.head
    doubt = misleading(data, head, moves)
    scaled = RescaledTarget().fit(data, head).all_scores(data.target[:SAMPLE])
    return Diagnosis(
        target_items=len(data.target),
        is_shifted=data.shift.significant or doubt >= MOST_DOUBT,
        can_validate=len(fit.held) >= FEWEST_HELD_OUT,
        outside=data.shift.outside,
        doubt=doubt,
        scaled_spread=float(scaled.std() / (fit.held_out.std() + 1e-12)),
    )


# The target's error and the intervals' reach, from the source's held-out errors.

WIDENING = 0.6
"""Errors grow by this share where a classifier always tells the domains apart. Weights alone would
do if labels followed features alike in both, which real shifts seldom respect."""
UNSEEN_BIAS = 0.7
"""In deviations of the label: how far a shift may move labels without the features showing it."""
LUCK = 0.8
"""A target may hold the easier items, and have this share of the source's error."""
QUANTILES, MOST_PREDICTIONS = 100, 1000


def absolute_errors(task: Regression, held_out: HeldOut) -> np.ndarray:
    return np.asarray(np.abs(task.numbers(held_out.probabilities[:, 0]) - held_out.labels))


@dataclass(frozen=True)
class Errors:
    """A model's errors on items with labels, and how they are expected to carry over."""

    task: Regression
    held_out: HeldOut
    weights: np.ndarray | None = None
    widening: float = 1
    bias: float = 0
    """The likely size of an error in score that all the target's items share."""

    @classmethod
    def under_shift(
        cls, task: Regression, held_out: HeldOut, data: FeatureSet, held: np.ndarray
    ) -> Self:
        """`held` are the features of the held-out items."""
        if not data.shift.significant:
            return cls(task, held_out)
        return cls(task, held_out, importance_weights(data, held), 1 + WIDENING * data.shift.size)

    @property
    def scores(self) -> np.ndarray:
        return self.task.errors(self.held_out.probabilities, self.held_out.labels)

    def reach(self) -> float:
        own = self.widening * conformal_reach(self.scores, self.task.level, self.weights)
        return float(np.hypot(own, ndtri((1 + self.task.level) / 2) * self.bias))

    def _in_units(
        self, predictions: np.ndarray, weights: np.ndarray | None, factor: float
    ) -> float:
        """The mean absolute error, if `predictions` erred `factor` times as the held-out ones."""
        order = np.argsort(errors := self.scores)
        shares = np.cumsum(np.ones(len(errors)) if weights is None else weights[order])
        typical = np.interp(
            (np.arange(QUANTILES) + 0.5) / QUANTILES, shares / shares[-1], errors[order]
        )
        some = predictions[:: max(1, len(predictions) // MOST_PREDICTIONS)]
        return float(
            np.abs(self.task.numbers(some + factor * typical) - self.task.numbers(some)).mean()
        )

    def estimate(self, predictions: np.ndarray) -> Estimate:
        sizes = absolute_errors(self.task, self.held_out)
        low, high = error_interval(sizes)
        if not sizes.any():
            return Estimate(error=0, interval=(0, 0))
        usual, typical = (
            self._in_units(self.held_out.probabilities, None, 1),
            np.abs(self.scores).mean(),
        )

        def growth(widening: float, bias: float) -> float:
            factor = float(np.hypot(widening, bias / typical))
            return self._in_units(predictions, self.weights, factor) / (usual or 1)

        error = sizes.mean() * growth(self.widening, self.bias)
        if self.widening == 1 and not self.bias:
            return Estimate(error=error, interval=(low * growth(1, 0), high * growth(1, 0)))
        worst = growth(self.widening, float(np.hypot(UNSEEN_BIAS, 2 * self.bias)))
        return Estimate(error=error, interval=(LUCK * low * growth(1, 0), high * worst))


# Shifts simulated on held-out source items, and an adapter's gains under them.

ENOUGH_ITEMS, MOST_ITEMS = 1000, 3000
SELECTED = 2 / 3
"""Keeping the lower or upper two thirds moves the mean label by about half a deviation."""
CLEAR = 2
"""Standard errors."""

Cut = tuple[str, np.ndarray, np.ndarray]
"""A scenario's kind, the positions of its target in the source, and how far they are moved."""


def _instrument_cuts(fit: CrossFit, held: np.ndarray, moves: np.ndarray) -> Iterator[Cut]:
    ordered, kept = held[np.argsort(fit.data.labels[held])], round(SELECTED * len(held))
    yield "plain", held, 0 * moves[0]
    yield from (("moved", held, move) for move in moves[:2])
    yield "selected", ordered[:kept], moves[2]
    yield "selected", ordered[-kept:], moves[3]


def _population_cuts(fit: CrossFit, held: np.ndarray) -> Iterator[Cut]:
    weights = importance_weights(fit.data, fit.data.source[held])
    drawn = np.random.default_rng(fit.data.seed).choice(held, MOST_ITEMS, p=weights / len(held))
    yield "reweighted", drawn, np.zeros(1)


def simulate_shifts(fit: CrossFit, moves: np.ndarray | None) -> Scenarios:
    """With `moves`: as another instrument would show the items, with or without a true change in
    their labels. Without: drawn in the target's proportions."""
    whole, scenarios, count = fit.data, Scenarios(), 0
    for number, (fold, head) in enumerate(zip(fit.folds, fit.fold_heads, strict=True)):
        held, rest = fold[:MOST_ITEMS], whole.without(fold)
        if moves is None:
            cuts = _population_cuts(fit, held)
        else:
            cuts = _instrument_cuts(fit, held, np.roll(moves, -4 * number, 0))
        for kind, chosen, move in cuts:
            data = replace(rest, target=(whole.source[chosen] + move).astype(np.float32))
            scenarios.setdefault(kind, []).append(Scenario(data, head, whole.labels[chosen]))
        if (count := count + len(held)) >= ENOUGH_ITEMS:
            break
    return scenarios


def _gain(adapter: Adapter, scenario: Scenario) -> tuple[float, float]:
    """In score, and its standard error. An item that was drawn again is no further evidence."""
    task, rows = as_regression(scenario.data.task), scenario.data.target
    after = adapter.preview(scenario.data, scenario.source_only)
    old, new = (
        losses(task.metric, task.numbers(one[:, 0]) - scenario.truth)
        for one in (scenario.before, after)
    )
    repeats = np.unique(rows, axis=0, return_counts=True)[1]
    noise = np.std(old - new) / (old.mean() + 1e-300) * np.linalg.norm(repeats) / len(rows)
    before = scenario.score(scenario.before)
    return scenario.score(after) - before, float(noise * (1 - before))


def validate(adapter: Adapter, scenarios: Scenarios) -> Validation:
    """A model of a number has no check on the target, so a candidate must win here."""
    found = {
        kind: np.array([_gain(adapter, one) for one in some]) for kind, some in scenarios.items()
    }
    noise = np.concatenate(list(found.values()))[:, 1]
    # With no shift, centring costs the error of the mean of so many items.
    fewest = min(len(one.truth) for some in scenarios.values() for one in some)
    return Validation(
        {kind: float(each[:, 0].mean()) for kind, each in found.items()},
        allowance=CLEAR / fewest**0.5,
        margin=float(CLEAR * np.linalg.norm(noise) / len(noise)),
    )


# The verdict on a model of a number.

ASSUMPTIONS = (
    "These are estimates made without any target labels. The error and the intervals are the "
    "source's, weighted towards the target and widened for the shift. If the label has moved "
    "while the features have not, as prices do, only labels can show it."
)


def _decide(signals: dict[str, float], is_centred: bool, error: float) -> tuple[Word, list[str]]:
    """`error` is the adapted model's. Two models cannot both be near the truth if they are further
    from each other than that, and the simulations have said which one the shift misleads."""
    reasons = [f"Adapting moves the predictions by {amount(signals['change'])} on average."]
    if signals["doubt"] >= MOST_DOUBT:
        reasons.append(
            "The target has moved in ways that the source never varies in, as after a change of "
            "instrument. Such moves mislead the source-only model by about "
            f"{signals['doubt']:.1f} standard deviations of the label."
        )
    if is_centred:
        reasons.append("Adapting assumes that the label's mean is about the same in both domains.")
    if is_centred and signals["change"] > error and signals["target_items"] >= FEWEST_ITEMS:
        return "helped", reasons
    return "unsure", [*reasons, "Only labels can tell which of the two is nearer the truth."]


class RegressionSelector(Selector):
    adapters = REGRESSION_ADAPTERS

    def examine(self, fit: CrossFit) -> tuple[Diagnosis, Callable[[Adapter], Validation]]:
        moves = unfamiliar_moves(fit.data, fit.head)
        diagnosis = diagnose(fit, moves)
        is_moved = diagnosis.doubt >= MOST_DOUBT
        scenarios = cache(lambda: simulate_shifts(fit, moves if is_moved else None))
        return diagnosis, lambda adapter: validate(adapter, scenarios())

    def judge(
        self,
        comparison: Comparison,
        tasks: tuple[Task, Task],
        fit: CrossFit | None,
        candidate: Candidate | None,
    ) -> Judged:
        assert fit, "a number is learnt only by the stages that leave their fit"
        task, data = as_regression(tasks[0]), fit.data
        doubt = misleading(data, fit.head, unfamiliar_moves(data, fit.head))
        is_moved = doubt >= MOST_DOUBT
        is_centred = is_moved and candidate is not None and not failure(candidate)
        carried = Errors.under_shift(task, comparison.held_out, data, data.source[fit.held])
        misled = replace(carried, bias=doubt * is_moved)
        errors = {"baseline": misled, "adapted": carried if is_centred else misled}

        scores = {role: getattr(comparison, role).probabilities for role in errors}
        estimates = {role: own.estimate(scores[role]) for role, own in errors.items()}
        before, after = map(task.numbers, scores.values())
        signals = {
            "change": float(np.abs(after - before).mean()),
            "doubt": doubt,
            "shift": float(data.shift.size),
            "outside": data.shift.outside,
            "widening": float(carried.widening),
            "target_items": len(before),
        }
        word, reasons = _decide(signals, is_centred, estimates["adapted"].error)
        verdict = Verdict(word, reasons, estimates, signals, Checks(word))
        return Judged(verdict, *(replace(task, reach=own.reach()) for own in errors.values()))

    def without_target(self, task: Task, held_out: HeldOut) -> Judged:
        errors = Errors(as_regression(task), held_out)
        estimates = dict.fromkeys(("baseline", "adapted"), errors.estimate(held_out.probabilities))
        task = replace(errors.task, reach=errors.reach())
        return Judged(Verdict("unsure", [NO_TARGET], estimates, {}), task, task)
