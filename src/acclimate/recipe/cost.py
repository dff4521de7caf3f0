"""What work costs in seconds: calculated from operation counts, or measured under a budget."""

import time
from dataclasses import dataclass

import torch
from torch.utils.flop_counter import FlopCounterMode

from acclimate.models import backbones
from acclimate.runtime import distributed
from acclimate.stages.base import Training
from acclimate.stages.trained.adversarial import AdversarialConfig
from acclimate.stages.trained.fixmatch import FixMatchConfig
from acclimate.stages.trained.swav import SwAVConfig

CPU_FLOPS_PER_THREAD = 52e9
ACCELERATOR_FLOPS = {"cuda": 15e12, "mps": 1e12}
STEP_OVERHEAD_SECONDS = 0.006
FLOPS_PER_PIXEL = 3000
"""Views and normalisation layers are bound by memory; this is their cost in arithmetic's terms."""
ATTACK_PASSES = 2.5
"""Two in arithmetic, but kernels are slow at the gradient of three-channel pixels."""
TRAINING_EFFICIENCY = 0.75
MATRIX_EFFICIENCY = 0.8
"""What a whole network reaches of the speed of one large matrix product."""


def forward_flops(architecture: backbones.Architecture, shape: tuple[int, ...]) -> float:
    """For one item, counted without allocating any weights."""
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        batch = torch.empty(1, shape[2], *shape[:2]) if len(shape) == 3 else torch.empty(1, *shape)
        try:
            backbones.build(architecture, shape).eval()(batch)
        except (RuntimeError, AssertionError, NotImplementedError):
            return 1e5 * batch[0].numel()  # Some networks need real values; guess a ResNet-50's.
    return float(counter.get_total_flops())


def passes_per_step(stage: Training) -> float:
    """Forward passes of single items that one step is worth, a backward pass counting two."""
    learning = 1 if stage.freeze_encoder else 3
    if isinstance(stage, FixMatchConfig):
        return stage.batch * (learning + (learning + 1) * (stage.unlabelled_ratio or 1))
    if isinstance(stage, AdversarialConfig):
        return stage.batch * (learning + ATTACK_PASSES * stage.attack_steps)
    if isinstance(stage, SwAVConfig):
        return stage.batch * learning * (2 + 0.3 * (stage.local_crops or 0))
    return stage.batch * learning * (1 if stage.fits_classes else 2)


@dataclass(frozen=True)
class Speed:
    device: torch.device
    flops: float

    @classmethod
    def typical(cls, device: torch.device) -> "Speed":
        """The same on every run, so that the same command gives the same model."""
        per_device = ACCELERATOR_FLOPS.get(device.type) or (
            CPU_FLOPS_PER_THREAD * torch.get_num_threads() ** 0.9
        )
        return cls(device, per_device * distributed.world_size())

    @classmethod
    def measured(cls, device: torch.device) -> "Speed":
        if device.type != "cpu":
            return cls.typical(device)
        left, right = torch.ones(2048, 512), torch.ones(512, 1024)
        timings = []
        for _ in range(12):
            began = time.perf_counter()
            torch.mm(left, right)
            timings.append(time.perf_counter() - began)
        flops = 2 * left.numel() * 1024 / sorted(timings)[len(timings) // 2]
        return cls(device, MATRIX_EFFICIENCY * flops * distributed.world_size())

    def inference_seconds(self, flops_per_item: float, items: int) -> float:
        return flops_per_item * items / self.flops

    def step_seconds(self, stage: Training, flops_per_item: float, pixels: int) -> float:
        passes = passes_per_step(stage)
        traffic = FLOPS_PER_PIXEL * pixels / self.flops
        arithmetic = flops_per_item / (TRAINING_EFFICIENCY * self.flops)
        return STEP_OVERHEAD_SECONDS + passes * (arithmetic + traffic)
