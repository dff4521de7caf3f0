"""What to do next with a run, as commands that work when pasted."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acclimate.console import command, counted, unused_path
from acclimate.report.headline import AUDIT_SIZE, wording_of
from acclimate.store.labels import LabelRecord
from acclimate.store.run import Run
from acclimate.store.summary import Summary

MOST_AT_ONCE = 100
"""Of the labels that a step asks for. The next score may show that fewer are needed."""


@dataclass(frozen=True)
class Step:
    purpose: str
    command: str


def _update(run: Run, *arguments: object) -> str:
    """Return the command that updates the run into an unused folder beside it."""
    folder = run.folder if run.folder.name not in ("", "..") else run.folder.resolve()
    out = unused_path(folder.with_name(f"{folder.name}-updated"))
    return command("update", run.folder, "--out", out, *arguments)


def _measuring_steps(run: Run, summary: Summary, untaught: int, elsewhere: int) -> list[Step]:
    """Suggest an audit, or more labels for one, unless it is settled.

    `elsewhere` items are in the label file of --teach, which --size does not count.
    """
    audit = summary.audit
    labelled, remaining = (audit.labelled, audit.remaining) if audit else (0, 0)
    if audit and audit.settled:
        return []
    wanted = min((audit and audit.more_labels) or AUDIT_SIZE, MOST_AT_ONCE)
    more = remaining or min(wanted, untaught - labelled)
    if remaining:
        purpose = f"Label the other {counted(more, 'item')} of the sample"
    elif labelled:
        purpose = f"Narrow the intervals, with {counted(more, 'more label')}"
    else:
        purpose = f"Measure the {wording_of(summary).score}, by labelling {counted(more, 'item')}"
    size = max(labelled + more - elsewhere * bool(audit), 2)
    return [Step(purpose, command("audit", run.folder, "--size", size))] if more > 0 else []


def labelling_steps(run: Run, summary: Summary) -> list[Step]:
    """Return how to train on the stored labels, and how to measure with more."""
    if not summary.counts.target:
        return []
    labels = LabelRecord(run).target
    untaught = summary.counts.target - len(labels.trained)
    steps = _measuring_steps(run, summary, untaught, len(labels.samples.get("teach", ())))
    # An update that kept the earlier model would keep it again, until there are more labels.
    if labels.fresh and (labels.drawn or not summary.update):
        steps.insert(0, Step(f"Train on your {counted(len(labels.fresh), 'label')}", _update(run)))
    return steps


def monitoring_steps(run: Run, entry: dict[str, Any], batch: Path | None = None) -> list[Step]:
    """Return what to do about a batch, given its entry in the history."""
    batch, steps = batch or Path(entry.get("path") or "BATCH"), []
    if is_broken := bool(entry.get("data_faults")):
        again = command("monitor", run.folder, batch)
        steps.append(Step("Mend the feed, then check the batch again", again))
    if file := entry.get("sheet"):
        file = run.folder.joinpath(*Path(file).parts[-2:])  # The run may have moved since.
        verb = "To be sure, label" if entry["status"] == "ok" else "Label"
        verb = "If the feed is sound, label" if is_broken else verb
        scoring = command("monitor", run.folder, batch, "--name", entry["name"], "--labels", file)
        purpose = f"{verb} the batch's sample, in its label file or on its page, and score it"
        steps.append(Step(purpose, scoring))
    if entry["status"] == "update" or (entry["status"] == "audit" and not (file or is_broken)):
        purpose = "Make a run for this batch"
        purpose += ", which learns from its labels" if entry.get("labelled") else ""
        steps.append(Step(purpose, _update(run, "--target", batch)))
    return steps


def using_steps(run: Run) -> list[Step]:
    """Return how to predict with a run, and how to export it."""
    target = run.record().get("target")
    predict = Step("See how to label new data", command("predict", "--help"))
    # Path.exists would raise if the run came from a user whose folders are closed to this one.
    if target and os.path.exists(target):
        out = unused_path(Path("predictions.csv"))
        purpose = "Label new data (put it in the target's place)"
        predict = Step(purpose, command("predict", run.folder, Path(target), "--out", out))
    export = command("export", run.folder, "--out", unused_path(Path("model.onnx")))
    return [predict, Step("Write the model as one file", export)]
