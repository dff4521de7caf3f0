"""These skip without CUDA."""

import numpy as np
import pytest
import torch
from samples import TINY, prepared

import acclimate
from acclimate.pipeline.stages import Runner
from acclimate.stages.registry import STAGES

METHODS = [name for name, stage in STAGES.items() if stage.takes_steps]

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(autouse=True)
def _on_cuda(monkeypatch):
    monkeypatch.setenv("ACCLIMATE_DEVICE", "cuda")


@pytest.mark.parametrize("method", METHODS)
def test_a_step_never_makes_the_host_wait(method):
    recipe, domains, model = prepared(method, {"ema": 0.9, "recolour": True})
    trainer = recipe.stages[0].trainer(model, domains, Runner(recipe).context())
    trainer.learn(trainer.batch(0), 0)
    trainer.batches._ahead[1].result()
    trainer.batches._loader = None  # The loading thread does wait, for its own copies.
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = trainer.learn(trainer.batch(1), 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics["loss"].is_cuda and metrics["loss"].isfinite()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_run_trained_on_cuda_predicts_the_same_on_the_cpu(
    folders, tmp_path, monkeypatch, compiled
):
    overrides = TINY | {"steps": 60, "compile": compiled}
    on_cuda = acclimate.adapt(*folders, tmp_path, overrides=overrides).predict_proba(folders[1])
    monkeypatch.setenv("ACCLIMATE_DEVICE", "cpu")
    np.testing.assert_allclose(
        acclimate.load(tmp_path).predict_proba(folders[1]), on_cuda, atol=1e-2
    )
