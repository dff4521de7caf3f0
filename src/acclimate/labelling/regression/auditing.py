"""An audit of a number: each model's error, and intervals calibrated on the labels."""

import numpy as np
import pandas as pd

from acclimate.data.tables import read_predictions, write_csv
from acclimate.labelling.confidence import labels_for
from acclimate.labelling.intervals import Interval, gain_word
from acclimate.labelling.measuring import FEWEST_LABELS, advice, other_is_better, too_few
from acclimate.labelling.metric_intervals import ANY_TIME
from acclimate.labelling.plan import Plan
from acclimate.labelling.regression.intervals import (
    bounded_error,
    bounded_fall,
    described,
    fall,
    largest_error,
)
from acclimate.runs.run import Run
from acclimate.runs.summary import Audit, Summary
from acclimate.runtime.wording import amount
from acclimate.saved.features import Stored
from acclimate.saved.model_files import load_task, save_task
from acclimate.tasks.regression.conformal import fewest_to_calibrate
from acclimate.tasks.regression.metrics import TITLES, Metric, checked_metric
from acclimate.tasks.regression.task import Regression, as_regression

SETTLED_MARGIN, TOLERABLE_LOSS = 0.25, 0.1
"""As shares of the delivered model's error."""
ASSUMPTIONS = (
    "These are 95% intervals for the run's target items, if your labels are right. That of the "
    "gain in mean absolute error always holds. Those of the errors themselves assume that no "
    "prediction is off by more than {}, the largest error seen so far. A sample cannot rule out "
    "rare errors that are larger still."
)


def _gain_in(
    metric: Metric, errors: dict[str, np.ndarray], truth: np.ndarray, total: int
) -> Interval:
    """Return the gain in a metric of squared errors. Its interval is approximate."""
    before, after = np.square(errors["baseline"]), np.square(errors["adapted"])
    unit = truth.var() if metric == "r2" else np.sqrt(before.mean()) + np.sqrt(after.mean())
    return fall(before / (unit or 1), after / (unit or 1), total, ANY_TIME)


def measure(plan: Plan, drawn: np.ndarray, truth: np.ndarray) -> Audit:
    summary, total, count, truth = plan.summary, len(plan.ids), len(truth), truth.astype(float)
    predicted = {role: table["label"].to_numpy(float) for role, table in plan.tables.items()}
    errors = {role: np.abs(values[drawn] - truth) for role, values in predicted.items()}
    task = load_task(plan.run / "models" / "baseline")
    largest = largest_error(task, Stored.of(plan.run), *errors.values())
    each = {role: bounded_error(plan.weights, drawn, errors[role], largest) for role in errors}
    gaps = np.abs(predicted["baseline"] - predicted["adapted"])
    gain = bounded_fall(plan.weights, drawn, errors["baseline"] - errors["adapted"], gaps)
    own, word = each[summary.runnable], gain_word(gain)
    needed = labels_for(own.interval[1] - own.error, SETTLED_MARGIN * own.error, count, total)
    lead = gain.estimate if summary.runnable == "adapted" else -gain.estimate
    wanted = max(lead + TOLERABLE_LOSS * own.error, -lead)
    needed = max(needed, labels_for(gain.margin, wanted, count, total))
    more = min(total - count, 10 * -((count - needed) // 10))
    reasons = [
        f"By your {count:,} labels, the adapted model's mean absolute error is {described(gain)} "
        f"than {summary.baseline_title} model's."
    ]
    assumptions = ASSUMPTIONS.format(amount(largest))
    if (metric := checked_metric(summary.decision.metric)) != "mae":
        gain = _gain_in(metric, errors, truth, total)
        word = word if gain_word(gain) == word else "unsure"
        reasons.append(
            f"Its gain in {TITLES[metric]} is {amount(gain.estimate)} ({amount(gain.low)} to "
            f"{amount(gain.high)}). A verdict needs both figures to agree."
        )
        assumptions += f" The interval of the gain in {TITLES[metric]} is approximate."
    audit = Audit(
        verdict=word,
        gain=gain.estimate,
        gain_interval=gain.range,
        assumptions=assumptions,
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
    return audit.changed(
        reasons=[*reasons, *other_is_better(word, summary.runnable), advice(audit)]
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
        if role == summary.runnable:
            summary = summary.changed(on_labels=task.against(labelled, values))
    return summary
