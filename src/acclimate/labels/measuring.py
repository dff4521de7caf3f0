"""What an audit's labels show, and whether more of them are needed."""

from dataclasses import replace

import numpy as np
import pandas as pd

from acclimate.console import amount, counted
from acclimate.data.domains import class_numbers
from acclimate.data.label_files import OTHER
from acclimate.data.tables import read_predictions, write_csv
from acclimate.labels.intervals import (
    ANY_TIME,
    Interval,
    aim_of,
    bounded_error,
    bounded_fall,
    described,
    fall,
    gain_word,
    labels_for,
    largest_error,
    mean_difference,
    mean_interval,
    metric_intervals,
)
from acclimate.labels.sampling import Plan
from acclimate.models.tasks.regression import (
    TITLES,
    Metric,
    Regression,
    as_regression,
    checked_metric,
    fewest_to_calibrate,
)
from acclimate.pipeline.baselines import audited_against_own
from acclimate.report.headline import metric_title
from acclimate.selection.delivery import TOLERABLE_LOSS
from acclimate.store.features import Stored
from acclimate.store.model_files import load_task, save_task
from acclimate.store.run import Run
from acclimate.store.summary import Audit, AuditedMetric, Role, Summary, Word

# What an audit's labels show, and whether more of them are needed.

FEWEST_LABELS = 10
FEWEST_POSITIVES = 5
SETTLED_MARGIN, USELESS_MARGIN = 0.1, 0.15
"""To each side of the delivered model's score."""
SIMULATIONS = 3
NO_GAIN = {"gain": None, "gain_interval": None}
APPROXIMATE = (
    "These are 95% intervals for the run's target items, if your labels are right. That of the "
    "accuracy holds however often you look. Those of the {} are approximate."
)


def chances_right(plan: Plan, own: np.ndarray) -> np.ndarray:
    """For the predictions `own`, by every candidate's vote and the run's confidence in it."""
    votes = np.mean([own == other for other in plan.predicted().values()], 0)
    confidence = plan.tables[plan.summary.runnable]["confidence"].to_numpy()
    return np.asarray(votes * confidence + (1 - votes) * (1 - confidence))


def _metric_intervals(
    plan: Plan, drawn: np.ndarray, truth: np.ndarray
) -> dict[str, Interval] | None:
    """None if the sample holds too few of a class that the metric needs."""
    aim = aim_of(plan.summary)
    is_partial = len(drawn) < len(plan.ids)
    if is_partial and aim.positive is not None and np.sum(truth == aim.positive) < FEWEST_POSITIVES:
        return None
    return metric_intervals(aim, plan.predictions(), plan.strata, drawn, truth, ANY_TIME)


def _more_labels(plan: Plan, score: Interval, gain: Interval, labelled: int) -> int:
    """Until the score is known well enough, and so is which model to use."""
    total = len(plan.ids)
    needed = labels_for(score.margin, SETTLED_MARGIN, labelled, total)
    sign = 1 if plan.summary.runnable == "adapted" else -1
    lead, least = sign * gain.estimate, min(sign * gain.low, sign * gain.high)
    is_open = gain_word(gain) == "unsure" and least < -TOLERABLE_LOSS
    if is_open:
        wanted = max(lead + TOLERABLE_LOSS, -lead)
        needed = max(needed, labels_for(max(gain.margin, lead - least), wanted, labelled, total))
    if not is_open and score.margin <= SETTLED_MARGIN:
        return 0
    return min(total - labelled, 10 * (1 + (needed - labelled) // 10))


def advice(audit: Audit) -> str:
    if audit.settled:
        return f"Your {audit.labelled:,} labels settle it, so you can stop labelling."
    return (
        f"To settle both the score and the choice of model would take about {audit.more_labels:,} "
        "more labels. You may score and extend the sample as often as you like."
    )


def other_is_better(word: Word, delivered: Role) -> list[str]:
    if word != ("hurt" if delivered == "adapted" else "helped"):
        return []
    better = "baseline" if word == "hurt" else "adapted"
    return [
        f"The run's other model is the better one. Update the run with these labels, or use "
        f"--model {better} with predict and export, and {better}_predictions.csv."
    ]


def _reasons(plan: Plan, gain: Interval, labelled: int, title: str) -> list[str]:
    word, delivered = gain_word(gain), plan.summary.runnable
    if plan.tables["baseline"].equals(plan.tables["adapted"]):
        return ["Adapting changed no prediction, so neither of the run's models is better."]
    change = f"adapting changed {title}"
    if plan.summary.own_estimator:
        change = f"the adapted model differs from yours in {title}"
    reasons = [f"By your {labelled:,} labels, {change} by {gain.in_points()}."]
    reasons[0] += " That range includes zero." * (word == "unsure")
    return reasons + other_is_better(word, delivered)


def _best_other(audit: Audit) -> list[str]:
    name, best = max(audit.candidates.items(), key=lambda one: one[1].accuracy, default=("", None))
    if (
        not best
        or best.accuracy < max(one.accuracy for one in audit.accuracies.values()) + TOLERABLE_LOSS
    ):
        return []
    return [
        f"Of all {len(audit.candidates) + 2} candidates, adapting by {name} does best on these "
        f"labels, with {best.accuracy:.0%}. Updating the run lets the labels choose among them."
    ]


def _by_accuracy(plan: Plan, drawn: np.ndarray, truth: np.ndarray) -> Audit:
    predicted, weights = plan.predicted(), plan.weights
    right = {name: own[drawn] == truth for name, own in predicted.items()}
    each = {
        name: mean_interval(weights, drawn, right[name], chances_right(plan, own))
        for name, own in predicted.items()
    }
    differences = right["adapted"].astype(int) - right["baseline"]
    gain = mean_difference(
        weights, predicted["baseline"] != predicted["adapted"], drawn, differences
    )
    other = mean_interval(weights, drawn, truth == OTHER, np.zeros(len(weights)))
    accuracy, shares = (
        each[plan.summary.runnable],
        pd.Series(1 / weights[drawn]).groupby(truth).sum(),
    )
    return Audit(
        verdict=gain_word(gain),
        gain=gain.estimate,
        gain_interval=gain.range,
        accuracy=accuracy.estimate,
        accuracy_interval=accuracy.range,
        accuracies={role: each[role].as_accuracy() for role in plan.tables},
        candidates={name: each[name].as_accuracy() for name in plan.others},
        commonest={shares.idxmax(): shares.max() / shares.sum()},
        other_share=other.estimate,
        other_interval=other.range,
        labelled=len(truth),
        reasons=_reasons(plan, gain, len(truth), "accuracy"),
        more_labels=_more_labels(plan, accuracy, gain, len(truth)),
    )


def _by_metric(plan: Plan, audit: Audit, drawn: np.ndarray, truth: np.ndarray) -> Audit:
    summary, labelled = plan.summary, len(truth)
    name, positive = summary.decision.metric, summary.decision.positive
    positives = None if positive is None else int(np.sum(truth == positive))
    metric = AuditedMetric(
        name=name,
        positive=positive,
        score=None,
        interval=None,
        gain=None,
        gain_interval=None,
        positives=positives,
    )
    title = metric_title(name, positive)
    reasons = [] if positive is None else [f"Your labels include {positives} of {positive!r}."]
    if not (found := _metric_intervals(plan, drawn, class_numbers(truth, summary.classes))):
        lack = f"Your {labelled:,} labels have too few of a class that {title} needs."
        more = min(labelled, len(plan.ids) - labelled)
        audit = audit.changed(metric=metric, **NO_GAIN)
        return audit.changed(verdict="unsure", reasons=[lack, *reasons], more_labels=more)
    own, gain = found[summary.runnable], found["gain"]
    gain = replace(gain, estimate=round(gain.estimate, 3))
    return audit.changed(
        metric=metric.changed(
            score=own.estimate, interval=own.range, gain=gain.estimate, gain_interval=gain.range
        ),
        verdict=gain_word(gain),
        gain=gain.estimate,
        gain_interval=gain.range,
        assumptions=APPROXIMATE.format(title),
        reasons=_reasons(plan, gain, labelled, title) + reasons,
        more_labels=_more_labels(plan, own, gain, labelled),
    )


def too_few(audit: Audit, total: int) -> Audit:
    reason = (
        f"By your {counted(audit.labelled, 'label')}, nothing can be measured yet: that is too "
        f"few. Label at least {FEWEST_LABELS}, and 50 for a useful figure."
    )
    more = min(50, total) - audit.labelled
    return audit.changed(
        verdict="unsure", too_few=True, reasons=[reason], settled=False, more_labels=more
    )


def measure(plan: Plan, drawn: np.ndarray, truth: np.ndarray) -> Audit:
    """`truth` has the class names of the items `drawn`, which are in the order of drawing."""
    audit, summary, total = _by_accuracy(plan, drawn, truth), plan.summary, len(plan.ids)
    is_by_accuracy = summary.decision.metric == "accuracy"
    if len(truth) < min(FEWEST_LABELS, total):
        return too_few(audit if is_by_accuracy else audit.changed(**NO_GAIN), total)
    if not is_by_accuracy:
        audit = _by_metric(plan, audit, drawn, truth)
    if summary.own_model:
        audit = audited_against_own(summary.own_model, audit)
    audit = audit.changed(settled=not audit.more_labels)
    return audit.changed(reasons=[*audit.reasons, *_best_other(audit), advice(audit)])


def outlook(plan: Plan, drawn: np.ndarray) -> tuple[float | None, str | None]:
    """How many positives the sample should hold, and a warning if it cannot measure the metric.

    Both come from labels that are made up, with the chances that the run's models give.
    """
    if (rule := plan.summary.decision).metric == "accuracy" or not plan.summary.classes:
        return None, None
    aim = aim_of(plan.summary)
    chances, margins = plan.mean_probabilities()[drawn], []
    for levels in np.random.default_rng(0).random((SIMULATIONS, len(drawn), 1)):
        found = _metric_intervals(plan, drawn, (chances.cumsum(1)[:, :-1] < levels).sum(1))
        margins.append(found[plan.summary.runnable].margin if found else 0.5)
    positives = None if aim.positive is None else float(chances[:, aim.positive].sum())
    if (margin := float(np.median(margins))) <= USELESS_MARGIN or len(drawn) == len(plan.ids):
        return positives, None
    holding = (
        "" if positives is None else f"hold only about {positives:.0f} of {rule.positive!r}, and "
    )
    title = metric_title(rule.metric, rule.positive)
    needed = labels_for(margin, SETTLED_MARGIN, len(drawn), len(plan.ids))
    return positives, (
        f"These {len(drawn):,} items are too few to tell the {title}: they should {holding}leave "
        f"it open by {margin:.2f} either way. About {needed:,} would tell it. Until labels show "
        "an updated model to be better, update keeps the present one."
    )


# An audit of a number: each model's error, and intervals calibrated on the labels.

REGRESSION_SETTLED_MARGIN, REGRESSION_TOLERABLE_LOSS = 0.25, 0.1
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


def regression_measure(plan: Plan, drawn: np.ndarray, truth: np.ndarray) -> Audit:
    summary, total, count, truth = plan.summary, len(plan.ids), len(truth), truth.astype(float)
    predicted = {role: table["label"].to_numpy(float) for role, table in plan.tables.items()}
    errors = {role: np.abs(values[drawn] - truth) for role, values in predicted.items()}
    task = load_task(plan.run / "models" / "baseline")
    largest = largest_error(task, Stored.of(plan.run), *errors.values())
    each = {role: bounded_error(plan.weights, drawn, errors[role], largest) for role in errors}
    gaps = np.abs(predicted["baseline"] - predicted["adapted"])
    gain = bounded_fall(plan.weights, drawn, errors["baseline"] - errors["adapted"], gaps)
    own, word = each[summary.runnable], gain_word(gain)
    needed = labels_for(
        own.interval[1] - own.error, REGRESSION_SETTLED_MARGIN * own.error, count, total
    )
    lead = gain.estimate if summary.runnable == "adapted" else -gain.estimate
    wanted = max(lead + REGRESSION_TOLERABLE_LOSS * own.error, -lead)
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
