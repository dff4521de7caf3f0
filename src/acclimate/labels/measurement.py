"""What the labels of an audit show: the models' scores, the gain, and whether more are needed."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import amount, counted
from acclimate.data.domains import class_numbers
from acclimate.data.label_files import CANNOT_TELL, OTHER
from acclimate.labels import intervals
from acclimate.labels.intervals import ANY_TIME, Interval, labels_for, mean_interval, stands_for
from acclimate.labels.sampling import Plan
from acclimate.labels.scoring import FEWEST_LABELS, Scorer, aim_of, metric_intervals
from acclimate.models.tasks.metrics import RANKING
from acclimate.selection.delivery import TOLERABLE_LOSS
from acclimate.selection.user_model import against_user_predictions, understated
from acclimate.store.summary import Audit, AuditedMetric, Judgement, Summary

SETTLED_MARGIN = 0.1
"""A score of classes is precise enough once its margin of error is this small."""
SETTLED_ERROR, TOLERABLE_ERROR = 0.25, 0.1
"""For a number: the margin that is small enough, and a rise too small to matter. Both are shares
of the error."""
ASSUMPTIONS = (
    "These are 95% intervals for the run's target, and they assume that your labels are right. "
    "They stay valid however often you add labels and check the result."
)
APPROXIMATE = "The intervals for the {} are approximate."
BOUNDED_ERRORS = (
    "The intervals for the errors also assume that no prediction is off by more than {}, the "
    "largest error seen so far. A sample cannot rule out rare errors that are even larger. The "
    "interval for the gain in mean absolute error does not need that assumption."
)
TYPICAL_FIRST = (
    "The first {} items were chosen as typical examples, which are the most useful for an update. "
    "Only the random items after them count towards a measurement. "
)
YOURS_IS_BETTER = "Yours is the better one. Keep your model, or update the run with these labels."
OTHER_IS_BETTER = (
    "The better model is not the one that you get by default. Update the run with these labels, or "
    "give --model {0} to predict and export. The better model's predictions are in "
    "{0}_predictions.csv."
)


def with_audit(summary: Summary, audit: Audit | None) -> Summary:
    """Replace the label-free verdict with the measurement, unless that has too few labels."""
    before = summary.before_audit or Judgement(**dict(summary))
    if audit is None or audit.too_few:  # Labels may have been withdrawn since the last score.
        summary = summary.changed(audit=audit, before_audit=None, **dict(before))
    else:
        gain = audit.gain_interval and Interval(audit.gain or 0, *audit.gain_interval)
        summary = summary.changed(
            audit=audit,
            before_audit=before,
            verdict=audit.verdict,
            chance_helped=summary.chance_helped if summary.own_model else gain and gain.chance,
            reasons=audit.reasons,
            assumptions=audit.assumptions or ASSUMPTIONS,
            **audit.estimate.stated,
        )
    return against_user_predictions(summary) if summary.own_model else summary


def advice(audit: Audit) -> str:
    """Say whether to go on labelling."""
    if not audit.settled:
        more = counted(audit.more_labels or 0, "more item")
        return f"The measurement is not precise enough yet. Label about {more}."
    if audit.verdict == "unsure":
        return "Neither model is proven better, and more labels would add little. You can stop."
    return f"Your {audit.labelled:,} labels are enough to decide, so you can stop labelling."


def measure(plan: Plan, scorer: Scorer, asked: np.ndarray, answers: np.ndarray) -> Audit | None:
    """Return what the `answers` show, or None if none of them is a label.

    They are for the items at the positions `asked`, in the order of drawing.
    """
    has_labels = np.any(answers != CANNOT_TELL)
    return _Measurement(plan, scorer, asked, answers).audit() if has_labels else None


class _Measurement:
    """Turns the answers for a sample into an `Audit`. An answer is a label, or "cannot tell"."""

    def __init__(self, plan: Plan, scorer: Scorer, asked: np.ndarray, answers: np.ndarray) -> None:
        is_label, predicted = answers != CANNOT_TELL, plan.predicted()
        self.plan, self.scorer, self.summary, self.asked = plan, scorer, plan.summary, asked
        self.drawn, self.truth, self.unknown = asked[is_label], answers[is_label], asked[~is_label]
        self.left = len(plan.ids) - len(asked)
        losses = {name: scorer.losses(labels[asked], answers) for name, labels in predicted.items()}
        self.losses = {name: each[is_label] for name, each in losses.items()}
        self.largest, self.mean_losses = scorer.largest_loss(*self.losses.values()), {}
        for name, labels in predicted.items():
            sample = plan.weights, asked, losses[name], plan.expected_losses(labels)
            self.mean_losses[name] = mean_interval(*sample, self.largest)
        # An item's loss cannot change by more than the gap between its two predictions, whatever
        # its label is. All the gaps are known, so the gain's interval needs no assumption.
        gaps = scorer.task.losses(predicted["baseline"], predicted["adapted"])
        widest = 1.0 if self.summary.classes else float(gaps.max())
        falls = losses["baseline"] - losses["adapted"]
        self.gain = intervals.mean_difference(plan.weights, gaps > 0, asked, falls, widest)

    def audit(self) -> Audit:
        """Return all the figures, the verdict with its reasons, and whether to go on labelling."""
        summary, count, typical = self.summary, len(self.truth), self.plan.is_typical
        audit = self._by_mean_loss().changed(cannot_tell=len(self.unknown))
        if self.left and (lacking := FEWEST_LABELS - np.sum(~typical[self.drawn])) > 0:
            lacking = min(lacking + typical.sum() - typical[self.asked].sum(), self.left)
            why = TYPICAL_FIRST.format(typical.sum()) if typical.any() else ""
            reason = (
                f"You have given {counted(count, 'label')}, which is too few to measure the model. "
                f"{why}Label at least {counted(lacking, 'more item')}."
            )
            audit = audit if self.scorer.is_by_loss else _undecided(audit)
            audit = audit.changed(verdict="unsure", too_few=True, reasons=[reason])
            return audit.changed(settled=False, more_labels=int(lacking))
        if not self.scorer.is_by_loss:
            audit = self._by_metric(audit) if summary.classes else self._by_squared_error(audit)
        audit, notes = audit.changed(settled=not audit.more_labels), []
        if len(self.unknown):
            notes.append(
                f"You marked {counted(len(self.unknown), 'item')} as {CANNOT_TELL}. The intervals "
                "allow for any label on such items, which makes them wider."
            )
        better = {"hurt": "baseline", "helped": "adapted"}.get(audit.verdict, summary.runnable)
        if better != summary.runnable:
            notes.append(YOURS_IS_BETTER if summary.own_model else OTHER_IS_BETTER.format(better))
        return audit.changed(reasons=[*audit.reasons, *notes, advice(audit)])

    def _by_mean_loss(self) -> Audit:
        """Measure the accuracy, or the mean absolute error."""
        plan, drawn, truth, name = self.plan, self.drawn, self.truth, self.scorer.name
        scores = {model: self.scorer.score(loss) for model, loss in self.mean_losses.items()}
        by_role, delivered = {role: scores[role] for role in plan.tables}, self.summary.runnable
        fields = self._judged(self.mean_losses[delivered], self.gain)
        fields[name] = getattr(scores[delivered], name)
        fields[f"{name}_interval"] = scores[delivered].interval
        if not self.summary.classes:
            assumptions = f"{ASSUMPTIONS} {BOUNDED_ERRORS.format(amount(self.largest))}"
            return Audit(**fields, labelled=len(truth), errors=by_role, assumptions=assumptions)
        other = mean_interval(plan.weights, drawn, truth == OTHER, np.zeros(len(plan.ids)))
        shares = pd.Series(stands_for(plan.weights, drawn)).groupby(truth).sum()
        return Audit(
            **fields,
            labelled=len(truth),
            accuracies=by_role,
            candidates={model: scores[model] for model in plan.others or ()},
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
            if len(self.unknown):  # Roughly, a metric can move by the share that is unknown.
                each = stands_for(plan.weights, self.asked)
                share = np.average(np.isin(self.asked, self.unknown), weights=each)
                score = score.reaching(score.margin + share)
                gain = gain.reaching(gain.margin + share, -1)
            fields = self._judged(score, replace(gain, estimate=round(gain.estimate, 3)))
            assumptions = f"{ASSUMPTIONS} {APPROXIMATE.format(self.scorer.title)}"
            audit = audit.changed(**fields, assumptions=assumptions)
        else:
            lack, more = self.scorer.lacks_a_class(count), min(count, self.left)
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
        """Add the gain in RMSE or R². It is approximate, so it can only make a verdict unsure."""
        metric, title = self.summary.decision.metric, self.scorer.title
        before, after = (np.square(self.losses[role]) for role in ("baseline", "adapted"))
        variance = self.truth.astype(float).var()
        unit = variance if metric == "r2" else np.sqrt(before.mean()) + np.sqrt(after.mean())
        falls = (before - after) / (unit or 1)
        gain = intervals.student_interval(falls, len(self.plan.ids), ANY_TIME)
        reason = (
            f"The gain in {title} is {amount(gain.estimate)} (95% interval {amount(gain.low)} to "
            f"{amount(gain.high)}). A negative gain means that the adapted model is worse. The "
            "verdict is unsure unless this and the mean absolute error favour the same model."
        )
        is_withheld = audit.verdict not in ("unsure", gain.verdict)
        return audit.changed(
            verdict="unsure" if is_withheld else audit.verdict,
            more_labels=min(len(self.truth), self.left) if is_withheld else audit.more_labels,
            gain=gain.estimate,
            gain_interval=gain.range,
            reasons=[*audit.reasons, reason],
            assumptions=f"{audit.assumptions} {APPROXIMATE.format(title)}",
        )

    def _judged(self, score: Interval, gain: Interval) -> dict[str, Any]:
        """Return the fields of `Audit` that follow from the delivered score and the gain."""
        change = self.scorer.compared(gain, "the adapted", self.summary.baseline_title)
        reason = f"Measured on your {counted(len(self.truth), 'label')}, {change}."
        if self.plan.tables["baseline"].equals(self.plan.tables["adapted"]):
            reason = "Adapting changed no prediction, so neither of the run's models is better."
        elif gain.verdict == "unsure":
            reason += " That interval includes zero, so it does not show which model is better."
        return {
            "verdict": gain.verdict,
            "gain": gain.estimate,
            "gain_interval": gain.range,
            "reasons": [reason],
            "more_labels": self._more_labels(score, gain),
        }

    def _more_labels(self, score: Interval, gain: Interval) -> int:
        """Return about how many more labels would show which model is better.

        None are needed either once the score is precise and the two models are shown to be close.
        """
        if gain.verdict != "unsure":
            return 0
        typical = self.plan.is_typical
        count, total = max(1, int(np.sum(~typical[self.asked]))), int(np.sum(~typical))
        margin, wanted, tolerable = score.margin, SETTLED_MARGIN, TOLERABLE_LOSS
        if not self.summary.classes:
            margin = score.high - score.estimate
            wanted, tolerable = SETTLED_ERROR * score.estimate, TOLERABLE_ERROR * score.estimate
        lead = gain if self.summary.runnable == "adapted" else gain.mapped(-1)
        below, above = lead.estimate - lead.low, lead.high - lead.estimate
        # To show that the models are close, each of these margins must shrink to its limit.
        margins = margin, below, above
        limits = wanted, lead.estimate + tolerable, wanted - lead.estimate
        if np.less_equal(margins, limits).all():
            return 0
        if_close = max(labels_for(*two, count, total) for two in zip(margins, limits, strict=True))
        towards_zero = below if lead.estimate > 0 else above
        if_apart = labels_for(towards_zero, abs(lead.estimate), count, total)
        return min(self.left, 10 * (1 + (min(if_close, if_apart) - count) // 10))


def _undecided(audit: Audit) -> Audit:
    """Drop the gain, since it could not be measured in the run's metric."""
    return audit.changed(verdict="unsure", gain=None, gain_interval=None)
