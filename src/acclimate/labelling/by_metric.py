"""The user's metric in a run: what its summary says, and what its audit reads and measures."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.domains import class_numbers
from acclimate.labelling.metric_intervals import Answers, metric_intervals, parts_for
from acclimate.runs.summary import AuditedMetric, DecisionRule, Summary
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


def _answers(table: pd.DataFrame, classes: Sequence[str]) -> Answers:
    columns = table.reindex(columns=[f"p_{name}" for name in classes], fill_value=0)
    return Answers(columns.to_numpy(np.float64), class_numbers(table["label"], classes))


def audit_parts(summary: Summary, baseline: pd.DataFrame, adapted: pd.DataFrame) -> np.ndarray:
    """Each target item's stratum in the audit, from the two models' predictions."""
    disagree, aim = (baseline["label"] != adapted["label"]).to_numpy(), aim_of(summary)
    if aim.metric == "accuracy":
        return disagree.astype(int)
    first, second = (_answers(one, summary.classes).probabilities for one in (baseline, adapted))
    return parts_for(disagree, (first + second) / 2, aim.positive)


def audited_metric(
    summary: Summary,
    tables: Mapping[str, pd.DataFrame],
    parts: np.ndarray,
    positions: np.ndarray,
    truth: np.ndarray,
) -> AuditedMetric:
    """The delivered model's score, and the gain."""
    aim, classes = aim_of(summary), summary.classes
    models = {name: _answers(table, classes) for name, table in tables.items()}
    found = metric_intervals(aim, models, parts, positions, class_numbers(truth, classes))
    own, gain = (found[summary.delivered], found["gain"]) if found else (None, None)
    return AuditedMetric(
        name=aim.metric,
        positive=summary.decision.positive,
        score=own.estimate if own else None,
        interval=own.range if own else None,
        # Saved probabilities are rounded, which can break a tie between two equal rankings.
        gain=round(gain.estimate, 3) if gain else None,
        gain_interval=(round(gain.low, 3), round(gain.high, 3)) if gain else None,
    )
