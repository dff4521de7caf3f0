"""The device that networks run on: choosing it, the runtimes that it allows, and its speed.

Planning a table needs these types but no network, so torch is imported only where it is used.
"""

from __future__ import annotations

import importlib.util
import os
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import median_high
from typing import TYPE_CHECKING, Literal, get_args

from acclimate import compute
from acclimate.console import warn
from acclimate.errors import AcclimateError, first_line
from acclimate.settings import Settings

if TYPE_CHECKING:
    import torch


# Choosing and using a device

_warn_once = cache(warn)


@cache
def _cuda_fault(index: int) -> str | None:
    """Return why a GPU cannot be used, if so. torch calls it available even without kernels."""
    import torch

    try:
        torch.ones(1, device=torch.device("cuda", index)).add(1).item()
    except RuntimeError as error:
        return first_line(error)
    return None


def pick_device() -> torch.device:
    """Return CUDA, else MPS, else the CPU, unless ACCLIMATE_DEVICE names one."""
    import torch

    available = [kind for kind in ("cuda", "mps", "cpu") if getattr(torch, kind).is_available()]
    named = os.environ.get("ACCLIMATE_DEVICE")
    kind = named or available[0]
    if kind not in available:
        choices = ", ".join(available)
        raise AcclimateError(f"ACCLIMATE_DEVICE is {kind!r}, but this machine has: {choices}.")
    if kind != "cuda":
        return torch.device(kind)
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if fault := _cuda_fault(index):
        problem = (
            f"torch {torch.__version__} cannot run on this GPU ({fault}). Free the GPU, or install "
            "a build of torch that supports it"
        )
        if named or "LOCAL_RANK" in os.environ:  # One rank cannot leave the others.
            raise AcclimateError(f"{problem}, or set ACCLIMATE_DEVICE=cpu.")
        _warn_once(f"Using the CPU, since {problem}.")
        return torch.device("cpu")
    torch.backends.cudnn.benchmark |= compute.tuned.is_set()
    return torch.device(kind, index)


def place(module: torch.nn.Module, device: torch.device) -> None:
    """Move a module to a device, with its convolutions in the faster, channels-last layout."""
    import torch

    for part in module.to(device).modules():
        may_change = device.type != "mps" and not hasattr(part, "keeps_memory_layout")
        if isinstance(part, torch.nn.Conv2d) and may_change:
            part.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def keep_memory_layout(module: torch.nn.Module) -> None:
    """Exempt a user's own code from channels-last, under which `Tensor.view` often fails."""
    for part in module.modules():
        vars(part)["keeps_memory_layout"] = True


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device has bfloat16 in hardware. Emulated, it is slower than float32."""
    import torch

    if device.type == "cpu":
        return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def mixed_precision(device: torch.device, wanted: bool | None = None) -> torch.autocast:
    """Compute a block in bfloat16, which needs no loss scaling. By default only a GPU does."""
    import torch

    wanted = device.type == "cuda" if wanted is None else wanted
    return torch.autocast(device.type, torch.bfloat16, enabled=wanted and has_bfloat16(device))


def wait_for(device: torch.device) -> None:
    """Wait until the device has finished the work that was queued on it."""
    import torch

    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextmanager
def seeded(*keys: object, device: torch.device | None = None) -> Iterator[None]:
    """Seed the generators of the CPU and `device` for a block, then restore the caller's states."""
    import torch

    device = device or torch.device("cpu")
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        reseed(device, *keys)
        yield


def reseed(device: torch.device, *keys: object) -> None:
    """Seed the generators of the CPU and `device` from `keys`.

    `torch.manual_seed` would also queue a call for every absent accelerator, at every step.
    """
    import torch

    torch.default_generator.manual_seed(compute.derive(*keys))
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(compute.derive(*keys))


# The ways to run a frozen encoder

Library = Literal["torch", "openvino"]
Precision = Literal["float32", "bfloat16"]

OPENVINO_GAINS = {"float32": 1.15, "bfloat16": 3.0}
"""OpenVINO's speed over that of torch in float32, at the low end of what CPUs reach."""
CONVERSION_SECONDS = 3


class Runtime(Settings):
    """What computes a frozen encoder's features. A model records its own."""

    library: Library = "torch"
    precision: Precision = "float32"

    def seconds(self, eager_seconds: float) -> float:
        """Return the time to convert, and to do work that takes eager torch `eager_seconds`."""
        return eager_seconds / OPENVINO_GAINS[self.precision] + CONVERSION_SECONDS


EAGER = Runtime()


def _variable(name: str, choices: tuple[str, ...]) -> str:
    value = os.environ.get(name, "").strip().lower() or "auto"
    if value not in ("auto", *choices):
        raise AcclimateError(f"{name} is {value!r}. Choose from: auto, {', '.join(choices)}.")
    return value


def wanted_runtime() -> tuple[str, str]:
    """Return the library and the precision that the environment asks for. Either may be "auto"."""
    library = _variable("ACCLIMATE_RUNTIME", get_args(Library))
    return library, _variable("ACCLIMATE_PRECISION", get_args(Precision))


def conversions(device: torch.device) -> list[Runtime]:
    """Return the OpenVINO runtimes that this machine and its settings allow, the fastest first."""
    library, wanted = wanted_runtime()
    if device.type != "cpu" or library == "torch":
        return []
    if not importlib.util.find_spec("openvino"):
        if library == "openvino":
            raise AcclimateError("ACCLIMATE_RUNTIME=openvino needs OpenVINO: pip install openvino")
        return []
    halved = wanted == "bfloat16" or (wanted == "auto" and has_bfloat16(device))
    precisions: list[Precision] = ["bfloat16", "float32"] if halved else ["float32"]
    return [Runtime(library="openvino", precision=precision) for precision in precisions]


# What work costs in seconds

CPU_FLOPS_PER_THREAD = 52e9
ACCELERATOR_FLOPS = {"cuda": 15e12, "mps": 1e12}
STEP_OVERHEAD_SECONDS = 0.006
TRAINING_EFFICIENCY = 0.75
MATRIX_EFFICIENCY = 0.8
"""What a whole network reaches of the speed of one large matrix product."""


@dataclass(frozen=True)
class ItemCost:
    """The work that one item takes."""

    flops: float
    """The operations in one pass through the encoder."""
    traffic: float
    """Views and normalisation are bound by memory. This is their cost in FLOPs."""


@dataclass(frozen=True)
class Speed:
    """How many FLOPs a second a network gets from the devices of all ranks."""

    device: torch.device
    flops: float

    @classmethod
    def of(cls, device: torch.device, measure: bool = False) -> Speed:
        """Return the typical speed of such a device, or with `measure` the speed of this CPU.

        The typical speed is the same on every run, so the same command gives the same model.
        """
        import torch

        on_cpu = CPU_FLOPS_PER_THREAD * torch.get_num_threads() ** 0.9
        if measure and device.type == "cpu":
            left, right = torch.ones(2048, 512), torch.ones(512, 1024)
            seconds = median_high(timeit.repeat(lambda: left @ right, number=1, repeat=12))
            on_cpu = MATRIX_EFFICIENCY * 2 * left.numel() * right.shape[1] / seconds
        return cls(device, ACCELERATOR_FLOPS.get(device.type, on_cpu) * compute.world_size())

    def inference_seconds(self, flops_per_item: float, items: float) -> float:
        """Return the time of forward passes in eager torch."""
        return flops_per_item * items / self.flops

    def embedding_seconds(self, flops_per_item: float, items: int) -> float:
        """Return the time of a frozen, pretrained encoder, converted if that is quicker."""
        eager = self.inference_seconds(flops_per_item, items)
        return min([eager, *(runtime.seconds(eager) for runtime in conversions(self.device))])

    def embeddable(self, flops_per_item: float, seconds: float) -> int:
        """Return how many items fit into `seconds`: the inverse of `embedding_seconds`."""
        gains = [OPENVINO_GAINS[runtime.precision] for runtime in conversions(self.device)]
        eager = max([seconds, *((seconds - CONVERSION_SECONDS) * gain for gain in gains)])
        return int(eager / self.inference_seconds(flops_per_item, 1))

    def step_seconds(self, passes: float, item: ItemCost) -> float:
        """Return the time of a training step that is worth `passes` forward passes of one item."""
        arithmetic = item.flops / (TRAINING_EFFICIENCY * self.flops)
        return STEP_OVERHEAD_SECONDS + passes * (arithmetic + item.traffic / self.flops)


@dataclass(frozen=True)
class Budget:
    """The time that a run may take, and the speed at which to spend it."""

    seconds: float
    is_stated: bool = False
    """Whether the user gave the time. Only then is the speed measured."""
    device: torch.device | None = None

    @cached_property
    def speed(self) -> Speed:
        """The devices' speed. Finding it loads torch, so work without a network never asks."""
        device = self.device or pick_device()
        return compute.on_writer(lambda: Speed.of(device, self.is_stated))
