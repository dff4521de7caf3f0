"""Choosing the device, and the settings that make it fast."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from acclimate import compute as process
from acclimate.compute import cpu_has_bfloat16, derive
from acclimate.console import warn
from acclimate.errors import AcclimateError

# Choosing the device, and the settings that make it fast.

_warn_once = functools.cache(warn)


@functools.cache
def _cuda_fault(index: int) -> str | None:
    """A card counts as available even if this build of torch has no kernels for it."""
    try:
        torch.ones(1, device=torch.device("cuda", index)).add(1).item()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def pick_device() -> torch.device:
    """CUDA, else MPS, else the CPU, unless ACCLIMATE_DEVICE names one."""
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    named = os.environ.get("ACCLIMATE_DEVICE")
    kind = named or next(k for k, there in available.items() if there)
    if not available.get(kind):
        choices = ", ".join(name for name, there in available.items() if there)
        raise AcclimateError(f"ACCLIMATE_DEVICE is {kind!r}, but this machine has: {choices}.")
    if kind != "cuda":
        return torch.device(kind)
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if fault := _cuda_fault(index):
        problem = (
            f"torch {torch.__version__} cannot run on this GPU ({fault}). Free the card or install "
            "a build of torch that supports it"
        )
        if named or "LOCAL_RANK" in os.environ:  # One rank cannot leave the others.
            raise AcclimateError(f"{problem}, or set ACCLIMATE_DEVICE=cpu.")
        _warn_once(f"Using the CPU, since {problem}.")
        return torch.device("cpu")
    torch.backends.cudnn.benchmark |= process.tuned.is_set()
    return torch.device(kind, index)


def place(module: nn.Module, device: torch.device) -> None:
    module.to(device)
    if device.type != "mps":
        for part in module.modules():
            if isinstance(part, nn.Conv2d):
                part.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has_bfloat16()


def mixed_precision(device: torch.device, wanted: bool | None = None) -> torch.autocast:
    """bfloat16, which needs no loss scaling. Unless told, only a GPU uses it."""
    wanted = device.type == "cuda" if wanted is None else wanted
    return torch.autocast(device.type, torch.bfloat16, enabled=wanted and has_bfloat16(device))


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


# Seeding torch from the keys that all randomness derives from.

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
