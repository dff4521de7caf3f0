"""The verdict: whether adapting helped, why we think so, and how accurate each model is."""

from dataclasses import dataclass

from acclimate.runs.summary import Estimate, Word
from acclimate.selection.by_metric import with_rule
from acclimate.selection.constants import Rule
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
ONLY_SHARES = (
    "The domains differ in little but how common each class seems, and only labels can tell "
    "whether that is real."
)


@dataclass(frozen=True)
class Verdict:
    word: Word
    reasons: list[str]
    estimates: dict[str, Estimate]
    """For "baseline" and "adapted"."""
    signals: dict[str, float]
    objection: str | None = None
    """Why the adapted model is too risky to deliver, though it may not be worse."""


def _side(lead: float, metric: Metric) -> str:
    if abs(lead) < 0.01:
        return "favours neither model"
    model = "adapted" if lead > 0 else "source-only"
    if metric == "accuracy":
        return f"favours the {model} model, by {100 * abs(lead):.0f} in 100 items"
    return f"favours the {model} model, by {abs(lead):.2f} {TITLES[metric]}"


def _change(signals: Signals, metric: Metric) -> tuple[float, str]:
    """The share of what the metric looks at that adapting changed, and a sentence on it."""
    if metric == "accuracy":
        changed = signals["changed"]
        return changed, f"Adapting changes {changed:.0%} of the target's predictions."
    changed = signals["metric_changed"]
    what = "the order of {:.0%} of the pairs" if metric in RANKING else "{:.0%} of the labels"
    return changed, f"Adapting changes {what.format(changed)} that {TITLES[metric]} depends on."


def _leads(signals: Signals, metric: Metric = "accuracy") -> tuple[float, ...]:
    """Of the adapted model, with each witness."""
    names = ("forward", "reverse", "grouping")
    if metric != "accuracy":
        return tuple(signals[f"metric_{name}_lead"] for name in names)
    return tuple(signals[f"adapted_{name}"] - signals[f"baseline_{name}"] for name in names)


def objection(
    signals: Signals, rule: Rule | None = None, metric: Metric = "accuracy"
) -> str | None:
    rule, (forward, reverse, grouping) = rule or Rule(), _leads(signals)
    if min(max(forward, reverse), max(_leads(signals, metric)[:2])) < -rule.clear_loss:
        return "the adapted labels are at odds with the most similar source items"
    # This is how it looks when adapting undoes a real change in the class shares.
    if (
        signals["changed"] >= rule.sweeping_change
        and grouping < rule.grouping_per_change * signals["changed"]
        and signals["baseline_forward"] >= rule.plausible
        and signals["shift"] >= rule.least_shift
    ):
        return "adapting changes many plausible labels without following the target's groups better"
    return None


def decide(
    signals: Signals, shares_stated: bool, rule: Rule | None = None, metric: Metric = "accuracy"
) -> tuple[Word, list[str]]:
    """`helped` is a claim: the witnesses must support it together, and none may object."""
    rule, (changed, change) = rule or Rule(), _change(signals, metric)
    if signals["target_items"] < rule.fewest_items:
        return "unsure", [f"{signals['target_items']:.0f} target items are too few to judge by."]
    reasons = [change]
    if changed < rule.negligible_change:
        return "unsure", [*reasons, "That is too few for either model to be noticeably better."]

    forward, reverse, grouping = leads = _leads(signals, metric)
    trend = "better" if grouping > 0.01 else "worse" if grouping < -0.01 else "about as well"
    reasons += [
        f"Checking target labels against the most similar source items {_side(forward, metric)}.",
        "Carrying target labels back to the source, where the truth is known, "
        f"{_side(reverse, metric)}.",
        f"The adapted labels follow the target's own groups {trend}.",
    ]
    before, after = signals["baseline_variety"], signals["adapted_variety"]
    if crowded := after < rule.crowded * before and forward < 0:
        reasons.append(
            f"The predictions crowded into about {after:.1f} classes, from {before:.1f} before."
        )
    if crowded or (max(forward, reverse) < -rule.clear_loss and (grouping < 0 or shares_stated)):
        return "hurt", reasons + ["Check the class shares you stated."] * shares_stated
    if signals["shift"] < rule.least_shift:
        if not shares_stated or metric != "accuracy":
            return "unsure", [*reasons, ONLY_SHARES]
        leads = forward, reverse  # A class that is truly rare forms no group of its own.
    elif metric != "accuracy":
        # Grouping is not scored by the metric, so it may object but lends no support.
        leads = forward, reverse, min(0, grouping)
    supported = sum(leads) >= rule.support_per_change * changed and min(leads) > -rule.objection
    if supported and changed >= rule.least_change:
        return "helped", reasons
    return "unsure", [*reasons, "These signs are too weak, or too mixed, to tell."]


def judge(
    comparison: Comparison,
    adapts: bool,
    collapse: str | None,
    refused: bool,
    decisions: tuple[Decision, Decision] = (LIKELIEST, LIKELIEST),
) -> Verdict:
    """`refused` says that the adapted model failed its rehearsal, which rules out `helped`."""
    signals, metric = measure(comparison, decisions), decisions[0].metric
    word, reasons = decide(signals, comparison.stated_priors is not None, metric=metric)
    # Stated shares are the user's own knowledge, which only a verdict of `hurt` overrules.
    risk = objection(signals, metric=metric) if comparison.stated_priors is None else None
    if collapse:
        word, reasons = "hurt", [collapse]
    elif not adapts:
        reasons = ["This recipe never reads the target, so it is its own source-only model."]
    elif (refused or risk) and word == "helped":
        word, reasons = "unsure", [*reasons, "That is not enough to rely on it."]
    estimates = {
        model: with_rule(
            estimate(signals, model), decision, getattr(comparison, model).probabilities
        )
        for model, decision in zip(("baseline", "adapted"), decisions, strict=True)
    }
    return Verdict(word, reasons, estimates, signals, risk)


def without_target(held_out: HeldOut, decision: Decision = LIKELIEST) -> Verdict:
    from scipy.stats import binomtest  # Slow to import, and runs with a target do without it.

    count = len(held_out.labels)
    right = int((decision.choose(held_out.probabilities) == held_out.labels).sum())
    interval = binomtest(right, count).proportion_ci()
    both = Estimate(accuracy=right / count, interval=(float(interval.low), float(interval.high)))
    reasons = ["There is no target, so nothing was adapted."]
    return Verdict("unsure", reasons, {"baseline": both, "adapted": both}, {})
