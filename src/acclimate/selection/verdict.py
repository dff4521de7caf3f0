"""The verdict: whether adapting helped, why we think so, and how accurate each model is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from scipy.special import entr
from sklearn.cluster import KMeans
from sklearn.metrics import normalized_mutual_info_score

from acclimate.files import load_arrays, save_arrays, section
from acclimate.models.feature_space import class_means, standardised
from acclimate.models.geometry import (
    FEWEST,
    Shift,
    coherence,
    measure_shift,
    nearest_in,
    neighbour_graph,
)
from acclimate.models.priors import mixing_priors, resampled
from acclimate.models.tasks.decision import accuracy_given_up
from acclimate.models.tasks.metrics import LIKELIEST, RANKING, TITLES, Decision, Metric, score
from acclimate.selection.delivery import CLEAR_LOSS, LEAST_SHIFT, Checks, Evidence, deliver
from acclimate.store.summary import Estimate, Word

# What the two models make of a sample of each domain. The verdict and report read only this.

SAMPLE_ITEMS = 3000


@dataclass(frozen=True)
class ModelOutputs:
    source: np.ndarray
    """(source sample, D) features."""
    target: np.ndarray
    """(target sample, D) features."""
    probabilities: np.ndarray
    """(target sample, classes)."""


@dataclass(frozen=True)
class HeldOut:
    """The source-only model on source items that it did not learn from."""

    probabilities: np.ndarray
    labels: np.ndarray

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.probabilities.argmax(1) == self.labels))


@dataclass(frozen=True)
class Comparison:
    baseline: ModelOutputs
    adapted: ModelOutputs
    source_labels: np.ndarray
    held_out: HeldOut
    stated_priors: np.ndarray | None = None
    measured: np.ndarray | None = None
    """Of a table's features, those that are quantities and not indicators."""
    untrained: np.ndarray | None = None
    """The target's features before any training, if the source-only model's encoder was trained."""

    def quantities(self, features: np.ndarray) -> np.ndarray:
        return np.ones(features.shape[1], bool) if self.measured is None else self.measured

    def save(self, path: Path) -> None:
        arrays = {
            name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        arrays |= {"held_out": self.held_out.probabilities, "held_out_labels": self.held_out.labels}
        for model in ("baseline", "adapted"):
            arrays |= {f"{model}.{name}": v for name, v in vars(getattr(self, model)).items()}
        if "stated_priors" in arrays:
            arrays["stated_shares"] = arrays.pop("stated_priors")
        save_arrays(path, arrays, {})

    @classmethod
    def load(cls, path: Path) -> "Comparison":
        arrays, _ = load_arrays(path)
        baseline, adapted = (ModelOutputs(**section(arrays, m)) for m in ("baseline.", "adapted."))
        return cls(
            baseline,
            adapted,
            arrays["source_labels"],
            HeldOut(arrays["held_out"], arrays["held_out_labels"]),
            arrays.get("stated_shares"),
            arrays.get("measured"),
            arrays.get("untrained"),
        )


# Three checks that took no part in training or choosing any model.
#
# Each domain is standardised by itself. Forward: do the source items nearest to a target item bear
# the label that the model gives it? Reverse: do the model's target labels give the nearest source
# items their true labels back? Grouping: do its labels follow the target's own groups?

SAMPLE, TRIAL = 1500, 500
CLEARLY_BETTER = 0.95
NEIGHBOURS = 7
MOST_GROUPS, CLUSTERINGS = 50, 5

Grouping = Callable[[np.ndarray], float]
"""How well some labels for the target follow its groups, up to 1."""


def comparable_source(comparison: Comparison) -> tuple[np.ndarray, Shift]:
    """Source positions with the class shares that suit the target, and the shift left over.

    No claim about the shares, a model's or the user's, is taken on trust. It counts only if it
    makes the two domains' features more alike.
    """
    source, target = comparison.baseline.source, comparison.baseline.target[:SAMPLE]
    labels, measured = comparison.source_labels, comparison.quantities(source)
    generator = np.random.default_rng(0)
    chosen, whole = generator.permutation(len(labels)), measure_shift(source, target, measured)

    scaled = standardised(source, measured), standardised(target, measured, source)
    priors = np.zeros(labels.max() + 1)
    priors[np.unique(labels)] = mixing_priors(class_means(scaled[0], labels), scaled[1].mean(0))[0]
    mixed = resampled(labels, priors, generator)
    rest = measure_shift(source[mixed], target, measured)
    if whole.significant and len(mixed) >= FEWEST and rest.size < whole.size / 2:
        return mixed[:SAMPLE], rest

    claims = [
        outputs.probabilities.mean(0) for outputs in (comparison.baseline, comparison.adapted)
    ]
    claims += [] if comparison.stated_priors is None else [comparison.stated_priors]
    rows, best = standardised(target, measured)[:TRIAL], chosen
    for claim in claims:
        rival = resampled(labels, claim, generator)
        count = min(len(best), len(rival), TRIAL)
        if count < FEWEST:
            continue
        old, new = (_misfit(standardised(source[i[:count]], measured), rows) for i in (best, rival))
        if new < CLEARLY_BETTER * old:
            best = rival
    return best[:SAMPLE], whole


def _misfit(source: np.ndarray, target: np.ndarray) -> float:
    """The mean distance from an item to the nearest one of the other domain."""
    return float(nearest_in(source, target, 1)[1].mean() + nearest_in(target, source, 1)[1].mean())


def _vote(known: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    # With a few items a class, seven neighbours would mostly belong to other classes.
    count = int(np.clip(len(known) // (2 * len(np.unique(labels))), 1, NEIGHBOURS))
    votes = labels[nearest_in(known, rows, count)[0]]
    support = (votes[:, :, None] == votes[:, None]).sum(2)
    return np.asarray(votes[np.arange(len(votes)), support.argmax(1)])


def grouping_check(comparison: Comparison) -> Grouping:
    """It needs features that owe nothing to either model's labels.

    A trained network draws the items to which it gives one label together, rightly or not, so its
    own features always side with it. Untrained ones form no clean clusters, but keep neighbours.
    """
    if (untrained := comparison.untrained) is not None:
        points = standardised(untrained[:SAMPLE], np.ones(untrained.shape[1], bool))
        graph = neighbour_graph(points, NEIGHBOURS)
        return lambda guesses: coherence(graph, guesses[:SAMPLE])
    outputs = comparison.baseline
    target = standardised(outputs.target[:SAMPLE], comparison.quantities(outputs.target))
    count = min(2 * outputs.probabilities.shape[1], MOST_GROUPS, len(np.unique(target, axis=0)))
    # Several clusterings, because any one of them is partly luck.
    found = [
        KMeans(count, n_init=1, max_iter=15, random_state=seed).fit_predict(target)
        for seed in range(CLUSTERINGS)
    ]
    return lambda guesses: float(
        np.mean([normalized_mutual_info_score(each, guesses[:SAMPLE]) for each in found])
    )


def neighbour_agreement(
    comparison: Comparison, outputs: ModelOutputs, chosen: np.ndarray
) -> tuple[float, float]:
    """The forward and the reverse check of one model, in its own features."""
    measured = comparison.quantities(outputs.source)
    source, labels = (
        standardised(outputs.source[chosen], measured),
        comparison.source_labels[chosen],
    )
    target = standardised(outputs.target[:SAMPLE], measured)
    guesses = outputs.probabilities[:SAMPLE].argmax(1)
    forward = np.mean(_vote(source, labels, target) == guesses)
    return float(forward), float(np.mean(_vote(target, guesses, source) == labels))


# The verdict's signals and the estimate, under another metric than accuracy.

MOST_RANKED_CLASSES = 20


def _neighbour_agreement(
    comparison: Comparison, outputs: ModelOutputs, decision: Decision, chosen: np.ndarray
) -> tuple[float, float]:
    """Each neighbour counts as a case of its own: a rare class would never win a vote."""
    measured = comparison.quantities(outputs.source)
    source, labels = (
        standardised(outputs.source[chosen], measured),
        comparison.source_labels[chosen],
    )
    target, own = standardised(outputs.target[:SAMPLE], measured), outputs.probabilities[:SAMPLE]
    count = int(np.clip(len(source) // (2 * own.shape[1]), 1, min(NEIGHBOURS, len(target))))

    def support(items: np.ndarray, truth: np.ndarray) -> float:
        predicted = decision.choose(own)[items]
        return score(decision.metric, decision.positive, own[items], predicted, truth) or 0.0

    forward, reverse = nearest_in(source, target, count)[0], nearest_in(target, source, count)[0]
    return (
        support(np.arange(len(target)).repeat(count), labels[forward.ravel()]),
        support(reverse.ravel(), labels.repeat(count)),
    )


def _changed(comparison: Comparison, before: Decision, after: Decision) -> float:
    """The share of what the metric looks at, pairs or labels, on which the models differ."""
    old, new = comparison.baseline.probabilities, comparison.adapted.probabilities
    wanted = np.arange(old.shape[1]) if before.positive is None else np.array([before.positive])
    if before.metric in RANKING:
        generator, reversals = np.random.default_rng(0), []
        for one in generator.permutation(wanted)[:MOST_RANKED_CLASSES]:
            # Only the order of a member of the class and a non-member counts.
            chances = (old[:, one] + new[:, one]).astype(np.float64).clip(1e-9, 2 - 1e-9)
            first, second = (
                generator.choice(len(old), 5000, p=mass / mass.sum())
                for mass in (chances, 2 - chances)
            )
            orders = [np.sign(part[first, one] - part[second, one]) for part in (old, new)]
            reversals.append(np.mean(orders[0] * orders[1] < 0))
        return float(np.mean(reversals))
    first, second = before.choose(old), after.choose(new)
    if before.metric == "balanced-accuracy":
        wanted = np.arange(old.shape[1])
    concerned = [members for one in wanted if (members := (first == one) | (second == one)).any()]
    return float(np.mean([np.mean((first != second)[members]) for members in concerned] or [0]))


def metric_signals(
    comparison: Comparison,
    decisions: tuple[Decision, Decision],
    chosen: np.ndarray,
    grouping: Grouping,
) -> dict[str, float]:
    """`chosen` is the comparable source."""
    old, new = (
        (
            *_neighbour_agreement(comparison, outputs, decision, chosen),
            grouping(decision.choose(outputs.probabilities)),
        )
        for outputs, decision in zip(
            (comparison.baseline, comparison.adapted), decisions, strict=True
        )
    )
    return {
        "metric_changed": _changed(comparison, *decisions),
        "metric_forward_lead": new[0] - old[0],
        "metric_reverse_lead": new[1] - old[1],
        "metric_grouping_lead": new[2] - old[2],
    }


def with_rule(likeliest: Estimate, decision: Decision, probabilities: np.ndarray) -> Estimate:
    """From the accuracy of the likeliest classes to that of the labels which are given.

    The cost is by the model's own probabilities, so it also widens the interval.
    """
    cost, (low, high) = accuracy_given_up(decision, probabilities), likeliest.interval
    accuracy, low, high = (
        max(0.0, value) for value in (likeliest.accuracy - cost, low - 1.5 * cost, high - cost / 2)
    )
    return Estimate(accuracy=accuracy, interval=(low, high))


# Label-free measurements of the two models on the target. No single one can be trusted.


def _variety(guesses: np.ndarray) -> float:
    """The number of equally common classes that would have the same entropy."""
    return float(np.exp(entr(np.bincount(guesses) / len(guesses)).sum()))


def measure(
    comparison: Comparison, decisions: tuple[Decision, Decision] = (LIKELIEST, LIKELIEST)
) -> dict[str, float]:
    before, after = comparison.baseline.probabilities, comparison.adapted.probabilities
    chosen, shift = comparable_source(comparison)
    signals = {
        "source_accuracy": comparison.held_out.accuracy,
        "held_out_items": len(comparison.held_out.labels),
        "target_items": len(before),
        "chance": 1 / before.shape[1],
        "shift": shift.size,
        "outside": shift.outside,
        "lost_confidence": float(
            comparison.held_out.probabilities.max(1).mean() - before.max(1).mean()
        ),
        "changed": float(np.mean(before.argmax(1) != after.argmax(1))),
    }
    grouping = grouping_check(comparison)
    for name, outputs in (("baseline", comparison.baseline), ("adapted", comparison.adapted)):
        forward, reverse = neighbour_agreement(comparison, outputs, chosen)
        guesses = outputs.probabilities.argmax(1)
        signals |= {
            f"{name}_forward": forward,
            f"{name}_reverse": reverse,
            f"{name}_grouping": grouping(guesses),
            f"{name}_variety": _variety(guesses),
        }
    if decisions[0].metric != "accuracy":
        signals |= metric_signals(comparison, decisions, chosen, grouping)
    return signals


# Target accuracy without labels: held-out source accuracy, less what the warning signs cost.

Signals = Mapping[str, float]


@dataclass(frozen=True)
class Calibration:
    """Fitted by benchmarks/verdict.py. The weights are those of `warning_signs`."""

    weights: tuple[float, ...] = (0.31, 0.07, 0.34, 0.84)
    below: float = 0.37
    above: float = 0.37
    """The interval's reach, in units of `doubt`."""


def warning_signs(signals: Signals, model: str) -> np.ndarray:
    """Each is 0 where the target is like the source, and at most 1."""
    shift = signals["shift"]
    return np.array(
        [
            shift * (1 - signals[f"{model}_forward"]),
            shift * signals["changed"],
            shift * signals["changed"] * (model == "baseline"),
            shift * max(0, signals["lost_confidence"]),
        ]
    )


def starting_accuracy(signals: Signals) -> float:
    """Calibrated confidence follows accuracy while the target is a selection from the source."""
    return signals["source_accuracy"] - (1 - signals["shift"]) * signals["lost_confidence"]


def doubt(signals: Signals, model: str) -> float:
    """Grows with the shift, the models' disagreement and the share that lies outside the source."""
    dispute, disagreement, *_ = warning_signs(signals, model)
    return float(dispute + disagreement + (signals["shift"] + signals["outside"]) / 8)


def sampling_margin(signals: Signals) -> float:
    """Two standard errors: of the held-out accuracy, and of a target this small."""
    held_out, target = signals["held_out_items"], signals["target_items"]
    accuracy = (signals["source_accuracy"] * held_out + 2) / (held_out + 4)
    variance = accuracy * (1 - accuracy) * (1 / held_out + 1 / target)
    # A handful of items cannot show a shift either, however large it is.
    return float(2 * np.sqrt(variance) + 2 / target)


def estimate(signals: Signals, model: str, fitted: Calibration | None = None) -> Estimate:
    """`model` is "baseline" or "adapted"."""
    fitted, start = fitted or Calibration(), starting_accuracy(signals)
    loss = warning_signs(signals, model) @ fitted.weights
    accuracy = float(np.clip(start - loss, min(start, signals["chance"]), 1))
    low, high = (
        float(np.hypot(reach * doubt(signals, model), sampling_margin(signals)))
        for reach in (fitted.below, fitted.above)
    )
    return Estimate(
        accuracy=accuracy, interval=(max(0.0, accuracy - low), min(1.0, accuracy + high))
    )


# The verdict: whether adapting helped, why we think so, and how accurate each model is.

ASSUMPTIONS = (
    "These are estimates made without any target labels. They assume that the target has no "
    "classes beyond the source's, and that each class means there what it means in the source. "
    "A model that consistently swaps two classes can fool them."
)
NO_TARGET = "There is no target, so nothing was adapted."
ONLY_SHARES = (
    "The domains differ in little but how common each class seems, and only labels can tell "
    "whether that is real."
)


FEWEST_ITEMS = 30
NEGLIGIBLE_CHANGE = 0.02
LEAST_CHANGE = 0.05
"""With fewer predictions changed, no gain is large enough to claim without labels."""
SUPPORT_PER_CHANGE = 1 / 3
"""The checks' gains must add up to this share of the changed predictions."""
OBJECTION = 0.05
"""A check that favours the source-only model by this much rules out "helped"."""
CROWDED = 0.5


@dataclass(frozen=True)
class Verdict:
    word: Word
    reasons: list[str]
    estimates: dict[str, Estimate]
    """For "baseline" and "adapted"."""
    signals: dict[str, float]
    checks: Checks = field(default_factory=Checks)
    assumptions: str | None = None
    """Of the estimates, unless they are the task's usual ones."""


def _side(gain: float, metric: Metric) -> str:
    if abs(gain) < 0.01:
        return "favours neither model"
    model = "adapted" if gain > 0 else "source-only"
    if metric == "accuracy":
        return f"favours the {model} model, by {100 * abs(gain):.0f} in 100 items"
    return f"favours the {model} model, by {abs(gain):.2f} {TITLES[metric]}"


def _change(signals: Signals, metric: Metric) -> tuple[float, str]:
    """The share of what the metric looks at that adapting changed, and a sentence on it."""
    if metric == "accuracy":
        changed = signals["changed"]
        return changed, f"Adapting changes {changed:.0%} of the target's predictions."
    changed = signals["metric_changed"]
    what = "the order of {:.0%} of the pairs" if metric in RANKING else "{:.0%} of the labels"
    return changed, f"Adapting changes {what.format(changed)} that {TITLES[metric]} depends on."


def _gains(signals: Signals, metric: Metric = "accuracy") -> tuple[float, ...]:
    """Of the adapted model, by each check."""
    names = ("forward", "reverse", "grouping")
    if metric != "accuracy":
        return tuple(signals[f"metric_{name}_lead"] for name in names)
    return tuple(signals[f"adapted_{name}"] - signals[f"baseline_{name}"] for name in names)


def decide(
    signals: Signals, priors_stated: bool, metric: Metric = "accuracy"
) -> tuple[Word, list[str]]:
    """`helped` is a claim: the checks must support it together, and none may object."""
    changed, change = _change(signals, metric)
    if signals["target_items"] < FEWEST_ITEMS:
        return "unsure", [f"{signals['target_items']:.0f} target items are too few to judge by."]
    reasons = [change]
    if changed < NEGLIGIBLE_CHANGE:
        return "unsure", [*reasons, "That is too few for either model to be noticeably better."]

    forward, reverse, grouping = gains = _gains(signals, metric)
    trend = "better" if grouping > 0.01 else "worse" if grouping < -0.01 else "about as well"
    reasons += [
        f"Checking target labels against the most similar source items {_side(forward, metric)}.",
        "Carrying target labels back to the source, where the truth is known, "
        f"{_side(reverse, metric)}.",
        f"The adapted labels follow the target's own groups {trend}.",
    ]
    before, after = signals["baseline_variety"], signals["adapted_variety"]
    if crowded := after < CROWDED * before and forward < 0:
        reasons.append(
            f"The predictions crowded into about {after:.1f} classes, from {before:.1f} before."
        )
    if crowded or (max(forward, reverse) < -CLEAR_LOSS and (grouping < 0 or priors_stated)):
        return "hurt", reasons + ["Check the class shares you stated."] * priors_stated
    if signals["shift"] < LEAST_SHIFT:
        if not priors_stated or metric != "accuracy":
            return "unsure", [*reasons, ONLY_SHARES]
        gains = forward, reverse  # A class that is truly rare forms no group of its own.
    elif metric != "accuracy":
        # Grouping is not scored by the metric, so it may object but lends no support.
        gains = forward, reverse, min(0, grouping)
    supported = sum(gains) >= SUPPORT_PER_CHANGE * changed and min(gains) > -OBJECTION
    if supported and changed >= LEAST_CHANGE:
        return "helped", reasons
    return "unsure", [*reasons, "These signs are too weak, or too mixed, to tell."]


def judge(
    comparison: Comparison, decisions: tuple[Decision, Decision] = (LIKELIEST, LIKELIEST)
) -> Verdict:
    """By the checks on the target alone."""
    signals, metric = measure(comparison, decisions), decisions[0].metric
    word, reasons = decide(signals, comparison.stated_priors is not None, metric)
    forward, reverse, grouping = _gains(signals)
    checks = Checks(
        word,
        changed=signals["changed"],
        neighbour_gain=min(max(forward, reverse), max(_gains(signals, metric)[:2])),
        grouping_gain=grouping,
        plausibility=signals["baseline_forward"],
        shift=signals["shift"],
    )
    estimates = {
        model: with_rule(
            estimate(signals, model), decision, getattr(comparison, model).probabilities
        )
        for model, decision in zip(("baseline", "adapted"), decisions, strict=True)
    }
    return Verdict(word, reasons, estimates, signals, checks)


def claimed(verdict: Verdict, evidence: Evidence, collapse: str | None = None) -> Verdict:
    """ "helped" is said only of a model that `auto` would deliver."""
    if collapse:
        return replace(verdict, word="hurt", reasons=[collapse])
    if not evidence.candidates:
        own = "This recipe never reads the target, so it is its own source-only model."
        return replace(verdict, word="unsure", reasons=[own])
    if verdict.word == "helped" and deliver(replace(evidence, fallback=True)).role == "baseline":
        reasons = [*verdict.reasons, "That is not enough to rely on it."]
        return replace(verdict, word="unsure", reasons=reasons)
    return verdict


def without_target(held_out: HeldOut, decision: Decision = LIKELIEST) -> Verdict:
    from scipy.stats import binomtest  # Slow to import, and runs with a target do without it.

    count = len(held_out.labels)
    right = int((decision.choose(held_out.probabilities) == held_out.labels).sum())
    interval = binomtest(right, count).proportion_ci()
    both = Estimate(accuracy=right / count, interval=(float(interval.low), float(interval.high)))
    return Verdict("unsure", [NO_TARGET], {"baseline": both, "adapted": both}, {})
