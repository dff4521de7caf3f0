"""All randomness derives from (seed, stage, step, rank), so resuming needs no saved generator."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*keys: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=7).digest())


def numpy_generator(*keys: object) -> np.random.Generator:
    return np.random.default_rng(derive(*keys))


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
