"""What the closing summary and the top of the report say, so that the two always agree."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import sqrt
from typing import Any

from acclimate.console import amount, counted
from acclimate.data.label_files import OTHER
from acclimate.files import read_json
from acclimate.models.tasks.metrics import TITLES
from acclimate.models.tasks.regression import TITLES as metrics_TITLES
from acclimate.store.run import Run
from acclimate.store.summary import Audit, Estimate, Role, Summary

# What the summary and the report say about the metric, a rare class and unknown classes.

NOTABLY_UNKNOWN = 0.1
SCORE_TITLES = {
    "recall": "recall",
    "precision": "precision",
    "f1": "F1",
    "auc": "AUC",
    "average_precision": "average precision",
}


def metric_title(metric: Any, positive: str | None) -> str:
    title = TITLES[metric]
    if metric in ("accuracy", "balanced-accuracy"):
        return title
    return f"mean {title} over the classes" if positive is None else f"{title} for {positive!r}"


def finding(scores: Mapping[str, Any]) -> str:
    """Recall and precision, to follow a model's name."""
    name, recall, precision = scores["positive"], scores["recall"], scores["precision"]
    if precision is None:
        return f"never predicts {name!r} (recall 0%, and so no precision)"
    return f"has a recall of {recall:.0%} and a precision of {precision:.0%} for {name!r}"


def _unknown_notes(summary: Summary) -> list[str]:
    if (share := summary.unknown_share) is None:
        return []
    found = f"About {share:.0%} of the target resembles no class of the source"
    if OTHER in summary.classes:
        return [f"{found}. Such items are labelled {OTHER}."]
    advice = f"If it has classes that the source lacks, --unknown labels them {OTHER}."
    return [f"{found}. {advice}"] if share >= NOTABLY_UNKNOWN else []


def decision_notes(summary: Summary) -> list[str]:
    said = summary.decision
    held_out, notes = said.held_out, _unknown_notes(summary)
    if said.threshold is not None:
        notes.append(
            f"An item is labelled {said.positive!r} from a probability of {said.threshold:g}."
        )
    if held_out and held_out["positive"] is not None and held_out["recall"] is not None:
        notes.append(
            f"On held-out source items, {summary.held_out_title} model {finding(held_out)}."
        )
        if said.metric == "accuracy":
            share = summary.source_shares[summary.classes.index(held_out["positive"])]
            notes.append(
                f"That class is {100 * share:.2g}% of the source. If finding it matters more than "
                "accuracy, give --metric f1, auc or average-precision, and --positive."
            )
    return notes


# What the closing summary and the top of the report say, so that the two always agree.

SCORE = "accuracy"
BROKEN_FEED = "There is no estimate for a broken feed."
WIDEST_USEFUL = 0.3
AUDIT_SIZE = 50


@dataclass(frozen=True)
class Figure:
    title: str
    value: str
    """Empty where no figure can be given."""
    detail: str

    def __str__(self) -> str:
        return " ".join(filter(None, (self.title, self.value, self.detail)))


@dataclass(frozen=True)
class Headline:
    choice: str
    figures: list[Figure]
    """The delivered model's accuracy, from the best evidence that there is."""
    notes: list[str]
    settles: str
    """What an audit would add to an unsure verdict."""


def _range(interval: Sequence[float]) -> str:
    return f"{interval[0]:.0%} to {interval[1]:.0%}"


def _guessing(name: str, share: float) -> str:
    return f"Always guessing {name!r} would get {share:.0%}"


def is_vague(interval: Sequence[float]) -> bool:
    return interval[1] - interval[0] > WIDEST_USEFUL


def estimate(accuracy: float, interval: Sequence[float], where: str = "the target") -> Figure:
    if is_vague(interval):
        title = f"Accuracy on {where} cannot be told without labels:"
        return Figure(title, "", f"it could be anywhere from {_range(interval)}.")
    return Figure(
        f"Estimated accuracy on {where}:", f"{accuracy:.0%}", f"(likely {_range(interval)})."
    )


def measurement(audit: Audit) -> Figure:
    return Figure(
        f"Measured accuracy on the target, by your {audit.labelled:,} labels:",
        f"{audit.accuracy:.0%}",
        f"(95% interval {_range(audit.estimate.interval)}).",
    )


def _metric_figure(
    metric: str, positive: str | None, score: float | None, where: str, detail: str
) -> list[Figure]:
    if metric == "accuracy" or score is None:
        return []
    title = metric_title(metric, positive)
    return [Figure(f"{title[0].upper()}{title[1:]} {where}:", f"{score:.3f}", detail)]


def _evaluated_metric(scores: dict[str, Any], where: str, detail: str) -> list[Figure]:
    return _metric_figure(scores["metric"], scores["positive"], scores["score"], where, detail)


def batch_figures(entry: dict[str, Any]) -> list[Figure]:
    """For an entry of the monitoring history. A handful of labels leaves the estimate standing."""
    accuracy, interval = entry["estimated_accuracy"], entry["estimated_interval"]
    if accuracy is None:
        return [Figure(BROKEN_FEED, "", "")]
    if not entry.get("labelled") or entry["measured_accuracy"] != accuracy:
        return [estimate(accuracy, interval, "this batch")]
    where = f"on this batch, by {counted(entry['labelled'], 'label')}"
    found = Figure(
        f"Measured accuracy {where}:", f"{accuracy:.0%}", f"(95% interval {_range(interval)})."
    )
    if metric := entry["measured_metric"]:
        return [
            *_metric_figure(
                metric["name"], metric["positive"], metric["score"], where, "(no interval)."
            ),
            found,
        ]
    return [found]


def metric_measurement(audit: Audit) -> list[Figure]:
    if not (metric := audit.metric) or metric.interval is None:
        return []
    where = f"on the target, by your {audit.labelled:,} labels"
    detail = "(95% interval {:.2f} to {:.2f}).".format(*metric.interval)
    return _metric_figure(metric.name, metric.positive, metric.score, where, detail)


def _metric_figures(run: Run, summary: Summary) -> list[Figure]:
    figures = metric_measurement(summary.audit) if summary.audit else []
    path = run / "evaluation.json"
    if path.exists() and "metric" in (scores := read_json(path)):
        where, detail = f"on {scores['data']}", f"over {scores['count']:,} items."
        figures += _evaluated_metric(scores, where, detail)
    if figures or not (held_out := summary.decision.held_out):
        return figures
    detail = f"({summary.held_out_title} model; only labels can tell the target's)."
    return _evaluated_metric(
        held_out, "on held-out source items", detail * bool(summary.counts.target)
    )


def _title(summary: Summary, role: Role) -> str:
    return summary.baseline_title if role == "baseline" else "the adapted"


def _other_model(summary: Summary, accuracies: dict[Role, Estimate], measured: bool) -> list[str]:
    other: Role = "baseline" if summary.runnable == "adapted" else "adapted"
    is_own = summary.own_model  # Only labels tell its accuracy.
    is_known = measured if is_own else len(set(summary.models.values())) > 1
    if not is_known or other not in accuracies:
        return []
    accuracy, interval = accuracies[other].accuracy, accuracies[other].interval
    found = f"{'measures' if measured else 'is estimated at'} {accuracy:.0%} ({_range(interval)})"
    if is_vague(interval) and not measured:
        found = f"could be anywhere from {_range(interval)}"
    return [f"{_title(summary, other).capitalize()} model {found}."]


def audit_notes(summary: Summary, audit: Audit) -> list[str]:
    notes = _other_model(summary, audit.accuracies, measured=True)
    for name, share in (audit.commonest or {}).items():
        notes.append(f"{_guessing(name, share)}, by those labels.")
    if audit.other_share:
        notes.append(
            f"About {audit.other_share:.0%} of the target ({_range(audit.other_interval)}) "
            "is (other), of no class."
        )
    return notes


def audit_lines(summary: Summary, audit: Audit) -> list[str]:
    figures = *metric_measurement(audit), measurement(audit)
    return [*map(str, figures), *audit_notes(summary, audit)]


def _settles(accuracy: float, total: int) -> str:
    if total <= AUDIT_SIZE:
        return f"Labelling all {total} items would settle it."
    # An interval that holds at every look reaches about three standard errors.
    smoothed = (accuracy * AUDIT_SIZE + 2) / (AUDIT_SIZE + 4)
    margin = 3 * sqrt(smoothed * (1 - smoothed) * (1 / AUDIT_SIZE - 1 / total))
    return (
        f"{AUDIT_SIZE} labels would measure the accuracy to within about "
        f"{counted(max(1, 100 * margin), 'point')}, and say whether more are needed."
    )


def headline(run: Run, summary: Summary) -> Headline:
    top = _by_accuracy(run, summary)
    if summary.decision.metric != "accuracy":
        top = replace(top, settles="")  # Its margins are those of accuracy.
    figures = [*_metric_figures(run, summary), *top.figures]
    notes = top.notes
    if not summary.measured and not (run / "evaluation.json").exists():
        share, name = max(zip(summary.source_shares, summary.classes, strict=False))
        notes = [*notes, f"{_guessing(name, share)} on the source."]
    return replace(top, figures=figures, notes=[*notes, *decision_notes(summary)])


def _by_accuracy(run: Run, summary: Summary) -> Headline:
    accuracy, interval = summary.estimated_accuracy, summary.estimated_interval
    figures, total = [], summary.counts.target
    if (run / "evaluation.json").exists():
        scores = read_json(run / "evaluation.json")
        title, count = f"Measured accuracy on {scores['data']}:", scores["count"]
        detail = f"of {count:,} items."
        if "commonest_class" in scores:
            detail += f" {_guessing(scores['commonest_class'], scores['commonest_accuracy'])}."
        figures.append(Figure(title, f"{scores['accuracy']:.0%}", detail))
    if not total:
        title = "Accuracy on held-out labelled data:"
        figures.append(Figure(title, f"{accuracy:.0%}", f"({_range(interval)})."))
        return Headline("", figures, [], "")

    choice = summary.choice or f"You get {_title(summary, summary.delivered)} model."
    audit = summary.audit
    if audit and summary.measured:
        return Headline(choice, [measurement(audit), *figures], audit_notes(summary, audit), "")
    notes = _other_model(summary, summary.estimates, measured=False)
    if count := summary.cross_validated:
        title = f"Accuracy on the target, cross-validated on your {count:,} labels:"
        found = Figure(title, f"{accuracy:.0%}", f"(95% interval {_range(interval)}).")
        notes = _other_model(summary, summary.estimates, measured=True)
        return Headline(choice, [found, *figures], notes + (audit.reasons if audit else []), "")
    if figures:  # The labelled file may come from elsewhere than the target.
        notes.insert(0, f"Without labels, the target's was put at {_range(interval)}.")
    notes += audit.reasons if audit else []
    settles = _settles(accuracy, total) if summary.verdict == "unsure" else ""
    return Headline(choice, figures or [estimate(accuracy, interval)], notes, settles)


# The figures and notes at the top, with the error in the place of the accuracy.

REGRESSION_SCORE = "error"


def _regression_range(interval: Sequence[float]) -> str:
    return f"{amount(interval[0])} to {amount(interval[1])}"


def _estimate(error: float, interval: Sequence[float], where: str) -> Figure:
    title = f"Estimated mean absolute error on {where}:"
    return Figure(title, amount(error), f"(likely {_regression_range(interval)}).")


def _measurement(error: float, interval: Sequence[float], where: str) -> Figure:
    return Figure(
        f"Mean absolute error on {where}:",
        amount(error),
        f"(95% interval {_regression_range(interval)}).",
    )


def written(scores: Mapping[str, Any], metric: str) -> str:
    if scores[metric] is None:
        return "undefined"
    return f"{scores[metric]:.3f}" if metric == "r2" else amount(scores[metric])


def _evaluated(run: Run) -> list[Figure]:
    if not (path := run / "evaluation.json").exists():
        return []
    scores = read_json(path)
    detail = (
        f"over {counted(scores['count'], 'item')}. Its {scores['level']:.0%} intervals hold "
        f"{scores['coverage']:.0%} of them."
    )
    title = f"Measured {metrics_TITLES[scores['metric']]} on {scores['data']}:"
    return [Figure(title, written(scores, scores["metric"]), detail)]


def _regression_other_model(
    summary: Summary, errors: Mapping[Role, Estimate], measured: bool
) -> list[str]:
    other: Role = "baseline" if summary.runnable == "adapted" else "adapted"
    is_known = measured if summary.own_model else len(set(summary.models.values())) > 1
    if not is_known or other not in errors:
        return []
    whose = summary.baseline_title.capitalize() if other == "baseline" else "The adapted"
    found = f"{amount(errors[other].error)} ({_regression_range(errors[other].interval)})"
    return [f"{whose} model's error {'measures' if measured else 'is estimated at'} {found}."]


def _by_labels(summary: Summary, count: int) -> str:
    return f"The {summary.level:.0%} intervals are calibrated on your {counted(count, 'label')}."


def _audited(summary: Summary, audit: Audit) -> tuple[Figure, list[str]]:
    where = f"the target, by your {audit.labelled:,} labels"
    notes = _regression_other_model(summary, audit.errors or {}, measured=True)
    notes += [_by_labels(summary, audit.labelled)] * bool(audit.recalibrated)
    return _measurement(audit.error, audit.estimate.interval, where), notes


def regression_audit_lines(summary: Summary, audit: Audit) -> list[str]:
    figure, notes = _audited(summary, audit)
    return [str(figure), *notes]


def regression_batch_figures(entry: dict[str, Any]) -> list[Figure]:
    """For an entry of the monitoring history. A handful of labels leaves the estimate standing."""
    error, interval = entry["estimated_error"], entry["estimated_interval"]
    if error is None:
        return [Figure(BROKEN_FEED, "", "")]
    if entry["measured_error"] != error:
        return [_estimate(error, interval, "this batch")]
    return [_measurement(error, interval, f"this batch, by {counted(entry['labelled'], 'label')}")]


def _regression_settles(total: int) -> str:
    if total <= AUDIT_SIZE:
        return f"Labelling all {total} items would settle it."
    return f"{AUDIT_SIZE} labels would measure the error, and calibrate the intervals."


def regression_headline(run: Run, summary: Summary) -> Headline:
    error, interval, figures = summary.estimated_error, summary.estimated_interval, _evaluated(run)
    if not summary.counts.target:
        return Headline("", [*figures, _measurement(error, interval, "held-out items")], [], "")
    if audit := summary.measured:
        figure, notes = _audited(summary, audit)
        return Headline(summary.choice, [figure, *figures], notes, "")
    notes = _regression_other_model(
        summary, summary.estimates, measured=bool(summary.cross_validated)
    )
    pending = summary.audit.reasons if summary.audit else []
    if count := summary.cross_validated:
        figure = _measurement(error, interval, f"the target, cross-validated on {count:,} labels")
        notes += [_by_labels(summary, count), *pending]
        return Headline(summary.choice, [figure, *figures], notes, "")
    if figures:  # The labelled file may come from elsewhere than the target.
        notes.insert(
            0, f"Without labels, the target's error was put at {_regression_range(interval)}."
        )
    notes += [
        f"On held-out source items, {summary.held_out_title} model's is "
        f"{amount(summary.source_error)}.",
        f"The intervals are meant to hold {summary.level:.0%} of the true values.",
        *pending,
    ]
    settles = _regression_settles(summary.counts.target) if summary.verdict == "unsure" else ""
    if not (figures or all(fault.left_out for fault in summary.data_faults)):
        return Headline(summary.choice, [Figure(BROKEN_FEED, "", "")], pending, settles)
    figures = figures or [_estimate(error, interval, "the target")]
    return Headline(summary.choice, figures, notes, settles)


# Each task's words for its results.


@dataclass(frozen=True)
class Wording:
    SCORE: str
    headline: Callable[[Run, Summary], Headline]
    audit_lines: Callable[[Summary, Audit], list[str]]
    batch_figures: Callable[[dict[str, Any]], list[Figure]]


_WORDINGS = {
    "classification": Wording(SCORE, headline, audit_lines, batch_figures),
    "regression": Wording(
        REGRESSION_SCORE, regression_headline, regression_audit_lines, regression_batch_figures
    ),
}


def wording_of(summary: Summary) -> Wording:
    return _WORDINGS[summary.task]
