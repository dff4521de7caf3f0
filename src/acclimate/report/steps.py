"""What to do next with a run, as commands that work when pasted."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from acclimate.report.headline import AUDIT_SIZE
from acclimate.runs.files import read_json
from acclimate.runs.run import Run
from acclimate.runs.summary import Summary
from acclimate.runtime.shell import command, unused_path


@dataclass(frozen=True)
class Step:
    purpose: str
    command: str


def _update(run: Run, *arguments: object) -> str:
    folder = run.folder if run.folder.name not in ("", "..") else run.folder.resolve()
    out = unused_path(folder.with_name(f"{folder.name}-updated"))
    return command("update", run.folder, "--out", out, *arguments)


def _measuring_steps(run: Run, summary: Summary, untaught: int) -> list[Step]:
    audit = summary.audit
    labelled, remaining = (audit.labelled, audit.remaining) if audit else (0, 0)
    more = remaining or min(AUDIT_SIZE, untaught - labelled)
    if remaining:
        purpose = f"Label the other {more} items of the sample"
    elif labelled:
        purpose = f"Narrow the intervals, with {more} more labels"
    else:
        purpose = f"Measure the accuracy, by labelling {more} items"
    size = max(labelled + more, 2)
    return [Step(purpose, command("audit", run.folder, "--size", size))] if more > 0 else []


def labelling_steps(run: Run, summary: Summary) -> list[Step]:
    if not summary.counts.target:
        return []
    labels = read_json(run / "labels.json") if (run / "labels.json").exists() else {}
    given, taught = set(labels.get("labels", ())), set(labels.get("taught", ()))
    steps = _measuring_steps(run, summary, summary.counts.target - len(taught))
    if fresh := len(given - taught):
        purpose = f"Train on your {fresh} label{'s' * (fresh != 1)}"
        if (run / "features.safetensors").exists():
            steps.insert(0, Step(purpose, _update(run)))
        else:
            purpose += ", for which this older run also needs --source"
            steps.insert(0, Step(purpose, command("update", "--help")))
    if taught and not fresh and summary.counts.target > len(taught) + AUDIT_SIZE:
        teach = command("audit", run.folder, "--teach", "--size", AUDIT_SIZE)
        steps.append(Step("Pick more items to train on", teach))
    return steps


def monitoring_steps(run: Run, batch: Path, status: str) -> list[Step]:
    if status == "ok":
        return []
    purpose = "Make a run for this batch" + (", then audit it" if status == "audit" else "")
    if not (run / "features.safetensors").exists():
        return [Step(f"{purpose}; this older run also needs --source", command("update", "--help"))]
    return [Step(purpose, _update(run, "--target", batch))]


def using_steps(run: Run) -> list[Step]:
    steps, target = [], run.record().get("target")
    if target and os.path.exists(target):
        out = unused_path(Path("predictions.csv"))
        predict = command("predict", run.folder, Path(target), "--out", out)
        steps.append(Step("Label new data (put it in the target's place)", predict))
    else:
        steps.append(Step("See how to label new data", command("predict", "--help")))
    if find_spec("onnxruntime"):
        export = command("export", run.folder, "--out", unused_path(Path("model.onnx")))
        steps.append(Step("Write the model as one file", export))
    return steps
