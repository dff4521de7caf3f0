"""Seeding torch from the keys that all randomness derives from."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from acclimate.runtime.seeding import derive


def reseed(device: torch.device, *keys: object) -> None:
    # torch.manual_seed would also queue a call for every absent accelerator, at every step.
    seed = derive(*keys)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def seeded(*keys: object) -> Iterator[None]:
    """Seed torch's CPU generator for a block, then give the caller's state back."""
    with torch.random.fork_rng(devices=[]):
        reseed(torch.device("cpu"), *keys)
        yield
