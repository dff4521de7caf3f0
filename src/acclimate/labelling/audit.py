"""The audit of a finished run: drawing items to label, and scoring the labels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from acclimate.adapting.own_predictions import audited_against_own
from acclimate.data import tables
from acclimate.data.sheets import OTHER
from acclimate.errors import AcclimateError
from acclimate.geometry.scaling import Axes, Scaler, sample
from acclimate.labelling.by_metric import aim_of, audit_parts, audited_metric
from acclimate.labelling.intervals import Interval, draw, gain_word, intervals, share_interval
from acclimate.labelling.labels import Labels, checked_sheet, drawn, save_drawn
from acclimate.labelling.teaching import teaching_items
from acclimate.report.audit_page import write_audit_page
from acclimate.report.deciding import metric_title
from acclimate.report.page import render_report
from acclimate.runs.run import Run
from acclimate.runs.summary import Audit, AuditedMetric, Judgement, Role, Summary, Word
from acclimate.runtime.progress import warn
from acclimate.runtime.seeding import numpy_generator
from acclimate.runtime.shell import command
from acclimate.saved.features import Stored
from acclimate.saved.inputs import read_target, with_ids

FEWEST_LABELS = 10
KEPT_FOR_MEASURING = 400
"""Teaching passes over the items that a random sample of this size would take."""
ASSUMPTIONS = (
    "These are 95% intervals for the run's target items. They assume that your labels are right."
)


@dataclass(frozen=True)
class _Predictions:
    ids: np.ndarray
    baseline: np.ndarray
    adapted: np.ndarray
    confidence: np.ndarray
    """The lower of the two models'."""
    untaught: np.ndarray
    """The positions of the items that the models did not train on."""
    parts: np.ndarray
    """The stratum of each of those."""
    tables: dict[str, pd.DataFrame]
    """Each model's predictions for those."""


def _predictions(run: Run, summary: Summary, labels: Labels) -> _Predictions:
    if not summary.counts.target:
        raise AcclimateError(
            f"The run in {run.folder} had no TARGET, so there is nothing to audit."
        )
    baseline = tables.read_predictions(run / "baseline_predictions.csv")
    adapted = baseline
    if "adapted" in summary.models:
        adapted = tables.read_predictions(run / "adapted_predictions.csv")
    untaught = np.flatnonzero(~baseline["id"].isin(labels.taught))
    if not len(untaught):
        raise AcclimateError(f"The run in {run.folder} trained on every item of its target.")
    return _Predictions(
        baseline["id"].to_numpy(object),
        baseline["label"].to_numpy(object),
        adapted["label"].to_numpy(object),
        np.minimum(baseline["confidence"], adapted["confidence"]).to_numpy(),
        untaught,
        audit_parts(summary, baseline, adapted)[untaught],
        {"baseline": baseline.iloc[untaught], "adapted": adapted.iloc[untaught]},
    )


def _random_sample(run: Run, known: _Predictions, size: int) -> np.ndarray:
    # One seed for every size: a larger sample extends a smaller one, so no label is wasted.
    generator = numpy_generator("audit", run.record()["data"])
    return known.untaught[draw(known.parts, size, generator)]


def _teaching_sample(run: Run, known: _Predictions, labels: Labels, size: int) -> np.ndarray:
    earlier = drawn(run)
    has_label = pd.Index(known.ids).isin(labels.given)
    kept = earlier["teach"][has_label[earlier["teach"]]]
    free = np.setdiff1d(np.flatnonzero(~has_label), earlier["audit"])
    wanted = size - len(kept)
    reserved = min(KEPT_FOR_MEASURING, len(known.untaught) // 2, len(free) - wanted)
    if reserved >= 2:
        free = np.setdiff1d(free, _random_sample(run, known, reserved))
    if not len(free) and not len(kept):
        raise AcclimateError(f"Every item of {run.folder} is labelled or in the audit's sample.")
    if not wanted or not len(free):
        return kept
    places, free = _places(run, known, free)
    doubt = np.where(known.baseline == known.adapted, 1 - known.confidence, 1)
    generator = numpy_generator("teach", run.record()["data"])
    return np.concatenate([kept, free[teaching_items(places, doubt[free], wanted, generator)]])


def _places(run: Run, known: _Predictions, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates for those of the `free` items that have any, and their positions."""
    stored, summary = Stored.of(run), run.summary()
    if stored and (is_free := np.isin(stored.positions, free)).any():
        features = stored.target.features[summary.delivered_name][is_free]
        points = Scaler.of(features).place(features)
        return points @ Axes.of(sample(points)).whitened(0.5), stored.positions[is_free]
    # Without features, items lie together if the models label them alike, and as surely.
    votes = [pd.factorize(labels)[0] for labels in (known.baseline, known.adapted)]
    return np.column_stack([*votes, known.confidence])[free], free


def _write_sheet(run: Run, name: str, ids: np.ndarray, labels: Labels) -> None:
    filled = [labels.given.get(item, "") for item in ids]
    tables.write_csv(run / f"{name}.csv", pd.DataFrame({"id": ids, "label": filled}))


def _write_page(run: Run, name: str, ids: np.ndarray, labels: Labels, classes: list[str]) -> bool:
    choices = [*(label for label in labels.classes(classes) if label != OTHER), OTHER]
    try:
        items = with_ids(read_target(run), ids)
        write_audit_page(run, name, items, [labels.given.get(item) for item in ids], choices)
    except AcclimateError as error:
        (run / f"{name}.html").unlink(missing_ok=True)
        warn(f"No labelling page was written; fill in {name}.csv directly. {error}")
        return False
    return True


def draw_sample(run: Run, size: int, teach: bool = False) -> dict[str, Any]:
    summary, name = run.summary(), "teach" if teach else "audit"
    if size < 2:
        raise AcclimateError(f"--size must be at least 2, not {size}.")
    with run.locked():
        labels = Labels.of(run)
        known, positions = _predictions(run, summary, labels), drawn(run)
        labels.add_own_sheets(run, known.ids, summary.classes)
        done = sum(item in labels.given for item in known.ids[positions[name]])
        if done and size < len(positions[name]):
            raise AcclimateError(
                f"{run / name}.csv already holds labels, so its {len(positions[name])} items can "
                "be added to but not cut. Give a larger --size."
            )
        if teach:
            positions[name] = _teaching_sample(run, known, labels, size)
        else:
            chosen = _random_sample(run, known, size)
            is_new = ~np.isin(chosen, positions[name])
            kept = positions[name][np.isin(positions[name], chosen)]
            positions[name] = np.concatenate([kept, chosen[is_new]])
        labels.save(run)
        save_drawn(run, positions)
        ids = known.ids[positions[name]]
        _write_sheet(run, name, ids, labels)
        has_page = _write_page(run, name, ids, labels, summary.classes)
    return {
        "size": len(ids),
        "remaining": sum(item not in labels.given for item in ids),
        "sheet": str(run / f"{name}.csv"),
        "page": str(run / f"{name}.html") if has_page else None,
    }


def _measured(
    known: _Predictions, summary: Summary, positions: np.ndarray, truth: np.ndarray
) -> Audit:
    places, delivered = np.searchsorted(known.untaught, positions), summary.delivered
    models = {name: getattr(known, name)[known.untaught] for name in get_args(Role)}
    gain, _ = intervals(models["baseline"], models["adapted"], models[delivered], places, truth)
    each = {
        name: share_interval(known.parts, places, labels[places] == truth)
        for name, labels in models.items()
    }
    accuracy, other = each[delivered], share_interval(known.parts, places, truth == OTHER)
    too_few = len(truth) < min(FEWEST_LABELS, len(known.untaught))
    word: Word = "unsure" if too_few else gain_word(gain)
    result = Audit(
        verdict=word,
        gain=gain.estimate,
        gain_interval=gain.range,
        accuracy=accuracy.estimate,
        accuracy_interval=accuracy.range,
        accuracies={name: found.as_accuracy() for name, found in each.items()},
        other_share=other.estimate if (truth == OTHER).any() else 0.0,
        other_interval=other.range,
        labelled=len(truth),
        too_few=too_few,
        reasons=_too_few(len(truth)) if too_few else _reasons(word, gain, len(truth), delivered),
    )
    if too_few or aim_of(summary).metric == "accuracy":
        return result
    metric = audited_metric(summary, known.tables, known.parts, places, truth)
    word, reasons = _by_metric(metric, len(truth), delivered)
    return result.changed(metric=metric, verdict=word, reasons=reasons)


def _by_metric(metric: AuditedMetric, labelled: int, delivered: str) -> tuple[Word, list[str]]:
    title = metric_title(metric.name, metric.positive)
    if metric.gain is None or metric.gain_interval is None:
        reason = f"Your {labelled} labels lack a class that {title} needs. Label more items."
        return "unsure", [reason]
    gain = Interval(metric.gain, *metric.gain_interval)
    word = gain_word(gain)
    return word, _reasons(word, gain, labelled, delivered, title)


def _too_few(labelled: int) -> list[str]:
    return [
        f"By your {labelled} label{'s' * (labelled != 1)}, nothing can be measured yet: that is "
        f"too few. Label at least {FEWEST_LABELS}, and 50 for a useful figure."
    ]


def _reasons(
    word: str, gain: Interval, labelled: int, delivered: str, title: str = "accuracy"
) -> list[str]:
    reasons = [
        f"By your {labelled} labels, adapting changed {title} by {100 * gain.estimate:+.1f} "
        f"points (95% interval {100 * gain.low:+.1f} to {100 * gain.high:+.1f})."
        + " That range includes zero."
        * (word == "unsure")
    ]
    if word == ("hurt" if delivered == "adapted" else "helped"):
        better = "baseline" if word == "hurt" else "adapted"
        reasons.append(
            f"The run's other model is the better one. Update the run with these labels, or use "
            f"--model {better} with predict and export, and {better}_predictions.csv."
        )
    return reasons


def _record(run: Run, summary: Summary, result: Audit) -> None:
    """A measurement replaces the label-free verdict, unless it rests on too few labels."""
    summary = summary.changed(audit=result)
    if not result.too_few:
        summary = summary.changed(
            before_audit=summary.before_audit or Judgement(**dict(summary)),
            verdict=result.verdict,
            reasons=result.reasons,
            estimated_accuracy=result.accuracy,
            estimated_interval=result.accuracy_interval,
            assumptions=ASSUMPTIONS,
        )
    run.write_summary(summary)
    render_report(run, summary)


def _store(
    run: Run, given: Path | pd.DataFrame, known: _Predictions, labels: Labels, classes: list[str]
) -> None:
    sheet, positions = checked_sheet(run, given, known.ids), drawn(run)
    sampled = set(known.ids[np.concatenate(list(positions.values()))])
    if not sampled:
        raise AcclimateError(
            f"No sample has been drawn. First run: {command('audit', run.folder, '--size', 50)}"
        )
    labels.add_own_sheets(run, known.ids, classes)
    filled = sheet.rows["id"][sheet.rows["label"] != ""]
    if not filled.isin(sampled).any():
        raise AcclimateError(
            f"{sheet.name} has no labels for the drawn items. Fill in its label column."
        )
    labels.add(sheet, classes)
    if len(strays := filled[~filled.isin(sampled)]):
        # Items that a person chose are no random sample, and would void the intervals.
        warn(
            f"Labels in {sheet.name} for items outside the drawn sample are kept, but measure "
            f"nothing: {tables.listing(strays, 3)}."
        )
    # The sheets come first: left behind by a kill, they would undo a correction when next read.
    for name, part in positions.items():
        if not filled.isin(ids := known.ids[part]).any():
            continue
        if not (isinstance(given, Path) and given.resolve() == (run / f"{name}.csv").resolve()):
            _write_sheet(run, name, ids, labels)
        if (run / f"{name}.html").exists():
            _write_page(run, name, ids, labels, classes)
    labels.save(run)


def score_labels(run: Run, given: Path | pd.DataFrame) -> dict[str, Any]:
    """Store the labels, then measure with all that the random sample has been given so far."""
    summary = run.summary()
    with run.locked():
        labels = Labels.of(run)
        known = _predictions(run, summary, labels)
        _store(run, given, known, labels, summary.classes)
        chosen = drawn(run)["audit"]
        truth = np.array([labels.given.get(item, "") for item in known.ids[chosen]], object)
        done = truth != ""
        counts = {"stored": len(labels.given), "remaining": int((~done).sum())}
        if not done.any():
            return {"labelled": 0} | counts
        if not done.all():
            warn(
                f"{counts['remaining']} of the {len(chosen)} drawn items have no label. The "
                "intervals hold only if those were not skipped for being hard."
            )
        result = _measured(known, summary, chosen[done], truth[done]).changed(**counts)
        if summary.own_model:
            result = audited_against_own(summary.own_model, result)
        _record(run, summary, result)
    return result.as_dict()
