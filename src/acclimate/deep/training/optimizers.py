"""Optimisers and learning-rate schedules."""

import math
from typing import Any

import torch
from torch import nn

from acclimate.deep.training.method import LoopSettings

LARS_TRUST = 0.001


class LARS(torch.optim.SGD):
    """SGD whose step for each weight matrix is proportional to its norm (You et al. 2017)."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.ndim > 1:
                    update = weight.grad.add_(weight, alpha=group["scaled_decay"])
                    size, change = weight.norm(), update.norm()
                    update.mul_(torch.where(size * change > 0, LARS_TRUST * size / change, 1))
        super().step()


def build_optimizer(module: nn.Module, stage: LoopSettings) -> torch.optim.Optimizer:
    """Biases and normalisation scales are not decayed."""
    assert stage.learning_rate is not None, "the recipe is not resolved"
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    decay_key = "scaled_decay" if stage.optimizer == "lars" else "weight_decay"
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.ndim > 1], decay_key: stage.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], decay_key: 0.0},
    ]
    fused = trained[0].device.type != "mps"
    if stage.optimizer == "adamw":
        return torch.optim.AdamW(groups, stage.learning_rate, fused=fused)
    if stage.optimizer == "lars":
        return LARS(groups, stage.learning_rate, stage.momentum, fused=fused)
    nesterov = stage.nesterov and stage.momentum > 0
    return torch.optim.SGD(
        groups, stage.learning_rate, stage.momentum, nesterov=nesterov, fused=fused
    )


def learning_rate(stage: LoopSettings, step: int) -> float:
    assert stage.learning_rate is not None, "the recipe is not resolved"
    progress = step / stage.length
    decay = {
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "thirds": 0.1 ** int(3 * progress),
        "constant": 1,
    }[stage.schedule]
    return stage.learning_rate * decay * min(1, (step + 1) / (1 + stage.warmup * stage.length))
