"""The verdict on a model of a number: how far the shift misleads it, and how large its errors are.

Another population moves along the directions in which the source itself varies, and the model has
learnt what that means. Another instrument also moves in directions in which the source hardly
varies. The model was never told what those mean, so what it makes of them is arbitrary.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from acclimate.adapters.reweighting import importance_weights
from acclimate.adapters.scaling import MOST_DOUBT, to_source_units
from acclimate.console import amount
from acclimate.models.feature_space import SMALL_SAMPLE
from acclimate.models.heads import Head
from acclimate.models.learners.base import CrossFit, FeatureSet, HeldOut
from acclimate.models.tasks.regression import Regression, conformal_reach, error_interval
from acclimate.selection.delivery import Candidate, failure
from acclimate.selection.verdict import Comparison, Verdict
from acclimate.store.summary import Estimate, Role

ASSUMPTIONS = (
    "These figures are estimates, made without any target labels. They start from the errors on "
    "the source items that most resemble the target, and are increased to allow for the shift. If "
    "the label has changed while the features have not, as with rising prices, only labels can "
    "show that."
)

# Moves in directions that the model has never seen.

ENOUGH_FOR_A_MEAN = SMALL_SAMPLE
PROBES, MOVES = 200, 24
FAMILIAR = 0.99
"""The share of the source's variance that lies in its familiar directions."""


def unfamiliar_moves(data: FeatureSet, head: Head) -> np.ndarray:
    """Return (MOVES, D) offsets like the target's unfamiliar one, with random signs."""
    generator, moves = np.random.default_rng(data.seed), np.zeros((MOVES, data.source.shape[1]))
    source = data.source[generator.permutation(len(data.source))[:SMALL_SAMPLE]]
    used = data.measured & (np.ptp(source, axis=0) > 0)
    if not used.any():
        return moves
    offset = -to_source_units(data)[1][0, used]
    rows = source[:, used] - source[:, used].mean(0, dtype=np.float64)
    # A true change in the label moves the features too, perhaps along a faint direction.
    scores = head.all_scores(source)[:, 0]
    change = head.all_scores(data.target[:SMALL_SAMPLE]).mean() - scores.mean()
    offset = offset - change * (scores - scores.mean()) @ rows / (len(rows) * scores.var() + 1e-12)

    spread = rows.std(0)
    _, lengths, axes = np.linalg.svd(rows / spread, full_matrices=False)
    familiar = np.searchsorted(np.cumsum(lengths**2) / np.sum(lengths**2), FAMILIAR) + 1
    axes = axes[familiar:]
    signs = generator.choice([-1, 1], (MOVES, len(axes)))
    moves[:, used] = (signs * (axes @ (offset / spread))) @ axes * spread
    return moves


def misleading(data: FeatureSet, head: Head, moves: np.ndarray) -> float:
    """Return how far such moves typically take the mean score, in deviations of the label."""
    probes = data.source[np.random.default_rng(data.seed).permutation(len(data.source))[:PROBES]]
    before = head.all_scores(probes).mean()
    changes = [head.all_scores(probes + move).mean() - before for move in moves]
    return float(np.sqrt(np.mean(np.square(changes))))


# The target's error and the intervals' reach, from the source's held-out errors.

WIDENING = 0.6
"""Errors grow by this share where a classifier always tells the domains apart. Weights alone would
do if labels followed features alike in both, which real shifts seldom respect."""
UNSEEN_BIAS = 0.7
"""In deviations of the label: how far a shift may move labels without the features showing it."""
LUCK = 0.8
"""A target may hold the easier items, and have this share of the source's error."""
QUANTILES = 100
CHANCES = {True: 0.75, False: 0.6}
"""How often the adapted model was the better one in benchmarks/regression.py, by whether it had
earned its place."""


@dataclass(frozen=True)
class Errors:
    """A model's errors on held-out items, and how they are expected to carry over to the target."""

    task: Regression
    held_out: HeldOut
    weights: np.ndarray | None = None
    """How much each held-out item resembles the target."""
    widening: float = 1
    bias: float = 0
    """The likely size of an error in score that all the target's items share."""

    @property
    def scores(self) -> np.ndarray:
        """The errors on the scale that the label is learnt on."""
        return self.task.errors(self.held_out.probabilities, self.held_out.labels)

    def reach(self) -> float:
        """Return how far an interval must reach either side of a score."""
        widened = self.widening * conformal_reach(self.scores, self.task.level, self.weights)
        return float(np.hypot(widened, ndtri((1 + self.task.level) / 2) * self.bias))

    def _in_units(self, scores: np.ndarray, weights: np.ndarray | None, factor: float) -> float:
        """Return the mean absolute error, if `scores` erred `factor` times as the held-out ones."""
        order = np.argsort(errors := self.scores)
        shares = np.cumsum(np.ones(len(errors)) if weights is None else weights[order])
        levels = (np.arange(QUANTILES) + 0.5) / QUANTILES
        typical = factor * np.interp(levels, shares / shares[-1], errors[order])
        some = scores[:: max(1, len(scores) // SMALL_SAMPLE)]
        return float(np.abs(self.task.numbers(some + typical) - self.task.numbers(some)).mean())

    def estimate(self, predictions: np.ndarray) -> Estimate:
        """Estimate the mean absolute error of `predictions`."""
        sizes = self.task.losses(self.held_out.probabilities, self.held_out.labels)
        if not sizes.any():
            return Estimate(error=0, interval=(0, 0))
        usual = self._in_units(self.held_out.probabilities, None, 1) or 1

        def growth(widening: float, bias: float) -> float:
            factor = float(np.hypot(widening, bias / np.abs(self.scores).mean()))
            return self._in_units(predictions, self.weights, factor) / usual

        best = worst = growth(1, 0)
        if self.widening != 1 or self.bias:
            best *= LUCK
            worst = growth(self.widening, float(np.hypot(UNSEEN_BIAS, 2 * self.bias)))
        error, (low, high) = sizes.mean() * growth(self.widening, self.bias), error_interval(sizes)
        return Estimate(error=error, interval=(low * best, high * worst))


def judge_numbers(
    comparison: Comparison, task: Regression, fit: CrossFit, best: Candidate | None, baseline: str
) -> Verdict:
    """Judge the `best` candidate against the model to beat, whose name is `baseline`."""
    data, carried = fit.data, Errors(task, comparison.held_out)
    if data.shift.significant:
        weights = importance_weights(data, data.source[fit.held])
        carried = replace(carried, weights=weights, widening=1 + WIDENING * data.shift.size)
    doubt = misleading(data, fit.head, unfamiliar_moves(data, fit.head))
    is_misled = doubt >= MOST_DOUBT
    is_centred = is_misled and best is not None and not failure(best)
    misled = replace(carried, bias=doubt * is_misled)
    errors: dict[Role, Errors] = {"baseline": misled, "adapted": carried if is_centred else misled}

    scores = {role: getattr(comparison, role).probabilities for role in errors}
    estimates = {role: one.estimate(scores[role]) for role, one in errors.items()}
    before, after = map(task.numbers, scores.values())
    change = float(np.abs(after - before).mean())
    reasons = [f"Adapting changes the predictions by {amount(change)} on average."]
    if is_misled:
        reasons.append(
            "The target differs from the source in ways that never vary within the source, as "
            f"after a change of instrument. This can put the {baseline} model's predictions off by "
            f"about {doubt:.1f} standard deviations of the label."
        )
    if is_centred:
        reasons.append("Adapting assumes that the label's mean is about the same as in the source.")
    signals = {"change": change, "doubt": doubt, "shift": float(data.shift.size)}
    signals |= {"outside": data.shift.outside, "widening": float(carried.widening)}
    signals["target_items"] = len(before)
    reaches = {role: one.reach() for role, one in errors.items()}
    chance = CHANCES[best is not None and not failure(best)] if change else None
    return Verdict("unsure", reasons, estimates, signals, reaches, chance_helped=chance)
