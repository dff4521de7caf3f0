"""The audit of a finished run: drawing target items to label, and measuring with their labels.

The labelling page calls this between two labels, so slow libraries are imported where needed.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from acclimate.console import command, warn
from acclimate.data.items import Items
from acclimate.data.label_files import CANNOT_TELL
from acclimate.data.tables import listing, read_predictions, write_csv
from acclimate.errors import AcclimateError
from acclimate.files import write_bytes
from acclimate.labels.intervals import ANY_TIME, labels_for
from acclimate.labels.label_files import Given, LabelFiles
from acclimate.labels.measurement import SETTLED_MARGIN, advice, measure, with_audit
from acclimate.labels.sampling import Plan, audit_plan, whole_target
from acclimate.labels.scoring import Scorer, aim_of, metric_intervals
from acclimate.models.tasks.evaluation import evaluate_numbers
from acclimate.models.tasks.regression import as_regression, fewest_to_calibrate
from acclimate.report.headline import AUDIT_SIZE, metric_title
from acclimate.store.features import LoadedRun, load_models
from acclimate.store.labels import LabelRecord, Labels
from acclimate.store.model_files import load_task, save_task
from acclimate.store.run import Run
from acclimate.store.summary import Audit, Summary
from acclimate.store.target import read_target

FORMATS = ("csv", "label-studio")
USELESS_MARGIN = 0.15
"""The user is warned if a sample would measure the metric with a wider margin of error."""
SIMULATIONS = 3


# Drawing a sample


def draw_sample(run: Run, size: int | None, teach: bool, format: str) -> dict[str, Any]:
    """Draw or extend a sample, and write its label file. Without a `size` it keeps its size."""
    run.summary()  # Raises an error if the folder is not a finished run, before it is locked.
    if format not in FORMATS:
        raise AcclimateError(f"Unknown format {format!r}. Choose {' or '.join(FORMATS)}.")
    name = "teach" if teach else "audit"
    with run.locked(wait=True):
        record = LabelRecord(run)
        labels = record.target
        plan, files = audit_plan(run, labels), LabelFiles.of_target(run, labels)
        files.take_back()
        chosen = _next_sample(plan, files, name, size)
        if format == "label-studio":
            read_target(run)  # Tasks show the items, so nothing is drawn without them.
        labels.draw(name, plan.ids[chosen].tolist(), plan.weights[chosen].tolist())
        plan.save()
        record.save()
        files.write(name)
        items = _write_page(files, name)
        result: dict[str, Any] = {
            "size": len(chosen),
            "remaining": sum(item not in labels.answers for item in labels.samples[name]),
            "sheet": str(files.path(name)),
            "page": str(files.path(name, ".html")) if items else None,
        }
        if format == "label-studio" and items:
            result |= files.write_tasks(name, items)
    return result | _outlook(plan, plan.among(labels.drawn))


def _next_sample(plan: Plan, files: LabelFiles, name: str, size: int | None) -> np.ndarray:
    """Return the first `size` items in the plan's order that are not in the other label file."""
    labels = files.labels
    listed = labels.samples.get(name, [])
    size = max(AUDIT_SIZE, len(listed)) if size is None else size
    if size < 2:
        raise AcclimateError(f"--size must be at least 2, not {size}.")
    if size < len(listed) and any(item in labels.answers for item in listed):
        raise AcclimateError(
            f"{files.path(name)} already holds labels, so its sample can grow but not shrink. "
            f"Give a --size of at least {len(listed)}."
        )
    free = np.concatenate([plan.among(set(listed)), plan.among(set(plan.ids) - labels.drawn)])
    if not len(free):
        raise AcclimateError("No items are left to draw. All are in the run's other label file.")
    return free[:size]


def _write_page(files: LabelFiles, name: str) -> Items | None:
    """Write a label file's page, with advice on whether to go on. Returns the items shown."""
    audit = files.run.summary().audit
    said = advice(audit) if audit and audit.more_labels is not None else ""
    return files.write_page(name, lambda: read_target(files.run), said)


def _outlook(plan: Plan, drawn: np.ndarray) -> dict[str, Any]:
    """Return how many positives the sample should hold, and whether it can measure the metric.

    Both come from simulated labels, drawn with the probabilities that the run's models give. A
    sample that is too small gets a warning.
    """
    summary, rule, total = plan.summary, plan.summary.decision, len(plan.ids)
    if rule.metric == "accuracy" or not summary.classes:
        return {"expected_positives": None, "can_answer": True}
    aim, chances, margins = aim_of(summary), plan.mean_probabilities()[drawn], []
    for levels in np.random.default_rng(0).random((SIMULATIONS, len(drawn), 1)):
        truth = (chances.cumsum(1)[:, :-1] < levels).sum(1)
        found = metric_intervals(aim, plan.predictions(), plan.strata, drawn, truth, ANY_TIME)
        margins.append(found[summary.runnable].margin if found else 0.5)
    positives = None if aim.positive is None else float(chances[:, aim.positive].sum())
    margin = float(np.median(margins))
    can_answer = margin <= USELESS_MARGIN or len(drawn) == total
    if not can_answer:
        few = f", as only about {positives:.0f} will be {rule.positive!r}" if rule.positive else ""
        title = metric_title(rule.metric, rule.positive)
        needed = labels_for(margin, SETTLED_MARGIN, len(drawn), total)
        warn(
            f"These {len(drawn):,} items are too few to measure the {title} well{few}. The true "
            f"value could be up to {margin:.2f} higher or lower than the measured one. To narrow "
            f"that to {SETTLED_MARGIN:.2f}, label about {needed:,} items, with a larger --size. "
            "With too few labels, update may keep the current model."
        )
    return {"expected_positives": positives, "can_answer": can_answer}


# Scoring its labels


def score_labels(run: Run, given: Given) -> dict[str, Any]:
    """Store the `given` labels, then measure with all the labels that the sample has so far."""
    run.summary()  # Raises an error if the folder is not a finished run, before it is locked.
    with run.locked(wait=True):
        record = LabelRecord(run)
        labels = record.target
        files = LabelFiles.of_target(run, labels)
        _take_back(files, given)
        plan = audit_plan(run, labels)
        answered, scored = len(plan.answered(labels)[0]), plan.summary.audit
        if not record.has_changed and scored and scored.labelled + scored.cannot_tell == answered:
            files.refuse_idle_file(given)
        record.save()
        if answered and (remaining := len(labels.drawn) - answered):
            warn(
                f"{remaining} of the {len(labels.drawn)} drawn items have no label. Skipping hard "
                f"items biases the result, so mark any that you skipped as {CANNOT_TELL}."
            )
        audit = record_audit(_with_other_candidates(plan), labels)
        for name in labels.samples:
            if files.path(name, ".html").exists():
                _write_page(files, name)
    progress = {"stored": len(labels.given), "remaining": len(labels.drawn) - answered}
    return audit.as_dict() if audit else {"labelled": 0} | progress


def _with_other_candidates(plan: Plan) -> Plan:
    """Return the plan with the predictions of the candidates that the run did not keep."""
    from acclimate.labels.learning import other_candidates

    summary, others = plan.summary, {}
    if plan.others is not None:
        return plan
    if summary.decision.metric == "accuracy" and (stored := whole_target(plan)):
        models, recipe = load_models(plan.run, summary), plan.run.record()["recipe"]
        rows = stored.target.features["baseline"][plan.positions]
        for name, model in other_candidates(LoadedRun(models, stored, summary, recipe)).items():
            others[name] = model.on_features(rows).argmax(1)
    (plan := replace(plan, others=others)).save()
    return plan


def record_audit(plan: Plan, labels: Labels, with_report: bool = True) -> Audit | None:
    """Measure with the stored labels, and write the result into the summary and the report.

    The run must be locked.
    """
    run, (asked, answers) = plan.run, plan.answered(labels)
    if audit := measure(plan, Scorer.of_run(run, plan.summary), asked, answers):
        audit = audit.changed(stored=len(labels.given), remaining=len(labels.drawn) - len(asked))
    try:
        is_label = answers != CANNOT_TELL
        summary = with_audit(plan.summary, audit)
        summary = _recalibrated(summary, plan, asked[is_label], answers[is_label])
        if summary.own_model or not summary.classes:  # Its model or its intervals may be new.
            delivered = run / f"{summary.delivered}_predictions.csv"
            write_bytes(run / "predictions.csv", delivered.read_bytes())
        run.write_summary(summary)
    except AcclimateError as error:
        raise AcclimateError(f"Your labels are stored, but not their score. {error}") from error
    if with_report:
        from acclimate.report.page import render_report

        render_report(run, summary)
    return summary.audit


def _take_back(files: LabelFiles, given: Given) -> None:
    """Store the labels `given`, and update the label files that list the same items."""
    drawn = files.labels.drawn | files.labels.picked
    if not drawn:
        first = command("audit", files.run.folder)
        raise AcclimateError(f"No sample has been drawn. First run: {first}")
    file = files.take_back(given)
    assert file
    filled = file.answered["id"]
    if not filled.isin(drawn).any():
        raise AcclimateError(f"{file.name} has no labels for the drawn items.")
    if len(strays := filled[~filled.isin(drawn)]):
        # Items that a person chose are not a random sample, and would make the intervals invalid.
        warn(
            f"{file.name} labels items that are not in the drawn sample: {listing(strays, 3)}. "
            "Those labels are stored for an update, but are not used to measure the model."
        )
    files.refresh(set(filled), but=given)


def _recalibrated(summary: Summary, plan: Plan, drawn: np.ndarray, truth: np.ndarray) -> Summary:
    """Calibrate a number's prediction intervals on the labels, in the models and their files."""
    if summary.classes or not summary.measured or len(truth) < fewest_to_calibrate(summary.level):
        return summary
    summary = summary.changed(audit=summary.measured.changed(recalibrated=True))
    for role, name in summary.models.items():
        if role == "baseline" and summary.own_model:
            continue
        folder, path = plan.run / f"models/{name}", plan.run / f"{role}_predictions.csv"
        task, table = as_regression(load_task(folder)), read_predictions(path)
        predicted = table["label"].to_numpy(float)
        scores = task.transform.scores(predicted)[:, None]
        labelled = scores[plan.positions[drawn]], truth.astype(float)
        task = task.calibrated(*labelled)
        save_task(task, folder)
        write_csv(path, task.table(table["id"].to_numpy(), scores, None).assign(label=predicted))
        if role == summary.runnable:
            summary = summary.changed(on_labels=evaluate_numbers(task, *labelled))
    return summary
