"""The audit of a finished run: drawing items to label, and scoring the labels."""

from pathlib import Path
from typing import Any

import numpy as np

from acclimate.console import command, warn
from acclimate.data.items import Items
from acclimate.data.tables import listing, read_predictions
from acclimate.errors import AcclimateError
from acclimate.files import write_bytes
from acclimate.labels import label_studio
from acclimate.labels.label_files import (
    Given,
    choices,
    take_in,
    take_in_own,
    target_sheet,
    write_audit_page,
    write_sheet,
)
from acclimate.labels.measuring import advice, outlook
from acclimate.labels.registry import labelling_of
from acclimate.labels.sampling import Plan, plan_of
from acclimate.pipeline.baselines import by_verdict
from acclimate.report.headline import AUDIT_SIZE
from acclimate.report.page import render_report
from acclimate.store.labels import LabelRecord, Labels
from acclimate.store.model_files import load_layout
from acclimate.store.run import Run
from acclimate.store.summary import Audit, Judgement, Summary
from acclimate.store.target import read_target, with_ids

FORMATS = ("csv", "label-studio")
ASSUMPTIONS = (
    "These are 95% intervals for the run's target items, however often you look. They assume that "
    "your labels are right."
)


def _target_ids(run: Run) -> np.ndarray:
    return read_predictions(run / "predictions.csv")["id"].to_numpy(object)


def _write_page(run: Run, name: str, labels: Labels) -> Items | None:
    """Gives the sheet's items, if they can be shown. An earlier page is left where they cannot."""
    summary, path = run.summary(), run / f"{name}.html"
    said = (
        advice(summary.measured)
        if summary.measured and summary.measured.more_labels is not None
        else ""
    )
    try:
        items = with_ids(read_target(run), np.array(labels.sheets[name], object))
        items = items.without_unread(load_layout(run / "models/baseline").columns_read)
        given = list(map(labels.given.get, labels.sheets[name]))
        write_audit_page(run, name, items, given, choices(labels, summary.classes), said)
    except AcclimateError as error:
        left = (
            f"{path.name} is left as it was" if path.exists() else "No labelling page was written"
        )
        warn(f"{left}; fill in {name}.csv directly. {error}")
        return None
    return items


def _sample(run: Run, plan: Plan, labels: Labels, name: str, size: int | None) -> np.ndarray:
    """The start of the plan's order, apart from what is on the other sheet."""
    own = labels.sheets.get(name, [])
    size = max(AUDIT_SIZE, len(own)) if size is None else size
    if size < 2:
        raise AcclimateError(f"--size must be at least 2, not {size}.")
    if size < len(own) and any(item in labels.given for item in own):
        raise AcclimateError(
            f"{run / name}.csv already holds labels, so its {len(own)} items can be added to but "
            "not cut. Give a larger --size."
        )
    free = np.concatenate([plan.among(set(own)), plan.among(set(plan.ids) - labels.drawn)])
    if not len(free):
        raise AcclimateError(f"Every item of {run.folder} is on its other sheet already.")
    return free[:size]


def draw_sample(run: Run, size: int | None, teach: bool, format: str) -> dict[str, Any]:
    """Without a `size`, a sample keeps the one that it has."""
    summary, name = run.summary(), "teach" if teach else "audit"
    if format not in FORMATS:
        raise AcclimateError(f"Unknown format {format!r}. Choose {' or '.join(FORMATS)}.")
    with run.locked(wait=True):
        record = LabelRecord(run)
        labels = record.target
        plan = plan_of(run, labels)
        take_in_own(run, labels, _target_ids(run))
        chosen = _sample(run, plan, labels, name, size)
        ids = plan.ids[chosen].tolist()
        if format == "label-studio":
            read_target(run)  # Tasks show the items, so nothing is drawn without them.
        labels.draw(name, ids, plan.weights[chosen].round(4).tolist())
        plan.save(run)
        record.save()
        write_sheet(run / f"{name}.csv", ids, labels)
        items = _write_page(run, name, labels)
        result: dict[str, Any] = {
            "size": len(ids),
            "remaining": sum(item not in labels.given for item in ids),
            "sheet": str(run / f"{name}.csv"),
            "page": str(run / f"{name}.html") if items else None,
        }
        if format == "label-studio" and items:
            classes = choices(labels, summary.classes)
            result |= label_studio.write_tasks(
                run / name, items, labels.data, classes, set(labels.given)
            )
    positives, warning = outlook(plan, plan.among(labels.drawn))
    if warning:
        warn(warning)
    return result | {"expected_positives": positives, "can_answer": not warning}


def _store(run: Run, record: LabelRecord, given: Given) -> None:
    labels, ids = record.target, _target_ids(run)
    sheet, drawn = target_sheet(run, labels, given, ids), labels.drawn | labels.picked
    if not drawn:
        raise AcclimateError(f"No sample has been drawn. First run: {command('audit', run.folder)}")
    take_in_own(run, labels, ids)
    filled = sheet.rows["id"][sheet.rows["label"] != ""]
    if not filled.isin(drawn).any():
        raise AcclimateError(
            f"{sheet.name} has no labels for the drawn items. Fill in its label column."
        )
    take_in(run, labels, sheet)
    if len(strays := filled[~filled.isin(drawn)]):
        # Items that a person chose are no random sample, and would void the intervals.
        warn(
            f"Labels in {sheet.name} for items outside the drawn sample are kept, but measure "
            f"nothing: {listing(strays, 3)}."
        )
    # The sheets come first: left behind by a kill, they would undo a correction when next read.
    for name, own in labels.sheets.items():
        path = run / f"{name}.csv"
        is_given = isinstance(given, Path) and given.resolve() == path.resolve()
        if filled.isin(own).any() and not is_given:
            write_sheet(path, own, labels)
    record.save()


def _with_audit(summary: Summary, audit: Audit) -> Summary:
    """A measurement replaces the label-free verdict, unless it rests on too few labels."""
    if audit.too_few:
        return summary.changed(audit=audit)
    summary = summary.changed(
        audit=audit,
        before_audit=summary.before_audit or Judgement(**dict(summary)),
        verdict=audit.verdict,
        reasons=audit.reasons,
        assumptions=audit.assumptions or ASSUMPTIONS,
        **audit.estimate.stated,
    )
    return by_verdict(summary) if summary.own_model else summary


def score_labels(run: Run, given: Given) -> dict[str, Any]:
    """Store the labels, then measure with all that the sample has been given so far."""
    run.summary()  # Refuses a folder that is no finished run, before it is locked.
    with run.locked(wait=True):
        record = LabelRecord(run)
        labels = record.target
        plan = plan_of(run, labels)
        _store(run, record, given)
        drawn, truth = plan.labelled(labels)
        remaining = len(labels.drawn) - len(drawn)
        if not len(drawn):
            return {"labelled": 0, "stored": len(labels.given), "remaining": remaining}
        if remaining:
            warn(
                f"{remaining} of the {len(labels.drawn)} drawn items have no label. The "
                "intervals hold only if those were not skipped for being hard."
            )
        own = labelling_of(plan.summary)
        audit = own.measure(plan, drawn, truth)
        audit = audit.changed(stored=len(labels.given), remaining=remaining)
        try:
            summary = own.recalibrate(run, _with_audit(plan.summary, audit), plan, drawn, truth)
            if summary.own_model:
                chosen = run / f"{summary.delivered}_predictions.csv"
                write_bytes(run / "predictions.csv", chosen.read_bytes())
            run.write_summary(summary)
        except AcclimateError as error:
            raise AcclimateError(f"Your labels are stored, but not their score. {error}") from error
        render_report(run, summary)
        for name in labels.sheets:
            if (run / f"{name}.html").exists():
                _write_page(run, name, labels)
    return (summary.audit or audit).as_dict()
