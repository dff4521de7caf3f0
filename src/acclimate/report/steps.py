"""What to do next with a run, as commands that work when pasted."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from acclimate.report.headline import AUDIT_SIZE
from acclimate.runtime.shell import command, unused_path
from acclimate.storage.run import Run


@dataclass(frozen=True)
class Step:
    purpose: str
    command: str


def labelling_steps(run: Run, summary: dict[str, Any]) -> list[Step]:
    if not summary["counts"]["target"]:
        return []
    audit, steps = summary.get("audit"), []
    if not audit:
        draw = command("audit", run.folder, "--size", AUDIT_SIZE)
        return [Step(f"Measure the accuracy, by labelling {AUDIT_SIZE} items", draw)]
    drawn = audit["labelled"] + audit.get("remaining", 0)
    if audit.get("remaining"):
        purpose = f"Label the other {audit['remaining']} items of the sample"
        steps.append(Step(purpose, command("audit", run.folder, "--size", drawn)))
    elif drawn < summary["counts"]["target"]:
        draw = command("audit", run.folder, "--size", drawn + AUDIT_SIZE)
        steps.append(Step(f"Narrow the intervals, with {AUDIT_SIZE} more labels", draw))
    return steps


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
