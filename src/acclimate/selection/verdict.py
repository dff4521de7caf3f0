"""The verdict: whether adapting helped, why we think so, and how accurate each model is."""

from dataclasses import dataclass, field, replace

from acclimate.runs.summary import Estimate, Word
from acclimate.selection.by_metric import with_rule
from acclimate.selection.delivery import CLEAR_LOSS, LEAST_SHIFT, Checks, Evidence, deliver
from acclimate.selection.estimate import Signals, estimate
from acclimate.selection.outputs import Comparison, HeldOut
from acclimate.selection.signals import measure
from acclimate.tasks.classification.decision import LIKELIEST, Decision, Metric
from acclimate.tasks.classification.metrics import RANKING, TITLES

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
