"""Seeding torch from the keys that all randomness derives from."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from acclimate.runtime.seeding import derive

CPU = torch.device("cpu")


def reseed(device: torch.device, *keys: object) -> None:
    # torch.manual_seed would also queue a call for every absent accelerator, at every step.
    seed = derive(*keys)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def seeded(*keys: object, device: torch.device = CPU) -> Iterator[None]:
    """Seed the generators of the CPU and `device` for a block, then restore the caller's states."""
    with torch.random.fork_rng([] if device == CPU else [device], device_type=device.type):
        reseed(device, *keys)
        yield
