"""The first paper's toy model with a one-hidden-layer ReLU encoder, on the table pipeline."""

import tempfile
from pathlib import Path

import numpy as np
from suites import header, row

from acclimate.data.inputs import read
from acclimate.data.task import Task
from acclimate.evaluation import score
from acclimate.pipeline.adapt import Job, resolve
from acclimate.pipeline.stages import Runner
from acclimate.progress import silenced
from acclimate.theory import ShiftModel, sample_domains

POINTS, SEEDS = 4000, 3
RECIPE = """
backbone = "mlp"
width = 500
depth = 1
views = {swap = 0, noise = 0, shrink = 1}

[[stages]]
method = "barlow"
projector_layers = 1
projection = 10
off_diagonal_weight = 1
batch_size = 256
steps = 500

[[stages]]
method = "probe"
view = "plain"
steps = 200

[[stages]]
method = "fixmatch"
pool = "target"
steps = 300
"""
PLAIN = {"threshold": 0.0, "source_weight": 0.0, "view": "plain"}


def variants(pretrain, probe, self_train):
    def changed(stage, **keys):
        return stage.model_copy(update=keys)

    erm = changed(probe, freeze_encoder=False)
    return {
        "ERM": (erm,),
        "ST": (erm, changed(self_train, **PLAIN)),
        "CL, frozen encoder": (pretrain, probe),
        "STOC, frozen encoder": (
            pretrain,
            probe,
            changed(self_train, freeze_encoder=True, **PLAIN),
        ),
        "STOC, fine-tuned, plain pseudo-labels": (pretrain, probe, changed(self_train, **PLAIN)),
        "STOC, fine-tuned, with threshold, views and source loss": (pretrain, probe, self_train),
    }


results = {}
with tempfile.TemporaryDirectory() as scratch, silenced():
    Path(scratch, "toy.toml").write_text(RECIPE)
    for seed in range(SEEDS):
        source, labels, target, truth = sample_domains(ShiftModel(), POINTS, seed)
        job = Job(Task.read((source, labels), target), f"{scratch}/toy.toml", {"seed": seed})
        recipe, _, data, model = resolve(job)
        for name, stages in variants(*recipe.stages).items():
            trained = Runner(recipe, Path(scratch)).run(model, stages, data.domains).model
            results.setdefault(name, []).append(
                score(trained, read((target, truth), labelled=True))["accuracy"]
            )

header("Method", "Target accuracy")
for name, scores in results.items():
    row(name, f"{100 * np.mean(scores):.1f} ± {100 * np.std(scores, ddof=1):.1f}")
