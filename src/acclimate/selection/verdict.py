"""The verdict on a classifier: the chance that adapting helped, and each model's accuracy.

None of it uses target labels. `measure` turns what the two models make of the target into named
signals, and `chance_helped` and `estimate` turn those into figures. No rule on such signals is
right often enough to claim "helped" or "hurt", so those words are left to labels and groups.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from scipy.special import expit

from acclimate.files import load_arrays, save_arrays, section
from acclimate.models import feature_space
from acclimate.models.feature_space import (
    NEIGHBOURS,
    QUICK_SAMPLE,
    Shift,
    measure_shift,
    nearest_in,
    standardised,
)
from acclimate.models.feature_space import SAMPLE_ITEMS as SAMPLE_ITEMS
from acclimate.models.learners.base import HeldOut
from acclimate.models.priors import mixing_priors, resampled
from acclimate.models.tasks.metrics import LIKELIEST, Decision
from acclimate.selection.delivery import Evidence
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
    measured: np.ndarray | None = None
    """Of a table's features, those that are quantities and not indicators."""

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
        return cls(baseline, adapted, arrays["source_labels"], held_out, arrays.get("measured"))


@dataclass(frozen=True)
class Verdict:
    """What is claimed about adapting, for classes and numbers alike."""

    word: Word
    reasons: list[str]
    estimates: dict[Role, Estimate]
    signals: dict[str, float] = field(default_factory=dict)
    reaches: Mapping[Role, float] = field(default_factory=dict)
    """For a number: how far each model's intervals must reach on this target."""
    assumptions: str | None = None
    """Of the estimates, unless they are the task's usual ones."""
    chance_helped: float | None = None
    """That the adapted model is the better one. It is None if nothing was adapted."""

    def adding(self, reason: str) -> "Verdict":
        return replace(self, reasons=[*self.reasons, reason])

    def with_chance_stated(self, baseline: str) -> "Verdict":
        """Put the chance into words, unless there is a claim. `baseline` is that model's name."""
        if self.word != "unsure" or self.chance_helped is None:
            return self
        return self.adding(
            f"The chance that the adapted model is better than the {baseline} one is about "
            f"{round(20 * self.chance_helped) / 20:.0%}. To know for certain, label some target "
            "items."
        )

    def limited_by(self, evidence: Evidence) -> "Verdict":
        """Return what may be claimed. Only a model that `auto` would deliver has "helped"."""
        if evidence.collapse:
            return replace(self, word="hurt", reasons=[evidence.collapse], chance_helped=None)
        if not evidence.candidates:
            reason = "This recipe does not use the target, so nothing was adapted."
            return replace(self, word="unsure", reasons=[reason], chance_helped=None)
        if self.word == "helped" and evidence.objection:
            reason = "This evidence is not strong enough to deliver the adapted model."
            return replace(self, word="unsure").adding(reason)
        return self


# What can be measured on the target without its labels.


def comparable_source(comparison: Comparison) -> tuple[np.ndarray, Shift]:
    """Return a sample of source positions, and the target's shift from those items.

    If the target is mostly another mixture of the source's classes, the sample has that mixture.
    """
    source, target = comparison.baseline.source, comparison.baseline.target[:QUICK_SAMPLE]
    labels, measured = comparison.source_labels, comparison.quantities(source)
    generator, whole = np.random.default_rng(0), measure_shift(source, target, measured)
    means = feature_space.class_means(comparison.standardised(source), labels)
    priors = np.zeros(labels.max() + 1)
    centre = comparison.standardised(target, source).mean(0)
    priors[np.unique(labels)] = mixing_priors(means, centre)[0]
    mixed = resampled(labels, priors, generator)
    rest = measure_shift(source[mixed], target, measured)
    if whole.significant and len(mixed) >= feature_space.FEWEST and rest.size < whole.size / 2:
        return mixed[:QUICK_SAMPLE], rest
    return generator.permutation(len(labels))[:QUICK_SAMPLE], whole


def _vote(known: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return for each row the commonest label among its nearest `known` items."""
    # With a few items a class, the usual neighbours would mostly belong to other classes.
    count = int(np.clip(len(known) // (2 * len(np.unique(labels))), 1, NEIGHBOURS))
    votes = labels[nearest_in(known, rows, count)[0]]
    support = (votes[:, :, None] == votes[:, None]).sum(2)
    return np.asarray(votes[np.arange(len(votes)), support.argmax(1)])


def _lead(probabilities: np.ndarray, others: np.ndarray) -> float:
    """Return by how much a model prefers its own labels, where the `others` give another."""
    theirs = others.argmax(1)
    leads = probabilities.max(1) - probabilities[np.arange(len(theirs)), theirs]
    return float(leads.sum() / max(1, np.sum(probabilities.argmax(1) != theirs)))


def measure(comparison: Comparison) -> dict[str, float]:
    """Return label-free measurements of both models on the target. No single one can be trusted."""
    before, after = comparison.baseline.probabilities, comparison.adapted.probabilities
    held_out, (chosen, shift) = comparison.held_out, comparable_source(comparison)
    on_source, classes = held_out.probabilities.argmax(1), before.shape[1]
    recalls = feature_space.class_means(on_source == held_out.labels, held_out.labels)
    signals = {
        "source_accuracy": held_out.accuracy,
        "recall_spread": float(recalls.std()),
        "held_out_items": len(held_out.labels),
        "target_items": len(before),
        "chance": 1 / classes,
        "shift": shift.size,
        "lost_confidence": float(held_out.probabilities.max(1).mean() - before.max(1).mean()),
        "changed": float(np.mean(before.argmax(1) != after.argmax(1))),
        "baseline_lead": _lead(before, after),
        "adapted_lead": _lead(after, before),
    }
    usual = np.bincount(on_source, minlength=classes) / len(on_source)
    for role in ROLES:
        outputs = getattr(comparison, role)
        source = comparison.standardised(outputs.source[chosen])
        target = comparison.standardised(outputs.target[:QUICK_SAMPLE])
        guesses = outputs.probabilities[:QUICK_SAMPLE].argmax(1)
        nearby = _vote(source, comparison.source_labels[chosen], target)
        shares = np.bincount(guesses, minlength=classes) / len(guesses)
        signals[f"{role}_forward"] = float(np.mean(nearby == guesses))
        signals[f"{role}_skew"] = float(np.abs(shares - usual).sum() / 2)
    return signals


@dataclass(frozen=True)
class Calibration:
    """What benchmarks/adapting.py fits. It scores such a fit with each data set left out."""

    losses: tuple[float, ...] = (0.25, 0.09, 0.30, 1.08)
    """Of accuracy, for each of the `warning_signs`."""
    reaches: tuple[float, ...] = (0.29, 1.05, 1.86)
    """Of the interval, for each of the `doubts`."""
    odds: tuple[float, ...] = (0.44, 4.11, -1.26)
    """The log-odds that adapting helped, for each of the `promising_signs`."""


# The chance that adapting helped.

CHANCES = (0.5, 0.95)
"""The signals are too weak for the benchmark to support a chance outside this range."""


def promising_signs(signals: Signals) -> np.ndarray:
    """Adapting gains more often if its candidates agree, and if the baseline was in doubt."""
    return np.array([1, signals["adapted_lead"], signals["baseline_lead"]])


def chance_helped(signals: Signals, fitted: Calibration | None = None) -> float:
    """Return how often the adapted model was the more accurate one, in benchmark runs like this."""
    odds = promising_signs(signals) @ (fitted or Calibration()).odds
    return float(np.clip(expit(odds), *CHANCES))


# Accuracy on the target: held-out source accuracy, less what the warning signs cost.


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


def doubts(signals: Signals, role: str) -> np.ndarray:
    """Return three reasons for a wider interval.

    The last is that other class priors change the accuracy, if some classes are harder than others.
    """
    new_mixture = signals["recall_spread"] * signals[f"{role}_skew"]
    return np.array([signals["shift"], abs(signals["lost_confidence"]), new_mixture])


def estimate(signals: Signals, role: str, fitted: Calibration | None = None) -> Estimate:
    """Estimate the accuracy of one model's likeliest classes on the target."""
    fitted, start = fitted or Calibration(), starting_accuracy(signals)
    loss = warning_signs(signals, role) @ fitted.losses
    accuracy = float(np.clip(start - loss, min(start, signals["chance"]), 1))
    # Two standard errors, of the held-out accuracy and of a target this small. A handful of items
    # cannot show a shift either, however large it is.
    held_out, target = signals["held_out_items"], signals["target_items"]
    smoothed = (signals["source_accuracy"] * held_out + 2) / (held_out + 4)
    noise = 2 * np.sqrt(smoothed * (1 - smoothed) * (1 / held_out + 1 / target)) + 2 / target
    reach = np.hypot(doubts(signals, role) @ fitted.reaches, noise)
    interval = max(0, accuracy - reach), min(1, accuracy + reach)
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


# Both together.

ASSUMPTIONS = (
    "These figures are estimates, made without any target labels. They assume that the target has "
    "the same classes as the source, with the same meanings. They can be far too high if a model "
    "always confuses two classes."
)


def changed_reason(share: float) -> str:
    amount = "under 1%" if 0 < share < 0.01 else f"{share:.0%}"
    return f"Adapting changes {amount} of the target's predictions."


def judge(comparison: Comparison, decisions: Decisions = (LIKELIEST, LIKELIEST)) -> Verdict:
    """Judge the adapted model against the baseline, by the signals on the target alone."""
    signals, outputs = measure(comparison), (comparison.baseline, comparison.adapted)
    estimates = {
        role: with_rule(estimate(signals, role), decision, one.probabilities)
        for role, decision, one in zip(ROLES, decisions, outputs, strict=True)
    }
    chance = chance_helped(signals) if signals["changed"] else None
    reason = changed_reason(signals["changed"])
    return Verdict("unsure", [reason], estimates, signals, chance_helped=chance)
