"""The user's metric in a run's summary."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from acclimate.runs.summary import DecisionRule, Summary
from acclimate.selection.outputs import HeldOut
from acclimate.tasks.classification.aim import checked_metric, rare_class
from acclimate.tasks.classification.decision import Decision
from acclimate.tasks.classification.findings import findings


def held_out_findings(
    decision: Decision, held_out: HeldOut, classes: Sequence[str], shares: np.ndarray
) -> dict[str, Any] | None:
    """None if accuracy is the metric and tells the whole story."""
    if decision == Decision():
        if (rare := rare_class(shares)) is None:
            return None
        decision = Decision(positive=rare)
    return findings(decision, held_out.probabilities, held_out.labels, classes, decision)


def described(
    decision: Decision, classes: Sequence[str], held_out: Mapping[str, Any] | None
) -> DecisionRule:
    return DecisionRule(
        metric=decision.metric,
        positive=None if decision.positive is None else classes[decision.positive],
        threshold=decision.threshold,
        weights=decision.weights,
        held_out={key: held_out[key] for key in held_out if key != "curves"} if held_out else None,
    )


def aim_of(summary: Summary) -> Decision:
    """A finished run's metric and positive class."""
    positive = summary.decision.positive
    return Decision(
        metric=checked_metric(summary.decision.metric),
        positive=None if positive is None else summary.classes.index(positive),
    )
