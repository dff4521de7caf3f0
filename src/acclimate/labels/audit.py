"""The audit of a finished run: drawing target items to label, and measuring by their labels."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import amount, command, counted, warn
from acclimate.data.domains import class_numbers
from acclimate.data.items import Items
from acclimate.data.label_files import OTHER
from acclimate.data.tables import listing, read_predictions, write_csv
from acclimate.errors import AcclimateError
from acclimate.files import write_bytes
from acclimate.labels import intervals
from acclimate.labels.intervals import ANY_TIME, Interval, labels_for, mean_interval
from acclimate.labels.label_files import Given, LabelFiles
from acclimate.labels.sampling import Plan, audit_plan
from acclimate.labels.scoring import FEWEST_LABELS, Scorer, aim_of, in_points, metric_intervals
from acclimate.models.tasks.evaluation import evaluate_numbers
from acclimate.models.tasks.metrics import RANKING
from acclimate.models.tasks.regression import as_regression, fewest_to_calibrate
from acclimate.report.headline import AUDIT_SIZE, metric_title
from acclimate.report.page import render_report
from acclimate.selection.delivery import TOLERABLE_LOSS
from acclimate.selection.user_model import against_user_predictions, understated
from acclimate.store.features import StoredFeatures
from acclimate.store.labels import LabelRecord
from acclimate.store.model_files import load_task, save_task
from acclimate.store.run import Run
from acclimate.store.summary import Audit, AuditedMetric, Judgement, Summary
from acclimate.store.target import read_target

FORMATS = ("csv", "label-studio")
SETTLED_MARGIN, USELESS_MARGIN = 0.1, 0.15
"""To each side of a score of classes."""
SETTLED_ERROR, TOLERABLE_ERROR = 0.25, 0.1
"""The margin that settles a number's error, and the loss that does not matter, as shares of it."""
SIMULATIONS = 3
ASSUMPTIONS = (
    "These are 95% intervals for the run's target items, however often you look. They assume that "
    "your labels are right."
)
METRIC_ASSUMPTIONS = (
    "These are 95% intervals for the run's target items, if your labels are right. That of the "
    "accuracy holds however often you look. Those of the {} are approximate."
)
ERROR_ASSUMPTIONS = (
    "These are 95% intervals for the run's target items, if your labels are right. That of the "
    "gain in mean absolute error always holds. Those of the errors themselves assume that no "
    "prediction is off by more than {}, the largest error seen so far. A sample cannot rule out "
    "rare errors that are larger still."
)
YOURS_IS_BETTER = "Yours is the better one. Keep it, or update the run with these labels."
OTHER_IS_BETTER = (
    "The run's other model is the better one. Update the run with these labels, or use "
    "--model {0} with predict and export, and {0}_predictions.csv."
)


# Drawing a sample


def draw_sample(run: Run, size: int | None, teach: bool, format: str) -> dict[str, Any]:
    """Draw or extend a sample, and write its label file. Without a `size` it keeps its size."""
    run.summary()  # Refuses a folder that is no finished run, before it is locked.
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
        labels.draw(name, plan.ids[chosen].tolist(), plan.weights[chosen].round(4).tolist())
        plan.save()
        record.save()
        files.write(name)
        items = _write_page(files, name)
        result: dict[str, Any] = {
            "size": len(chosen),
            "remaining": sum(item not in labels.given for item in labels.samples[name]),
            "sheet": str(files.path(name)),
            "page": str(files.path(name, ".html")) if items else None,
        }
        if format == "label-studio" and items:
            result |= files.write_tasks(name, items)
    return result | _outlook(plan, plan.among(labels.drawn))


def _next_sample(plan: Plan, files: LabelFiles, name: str, size: int | None) -> np.ndarray:
    """Return the start of the plan's order, apart from the items of the other label file."""
    labels = files.labels
    listed = labels.samples.get(name, [])
    size = max(AUDIT_SIZE, len(listed)) if size is None else size
    if size < 2:
        raise AcclimateError(f"--size must be at least 2, not {size}.")
    if size < len(listed) and any(item in labels.given for item in listed):
        raise AcclimateError(
            f"{files.path(name)} already holds labels, so its {len(listed)} items can be added to "
            "but not cut. Give a larger --size."
        )
    free = np.concatenate([plan.among(set(listed)), plan.among(set(plan.ids) - labels.drawn)])
    if not len(free):
        raise AcclimateError(f"Every item of {plan.run.folder} is already in its other label file.")
    return free[:size]


def _write_page(files: LabelFiles, name: str) -> Items | None:
    audit = files.run.summary().measured
    advice = _advice(audit) if audit and audit.more_labels is not None else ""
    return files.write_page(name, partial(read_target, files.run), advice)


def _outlook(plan: Plan, drawn: np.ndarray) -> dict[str, Any]:
    """Say how many positives the sample should hold, and warn if it cannot measure the metric.

    Both come from made-up labels, drawn with the probabilities that the run's models give.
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
        few = f"hold only about {positives:.0f} of {rule.positive!r}, and " if rule.positive else ""
        title = metric_title(rule.metric, rule.positive)
        needed = labels_for(margin, SETTLED_MARGIN, len(drawn), total)
        warn(
            f"These {len(drawn):,} items are too few to tell the {title}: they should {few}leave "
            f"it open by {margin:.2f} either way. About {needed:,} would tell it. Until labels "
            "show an updated model to be better, update keeps the present one."
        )
    return {"expected_positives": positives, "can_answer": can_answer}


# Scoring its labels


def score_labels(run: Run, given: Given) -> dict[str, Any]:
    """Store the labels, then measure with all that the sample has been given so far."""
    run.summary()  # Refuses a folder that is no finished run, before it is locked.
    with run.locked(wait=True):
        record = LabelRecord(run)
        labels = record.target
        plan, files = audit_plan(run, labels), LabelFiles.of_target(run, labels)
        _take_back(files, given)
        record.save()
        drawn, truth = plan.labelled(labels)
        remaining = len(labels.drawn) - len(drawn)
        progress = {"labelled": len(drawn), "stored": len(labels.given), "remaining": remaining}
        if not len(drawn):
            return progress
        if remaining:
            warn(
                f"{remaining} of the {len(labels.drawn)} drawn items have no label. The "
                "intervals hold only if those were not skipped for being hard."
            )
        audit = Measurement(plan, drawn, truth).audit().changed(**progress)
        try:
            summary = _recalibrated(_with_audit(plan.summary, audit), plan, drawn, truth)
            if summary.own_model or not summary.classes:  # Its model or its intervals may be new.
                delivered = run / f"{summary.delivered}_predictions.csv"
                write_bytes(run / "predictions.csv", delivered.read_bytes())
            run.write_summary(summary)
        except AcclimateError as error:
            raise AcclimateError(f"Your labels are stored, but not their score. {error}") from error
        render_report(run, summary)
        for name in labels.samples:
            if files.path(name, ".html").exists():
                _write_page(files, name)
    return (summary.audit or audit).as_dict()


def _take_back(files: LabelFiles, given: Given) -> None:
    """Take in the labels `given`, and bring the label files that they touch up to date."""
    drawn = files.labels.drawn | files.labels.picked
    if not drawn:
        first = command("audit", files.run.folder)
        raise AcclimateError(f"No sample has been drawn. First run: {first}")
    file = files.take_back(given)
    assert file
    filled = file.filled["id"]
    if not filled.isin(drawn).any():
        raise AcclimateError(f"{file.name} has no labels for the drawn items.")
    if len(strays := filled[~filled.isin(drawn)]):
        # Items that a person chose are no random sample, and would void the intervals.
        warn(
            f"Labels in {file.name} for items outside the drawn sample are kept, but measure "
            f"nothing: {listing(strays, 3)}."
        )
    # This comes before the record is saved. Left behind by a kill, a file would undo a correction.
    for name, listed in files.labels.samples.items():
        is_given = isinstance(given, Path) and given.resolve() == files.path(name).resolve()
        if filled.isin(listed).any() and not is_given:
            files.write(name)


def _chance(audit: Audit) -> float | None:
    if audit.gain is None or audit.gain_interval is None:
        return None
    return Interval(audit.gain, *audit.gain_interval).chance


def _with_audit(summary: Summary, audit: Audit) -> Summary:
    """Replace the label-free verdict by the measurement, unless that rests on too few labels."""
    if audit.too_few:
        return summary.changed(audit=audit)
    summary = summary.changed(
        audit=audit,
        before_audit=summary.before_audit or Judgement(**dict(summary)),
        verdict=audit.verdict,
        chance_helped=summary.chance_helped if summary.own_model else _chance(audit),
        reasons=audit.reasons,
        assumptions=audit.assumptions or ASSUMPTIONS,
        **audit.estimate.stated,
    )
    return against_user_predictions(summary) if summary.own_model else summary


def _recalibrated(summary: Summary, plan: Plan, drawn: np.ndarray, truth: np.ndarray) -> Summary:
    """Fit the intervals of a number to the labels, in the models and in their predictions files."""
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


def _advice(audit: Audit) -> str:
    if audit.settled:
        return f"Your {audit.labelled:,} labels settle it, so you can stop labelling."
    return (
        f"To settle both the score and the choice of model would take about {audit.more_labels:,} "
        "more labels. You may score and extend the sample as often as you like."
    )


class Measurement:
    """What the labels `truth` show. They are for the items `drawn`, in the order of drawing."""

    def __init__(self, plan: Plan, drawn: np.ndarray, truth: np.ndarray) -> None:
        summary, predicted = plan.summary, plan.predicted()
        stored = None if summary.classes else StoredFeatures.of(plan.run)
        task = load_task(plan.run / "models/baseline")
        losses = {name: task.losses(labels[drawn], truth) for name, labels in predicted.items()}
        self.plan, self.drawn, self.truth, self.summary = plan, drawn, truth, summary
        self.scorer, self.losses, self.mean_losses = Scorer(summary, task, stored), losses, {}
        self.largest = self.scorer.largest_loss(*losses.values())
        for name, labels in predicted.items():
            sample = plan.weights, drawn, losses[name], plan.expected_losses(labels)
            self.mean_losses[name] = mean_interval(*sample, self.largest)
        # An item's loss cannot fall by more than the gap between its two predictions, however wild
        # its label is. All the gaps are known, so the gain's interval needs no assumption.
        gaps = task.losses(predicted["baseline"], predicted["adapted"])
        widest = 1.0 if summary.classes else float(gaps.max())
        falls = losses["baseline"] - losses["adapted"]
        self.gain = intervals.mean_difference(plan.weights, gaps > 0, drawn, falls, widest)

    def audit(self) -> Audit:
        """Return all the figures, the verdict with its reasons, and whether to go on labelling."""
        summary, count, total = self.summary, len(self.truth), len(self.plan.ids)
        audit = self._by_mean_loss()
        if count < min(FEWEST_LABELS, total):
            reason = (
                f"By your {counted(count, 'label')}, nothing can be measured yet: that is too "
                f"few. Label at least {FEWEST_LABELS}, and {AUDIT_SIZE} for a useful figure."
            )
            audit = audit if self.scorer.is_by_loss else _undecided(audit)
            audit = audit.changed(verdict="unsure", too_few=True, reasons=[reason])
            return audit.changed(settled=False, more_labels=min(AUDIT_SIZE, total) - count)
        if not self.scorer.is_by_loss:
            audit = self._by_metric(audit) if summary.classes else self._by_squared_error(audit)
        audit = audit.changed(settled=not audit.more_labels)
        advice = [*self._better_models(audit), _advice(audit)]
        return audit.changed(reasons=audit.reasons + advice)

    def _by_mean_loss(self) -> Audit:
        """Measure the accuracy, or the mean absolute error."""
        plan, drawn, truth, name = self.plan, self.drawn, self.truth, self.scorer.name
        scores = {model: self.scorer.score(loss) for model, loss in self.mean_losses.items()}
        by_role, delivered = {role: scores[role] for role in plan.tables}, self.summary.runnable
        fields = self._judged(self.mean_losses[delivered], self.gain)
        fields[name] = getattr(scores[delivered], name)
        fields[f"{name}_interval"] = scores[delivered].interval
        if not self.summary.classes:
            assumptions = ERROR_ASSUMPTIONS.format(amount(self.largest))
            return Audit(**fields, labelled=len(truth), errors=by_role, assumptions=assumptions)
        other = mean_interval(plan.weights, drawn, truth == OTHER, np.zeros(len(plan.ids)))
        shares = pd.Series(1 / plan.weights[drawn]).groupby(truth).sum()
        return Audit(
            **fields,
            labelled=len(truth),
            accuracies=by_role,
            candidates={model: scores[model] for model in plan.others},
            commonest={shares.idxmax(): shares.max() / shares.sum()},
            other_share=other.estimate,
            other_interval=other.range,
        )

    def _by_metric(self, audit: Audit) -> Audit:
        """Judge by a metric of classes other than accuracy."""
        plan, summary, count = self.plan, self.summary, len(self.truth)
        aim, positive = aim_of(summary), summary.decision.positive
        positives = None if positive is None else int(np.sum(self.truth == positive))
        notes = [] if positive is None else [f"Your labels include {positives} of {positive!r}."]
        truth = class_numbers(self.truth, summary.classes)
        found = metric_intervals(aim, plan.predictions(), plan.strata, self.drawn, truth, ANY_TIME)
        if found:
            score, gain = found[summary.runnable], found["gain"]
            fields = self._judged(score, replace(gain, estimate=round(gain.estimate, 3)))
            assumptions = METRIC_ASSUMPTIONS.format(self.scorer.title)
            audit = audit.changed(**fields, assumptions=assumptions)
        else:
            lack, more = self.scorer.lacks_a_class(count), min(count, len(plan.ids) - count)
            audit = _undecided(audit).changed(reasons=[lack], more_labels=more)
        has_bare_labels = summary.own_model and not summary.own_model.has_probabilities
        if found and has_bare_labels and aim.metric in RANKING and audit.verdict != "hurt":
            audit, notes = audit.changed(verdict="unsure"), [*notes, understated(aim.metric)]
        metric = AuditedMetric(
            name=aim.metric,
            positive=positive,
            score=score.estimate if found else None,
            interval=score.range if found else None,
            gain=audit.gain,
            gain_interval=audit.gain_interval,
            positives=positives,
        )
        return audit.changed(metric=metric, reasons=audit.reasons + notes)

    def _by_squared_error(self, audit: Audit) -> Audit:
        """Give the gain in RMSE or R². It is approximate, so it can only withhold a verdict."""
        metric, title = self.summary.decision.metric, self.scorer.title
        before, after = (np.square(self.losses[role]) for role in ("baseline", "adapted"))
        variance = self.truth.astype(float).var()
        unit = variance if metric == "r2" else np.sqrt(before.mean()) + np.sqrt(after.mean())
        falls = (before - after) / (unit or 1)
        gain = intervals.student_interval(falls, len(self.plan.ids), ANY_TIME)
        reason = (
            f"Its gain in {title} is {amount(gain.estimate)} ({amount(gain.low)} to "
            f"{amount(gain.high)}). A verdict needs both figures to agree."
        )
        caveat = f"The interval of the gain in {title} is approximate."
        return audit.changed(
            verdict=audit.verdict if gain.verdict == audit.verdict else "unsure",
            gain=gain.estimate,
            gain_interval=gain.range,
            reasons=[*audit.reasons, reason],
            assumptions=f"{audit.assumptions} {caveat}",
        )

    def _judged(self, score: Interval, gain: Interval) -> dict[str, Any]:
        """Return the fields of `Audit` that follow from the delivered score and the gain."""
        summary, tables = self.summary, self.plan.tables
        if summary.classes and summary.baseline_title != "your":
            change = f"adapting changed {self.scorer.title} by {in_points(gain)}"
        else:
            change = self.scorer.compared(gain, "the adapted", summary.baseline_title)
        reason = f"By your {len(self.truth):,} labels, {change}."
        if tables["baseline"].equals(tables["adapted"]):
            reason = "Adapting changed no prediction, so neither of the run's models is better."
        elif gain.verdict == "unsure":
            reason += " That range includes zero."
        return {
            "verdict": gain.verdict,
            "gain": gain.estimate,
            "gain_interval": gain.range,
            "reasons": [reason],
            "more_labels": self._more_labels(score, gain),
        }

    def _more_labels(self, score: Interval, gain: Interval) -> int:
        """Return about how many more labels would settle both the score and the choice of model."""
        count, total = len(self.truth), len(self.plan.ids)
        margin, wanted, tolerable = score.margin, SETTLED_MARGIN, TOLERABLE_LOSS
        if not self.summary.classes:
            margin = score.high - score.estimate
            wanted, tolerable = SETTLED_ERROR * score.estimate, TOLERABLE_ERROR * score.estimate
        needed = labels_for(margin, wanted, count, total)
        lead = gain if self.summary.runnable == "adapted" else gain.mapped(-1)
        if lead.verdict == "unsure" and lead.low < -tolerable:
            doubt = max(lead.margin, lead.estimate - lead.low)
            enough = max(lead.estimate + tolerable, -lead.estimate)
            needed = max(needed, labels_for(doubt, enough, count, total))
        elif margin <= wanted:
            return 0
        return min(total - count, 10 * (1 + (needed - count) // 10))

    def _better_models(self, audit: Audit) -> list[str]:
        """Return a sentence for each model that the labels favour over the delivered one."""
        summary, sentences = self.summary, []
        better = {"hurt": "baseline", "helped": "adapted"}.get(audit.verdict, summary.runnable)
        if better != summary.runnable:
            sentences = [YOURS_IS_BETTER if summary.own_model else OTHER_IS_BETTER.format(better)]
        losses = {name: loss.estimate for name, loss in self.mean_losses.items()}
        best = min(losses, key=losses.__getitem__)
        lead = min(losses["baseline"], losses["adapted"]) - losses[best]
        if lead >= TOLERABLE_LOSS:
            sentences.append(
                f"Of all {len(losses)} candidates, adapting by {best} does best on these labels, "
                f"with {1 - losses[best]:.0%}. Updating the run lets the labels choose among them."
            )
        return sentences


def _undecided(audit: Audit) -> Audit:
    """Drop the gain, since it could not be measured in the run's metric."""
    return audit.changed(verdict="unsure", gain=None, gain_interval=None)
