"""Checks that a `Method`, built in or the user's own, meets the training loop's requirements."""

import copy
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.compute import is_writer, with_gradients
from acclimate.console import silenced
from acclimate.data.inputs import Input
from acclimate.modalities.reading import read_dataset
from acclimate.pipeline.job import Job, resolve
from acclimate.training.launch import launch
from acclimate.training.loop import Trainer
from acclimate.training.methods import Batch, Method, local_rows
from acclimate.training.recipe import Runner, from_user
from acclimate.training.stage import State, Training

SMALL = {"pretrained": False, "width": 8, "depth": 1, "batch_size": 8, "steps": 6}


def check_method(
    method: type[Method] | str,
    source: Input | None = None,
    target: Input | None = None,
    *,
    devices: int = 2,
    overrides: Mapping[str, Any] | None = None,
) -> None:
    """Test that a method works in acclimate's training loop, and raise an AssertionError if not.

    There are three checks. Every trained parameter must get a finite gradient. Training that is
    resumed from a saved state must give exactly the same result as uninterrupted training. And
    splitting a batch over several `devices` must give the same gradients as one device does.

    The last check fails if `forward` draws random numbers, as dropout does. Turn that off, or set
    `devices` to 1 to skip the check. Without `source` and `target`, a tiny network is trained on
    random images. `overrides` sets recipe keys.
    """
    if source is None:
        images = np.random.default_rng(0).integers(0, 256, (2, 48, 16, 16, 3), np.uint8)
        source, target = (images[0], np.arange(48) % 3), images[1]
    recipe = {"stages": [{"name": "train", "method": method}]}
    with silenced(), with_gradients():
        job = Job(read_dataset(source, target), *from_user(recipe, SMALL | dict(overrides or {})))
        check_gradients(new_trainer(job))
        check_resuming(new_trainer(job), new_trainer(job))
        if devices > 1:
            _check_devices(job, devices)


def new_trainer(job: Job) -> Trainer:
    job.outside_code()
    recipe, _, data, model = resolve(job)
    stage = next(one for one in recipe.stages if one.name == "train")
    assert isinstance(stage, Training), "check_method can only check a subclass of Method."
    return Trainer(stage, State(model, data.domains), Runner(recipe))


def check_gradients(trainer: Trainer) -> None:
    trainer.learn(trainer.batch(1), 1)
    found = {name: p.grad for name, p in trainer.method.named_parameters() if p.requires_grad}
    wrong = [name for name, one in found.items() if one is None or not one.isfinite().all()]
    assert not wrong, f"No finite gradient reaches {', '.join(wrong)}. Use or freeze these weights."
    assert any(one is not None and one.any() for one in found.values()), "Every gradient is zero."


def check_resuming(whole: Trainer, resumed: Trainer) -> None:
    middle = whole.stage.length // 2
    for step in range(whole.stage.length):
        if step == middle:
            resumed.restore(copy.deepcopy(whole.state()))
        for trainer in (whole, resumed) if step >= middle else (whole,):
            trainer.learn(trainer.batch(step), step)
    advice = (
        "Resumed training differs from uninterrupted training. Keep all state in buffers, and "
        "draw random numbers only from torch."
    )
    torch.testing.assert_close(resumed.state(), whole.state(), rtol=0, atol=0, msg=advice)


def shared_gradients(trainer: Trainer, whole: Batch) -> dict[str, Tensor | None]:
    """Return the gradients of a batch of which each rank takes its part."""
    for part in trainer.method.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            part.eval()  # The CPU has no synchronised batch norm.

    def share(rows: Tensor) -> Tensor:
        return local_rows(rows).to(trainer.device) if len(rows) else rows

    views = {name: list(map(share, parts)) for name, parts in whole.views.items()}
    trainer.module(replace(whole, views=views, labels=share(whole.labels)))[0].backward()
    return {name: p.grad for name, p in trainer.method.named_parameters() if p.requires_grad}


def _save_gradients(job: Job, whole: Batch, path: Path) -> None:
    found = shared_gradients(new_trainer(job), whole)
    if is_writer():
        torch.save(found, path)


def _check_devices(job: Job, devices: int) -> None:
    trainer = new_trainer(job)
    whole = trainer.batch(trainer.stage.length // 2)
    with tempfile.TemporaryDirectory(prefix="acclimate-") as folder:
        launch(devices, _save_gradients, job, whole, path := Path(folder, "gradients"))
        found = torch.load(path, weights_only=True)
    advice = f"Gradients differ between 1 and {devices} devices. Use gather for batch statistics."
    expected = shared_gradients(trainer, whole)
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-4, msg=advice)
