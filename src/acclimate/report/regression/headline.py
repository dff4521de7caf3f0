"""The figures and notes at the top, with the error in the place of the accuracy."""

from collections.abc import Mapping, Sequence
from typing import Any

from acclimate.report.headline import AUDIT_SIZE, BROKEN_FEED, Figure, Headline
from acclimate.runs.files import read_json
from acclimate.runs.run import Run
from acclimate.runs.summary import Audit, Estimate, Role, Summary
from acclimate.runtime.wording import amount, counted
from acclimate.tasks.regression.metrics import TITLES

SCORE = "error"


def _range(interval: Sequence[float]) -> str:
    return f"{amount(interval[0])} to {amount(interval[1])}"


def _estimate(error: float, interval: Sequence[float], where: str) -> Figure:
    title = f"Estimated mean absolute error on {where}:"
    return Figure(title, amount(error), f"(likely {_range(interval)}).")


def _measurement(error: float, interval: Sequence[float], where: str) -> Figure:
    return Figure(
        f"Mean absolute error on {where}:", amount(error), f"(95% interval {_range(interval)})."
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
    title = f"Measured {TITLES[scores['metric']]} on {scores['data']}:"
    return [Figure(title, written(scores, scores["metric"]), detail)]


def _other_model(summary: Summary, errors: Mapping[Role, Estimate], measured: bool) -> list[str]:
    other: Role = "baseline" if summary.runnable == "adapted" else "adapted"
    is_known = measured if summary.own_model else len(set(summary.models.values())) > 1
    if not is_known or other not in errors:
        return []
    whose = summary.baseline_title.capitalize() if other == "baseline" else "The adapted"
    found = f"{amount(errors[other].error)} ({_range(errors[other].interval)})"
    return [f"{whose} model's error {'measures' if measured else 'is estimated at'} {found}."]


def _by_labels(summary: Summary, count: int) -> str:
    return f"The {summary.level:.0%} intervals are calibrated on your {counted(count, 'label')}."


def _audited(summary: Summary, audit: Audit) -> tuple[Figure, list[str]]:
    where = f"the target, by your {audit.labelled:,} labels"
    notes = _other_model(summary, audit.errors or {}, measured=True)
    notes += [_by_labels(summary, audit.labelled)] * bool(audit.recalibrated)
    return _measurement(audit.error, audit.estimate.interval, where), notes


def audit_lines(summary: Summary, audit: Audit) -> list[str]:
    figure, notes = _audited(summary, audit)
    return [str(figure), *notes]


def batch_figures(entry: dict[str, Any]) -> list[Figure]:
    """For an entry of the monitoring history. A handful of labels leaves the estimate standing."""
    error, interval = entry["estimated_error"], entry["estimated_interval"]
    if error is None:
        return [Figure(BROKEN_FEED, "", "")]
    if entry["measured_error"] != error:
        return [_estimate(error, interval, "this batch")]
    return [_measurement(error, interval, f"this batch, by {counted(entry['labelled'], 'label')}")]


def _settles(total: int) -> str:
    if total <= AUDIT_SIZE:
        return f"Labelling all {total} items would settle it."
    return f"{AUDIT_SIZE} labels would measure the error, and calibrate the intervals."


def headline(run: Run, summary: Summary) -> Headline:
    error, interval, figures = summary.estimated_error, summary.estimated_interval, _evaluated(run)
    if not summary.counts.target:
        return Headline("", [*figures, _measurement(error, interval, "held-out items")], [], "")
    if audit := summary.measured:
        figure, notes = _audited(summary, audit)
        return Headline(summary.choice, [figure, *figures], notes, "")
    notes = _other_model(summary, summary.estimates, measured=bool(summary.cross_validated))
    pending = summary.audit.reasons if summary.audit else []
    if count := summary.cross_validated:
        figure = _measurement(error, interval, f"the target, cross-validated on {count:,} labels")
        notes += [_by_labels(summary, count), *pending]
        return Headline(summary.choice, [figure, *figures], notes, "")
    if figures:  # The labelled file may come from elsewhere than the target.
        notes.insert(0, f"Without labels, the target's error was put at {_range(interval)}.")
    notes += [
        f"On held-out source items, {summary.held_out_title} model's is "
        f"{amount(summary.source_error)}.",
        f"The intervals are meant to hold {summary.level:.0%} of the true values.",
        *pending,
    ]
    settles = _settles(summary.counts.target) if summary.verdict == "unsure" else ""
    if not (figures or all(fault.left_out for fault in summary.data_faults)):
        return Headline(summary.choice, [Figure(BROKEN_FEED, "", "")], pending, settles)
    figures = figures or [_estimate(error, interval, "the target")]
    return Headline(summary.choice, figures, notes, settles)
