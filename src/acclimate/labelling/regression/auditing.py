"""An audit of a number: each model's error, and intervals calibrated on the labels."""

import numpy as np
import pandas as pd

from acclimate.data.tables import read_predictions, write_csv
from acclimate.labelling.confidence import labels_for
from acclimate.labelling.intervals import gain_word
from acclimate.labelling.measuring import FEWEST_LABELS, advice, other_is_better, too_few
from acclimate.labelling.metric_intervals import ANY_TIME
from acclimate.labelling.plan import Plan
from acclimate.labelling.regression.intervals import described, error_estimate, fall
from acclimate.runs.run import Run
from acclimate.runs.summary import Audit, Summary
from acclimate.saved.model_files import load_task, save_task
from acclimate.tasks.regression.conformal import fewest_to_calibrate
from acclimate.tasks.regression.metrics import checked_metric, losses
from acclimate.tasks.regression.task import Regression, as_regression

SETTLED_MARGIN, TOLERABLE_LOSS = 0.25, 0.1
"""As shares of the delivered model's error."""


def measure(plan: Plan, drawn: np.ndarray, truth: np.ndarray) -> Audit:
    summary, total, count = plan.summary, len(plan.ids), len(truth)
    errors = {
        role: table["label"].to_numpy(float)[drawn] - truth.astype(float)
        for role, table in plan.tables.items()
    }
    each = {role: error_estimate(abs(own), total, ANY_TIME) for role, own in errors.items()}
    before, after = errors["baseline"], errors["adapted"]
    gain, own = fall(abs(before), abs(after), total, ANY_TIME), each[summary.delivered]
    metric = checked_metric(summary.decision.metric)
    word = gain_word(fall(losses(metric, before), losses(metric, after), total, ANY_TIME))

    needed = labels_for(own.interval[1] - own.error, SETTLED_MARGIN * own.error, count, total)
    lead = gain.estimate if summary.delivered == "adapted" else -gain.estimate
    wanted = max(lead + TOLERABLE_LOSS * own.error, -lead)
    needed = max(needed, labels_for(gain.margin, wanted, count, total))
    more = min(total - count, 10 * -((count - needed) // 10))
    audit = Audit(
        verdict=word,
        gain=gain.estimate,
        gain_interval=gain.range,
        error=own.error,
        error_interval=own.interval,
        errors=each,
        labelled=count,
        reasons=[],
        more_labels=more,
        settled=not more,
    )
    if count < min(FEWEST_LABELS, total):
        return too_few(audit, total)
    reasons = [
        f"By your {count:,} labels, the adapted model's mean absolute error is {described(gain)} "
        f"than {summary.baseline_title} model's."
    ]
    if metric != "mae":
        reasons.append("The verdict goes by the squared errors, as the run's metric does.")
    return audit.changed(
        reasons=[*reasons, *other_is_better(word, summary.delivered), advice(audit)]
    )


def _scores(task: Regression, table: pd.DataFrame) -> np.ndarray:
    return task.transform.scores(table["label"].to_numpy(float))[:, None]


def recalibrate(
    run: Run, summary: Summary, plan: Plan, drawn: np.ndarray, truth: np.ndarray
) -> Summary:
    """Only the intervals change, in the models and in their files of predictions."""
    if not summary.measured or len(truth) < fewest_to_calibrate(summary.level):
        return summary
    summary = summary.changed(audit=summary.measured.changed(recalibrated=True))
    for role, name in summary.models.items():
        if role == "baseline" and summary.own_model:
            continue
        task, values = as_regression(load_task(run / "models" / name)), truth.astype(float)
        labelled = _scores(task, plan.tables[role].iloc[drawn])
        task = task.calibrated(labelled, values)
        save_task(task, run / "models" / name)
        table = read_predictions(run / f"{role}_predictions.csv")
        table = task.table(table["id"].to_numpy(), _scores(task, table), None).assign(
            label=table["label"].astype(float)
        )
        write_csv(run / f"{role}_predictions.csv", table)
        if role == summary.delivered:
            write_csv(run / "predictions.csv", table)
            summary = summary.changed(on_labels=task.against(labelled, values))
    return summary
