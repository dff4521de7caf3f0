"""The verdict on a classifier: whether adapting helped, why, and how accurate each model is.

None of it uses target labels. `measure` turns what the two models make of the target into named
signals, `decide` turns those into a word with its reasons, and `estimate` into an accuracy.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from scipy.special import entr
from sklearn.cluster import KMeans
from sklearn.metrics import normalized_mutual_info_score

from acclimate.files import load_arrays, save_arrays, section
from acclimate.models import feature_space
from acclimate.models.feature_space import (
    QUICK_SAMPLE,
    Shift,
    measure_shift,
    nearest_in,
    standardised,
)
from acclimate.models.feature_space import SAMPLE_ITEMS as SAMPLE_ITEMS
from acclimate.models.learners.base import HeldOut
from acclimate.models.priors import mixing_priors, resampled
from acclimate.models.tasks.metrics import LIKELIEST, RANKING, TITLES, Decision, Metric, score
from acclimate.selection.delivery import CLEAR_LOSS, LEAST_SHIFT, Checks, Evidence
from acclimate.store.summary import Estimate, Role, Word

ROLES: tuple[Role, Role] = ("baseline", "adapted")

Decisions = tuple[Decision, Decision]
"""How the baseline and the adapted model turn probabilities into labels."""
Signals = Mapping[str, float]


@dataclass(frozen=True)
class ModelOutputs:
    """What one model makes of the samples."""

    source: np.ndarray
    """(source sample, D) features."""
    target: np.ndarray
    """(target sample, D) features."""
    probabilities: np.ndarray
    """(target sample, classes). A model of a number has its one score here."""


@dataclass(frozen=True)
class Comparison:
    """Both models on a sample of each domain. The verdict and the report's maps read only this."""

    baseline: ModelOutputs
    adapted: ModelOutputs
    source_labels: np.ndarray
    held_out: HeldOut
    """The baseline's predictions for source items that it did not learn from."""
    stated_shares: np.ndarray | None = None
    measured: np.ndarray | None = None
    """Of a table's features, those that are quantities and not indicators."""
    untrained: np.ndarray | None = None
    """The target's features before any training, if the source-only model's encoder was trained."""

    def standardised(self, rows: np.ndarray, like: np.ndarray | None = None) -> np.ndarray:
        return standardised(rows, self.quantities(rows), like)

    def quantities(self, features: np.ndarray) -> np.ndarray:
        return np.ones(features.shape[1], bool) if self.measured is None else self.measured

    def save(self, path: Path) -> None:
        arrays = {name: one for name, one in vars(self).items() if isinstance(one, np.ndarray)}
        arrays |= {"held_out": self.held_out.probabilities, "held_out_labels": self.held_out.labels}
        for role in ROLES:
            arrays |= {f"{role}.{name}": one for name, one in vars(getattr(self, role)).items()}
        save_arrays(path, arrays, {})

    @classmethod
    def load(cls, path: Path) -> "Comparison":
        arrays, _ = load_arrays(path)
        baseline, adapted = (ModelOutputs(**section(arrays, f"{role}.")) for role in ROLES)
        held_out = HeldOut(arrays["held_out"], arrays["held_out_labels"])
        optional = map(arrays.get, ("stated_shares", "measured", "untrained"))
        return cls(baseline, adapted, arrays["source_labels"], held_out, *optional)


@dataclass(frozen=True)
class Verdict:
    """What is claimed about adapting, for classes and numbers alike."""

    word: Word
    reasons: list[str]
    estimates: dict[Role, Estimate]
    signals: dict[str, float] = field(default_factory=dict)
    checks: Checks = field(default_factory=Checks)
    reaches: Mapping[Role, float] = field(default_factory=dict)
    """For a number: how far each model's intervals must reach on this target."""
    assumptions: str | None = None
    """Of the estimates, unless they are the task's usual ones."""

    def adding(self, reason: str) -> "Verdict":
        return replace(self, reasons=[*self.reasons, reason])

    def limited_by(self, evidence: Evidence) -> "Verdict":
        """Return what may be claimed. Only a model that `auto` would deliver has "helped"."""
        if evidence.collapse:
            return replace(self, word="hurt", reasons=[evidence.collapse])
        if not evidence.candidates:
            reason = "This recipe never reads the target, so it is its own source-only model."
            return replace(self, word="unsure", reasons=[reason])
        if self.word == "helped" and evidence.objection:
            return replace(self, word="unsure").adding("That is not enough to rely on it.")
        return self


# Three checks that took no part in training or choosing any model.
#
# Each domain is standardised by itself. Forward: do the source items nearest to a target item bear
# the label that the model gives it? Reverse: do the model's target labels give the nearest source
# items their true labels back? Grouping: do its labels follow the target's own clusters?

CHECKS = ("forward", "reverse", "grouping")
MATCHED_ITEMS = 500
"""Of each domain, for trying out class priors."""
CLEARLY_BETTER = 0.95
"""Other class priors are believed if they leave less than this share of the `_misfit`."""
NEIGHBOURS = 7
MOST_CLUSTERS, CLUSTERINGS = 50, 5
MOST_RANKED_CLASSES = 20


def _misfit(source: np.ndarray, target: np.ndarray) -> float:
    """Return the mean distance from an item to the nearest one of the other domain."""
    return float(nearest_in(source, target, 1)[1].mean() + nearest_in(target, source, 1)[1].mean())


def comparable_source(comparison: Comparison) -> tuple[np.ndarray, Shift]:
    """Return source positions with the class priors that suit the target, and the shift left over.

    No claim about the priors, a model's or the user's, is taken on trust. It counts only if it
    makes the two domains' features more alike.
    """
    source, target = comparison.baseline.source, comparison.baseline.target[:QUICK_SAMPLE]
    labels, measured = comparison.source_labels, comparison.quantities(source)
    generator = np.random.default_rng(0)
    best, whole = generator.permutation(len(labels)), measure_shift(source, target, measured)

    # First see whether the target is simply another mixture of the source's classes.
    means = feature_space.class_means(comparison.standardised(source), labels)
    priors = np.zeros(labels.max() + 1)
    centre = comparison.standardised(target, source).mean(0)
    priors[np.unique(labels)] = mixing_priors(means, centre)[0]
    mixed = resampled(labels, priors, generator)
    rest = measure_shift(source[mixed], target, measured)
    if whole.significant and len(mixed) >= feature_space.FEWEST and rest.size < whole.size / 2:
        return mixed[:QUICK_SAMPLE], rest

    claims = [getattr(comparison, role).probabilities.mean(0) for role in ROLES]
    claims += [] if comparison.stated_shares is None else [comparison.stated_shares]
    rows = comparison.standardised(target)[:MATCHED_ITEMS]
    for claim in claims:
        rival = resampled(labels, claim, generator)
        if (count := min(len(best), len(rival), MATCHED_ITEMS)) >= feature_space.FEWEST:
            old, new = (comparison.standardised(source[some[:count]]) for some in (best, rival))
            best = rival if _misfit(new, rows) < CLEARLY_BETTER * _misfit(old, rows) else best
    return best[:QUICK_SAMPLE], whole


def grouping_check(comparison: Comparison) -> Callable[[np.ndarray], float]:
    """Return a function that says, up to 1, how well some labels follow the target's clusters.

    It needs features that owe nothing to either model's labels. A trained network draws the items
    to which it gives one label together, rightly or not, so its own features always side with it.
    Untrained features form no clean clusters, but they do keep neighbours together.
    """
    if (untrained := comparison.untrained) is not None:
        points = standardised(untrained[:QUICK_SAMPLE], np.ones(untrained.shape[1], bool))
        graph = feature_space.neighbour_graph(points, NEIGHBOURS)
        return lambda guesses: feature_space.coherence(graph, guesses[:QUICK_SAMPLE])
    target = comparison.standardised(comparison.baseline.target[:QUICK_SAMPLE])
    classes = comparison.baseline.probabilities.shape[1]
    count = min(2 * classes, MOST_CLUSTERS, len(np.unique(target, axis=0)))
    # Several clusterings, because any one of them is partly luck.
    runs = (KMeans(count, n_init=1, max_iter=15, random_state=seed) for seed in range(CLUSTERINGS))
    found = [one.fit_predict(target) for one in runs]
    return lambda guesses: float(
        np.mean([normalized_mutual_info_score(each, guesses[:QUICK_SAMPLE]) for each in found])
    )


def _vote(known: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return for each row the commonest label among its nearest `known` items."""
    # With a few items a class, seven neighbours would mostly belong to other classes.
    count = int(np.clip(len(known) // (2 * len(np.unique(labels))), 1, NEIGHBOURS))
    votes = labels[nearest_in(known, rows, count)[0]]
    support = (votes[:, :, None] == votes[:, None]).sum(2)
    return np.asarray(votes[np.arange(len(votes)), support.argmax(1)])


def _by_metric(seen: ModelOutputs, labels: np.ndarray, decision: Decision) -> list[float]:
    """Return the forward and the reverse check in another metric than accuracy.

    Each neighbour counts as a case of its own, because a rare class would never win a vote.
    """
    source, target, chances = seen.source, seen.target, seen.probabilities
    count = int(np.clip(len(source) // (2 * chances.shape[1]), 1, min(NEIGHBOURS, len(target))))
    near_source, near_target = nearest_in(source, target, count), nearest_in(target, source, count)
    forward = np.arange(len(target)).repeat(count), labels[near_source[0].ravel()]
    reverse = near_target[0].ravel(), labels.repeat(count)
    chosen = decision.choose(chances)
    return [
        score(decision.metric, decision.positive, chances[items], chosen[items], truth) or 0.0
        for items, truth in (forward, reverse)
    ]


def _changed_for_metric(old: np.ndarray, new: np.ndarray, decisions: Decisions) -> float:
    """Return the share of what the metric looks at, pairs or labels, on which the models differ."""
    metric, positive = decisions[0].metric, decisions[0].positive
    is_of_all = positive is None or metric == "balanced-accuracy"
    classes = np.arange(old.shape[1]) if is_of_all else np.array([positive])
    if metric not in RANKING:
        before, after = decisions[0].choose(old), decisions[1].choose(new)
        concerned = ((before == one) | (after == one) for one in classes)
        shares = [np.mean((before != after)[members]) for members in concerned if members.any()]
        return float(np.mean(shares or [0]))
    generator, reversals = np.random.default_rng(0), []
    for one in generator.permutation(classes)[:MOST_RANKED_CLASSES]:
        # Only the order of a member of the class and a non-member counts.
        chances = (old[:, one] + new[:, one]).astype(np.float64).clip(1e-9, 2 - 1e-9)
        masses = chances, 2 - chances
        member, other = (generator.choice(len(old), 5000, p=mass / mass.sum()) for mass in masses)
        before, after = (np.sign(each[member, one] - each[other, one]) for each in (old, new))
        reversals.append(np.mean(before * after < 0))
    return float(np.mean(reversals))


def measure(
    comparison: Comparison, decisions: Decisions = (LIKELIEST, LIKELIEST)
) -> dict[str, float]:
    """Return label-free measurements of both models on the target. No single one can be trusted."""
    before, after = comparison.baseline.probabilities, comparison.adapted.probabilities
    held_out, (chosen, shift) = comparison.held_out, comparable_source(comparison)
    signals = {
        "source_accuracy": held_out.accuracy,
        "held_out_items": len(held_out.labels),
        "target_items": len(before),
        "chance": 1 / before.shape[1],
        "shift": shift.size,
        "outside": shift.outside,
        "lost_confidence": float(held_out.probabilities.max(1).mean() - before.max(1).mean()),
        "changed": float(np.mean(before.argmax(1) != after.argmax(1))),
    }
    grouping, labels, by_metric = grouping_check(comparison), comparison.source_labels[chosen], []
    for role, decision in zip(ROLES, decisions, strict=True):
        outputs = getattr(comparison, role)
        source = comparison.standardised(outputs.source[chosen])
        target = comparison.standardised(outputs.target[:QUICK_SAMPLE])
        all_guesses = outputs.probabilities.argmax(1)
        chances, guesses = outputs.probabilities[:QUICK_SAMPLE], all_guesses[:QUICK_SAMPLE]
        signals[f"{role}_forward"] = float(np.mean(_vote(source, labels, target) == guesses))
        signals[f"{role}_reverse"] = float(np.mean(_vote(target, guesses, source) == labels))
        signals[f"{role}_grouping"] = grouping(guesses)
        # The number of equally common classes that would have the same entropy.
        shares = np.bincount(all_guesses) / len(all_guesses)
        signals[f"{role}_variety"] = float(np.exp(entr(shares).sum()))
        if decisions[0].metric != "accuracy":
            agreement = _by_metric(ModelOutputs(source, target, chances), labels, decision)
            by_metric.append([*agreement, grouping(decision.choose(chances))])
    if by_metric:
        signals["metric_changed"] = _changed_for_metric(before, after, decisions)
        for check, old, new in zip(CHECKS, *by_metric, strict=True):
            signals[f"metric_{check}_lead"] = new - old
    return signals


# Accuracy on the target: held-out source accuracy, less what the warning signs cost.


@dataclass(frozen=True)
class Calibration:
    """The estimate's parameters, which benchmarks/verdict.py fits."""

    weights: tuple[float, ...] = (0.31, 0.07, 0.34, 0.84)
    """One for each of the `warning_signs`."""
    below: float = 0.37
    above: float = 0.37
    """The interval's reach, in units of `doubt`."""


def warning_signs(signals: Signals, role: str) -> np.ndarray:
    """Return four signs of lost accuracy. Each is 0 where the target is like the source."""
    dispute, changed = 1 - signals[f"{role}_forward"], signals["changed"]
    signs = dispute, changed, changed * (role == "baseline"), max(0, signals["lost_confidence"])
    return signals["shift"] * np.array(signs)


def starting_accuracy(signals: Signals) -> float:
    """Return the accuracy before warning signs.

    Calibrated confidence follows accuracy as long as the target is a selection from the source.
    """
    return signals["source_accuracy"] - (1 - signals["shift"]) * signals["lost_confidence"]


def doubt(signals: Signals, role: str) -> float:
    """Return how uncertain the estimate is, by the shift and by how much the models disagree."""
    dispute, disagreement, *_ = warning_signs(signals, role)
    return float(dispute + disagreement + (signals["shift"] + signals["outside"]) / 8)


def estimate(signals: Signals, role: str, fitted: Calibration | None = None) -> Estimate:
    """Estimate the accuracy of one model's likeliest classes on the target."""
    fitted, start = fitted or Calibration(), starting_accuracy(signals)
    loss = warning_signs(signals, role) @ fitted.weights
    accuracy = float(np.clip(start - loss, min(start, signals["chance"]), 1))
    # Two standard errors, of the held-out accuracy and of a target this small. A handful of items
    # cannot show a shift either, however large it is.
    held_out, target = signals["held_out_items"], signals["target_items"]
    smoothed = (signals["source_accuracy"] * held_out + 2) / (held_out + 4)
    noise = 2 * np.sqrt(smoothed * (1 - smoothed) * (1 / held_out + 1 / target)) + 2 / target
    below, above = np.hypot(np.array([fitted.below, fitted.above]) * doubt(signals, role), noise)
    interval = max(0, accuracy - below), min(1, accuracy + above)
    return Estimate(accuracy=accuracy, interval=interval)


def with_rule(likeliest: Estimate, decision: Decision, probabilities: np.ndarray) -> Estimate:
    """Turn the accuracy of the likeliest classes into that of the labels which `decision` gives.

    The cost is by the model's own probabilities, so it also widens the interval.
    """
    cost = float(np.mean(probabilities.max(1) - decision.confidence(probabilities)))
    low, high = likeliest.interval
    interval = max(0, low - 1.5 * cost), max(0, high - cost / 2)
    return Estimate(accuracy=max(0, likeliest.accuracy - cost), interval=interval)


def held_out_accuracy(held_out: HeldOut, decision: Decision) -> Estimate:
    """Return the accuracy on held-out source items, with its exact 95% interval."""
    from scipy.stats import binomtest  # Slow to import, and runs with a target do without it.

    is_right = decision.choose(held_out.probabilities) == held_out.labels
    test = binomtest(int(is_right.sum()), len(is_right))
    return Estimate(accuracy=test.statistic, interval=tuple(test.proportion_ci()))


# The word: helped, hurt or unsure.

ASSUMPTIONS = (
    "These are estimates made without any target labels. They assume that the target has no "
    "classes beyond the source's, and that each class means there what it means in the source. "
    "A model that consistently swaps two classes can fool them."
)
ONLY_SHARES = (
    "The domains differ in little but how common each class seems, and only labels can tell "
    "whether that is real."
)
FEWEST_TO_JUDGE = 30
NEGLIGIBLE_CHANGE = 0.02
LEAST_CHANGE = 0.05
"""With fewer predictions changed, no gain is large enough to claim without labels."""
SUPPORT_PER_CHANGE = 1 / 3
"""The checks' gains must add up to this share of the changed predictions."""
OBJECTION = 0.05
"""A check that favours the baseline by this much rules out "helped"."""
CROWDED = 0.5
"""Predictions have crowded together if they keep less than this share of their variety."""


def _gains(signals: Signals, metric: Metric) -> list[float]:
    """Return the adapted model's lead in each of the three checks."""
    if metric != "accuracy":
        return [signals[f"metric_{check}_lead"] for check in CHECKS]
    return [signals[f"adapted_{check}"] - signals[f"baseline_{check}"] for check in CHECKS]


def _favours(gain: float, metric: Metric, baseline: str) -> str:
    if abs(gain) < 0.01:
        return "favours neither model"
    lead = f"{100 * abs(gain):.0f} in 100 items"
    lead = lead if metric == "accuracy" else f"{abs(gain):.2f} {TITLES[metric]}"
    return f"favours the {'adapted' if gain > 0 else baseline} model, by {lead}"


def decide(
    signals: Signals,
    priors_stated: bool,
    metric: Metric = "accuracy",
    baseline: str = "source-only",
) -> tuple[Word, list[str]]:
    """Return the word and its reasons, in which `baseline` is the name of the model to beat.

    "helped" is a claim, so the checks must support it together, and none may object.
    """
    if signals["target_items"] < FEWEST_TO_JUDGE:
        return "unsure", [f"{signals['target_items']:.0f} target items are too few to judge by."]
    changed = signals["changed" if metric == "accuracy" else "metric_changed"]
    reasons = [f"Adapting changes {changed:.0%} of the target's predictions."]
    if metric != "accuracy":
        what = "the order of {:.0%} of the pairs" if metric in RANKING else "{:.0%} of the labels"
        reasons = [f"Adapting changes {what.format(changed)} that {TITLES[metric]} depends on."]
    if changed < NEGLIGIBLE_CHANGE:
        return "unsure", [*reasons, "That is too few for either model to be noticeably better."]

    forward, reverse, grouping = gains = _gains(signals, metric)
    sides = [_favours(gain, metric, baseline) for gain in (forward, reverse)]
    trend = "better" if grouping > 0.01 else "worse" if grouping < -0.01 else "about as well"
    reasons += [
        f"Checking target labels against the most similar source items {sides[0]}.",
        f"Carrying target labels back to the source, where the truth is known, {sides[1]}.",
        f"The adapted labels follow the target's own groups {trend}.",
    ]
    before, after = signals["baseline_variety"], signals["adapted_variety"]
    if crowded := after < CROWDED * before and forward < 0:
        classes = f"about {after:.1f} classes, from {before:.1f} before"
        reasons.append(f"The predictions crowded into {classes}.")
    if crowded or (max(forward, reverse) < -CLEAR_LOSS and (grouping < 0 or priors_stated)):
        return "hurt", reasons + ["Check the class shares you stated."] * priors_stated
    if signals["shift"] < LEAST_SHIFT:
        if not priors_stated or metric != "accuracy":
            return "unsure", [*reasons, ONLY_SHARES]
        gains = [forward, reverse]  # A class that is truly rare forms no cluster of its own.
    elif metric != "accuracy":
        # Grouping is not scored by the metric, so it may object but lends no support.
        gains = [forward, reverse, min(0, grouping)]
    supported = sum(gains) >= SUPPORT_PER_CHANGE * changed and min(gains) > -OBJECTION
    if supported and changed >= LEAST_CHANGE:
        return "helped", reasons
    return "unsure", [*reasons, "These signs are too weak, or too mixed, to tell."]


def judge(
    comparison: Comparison,
    decisions: Decisions = (LIKELIEST, LIKELIEST),
    baseline: str = "source-only",
) -> Verdict:
    """Judge the adapted model against the baseline, by the checks on the target alone."""
    signals, metric = measure(comparison, decisions), decisions[0].metric
    word, reasons = decide(signals, comparison.stated_shares is not None, metric, baseline)
    forward, reverse, grouping = _gains(signals, "accuracy")
    neighbour_gain = min(max(forward, reverse), max(_gains(signals, metric)[:2]))
    changed, plausibility = signals["changed"], signals["baseline_forward"]
    checks = Checks(word, changed, neighbour_gain, grouping, plausibility, signals["shift"])
    estimates = {
        role: with_rule(estimate(signals, role), decision, getattr(comparison, role).probabilities)
        for role, decision in zip(ROLES, decisions, strict=True)
    }
    return Verdict(word, reasons, estimates, signals, checks)
