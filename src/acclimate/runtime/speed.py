"""What work costs in seconds: calculated from operation counts, or measured under a budget."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from acclimate.runtime import acceleration, distributed

if TYPE_CHECKING:
    import torch

CPU_FLOPS_PER_THREAD = 52e9
ACCELERATOR_FLOPS = {"cuda": 15e12, "mps": 1e12}
STEP_OVERHEAD_SECONDS = 0.006
TRAINING_EFFICIENCY = 0.75
MATRIX_EFFICIENCY = 0.8
"""What a whole network reaches of the speed of one large matrix product."""


@dataclass(frozen=True)
class ItemCost:
    flops: float
    """Of one item's pass through the encoder."""
    traffic: float
    """Views and normalisation are bound by memory; this is their cost in arithmetic's terms."""


@dataclass(frozen=True)
class Speed:
    device: torch.device
    flops: float

    @classmethod
    def typical(cls, device: torch.device) -> Speed:
        """The same on every run, so that the same command gives the same model."""
        import torch

        per_device = ACCELERATOR_FLOPS.get(device.type) or (
            CPU_FLOPS_PER_THREAD * torch.get_num_threads() ** 0.9
        )
        return cls(device, per_device * distributed.world_size())

    @classmethod
    def measured(cls, device: torch.device) -> Speed:
        import torch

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

    def inference_seconds(self, flops_per_item: float, items: float) -> float:
        return flops_per_item * items / self.flops

    def embedding_seconds(self, flops_per_item: float, items: int) -> float:
        """For a frozen, pretrained encoder, which is converted if that saves time."""
        eager = self.inference_seconds(flops_per_item, items)
        runtimes = acceleration.conversions(self.device)
        return eager - max([0, *(acceleration.seconds_saved(one, eager) for one in runtimes)])

    def embeddable(self, flops_per_item: float, seconds: float) -> int:
        """The inverse of `embedding_seconds`."""
        after = seconds - acceleration.CONVERSION_SECONDS
        gains = [acceleration.GAINS[one.precision] for one in acceleration.conversions(self.device)]
        eager = max([seconds, *(after * gain for gain in gains)])
        return int(eager / self.inference_seconds(flops_per_item, 1))

    def step_seconds(self, passes: float, item: ItemCost) -> float:
        """For a training step worth `passes` forward passes of single items."""
        arithmetic = item.flops / (TRAINING_EFFICIENCY * self.flops)
        return STEP_OVERHEAD_SECONDS + passes * (arithmetic + item.traffic / self.flops)


@dataclass(frozen=True)
class Budget:
    find_speed: Callable[[], Speed]
    seconds: float

    @cached_property
    def speed(self) -> Speed:
        """Found only if asked for: that loads torch, which work without a network never needs."""
        return self.find_speed()
