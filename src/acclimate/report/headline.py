"""A run's figures in words. The terminal, the report and the model card share them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf, isnan
from typing import Any

from acclimate.console import amount, counted
from acclimate.data.label_files import OTHER
from acclimate.data.options import Reading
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
NOT_WORTH_THE_RISK = (
    "The adapted model may still be better, but the evidence is too weak to use it."
)
_percent = "{:.0%}".format


@dataclass(frozen=True)
class Figure:
    """A sentence whose `value` the report sets in large type. The value may be empty."""

    title: str
    value: str = ""
    detail: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.title, self.value, self.detail)))


BROKEN_FEED = Figure("There is no estimate of the score, because the data looks faulty.")


@dataclass(frozen=True)
class Headline:
    choice: str
    """Which model is delivered, and why."""
    figures: list[Figure]
    """That model's accuracy or error, from the best evidence that there is."""
    notes: list[str]
    """What to compare those figures with, and what else bears on them."""


@dataclass(frozen=True)
class Wording:
    """How a task's score is written: an accuracy for classes, an error for numbers."""

    score: str
    """Its key in a summary."""
    noun: str
    number: Callable[[float], str]
    widest_useful: float
    """An estimate with a wider interval than this says nothing, and is not given."""

    def span(self, interval: Sequence[float]) -> str:
        return " to ".join(map(self.number, interval))

    def is_vague(self, interval: Sequence[float]) -> bool:
        return interval[1] - interval[0] > self.widest_useful

    def estimated(self, value: float, interval: Sequence[float], where: str) -> Figure:
        if self.is_vague(interval):
            title = f"The {self.noun} on {where} is not known without labels."
            return Figure(title, "", f"It could be anywhere from {self.span(interval)}.")
        title = f"Estimated {self.noun} on {where}:"
        return Figure(title, self.number(value), f"(likely range {self.span(interval)}).")

    def measured(self, value: float, interval: Sequence[float], where: str) -> Figure:
        title = f"Measured {self.noun} on {where}:"
        return Figure(title, self.number(value), f"(95% interval {self.span(interval)}).")


ACCURACY = Wording("accuracy", "accuracy", _percent, 0.3)
ERROR = Wording("error", "mean absolute error", amount, inf)


def wording_of(summary: Summary, run: Run | None = None) -> Wording:
    """Return how the run's score is written. With the `run`, an error names the label's column."""
    if summary.classes or not run or not (label := Reading.of_run(run.record()).label_column):
        return ACCURACY if summary.classes else ERROR
    return replace(ERROR, noun=f"{ERROR.noun} of {label!r}")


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
    scores, words = evaluation_of(run), wording_of(summary, run)
    top = _by_best_evidence(summary, words, [_evaluated(scores, words)] if scores else [])
    if summary.classes:
        top.figures[:0] = _metric_figures(summary, scores)
    if not (summary.measured or summary.cross_validated or scores):
        top.notes[:0] = _source_yardsticks(run, summary)
    if summary.delivered == "baseline" and summary.verdict == "unsure" and not summary.own_model:
        top.notes.extend([NOT_WORTH_THE_RISK] if (summary.chance_helped or 0) > 0.55 else [])
    top.notes.extend(_decision_notes(summary) if summary.classes else ())
    return top


def _source_yardsticks(run: Run, summary: Summary) -> list[str]:
    """Return how the baseline, and a constant prediction, do on the source."""
    words, notes = wording_of(summary), []
    score = getattr(summary, f"source_{words.score}")
    # The user's network may have been trained on the source, so no item is surely held out.
    if summary.counts.target and not (isnan(score) or summary.own_network):
        notes.append(
            f"For comparison, {summary.held_out_title} model's {words.noun} on held-out source "
            f"items is {words.number(score)}."
        )
    if summary.classes and summary.counts.source:
        share, name = max(zip(summary.source_shares, summary.classes, strict=False))
        return [*notes, _always_one_class(name, share, "the source")]
    content = read_json(run / "report.json") if (run / "report.json").exists() else {}
    return notes + _always_the_median(content.get("source_errors", {}).get("scores"), "the source")


def _by_best_evidence(summary: Summary, words: Wording, evaluated: list[Figure]) -> Headline:
    """Build the headline from the best evidence that the run has.

    An audit comes first, then an update's labels, then a labelled file, then the estimate.
    """
    value, interval = getattr(summary, f"estimated_{words.score}"), summary.estimated_interval
    if not summary.counts.target:
        held_out = words.measured(value, interval, "held-out labelled items")
        return Headline("", [*evaluated, held_out], [])
    choice = summary.choice or f"You get {_title(summary, summary.delivered)} model."
    if audit := summary.measured:
        figure, notes = _audited(summary, words, audit)
        return Headline(outdated_choice(summary) or choice, [figure, *evaluated], notes)
    pending = list(summary.audit.reasons) if summary.audit else []
    notes = _other_model(summary, summary.estimates, measured=bool(summary.cross_validated))
    if count := summary.cross_validated:
        is_part = summary.update and summary.update.labels > count
        labels = f"{count:,} of your labels" if is_part else f"your {count:,} labels"
        figure = words.measured(value, interval, f"the target, by cross-validation on {labels}")
        notes += _always_the_median(summary.on_labels, "your labelled items")
        notes += [] if summary.classes else [_calibrated(summary, count)]
        return Headline(choice, [figure, *evaluated], notes + pending)
    if evaluated:  # The labelled file may come from elsewhere than the target.
        span = words.span(interval)
        notes.insert(0, f"Without labels, the target's {words.score} was estimated at {span}.")
    if not summary.classes:
        if not (evaluated or all(fault.left_out for fault in summary.data_faults)):
            return Headline(choice, [BROKEN_FEED], pending)
        notes.append(
            f"Each prediction comes with an interval, and {summary.level:.0%} of these intervals "
            "should contain the true value."
        )
    figures = evaluated or [words.estimated(value, interval, "the target")]
    return Headline(choice, figures, notes + pending)


def _evaluated(scores: dict[str, Any], words: Wording) -> Figure:
    """Return the figure for `evaluate`'s scores."""
    details = [f"({counted(scores['count'], 'item')})."]
    if "accuracy" in scores:
        noun, value = words.noun, _percent(scores["accuracy"])
        if "commonest_class" in scores:
            commonest = scores["commonest_class"], scores["commonest_accuracy"]
            details.append(_always_one_class(*commonest, "these items"))
    else:
        noun = words.noun.replace(ERROR.noun, metric_title(scores["metric"], None))
        value = written(scores, scores["metric"])
        details += _always_the_median(scores, "these items")
        details.append(
            f"The {scores['level']:.0%} intervals contain {scores['coverage']:.0%} of the true "
            "values."
        )
    return Figure(f"Measured {noun} on {scores['data']}:", value, " ".join(details))


def _audited(summary: Summary, words: Wording, audit: Audit) -> tuple[Figure, list[str]]:
    """Return the figure that an audit measured, and the notes on it."""
    notes = _other_model(summary, audit.errors or audit.accuracies, measured=True)
    for name, share in (audit.commonest or {}).items():
        notes.append(_always_one_class(name, share, "the target, as estimated from your labels"))
    notes += _always_the_median(summary.on_labels, "your labelled items")
    if audit.other_share:
        notes.append(
            f"About {audit.other_share:.0%} of the target belongs to none of the classes, and is "
            f"labelled {OTHER} (95% interval {ACCURACY.span(audit.other_interval)})."
        )
    if audit.recalibrated:
        notes.append(_calibrated(summary, audit.labelled))
    where = f"the target, from your {audit.labelled:,} labels"
    return words.measured(getattr(audit, words.score), audit.estimate.interval, where), notes


def audit_lines(run: Run, summary: Summary, audit: Audit) -> list[str]:
    """Return what an audit measured, a sentence a line."""
    figure, notes = _audited(summary, wording_of(summary, run), audit)
    lines = [outdated_choice(summary), *_audited_metric(audit), figure, *notes]
    return [str(line) for line in lines if line]


def batch_figures(summary: Summary, entry: dict[str, Any]) -> list[Figure]:
    """Return the figures of a monitored batch. A handful of labels leaves the estimate standing."""
    words = wording_of(summary)
    value, interval = entry[f"estimated_{words.score}"], entry["estimated_interval"]
    if value is None:
        return [BROKEN_FEED]
    if not entry["labelled"] or entry[f"measured_{words.score}"] != value:
        return [words.estimated(value, interval, "this batch")]
    where = f"this batch, from {counted(entry['labelled'], 'label')}"
    metric = entry.get("measured_metric")
    by_metric = (
        _metric_figure(metric["name"], metric, where, "(it has no interval).") if metric else []
    )
    return [*by_metric, words.measured(value, interval, where)]


def _title(summary: Summary, role: Role) -> str:
    """Return what a model is called, before the word "model"."""
    if role == "baseline":
        return summary.baseline_title
    if summary.own_model:
        return "acclimate's"
    return "the updated" if summary.update and summary.update.labels else "the adapted"


def _always_one_class(name: str, share: float, where: str) -> str:
    return f"Always predicting {name!r}, the commonest class, is right for {share:.0%} of {where}."


def _always_the_median(scores: Mapping[str, Any] | None, where: str) -> list[str]:
    if not scores or "median_mae" not in scores:
        return []
    error = amount(scores["median_mae"])
    return [f"Always predicting the median has a mean absolute error of {error} on {where}."]


def _calibrated(summary: Summary, count: int) -> str:
    labels = counted(count, "label")
    return f"The predictions' {summary.level:.0%} intervals were resized to fit your {labels}."


def _other_model(summary: Summary, estimates: Mapping[Role, Estimate], measured: bool) -> list[str]:
    """Say how good the other model is. For the user's model, only labels can show that."""
    other: Role = "baseline" if summary.runnable == "adapted" else "adapted"
    is_known = measured if summary.own_model else len(set(summary.models.values())) > 1
    if not is_known or other not in estimates:
        return []
    words, interval = wording_of(summary), estimates[other].interval
    value, span = words.number(getattr(estimates[other], words.score)), words.span(interval)
    if measured:
        found = f"is {value} (95% interval {span})"
    elif words.is_vague(interval):
        found = f"could be anywhere from {span}"
    else:
        found = f"is estimated at {value} (likely range {span})"
    return [f"{_title(summary, other).capitalize()} model's {words.noun} on the target {found}."]


# Which model the user has, and whether it is the better one.


def better_model(summary: Summary) -> Role | None:
    """Return the model that is not delivered, if an audit has since shown it to be better."""
    roles: dict[str, Role] = {"helped": "adapted", "hurt": "baseline"}
    better = roles.get(summary.verdict) if summary.measured else None
    return None if better == summary.delivered else better


def outdated_choice(summary: Summary) -> str:
    """Say that an audit has overturned the run's choice of model, if it has."""
    if not (better := better_model(summary)):
        return ""
    return (
        f"This run still uses {_title(summary, summary.delivered)} model, which was chosen before "
        f"your labels. They show that {_title(summary, better)} model is better, so update the run "
        "to switch."
    )


def delivery_title(summary: Summary) -> tuple[str, str]:
    """Return the report's first line, and its tone. Only a delivered gain is "helped"."""
    if not summary.counts.target:
        return "You get a model trained on the source alone", "trained"
    delivered = _title(summary, summary.delivered)
    if better := better_model(summary):
        return f"You have {delivered} model, but {_title(summary, better)} model is better", "hurt"
    if summary.delivered == "baseline":
        verb = "get" if delivered == "the source-only" else "keep"
        return f"You {verb} {delivered} model", "kept"
    endings = {"helped": ", and it is better", "hurt": ", but it is worse", "unsure": ""}
    return f"You get {delivered} model{endings[summary.verdict]}", summary.verdict


def verdict_title(summary: Summary) -> str:
    """Return the verdict as a heading."""
    if not summary.counts.target:
        return "Trained without a target"
    titles = "Adapting helped", "Adapting hurt", "Unsure whether adapting helped"
    if summary.baseline_title == "your":
        titles = (
            "Better than your model",
            "Worse than your model",
            "Unsure whether acclimate can beat your model",
        )
    elif summary.update and summary.update.labels and summary.delivered == "adapted":
        titles = *titles[:2], "Unsure whether the updated model is better"
    return titles[("helped", "hurt", "unsure").index(summary.verdict)]


# A classifier's other metrics, and its rule for turning probabilities into labels.


def _metric_figure(metric: str, scores: Mapping[str, Any], where: str, detail: str) -> list[Figure]:
    if metric == "accuracy" or scores["score"] is None:
        return []
    title = metric_title(metric, scores["positive"])
    return [Figure(f"{title[0].upper()}{title[1:]} on {where}:", f"{scores['score']:.3f}", detail)]


def _audited_metric(audit: Audit | None) -> list[Figure]:
    if not (audit and audit.metric and audit.metric.interval):
        return []
    where = f"the target, from your {audit.labelled:,} labels"
    detail = "(95% interval {:.2f} to {:.2f}).".format(*audit.metric.interval)
    return _metric_figure(audit.metric.name, dict(audit.metric), where, detail)


def _metric_figures(summary: Summary, scores: dict[str, Any]) -> list[Figure]:
    """Return a classifier's figures in the user's metric, if that is not accuracy."""
    figures = _audited_metric(summary.audit)
    if "metric" in scores:
        detail = f"({counted(scores['count'], 'item')})."
        figures += _metric_figure(scores["metric"], scores, scores["data"], detail)
    if figures or not (held_out := summary.decision.held_out):
        return figures
    detail = f"(for {summary.held_out_title} model). Only labels can measure it on the target."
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
        notes.append(
            f"An item is labelled {rule.positive!r} if the probability of that class is at least "
            f"{threshold:g}."
        )
    if not held_out or held_out["positive"] is None or held_out["recall"] is None:
        return notes
    name, recall, precision = held_out["positive"], held_out["recall"], held_out["precision"]
    found = f"never predicts {name!r} (its recall is 0%)"
    if precision is not None:
        found = f"has a recall of {recall:.0%} and a precision of {precision:.0%} for {name!r}"
    notes.append(f"On held-out source items, {summary.held_out_title} model {found}.")
    if rule.metric == "accuracy":
        share = summary.source_shares[summary.classes.index(name)]
        notes.append(
            f"That class is {100 * share:.2g}% of the source. If finding it matters more than "
            "accuracy, run again with --metric f1, auc or average-precision, and name the class "
            "with --positive."
        )
    return notes


_SUBGROUP_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "accuracy": ("Accuracy", _percent),
    "mae": ("Error", amount),
    "commonest_accuracy": ("Commonest class", _percent),
    "median_mae": ("Error of the median", amount),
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
