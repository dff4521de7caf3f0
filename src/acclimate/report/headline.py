"""A run's figures in words. The terminal, the report and the model card share them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from acclimate.console import amount, counted
from acclimate.data.label_files import OTHER
from acclimate.files import read_json
from acclimate.models.tasks import metrics, regression
from acclimate.store.run import Run
from acclimate.store.summary import Audit, Estimate, Role, Summary

AUDIT_SIZE = 50
NOTABLY_UNKNOWN = 0.1
"""From this share of the target on, items that resemble no class are worth a note."""
SCORE_TITLES = {
    "recall": "recall",
    "precision": "precision",
    "f1": "F1",
    "auc": "AUC",
    "average_precision": "average precision",
}
_percent = "{:.0%}".format


@dataclass(frozen=True)
class Figure:
    """A sentence whose `value` the report sets in large type. The value may be empty."""

    title: str
    value: str = ""
    detail: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.title, self.value, self.detail)))


BROKEN_FEED = Figure("There is no estimate for a broken feed.")


@dataclass(frozen=True)
class Headline:
    choice: str
    """Which model is delivered, and why."""
    figures: list[Figure]
    """That model's accuracy or error, from the best evidence that there is."""
    notes: list[str]


@dataclass(frozen=True)
class Wording:
    """How a task's score is written: an accuracy for classes, an error for numbers."""

    score: str
    """Its key in a summary."""
    noun: str
    measured_noun: str
    subject: str
    """What is said to measure so much."""
    number: Callable[[float], str]
    widest_useful: float
    """An estimate with a wider interval than this says nothing, and is not given."""

    def span(self, interval: Sequence[float]) -> str:
        return " to ".join(map(self.number, interval))

    def is_vague(self, interval: Sequence[float]) -> bool:
        return interval[1] - interval[0] > self.widest_useful

    def estimated(self, value: float, interval: Sequence[float], where: str) -> Figure:
        if self.is_vague(interval):
            title = f"{self.noun.capitalize()} on {where} cannot be told without labels:"
            return Figure(title, "", f"it could be anywhere from {self.span(interval)}.")
        title = f"Estimated {self.noun} on {where}:"
        return Figure(title, self.number(value), f"(likely {self.span(interval)}).")

    def measured(self, value: float, interval: Sequence[float], where: str) -> Figure:
        title = f"{self.measured_noun} on {where}:"
        return Figure(title, self.number(value), f"(95% interval {self.span(interval)}).")


ACCURACY = Wording("accuracy", "accuracy", "Measured accuracy", "model", _percent, 0.3)
ERROR = Wording("error", "mean absolute error", "Mean absolute error", "model's error", amount, inf)


def wording_of(summary: Summary) -> Wording:
    return ACCURACY if summary.classes else ERROR


def metric_title(metric: Any, positive: str | None) -> str:
    """Return a metric's name for a sentence, with the class that it is about."""
    title = regression.TITLES.get(metric) or metrics.TITLES[metric]
    if metric not in ("f1", "auc", "average-precision"):
        return title
    return f"mean {title} over the classes" if positive is None else f"{title} for {positive!r}"


def written(scores: Mapping[str, Any], metric: str) -> str:
    """Return one of `evaluate`'s scores as text."""
    if scores[metric] is None:
        return "undefined"
    return f"{scores[metric]:.3f}" if metric in ("r2", *SCORE_TITLES) else amount(scores[metric])


def evaluation_of(run: Run) -> dict[str, Any]:
    """Return the scores of the last `evaluate`, or nothing."""
    return read_json(run / "evaluation.json") if (run / "evaluation.json").exists() else {}


def headline(run: Run, summary: Summary) -> Headline:
    """Return what the closing summary and the top of the report say."""
    scores = evaluation_of(run)
    top = _by_best_evidence(summary, [_evaluated(scores)] if scores else [])
    if summary.classes:
        top.figures[:0] = _metric_figures(summary, scores)
        if summary.counts.source and not (summary.measured or scores):
            share, name = max(zip(summary.source_shares, summary.classes, strict=False))
            top.notes.append(f"{_guessing(name, share)} on the source.")
        top.notes.extend(_decision_notes(summary))
    return top


def _by_best_evidence(summary: Summary, evaluated: list[Figure]) -> Headline:
    """Build the headline from the best evidence that the run has.

    An audit comes first, then an update's labels, then a labelled file, then the estimate.
    """
    words, interval = wording_of(summary), summary.estimated_interval
    value = getattr(summary, f"estimated_{words.score}")
    if not summary.counts.target:
        held_out = words.measured(value, interval, "held-out labelled data")
        return Headline("", [*evaluated, held_out], [])
    choice = summary.choice or f"You get {_title(summary, summary.delivered)} model."
    if audit := summary.measured:
        figure, notes = _audited(summary, audit)
        return Headline(choice, [figure, *evaluated], notes)
    pending = list(summary.audit.reasons) if summary.audit else []
    notes = _other_model(summary, summary.estimates, measured=bool(summary.cross_validated))
    if count := summary.cross_validated:
        is_part = summary.update and summary.update.labels > count
        labels = f"{count:,} of your labels" if is_part else f"your {count:,} labels"
        where = f"the target, cross-validated on {labels}"
        notes += [] if summary.classes else [_calibrated(summary, count)]
        words = replace(words, measured_noun=words.noun.capitalize())
        figures = [words.measured(value, interval, where), *evaluated]
        return Headline(choice, figures, notes + pending)
    if evaluated:  # The labelled file may come from elsewhere than the target.
        span = words.span(interval)
        notes.insert(0, f"Without labels, the target's {words.score} was put at {span}.")
    if not summary.classes:
        if not (evaluated or all(fault.left_out for fault in summary.data_faults)):
            return Headline(choice, [BROKEN_FEED], pending)
        error = amount(summary.source_error)
        notes.append(f"On held-out source items, {summary.held_out_title} model's is {error}.")
        notes.append(f"The intervals are meant to hold {summary.level:.0%} of the true values.")
    figures = evaluated or [words.estimated(value, interval, "the target")]
    return Headline(choice, figures, notes + pending)


def _evaluated(scores: dict[str, Any]) -> Figure:
    """Return the figure for `evaluate`'s scores."""
    count = counted(scores["count"], "item")
    if "accuracy" in scores:
        detail = f"of {count}."
        if "commonest_class" in scores:
            detail += f" {_guessing(scores['commonest_class'], scores['commonest_accuracy'])}."
        title = f"Measured accuracy on {scores['data']}:"
        return Figure(title, _percent(scores["accuracy"]), detail)
    title = f"Measured {metric_title(scores['metric'], None)} on {scores['data']}:"
    held = f"Its {scores['level']:.0%} intervals hold {scores['coverage']:.0%} of them."
    return Figure(title, written(scores, scores["metric"]), f"over {count}. {held}")


def _audited(summary: Summary, audit: Audit) -> tuple[Figure, list[str]]:
    """Return the figure that an audit measured, and the notes on it."""
    words, where = wording_of(summary), f"the target, by your {audit.labelled:,} labels"
    notes = _other_model(summary, audit.errors or audit.accuracies, measured=True)
    for name, share in (audit.commonest or {}).items():
        notes.append(f"{_guessing(name, share)}, by those labels.")
    if audit.other_share:
        share, span = audit.other_share, words.span(audit.other_interval)
        notes.append(f"About {share:.0%} of the target ({span}) is (other), of no class.")
    if audit.recalibrated:
        notes.append(_calibrated(summary, audit.labelled))
    return words.measured(getattr(audit, words.score), audit.estimate.interval, where), notes


def audit_lines(summary: Summary, audit: Audit) -> list[str]:
    """Return what an audit measured, a sentence a line."""
    figure, notes = _audited(summary, audit)
    return [*map(str, _audited_metric(audit)), str(figure), *notes]


def batch_figures(summary: Summary, entry: dict[str, Any]) -> list[Figure]:
    """Return the figures of a monitored batch. A handful of labels leaves the estimate standing."""
    words = wording_of(summary)
    value, interval = entry[f"estimated_{words.score}"], entry["estimated_interval"]
    if value is None:
        return [BROKEN_FEED]
    if not entry["labelled"] or entry[f"measured_{words.score}"] != value:
        return [words.estimated(value, interval, "this batch")]
    where = f"this batch, by {counted(entry['labelled'], 'label')}"
    metric = entry.get("measured_metric")
    by_metric = _metric_figure(metric["name"], metric, where, "(no interval).") if metric else []
    return [*by_metric, words.measured(value, interval, where)]


def _title(summary: Summary, role: Role) -> str:
    return summary.baseline_title if role == "baseline" else "the adapted"


def _guessing(name: str, share: float) -> str:
    return f"Always guessing {name!r} would get {share:.0%}"


def _calibrated(summary: Summary, count: int) -> str:
    return f"The {summary.level:.0%} intervals are calibrated on your {counted(count, 'label')}."


def _other_model(summary: Summary, estimates: Mapping[Role, Estimate], measured: bool) -> list[str]:
    """Say how good the other model is. Only labels can tell that of the user's model."""
    other: Role = "baseline" if summary.runnable == "adapted" else "adapted"
    is_known = measured if summary.own_model else len(set(summary.models.values())) > 1
    if not is_known or other not in estimates:
        return []
    words, interval = wording_of(summary), estimates[other].interval
    value = words.number(getattr(estimates[other], words.score))
    found = f"{'measures' if measured else 'is estimated at'} {value} ({words.span(interval)})"
    if words.is_vague(interval) and not measured:
        found = f"could be anywhere from {words.span(interval)}"
    return [f"{_title(summary, other).capitalize()} {words.subject} {found}."]


def verdict_title(summary: Summary) -> str:
    """Return the verdict as a heading."""
    if not summary.counts.target:
        return "Trained without a target"
    titles = "Adapting helped", "Adapting hurt", "Unsure whether adapting helped"
    if summary.baseline_title == "your":
        titles = (
            "Better than your model",
            "Worse than your model",
            "Unsure whether this beats your model",
        )
    elif summary.update and summary.update.labels and summary.delivered == "adapted":
        titles = *titles[:2], "Unsure whether the updated model is better"
    return titles[("helped", "hurt", "unsure").index(summary.verdict)]


def _metric_figure(metric: str, scores: Mapping[str, Any], where: str, detail: str) -> list[Figure]:
    if metric == "accuracy" or scores["score"] is None:
        return []
    title = metric_title(metric, scores["positive"])
    return [Figure(f"{title[0].upper()}{title[1:]} on {where}:", f"{scores['score']:.3f}", detail)]


def _audited_metric(audit: Audit | None) -> list[Figure]:
    if not (audit and audit.metric and audit.metric.interval):
        return []
    where = f"the target, by your {audit.labelled:,} labels"
    detail = "(95% interval {:.2f} to {:.2f}).".format(*audit.metric.interval)
    return _metric_figure(audit.metric.name, dict(audit.metric), where, detail)


def _metric_figures(summary: Summary, scores: dict[str, Any]) -> list[Figure]:
    """Return a classifier's figures in the user's metric, if that is not accuracy."""
    figures = _audited_metric(summary.audit)
    if "metric" in scores:
        detail = f"over {scores['count']:,} items."
        figures += _metric_figure(scores["metric"], scores, scores["data"], detail)
    if figures or not (held_out := summary.decision.held_out):
        return figures
    detail = f"({summary.held_out_title} model; only labels can tell the target's)."
    detail = detail if summary.counts.target else ""
    return _metric_figure(held_out["metric"], held_out, "held-out source items", detail)


def _decision_notes(summary: Summary) -> list[str]:
    """Return the notes on unknown classes, on the threshold, and on a rare class."""
    rule, held_out, notes = summary.decision, summary.decision.held_out, []
    if (share := summary.unknown_share) is not None:
        found = f"About {share:.0%} of the target resembles no class of the source."
        if OTHER in summary.classes:
            notes.append(f"{found} Such items are labelled {OTHER}.")
        elif share >= NOTABLY_UNKNOWN:
            advice = f"If it has classes that the source lacks, --unknown labels them {OTHER}."
            notes.append(f"{found} {advice}")
    if (threshold := rule.threshold) is not None:
        notes.append(f"An item is labelled {rule.positive!r} from a probability of {threshold:g}.")
    if not held_out or held_out["positive"] is None or held_out["recall"] is None:
        return notes
    name, recall, precision = held_out["positive"], held_out["recall"], held_out["precision"]
    found = f"never predicts {name!r} (recall 0%, and so no precision)"
    if precision is not None:
        found = f"has a recall of {recall:.0%} and a precision of {precision:.0%} for {name!r}"
    notes.append(f"On held-out source items, {summary.held_out_title} model {found}.")
    if rule.metric == "accuracy":
        share = summary.source_shares[summary.classes.index(name)]
        notes.append(
            f"That class is {100 * share:.2g}% of the source. If finding it matters more than "
            "accuracy, give --metric f1, auc or average-precision, and --positive."
        )
    return notes


_SUBGROUP_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "accuracy": ("Accuracy", _percent),
    "mae": ("Error", amount),
    "commonest_accuracy": ("Always guessing", _percent),
    "median_mae": ("Always guessing", amount),
    "recall": ("Recall", _percent),
    "precision": ("Precision", _percent),
    "auc": ("AUC", "{:.2f}".format),
    "bias": ("Bias", amount),
    "coverage": ("Coverage", _percent),
}


def subgroup_table(by: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Return the headers and the rows of the table that `evaluate --by` gives."""
    columns = {key: column for key, column in _SUBGROUP_COLUMNS.items() if key in by["groups"][0]}
    (title, write), *others = columns.values()
    rows = []
    for group in by["groups"]:
        main, *rest = (
            "–" if group[k] is None else form(group[k]) for k, (_, form) in columns.items()
        )
        interval = " to ".join(map(write, group["interval"]))
        rows.append([group["value"], f"{group['count']:,}", main, interval, *rest])
    return [by["column"], "Items", title, "95% interval", *(name for name, _ in others)], rows
