"""The commands, as functions."""

import os
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from acclimate.classifier import Classifier
from acclimate.data.inputs import Input
from acclimate.data.task import Task
from acclimate.engine.launch import launch
from acclimate.pipeline.adapt import Job, run_job
from acclimate.progress import silenced
from acclimate.run import Run, Which

PathLike = str | os.PathLike[str]


def load(run: PathLike, model: Which = "delivered") -> Classifier:
    """Open a finished run. `model` may also be "adapted" or "baseline" (source only)."""
    return Classifier(run, model)


def recipe_overrides(
    overrides: Mapping[str, Any] | None,
    backbone: PathLike | None = None,
    from_scratch: bool = False,
    **keys: Any,
) -> dict[str, Any]:
    """The dedicated options are shorthands for recipe keys."""
    keys |= {
        "backbone": backbone and os.fspath(backbone),
        "pretrained": False if from_scratch else None,
    }
    return {key: value for key, value in keys.items() if value is not None} | dict(overrides or {})


def carry_out(job: Job, out: PathLike | None, devices: int = 1) -> Classifier:
    scratch = None
    if out is None:
        scratch = tempfile.TemporaryDirectory(prefix="acclimate-")
        out = scratch.name
    launch(devices, run_job, job, Run(Path(out)))
    classifier = load(out)
    classifier._scratch = scratch
    return classifier


def adapt(
    source: Input | list[Input],
    target: Input | None = None,
    out: PathLike | None = None,
    *,
    recipe: PathLike = "auto",
    backbone: PathLike | None = None,
    from_scratch: bool = False,
    image_size: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    devices: int = 1,
    label_column: str = "label",
    labelled_target: Input | None = None,
    target_shares: Mapping[Any, float] | None = None,
    overrides: Mapping[str, Any] | None = None,
    tensorboard: bool = False,
    quiet: bool = False,
) -> Classifier:
    """Train a classifier for `target` from the labelled `source`, or a list of sources.

    Each input is a path, an array, a DataFrame, or a pair (inputs, labels). The run is saved in
    `out`; without it, in a temporary folder that lasts as long as the result. `overrides` holds
    recipe keys, as `--set` takes them.
    """
    shares = target_shares and {str(name): share for name, share in target_shares.items()}
    keys = recipe_overrides(
        overrides, backbone, from_scratch, image_size=image_size, seed=seed, target_shares=shares
    )
    with silenced(quiet):
        began = time.monotonic()
        task = Task.read(source, target, labelled_target, label_column)
        job = Job(task, os.fspath(recipe), keys, minutes, tensorboard, label_column, began=began)
        return carry_out(job, out, devices)
