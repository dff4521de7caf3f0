"""All randomness derives from (seed, stage, step, rank), so resuming needs no saved generator."""

import hashlib

import numpy as np


def derive(*keys: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=7).digest())


def numpy_generator(*keys: object) -> np.random.Generator:
    return np.random.default_rng(derive(*keys))
