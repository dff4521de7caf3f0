"""Label-free measurements of the two models on the target. No single one can be trusted."""

import numpy as np
from scipy.special import entr

from acclimate.models.decision import LIKELIEST, Decision
from acclimate.verdict.by_metric import metric_signals
from acclimate.verdict.evidence import Evidence
from acclimate.verdict.witnesses import comparable_source, grouping, groups, testify


def _variety(guesses: np.ndarray) -> float:
    """The number of equally common classes that would have the same entropy."""
    return float(np.exp(entr(np.bincount(guesses) / len(guesses)).sum()))


def measure(
    evidence: Evidence, decisions: tuple[Decision, Decision] = (LIKELIEST, LIKELIEST)
) -> dict[str, float]:
    before, after = evidence.baseline.probabilities, evidence.adapted.probabilities
    chosen, shift = comparable_source(evidence)
    signals = {
        "source_accuracy": evidence.held_out.accuracy,
        "held_out_items": len(evidence.held_out.labels),
        "target_items": len(before),
        "chance": 1 / before.shape[1],
        "shift": shift.size,
        "outside": shift.outside,
        "lost_confidence": float(
            evidence.held_out.probabilities.max(1).mean() - before.max(1).mean()
        ),
        "changed": float(np.mean(before.argmax(1) != after.argmax(1))),
    }
    # The source-only model's features, which adapting has not drawn into clusters of its own.
    found = groups(evidence, evidence.baseline)
    for name, sight in (("baseline", evidence.baseline), ("adapted", evidence.adapted)):
        forward, reverse = testify(evidence, sight, chosen)
        guesses = sight.probabilities.argmax(1)
        signals |= {
            f"{name}_forward": forward,
            f"{name}_reverse": reverse,
            f"{name}_grouping": grouping(guesses, found),
            f"{name}_variety": _variety(guesses),
        }
    if decisions[0].metric != "accuracy":
        signals |= metric_signals(evidence, decisions, chosen, found)
    return signals
