"""This process's part in the work: its seeds, its rank among others, its threads and its memory.

Nothing here loads torch unless it is needed, and with one process the rank functions do nothing.
"""

import ctypes
import functools
import hashlib
import os
import platform
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from acclimate.errors import AcclimateError

T = TypeVar("T")


# Seeds


def derive(*keys: object) -> int:
    """Return a seed that depends on `keys` alone.

    All randomness derives from (seed, stage, step, rank), so resuming needs no saved generator.
    """
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=7).digest())


def numpy_generator(*keys: object) -> np.random.Generator:
    return np.random.default_rng(derive(*keys))


# Ranks


def _group() -> Any:
    """Return `torch.distributed` if this process is one of a group. One without torch is not."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


def world_size() -> int:
    return _group().get_world_size() if _group() else 1


def rank() -> int:
    return _group().get_rank() if _group() else 0


def is_writer() -> bool:
    """Return whether this is the one rank that writes files."""
    return rank() == 0


def gather_objects(value: T) -> list[T]:
    """Return every rank's `value`, in the order of the ranks."""
    values = [value] * world_size()
    if world_size() > 1:
        _group().all_gather_object(values, value)
    return values


def on_writer(action: Callable[[], T]) -> T:
    """Run `action` on the writing rank, and give every rank its result or its error."""
    outcome: Any
    try:
        outcome = action() if is_writer() else None
    except AcclimateError as error:
        outcome = error
    result: T = gather_objects(outcome)[0]
    if isinstance(result, AcclimateError):
        raise result
    return result


# Threads

thread_pools = functools.cache(ThreadpoolController)
"""Return the controller of numeric libraries' threads. Making one searches every library."""


def _keep_to_one_core() -> None:
    import torch

    torch.get_num_threads()  # torch applies its own count to a thread on first use.
    thread_pools().limit(limits=1, user_api="openmp")  # OpenMP's limit is per thread.


def one_core_workers(count: int) -> ThreadPoolExecutor:
    """Return a pool in which torch does not start a team of threads inside every worker."""
    return ThreadPoolExecutor(count, initializer=_keep_to_one_core)


def with_gradients() -> AbstractContextManager[None]:
    """Undo this thread's `no_grad` or `inference_mode`, under which nothing could be trained."""
    torch = sys.modules.get("torch")
    return torch.inference_mode(False) if torch else nullcontext()


# Memory

tuned = threading.Event()
"""Set if this process is the acclimate command. It may then change torch's global settings."""


def tune_process() -> None:
    """Apply settings that affect the whole process. Only the command does, never the library."""
    tuned.set()
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands every large tensor back to the system and faults it in again
        # at the next step, which costs about a fifth of a CPU step.
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 64 << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def release_memory() -> None:
    """Return freed memory to the system. glibc keeps it in pieces that large arrays cannot use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    """Turn running out of memory, on any device, into an error that gives `remedy`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        phrases = ("out of memory", "can't allocate memory", "bad_alloc")
        if isinstance(error, MemoryError) or any(p in str(error).lower() for p in phrases):
            raise AcclimateError(f"Ran out of memory. {remedy}") from error
        raise


def listening_socket(host: str, port: int, flags: str) -> socket.socket:
    """Bind the address before it is announced, so that an early client waits and is not refused."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        bound = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0].rstrip(".")
        raise AcclimateError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another {flags}."
        ) from error
    # Connections inherit this. Without it, a response's body waits 40 ms after its headers.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return bound
