"""The verdict by another metric than accuracy. Its witnesses and limits are the same."""

from typing import Literal

import numpy as np

from acclimate.decisions.metrics import RANKING, TITLES, score
from acclimate.decisions.thresholds import accuracy_given_up
from acclimate.geometry.neighbours import nearest_in, standardised
from acclimate.models.decision import Decision
from acclimate.verdict.constants import Rule
from acclimate.verdict.estimate import Estimate
from acclimate.verdict.evidence import Evidence, Sight
from acclimate.verdict.witnesses import NEIGHBOURS, SAMPLE, comparable_source

MOST_RANKED_CLASSES = 20


def _testify(
    evidence: Evidence, sight: Sight, decision: Decision, chosen: np.ndarray
) -> tuple[float, float]:
    """Each neighbour counts as a case of its own: a rare class would never win a vote."""
    measured = evidence.quantities(sight.source)
    source, labels = standardised(sight.source[chosen], measured), evidence.source_labels[chosen]
    target, own = standardised(sight.target[:SAMPLE], measured), sight.probabilities[:SAMPLE]
    count = int(np.clip(len(source) // (2 * own.shape[1]), 1, min(NEIGHBOURS, len(target))))

    def support(items: np.ndarray, truth: np.ndarray) -> float:
        predicted = decision.choose(own)[items]
        return score(decision.metric, decision.positive, own[items], predicted, truth) or 0.0

    forward, reverse = nearest_in(source, target, count)[0], nearest_in(target, source, count)[0]
    return (
        support(np.arange(len(target)).repeat(count), labels[forward.ravel()]),
        support(reverse.ravel(), labels.repeat(count)),
    )


def _changed(evidence: Evidence, before: Decision, after: Decision) -> float:
    """The share of what the metric looks at, pairs or labels, on which the models differ."""
    old, new = evidence.baseline.probabilities, evidence.adapted.probabilities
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


def metric_signals(evidence: Evidence, before: Decision, after: Decision) -> dict[str, float]:
    chosen, _ = comparable_source(evidence)
    old = _testify(evidence, evidence.baseline, before, chosen)
    new = _testify(evidence, evidence.adapted, after, chosen)
    return {
        "metric_changed": _changed(evidence, before, after),
        "metric_forward_lead": new[0] - old[0],
        "metric_reverse_lead": new[1] - old[1],
    }


def with_rule(likeliest: Estimate, decision: Decision, probabilities: np.ndarray) -> Estimate:
    """From the accuracy of the likeliest classes to that of the labels which are given.

    The cost is by the model's own probabilities, so it also widens the interval.
    """
    cost, (low, high) = accuracy_given_up(decision, probabilities), likeliest.interval
    accuracy, low, high = (
        max(0.0, value) for value in (likeliest.accuracy - cost, low - 1.5 * cost, high - cost / 2)
    )
    return Estimate(accuracy, (low, high))


def _side(lead: float, title: str) -> str:
    if abs(lead) < 0.01:
        return f"favours neither model's {title}"
    return (
        f"favours the {'adapted' if lead > 0 else 'source-only'} model, by {abs(lead):.2f} {title}"
    )


def decide_by_metric(
    signals: dict[str, float], decision: Decision
) -> tuple[Literal["helped", "hurt", "unsure"], list[str]]:
    rule, title, changed = Rule(), TITLES[decision.metric], signals["metric_changed"]
    if signals["target_items"] < rule.fewest_items:
        return "unsure", [f"{signals['target_items']:.0f} target items are too few to judge by."]
    what = (
        "the order of {:.0%} of the pairs" if decision.metric in RANKING else "{:.0%} of the labels"
    )
    reasons = [f"Adapting changes {what.format(changed)} that {title} depends on."]
    if changed < rule.negligible_change:
        return "unsure", [*reasons, "That is too few for either model to be noticeably better."]
    forward, reverse = signals["metric_forward_lead"], signals["metric_reverse_lead"]
    reasons += [
        f"Checking the target against the most similar source items {_side(forward, title)}.",
        f"Carrying its predictions back to the source, where the truth is known, "
        f"{_side(reverse, title)}.",
    ]
    if max(forward, reverse) < -rule.clear_loss:
        return "hurt", reasons
    supported = forward + reverse >= rule.support_per_change * changed
    is_undisputed = min(forward, reverse) > -rule.objection and signals["shift"] >= rule.least_shift
    if supported and is_undisputed and changed >= rule.least_change:
        return "helped", reasons
    return "unsure", [*reasons, "These signs are too weak, or too mixed, to tell."]
