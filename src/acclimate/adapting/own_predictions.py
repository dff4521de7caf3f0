"""A run whose model to beat is the user's own.

Their predictions take the baseline's place in the verdict and in baseline_predictions.csv.
acclimate's best model, adapted or not, takes the adapted one's, so the audit compares those two.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from acclimate.adapting.outcome import Outcome
from acclimate.data.dataset import Loaded
from acclimate.data.domains import training_order
from acclimate.data.own_predictions import OwnPredictions
from acclimate.models.model import Model
from acclimate.report.deciding import metric_title
from acclimate.runs.summary import Audit, OwnModel, Summary
from acclimate.selection.own_model import (
    disagreement,
    judge_against_own,
    judge_own_numbers,
    understated,
)
from acclimate.tasks.classification.aim import checked_metric
from acclimate.tasks.classification.metrics import RANKING


def against_own(outcome: Outcome, data: Loaded) -> Outcome:
    own, comparison, verdict = data.own, outcome.comparison, outcome.verdict
    assert own and comparison and data.target
    if outcome.delivered == "baseline":
        comparison = replace(comparison, adapted=comparison.baseline)
    seen = training_order(data.target.pool)[outcome.learnt_from]
    seen = seen[: len(comparison.baseline.probabilities)]
    if outcome.model.classes:
        word, reasons = judge_against_own(
            comparison,
            outcome.model.decision,
            verdict.word,
            own.labels[seen],
            None if own.probabilities is None else own.probabilities[seen],
        )
    else:
        old = outcome.baseline.task.labels(comparison.baseline.probabilities)
        new = outcome.model.task.labels(comparison.adapted.probabilities)
        word, reasons = judge_own_numbers(verdict.word, own.labels[seen], old, new)
    estimates = verdict.estimates | {"adapted": verdict.estimates[outcome.delivered]}
    return replace(
        outcome,
        adapted=outcome.model,
        delivered="adapted",
        verdict=replace(verdict, word=word, reasons=reasons, estimates=estimates),
        comparison=comparison,
    )


def own_table(own: OwnPredictions, ids: np.ndarray, model: Model) -> pd.DataFrame:
    """With the columns of the model's own predictions."""
    return model.task.given_table(ids, own.labels, own.probabilities)


def with_own(summary: Summary, has_probabilities: bool, tables: dict[str, pd.DataFrame]) -> Summary:
    theirs, ours = (tables[role]["label"].to_numpy() for role in ("baseline", "adapted"))
    differ, said = disagreement(theirs, ours, "the target")
    facts = OwnModel(disagreement=differ, has_probabilities=has_probabilities)
    return by_verdict(summary.changed(reasons=[said, *summary.reasons], own_model=facts))


def by_verdict(summary: Summary) -> Summary:
    """Deliver the user's predictions, unless acclimate's model has been shown to be better."""
    if summary.verdict == "helped":
        choice = "You get acclimate's model, because it appears to be better than yours."
        return summary.changed(delivered="adapted", choice=choice)
    why = "it is the better one" if summary.verdict == "hurt" else "none has been shown to beat it"
    choice = (
        f"Keep your own model, because {why}. predictions.csv has its predictions. The figures "
        "here are for acclimate's model, whose predictions are in adapted_predictions.csv."
    )
    return summary.changed(delivered="baseline", choice=choice)


def audited_against_own(own: OwnModel, result: Audit) -> Audit:
    """The audit's result, with its verdict in words that fit."""
    metric, word = result.metric, result.verdict
    if result.too_few or result.gain is None or result.gain_interval is None:
        return result
    low, high = result.gain_interval
    title = metric_title(metric.name, metric.positive) if metric else "accuracy"
    reasons = [
        f"By your {result.labelled} labels, acclimate's model differs from yours by "
        f"{100 * result.gain:+.1f} points of {title} (95% interval {100 * low:+.1f} to "
        f"{100 * high:+.1f})." + " That range includes zero." * (word == "unsure")
    ]
    if word == "hurt":
        reasons.append("Yours is the better one. Keep it, or update the run with these labels.")
    elif metric and metric.name in RANKING and not own.has_probabilities:
        word, reasons = "unsure", [*reasons, understated(checked_metric(metric.name))]
    return result.changed(verdict=word, reasons=reasons)
