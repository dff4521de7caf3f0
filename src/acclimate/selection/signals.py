"""Label-free measurements of the two models on the target. No single one can be trusted."""

import numpy as np
from scipy.special import entr

from acclimate.selection.by_metric import metric_signals
from acclimate.selection.checks import comparable_source, grouping_check, neighbour_agreement
from acclimate.selection.outputs import Comparison
from acclimate.tasks.classification.decision import LIKELIEST, Decision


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
