"""The verdict's signals and the estimate, under another metric than accuracy."""

import numpy as np

from acclimate.geometry.neighbours import nearest_in
from acclimate.geometry.scaling import standardised
from acclimate.runs.summary import Estimate
from acclimate.selection.checks import NEIGHBOURS, SAMPLE, Grouping
from acclimate.selection.outputs import Comparison, ModelOutputs
from acclimate.tasks.classification.decision import Decision
from acclimate.tasks.classification.metrics import RANKING, score
from acclimate.tasks.classification.thresholds import accuracy_given_up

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
