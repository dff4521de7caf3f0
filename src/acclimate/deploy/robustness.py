"""Accuracy under attack."""

import math
from typing import Any, cast, get_args

import numpy as np
import torch

from acclimate.console import track
from acclimate.data.domains import class_numbers
from acclimate.data.items import Items, blocks
from acclimate.errors import AcclimateError
from acclimate.modalities.prediction import readable_blocks
from acclimate.modalities.reading import modality_of
from acclimate.models.model import Model
from acclimate.models.networks.embedder import as_network
from acclimate.models.networks.hardware import seeded
from acclimate.training.attacks import Norm, survivors

ATTACK_STEPS, ATTACK_RESTARTS = 20, 2


def attacked(
    model: Model, items: Items, attack: str | None, epsilon: float | None
) -> dict[str, Any]:
    """What `evaluate` adds under attack."""
    if attack is None or epsilon is None:
        raise AcclimateError("--attack and --epsilon go together, as in --attack l2 --epsilon 0.5.")
    if attack not in get_args(Norm):
        raise AcclimateError(f"Unknown attack {attack!r}. Choose l2 or linf.")
    if not 0 <= epsilon < math.inf:
        raise AcclimateError(f"--epsilon must be zero or more, not {epsilon:g}.")
    if attack == "linf" and epsilon > 1:
        raise AcclimateError(
            f"--epsilon is in pixel units from 0 to 1; {epsilon:g}/255 is {epsilon / 255:.4f}."
        )
    if not model.layout.attackable:
        called = modality_of(model.layout.kind).called
        raise AcclimateError(f"Attacks work on pixels, and this run's model takes {called}.")
    robust = robust_accuracy(model, items, cast(Norm, attack), epsilon)
    return {"robust_accuracy": robust, "attack": attack, "epsilon": epsilon}


def robust_accuracy(
    model: Model,
    items: Items,
    norm: Norm,
    epsilon: float,
    steps: int = ATTACK_STEPS,
    restarts: int = ATTACK_RESTARTS,
) -> float:
    truth = class_numbers(items.known_labels, model.classes)
    network, held, total = as_network(model), 0, 0
    with seeded("attack", device=network.device), track("Attacking", len(items)) as done:
        for block in readable_blocks(model, items):
            labels = truth[block.positions]
            known = np.flatnonzero(labels >= 0)
            for part in blocks(len(known), model.layout.batch_size(network.device)):
                inputs = network.to_inputs(block.take(known[part]))
                wanted = torch.from_numpy(labels[known[part]]).to(network.device)
                held += len(survivors(network, inputs, wanted, norm, epsilon, steps, restarts))
            total += len(labels)
            done(total)
    return held / total
