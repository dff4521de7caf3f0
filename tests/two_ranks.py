"""Run by test_processes.py, alone and under torchrun: saves every method's gradients."""

import sys

import torch
from samples import prepared

from acclimate.compute import is_writer
from acclimate.research.contract import shared_gradients
from acclimate.training.launch import joined
from acclimate.training.loop import Trainer
from acclimate.training.methods import Batch
from acclimate.training.recipe import Runner
from acclimate.training.stage import STAGES, State, Training, stage_type

METHODS = [name for name in STAGES if issubclass(stage_type(name), Training)]

EXTRAS = {"swav": {"queue": 8, "local_crops": 1}, "fixmatch": {"balance": 1, "threshold": 0.3}}
EXTRAS |= {"cdan": {"entropy_weights": True}, "noisy-student": {"dropout": 0}}


def gradients(method):
    recipe, domains, model = prepared(method, EXTRAS.get(method, {}))
    trainer = Trainer(recipe.stages[0], State(model, domains), Runner(recipe))
    torch.manual_seed(0)
    whole = Batch(
        {
            name: [torch.rand(s.size, 3, 16, 16) for _ in s.views]
            for name, s in trainer.stage.streams().items()
        },
        torch.arange(8) % 3,
        0.5,
    )
    return shared_gradients(trainer, whole)


def all_gradients():
    return {method: gradients(method) for method in METHODS}


if __name__ == "__main__":
    with joined():
        found = all_gradients()
        if is_writer():
            torch.save(found, sys.argv[1])
