"""What to do next with a run, as commands that work when pasted."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acclimate.console import command, counted, unused_path
from acclimate.report.headline import better_model
from acclimate.store.labels import LabelRecord
from acclimate.store.run import Run
from acclimate.store.summary import Summary


@dataclass(frozen=True)
class Step:
    purpose: str
    command: str


def updated_folder(run: Run) -> Path:
    """Return an unused folder beside the run, for its update."""
    folder = run.folder if run.folder.name not in ("", "..") else run.folder.resolve()
    return unused_path(folder.with_name(f"{folder.name}-updated"))


def _update(run: Run, *arguments: object) -> str:
    return command("update", run.folder, "--out", updated_folder(run), *arguments)


def fixing_steps(run: Run, summary: Summary) -> list[Step]:
    """Return what to do first if the target has a data fault that the model is exposed to."""
    if all(fault.left_out for fault in summary.data_faults):
        return []
    check = command("check", "SOURCE", run.record().get("target") or "TARGET")
    return [
        Step("Fix the target's data, check it against your source, and then adapt again", check)
    ]


def labelling_steps(run: Run, summary: Summary) -> list[Step]:
    """Return how to train on the stored labels, and how to label more unless it is settled."""
    if not summary.counts.target:
        return []
    labels, audit, steps = LabelRecord(run).target, summary.audit, []
    # An update that kept the earlier model would keep it again, until there are more labels.
    if labels.fresh and (labels.drawn or not summary.update):
        verb = (
            "Switch to the better model and train" if better_model(summary) else "Train the model"
        )
        purpose = f"{verb} on your {counted(len(labels.fresh), 'label')}"
        steps.append(Step(purpose, _update(run)))
    if len(labels.trained) < summary.counts.target and not (audit and audit.settled):
        purpose = "Label a few target items in your browser, to measure and improve the model"
        if summary.cross_validated:
            purpose = "Label more items, to measure the model more exactly and improve it further"
        if audit and audit.more_labels:
            more = counted(audit.more_labels, "more item")
            purpose = f"Label about {more} to see whether the models really differ"
        steps.append(Step(purpose, command("label", run.folder)))
    return steps


def monitoring_steps(run: Run, entry: dict[str, Any], batch: Path | None = None) -> list[Step]:
    """Return what to do about a batch, given its entry in the history."""
    batch, steps = batch or Path(entry.get("path") or "BATCH"), []
    if is_broken := bool(entry.get("data_faults")):
        again = command("monitor", run.folder, batch)
        steps.append(Step("Fix the data, then check the batch again", again))
    if file := entry.get("sheet") or entry.get("more_run_labels"):
        verb = "To be sure, label" if entry["status"] == "ok" else "Label"
        verb = "If the data is correct, label" if is_broken else verb
        if entry.get("path"):
            purpose = f"{verb} some items in your browser, to see whether the model has got worse"
            steps.append(Step(purpose, command("label", run.folder, "--batch", entry["name"])))
        elif entry["sheet"]:
            file = run.folder.joinpath(*Path(file).parts[-2:])  # The run may have moved since.
            scoring = "monitor", run.folder, batch, "--name", entry["name"], "--labels", file
            steps.append(
                Step(f"{verb} the items in {file}, and then score the file", command(*scoring))
            )
    if entry["status"] == "update" or (entry["status"] == "audit" and not (file or is_broken)):
        purpose = "Adapt the model to this batch"
        purpose += ", using its labels too" if entry.get("labelled") else ""
        steps.append(Step(purpose, _update(run, "--target", batch)))
    return steps


def using_steps(run: Run) -> list[Step]:
    """Return how to predict with a run, and how to export it."""
    target = run.record().get("target")
    predict = Step("See how to predict for new data", command("predict", "--help"))
    # Path.exists would raise if the run came from a user whose folders are closed to this one.
    if target and os.path.exists(target):
        out = unused_path(Path("predictions.csv"))
        purpose = "Predict for new data (put its path in place of the target's)"
        predict = Step(purpose, command("predict", run.folder, Path(target), "--out", out))
    if "network" in run.record().get("settings", ()):
        export = command(
            "export", run.folder, "--format", "torch", "--out", unused_path(Path("adapted"))
        )
        return [predict, Step("Save the network in the format that you gave it in", export)]
    export = command("export", run.folder, "--out", unused_path(Path("model.onnx")))
    return [predict, Step("Export the model as one ONNX file", export)]
