"""The first paper's toy model with a one-hidden-layer ReLU encoder, on the table pipeline."""

from functools import cache, partial
from typing import Any

import numpy as np

from acclimate.console import silenced
from acclimate.deploy.evaluate import score
from acclimate.errors import CollapseError
from acclimate.extras import require
from acclimate.modalities.reading import read, read_dataset
from acclimate.models.model import Model
from acclimate.pipeline.job import Job, load_job_data
from acclimate.research.theory.shift_model import ShiftModel, sample_domains
from acclimate.research.theory.stoc_studies import ACCURACY, SAMPLED_LABELS
from acclimate.research.theory.study import Bars, Row, Study, over_seeds
from acclimate.training.recipe import Recipe, Runner, build_recipe
from acclimate.training.stage import Stage

POINTS = 2000
WIDTH = 500
CHANCE = 0.5
STEP = {"batch_size": 128, "learning_rate": 0.01, "weight_decay": 0.05}
PRETRAIN = STEP | {
    "method": "barlow", "steps": 200, "projector_layers": 1, "projection": 10,
    "off_diagonal_weight": 1,
}  # fmt: skip
ERM = STEP | {"method": "erm", "steps": 60, "view": "plain"}
PROBE = ERM | {"freeze_encoder": True}
FIXMATCH = STEP | {
    "method": "fixmatch", "steps": 100, "pool": "target", "unlabelled_ratio": 1, "balance": 0,
}  # fmt: skip
PLAIN = FIXMATCH | {"threshold": 0, "source_weight": 0, "view": "plain"}
"""Self-training as in the theory: every pseudo-label counts, and nothing else does."""

METHODS: dict[str, list[dict[str, Any]]] = {
    "ERM": [ERM],
    "ST, plain": [ERM, PLAIN],
    "ST, with the labelled loss": [ERM, PLAIN | {"source_weight": 1}],
    "CL, frozen": [PRETRAIN, PROBE],
    "STOC, frozen, plain": [PRETRAIN, PROBE, PLAIN | {"freeze_encoder": True}],
    "STOC, fine-tuned, plain": [PRETRAIN, PROBE, PLAIN],
    "STOC, fine-tuned, FixMatch": [PRETRAIN, PROBE, FIXMATCH],
}


def _recipe(stages: list[dict[str, Any]], seed: int) -> Recipe:
    network = {"backbone": "mlp", "width": WIDTH, "depth": 1, "pretrained": False}
    views = {"swap": 0, "noise": 0, "shrink": 1}
    return build_recipe({**network, "seed": seed, "views": views, "stages": stages})


def _accuracies(toy: ShiftModel, shift: bool, scaled: bool, seed: int) -> dict[str, float]:
    """Train every method on one draw of the toy model, and return their target accuracies."""
    require("torch", "This study")
    from acclimate.models.networks.embedder import as_model, as_network

    source, labels, target, truth = sample_domains(toy, 3 * POINTS, seed)
    unlabelled, test, spare = np.split(np.arange(3 * POINTS), 3)
    few = spare[:SAMPLED_LABELS]
    labelled = (source[:POINTS], labels[:POINTS]) if shift else (target[few], truth[few])
    dataset, recipe = read_dataset(labelled, target[unlabelled]), _recipe([ERM], seed)
    data, start = load_job_data(Job(dataset), recipe)
    network, domains = as_network(start).cpu(), data.domains
    if not scaled:  # Scaling widens the small margin that the toy model is about.
        network.mean.zero_()
        network.deviation.fill_(1)
    start = as_model(network, start.task)

    @cache
    def trained(stages: tuple[Stage, ...]) -> Model:
        if not stages:
            return start
        return Runner(recipe).run(trained(stages[:-1]), stages[-1:], domains).model

    scored = read((target[test], truth[test]), labelled=True)
    accuracies = {}
    for name, stages in METHODS.items():
        try:
            accuracies[name] = score(trained(_recipe(stages, seed).stages), scored)["accuracy"]
        except CollapseError:
            accuracies[name] = CHANCE
    return accuracies


def relu_study(model: ShiftModel, scaled: bool, seeds: int) -> Study:
    """Measure the methods with and without shift, over the seeds."""
    with silenced():
        results = {
            setting: over_seeds(partial(_accuracies, model, shift, scaled), seeds)
            for setting, shift in (("under shift", True), ("no shift", False))
        }
    rows: list[Row] = [
        {"method": name, **{setting: cells[name] for setting, cells in results.items()}}
        for name in METHODS
    ]
    panels = [Bars(setting, cells, ACCURACY) for setting, cells in results.items()]
    title = f"A ReLU encoder of width {WIDTH}: target accuracy, {seeds} seeds"
    return Study(title, rows, panels, [f"A run whose training collapses is scored as {CHANCE}."])
