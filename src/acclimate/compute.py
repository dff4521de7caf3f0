"""All randomness derives from (seed, stage, step, rank), so resuming needs no saved generator."""

from __future__ import annotations

import contextvars
import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args

import numpy as np
from threadpoolctl import ThreadpoolController

from acclimate.errors import AcclimateError
from acclimate.settings import Settings

if TYPE_CHECKING:
    import torch


# All randomness derives from (seed, stage, step, rank), so resuming needs no saved generator.


def derive(*keys: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=7).digest())


def numpy_generator(*keys: object) -> np.random.Generator:
    return np.random.default_rng(derive(*keys))


# Limits on the thread teams of numeric libraries, and work done ahead in another thread.

T = TypeVar("T")


@functools.cache
def thread_pools() -> ThreadpoolController:
    """Made once, since it searches every loaded library."""
    return ThreadpoolController()


def _keep_to_one_core() -> None:
    import torch

    torch.get_num_threads()  # torch applies its own count to a thread on first use.
    thread_pools().limit(limits=1, user_api="openmp")  # OpenMP's limit is per thread.


def one_core_workers(count: int) -> ThreadPoolExecutor:
    """In an ordinary pool, torch would start a team of threads inside every worker."""
    return ThreadPoolExecutor(count, initializer=_keep_to_one_core)


def one_ahead(values: Iterable[T]) -> Iterator[T]:
    """The same values, none of them None, each made while the caller works on the one before."""
    remaining, context = iter(values), contextvars.copy_context()

    def advance() -> T | None:
        return context.run(lambda: next(remaining, None))

    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(advance)
        while (value := coming.result()) is not None:
            coming = thread.submit(advance)
            yield value


# This process's memory, and the settings that only a command may change.

tuned = threading.Event()
"""Set in a process that is ours, where torch's global settings may be changed too."""


def tune_process() -> None:
    """Process-wide settings, so only the command applies them, never the library."""
    tuned.set()
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands every large tensor back to the system and faults it in again
        # at the next step, which costs about a fifth of a CPU step.
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 64 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)


def release_memory() -> None:
    """glibc keeps what was freed in small pieces, which large arrays cannot use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        phrases = ("out of memory", "can't allocate memory", "bad_alloc")
        if isinstance(error, MemoryError) or any(p in str(error).lower() for p in phrases):
            raise AcclimateError(f"Ran out of memory. {remedy}") from error
        raise


# Collectives that are the identity in a single process.


def _dist() -> Any:
    """A process that has not loaded torch is in no group, and need not load it to find out."""
    return sys.modules.get("torch.distributed")


def with_gradients() -> AbstractContextManager[None]:
    """Undoes a caller's `no_grad` or `inference_mode`, under which nothing could be trained."""
    torch = sys.modules.get("torch")
    return torch.inference_mode(False) if torch else nullcontext()


def under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


def world_size() -> int:
    dist = _dist()
    return dist.get_world_size() if dist and dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return _dist().get_rank() if world_size() > 1 else 0


def is_writer() -> bool:
    return rank() == 0


def gather_objects(value: T) -> list[T]:
    if world_size() == 1:
        return [value]
    values = [value] * world_size()
    _dist().all_gather_object(values, value)
    return values


def on_writer(action: Callable[[], T]) -> T:
    """Run `action` on the writing rank and give every rank its result, or its error."""
    if world_size() == 1:
        return action()
    outcome: list[Any] = [None]
    if is_writer():
        try:
            outcome = [action()]
        except AcclimateError as error:
            outcome = [error]
    _dist().broadcast_object_list(outcome)
    if isinstance(outcome[0], AcclimateError):
        raise outcome[0]
    result: T = outcome[0]
    return result


# The ways to run a frozen encoder, and which of them this machine and its settings allow.

Library = Literal["torch", "openvino"]
Precision = Literal["float32", "bfloat16"]

GAINS = {"float32": 1.15, "bfloat16": 3.0}
"""OpenVINO's speed over that of torch in float32, at the low end of what CPUs reach."""
CONVERSION_SECONDS = 3


class Runtime(Settings):
    library: Library = "torch"
    precision: Precision = "float32"

    def __str__(self) -> str:
        return f"{self.library}-{self.precision}"


EAGER = Runtime()


def _setting(variable: str, choices: tuple[str, ...]) -> str:
    value = os.environ.get(variable, "").strip().lower() or "auto"
    if value not in ("auto", *choices):
        raise AcclimateError(f"{variable} is {value!r}. Choose from: auto, {', '.join(choices)}.")
    return value


def wanted_library() -> str:
    return _setting("ACCLIMATE_RUNTIME", get_args(Library))


def wanted_precision() -> str:
    return _setting("ACCLIMATE_PRECISION", get_args(Precision))


def cpu_has_bfloat16() -> bool:
    """Other CPUs only emulate it, far more slowly than float32."""
    import torch

    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def _has_openvino() -> bool:
    found = importlib.util.find_spec("openvino") is not None
    if not found and wanted_library() == "openvino":
        raise AcclimateError("ACCLIMATE_RUNTIME=openvino needs OpenVINO: pip install openvino")
    return found


def conversions(device: torch.device) -> list[Runtime]:
    """Those allowed here, the fastest first."""
    if device.type != "cpu" or wanted_library() == "torch" or not _has_openvino():
        return []
    wanted = wanted_precision()
    halved = wanted == "bfloat16" or (wanted == "auto" and cpu_has_bfloat16())
    precisions: list[Precision] = ["bfloat16", "float32"] if halved else ["float32"]
    return [Runtime(library="openvino", precision=precision) for precision in precisions]


def seconds_saved(runtime: Runtime, eager_seconds: float) -> float:
    """By a conversion, less its own cost."""
    return eager_seconds * (1 - 1 / GAINS[runtime.precision]) - CONVERSION_SECONDS


# What work costs in seconds: calculated from operation counts, or measured under a budget.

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
        return cls(device, per_device * world_size())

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
        return cls(device, MATRIX_EFFICIENCY * flops * world_size())

    def inference_seconds(self, flops_per_item: float, items: float) -> float:
        return flops_per_item * items / self.flops

    def embedding_seconds(self, flops_per_item: float, items: int) -> float:
        """For a frozen, pretrained encoder, which is converted if that saves time."""
        eager = self.inference_seconds(flops_per_item, items)
        runtimes = conversions(self.device)
        return eager - max([0, *(seconds_saved(one, eager) for one in runtimes)])

    def embeddable(self, flops_per_item: float, seconds: float) -> int:
        """The inverse of `embedding_seconds`."""
        after = seconds - CONVERSION_SECONDS
        gains = [GAINS[one.precision] for one in conversions(self.device)]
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
