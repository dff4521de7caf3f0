"""Choosing the device, and the settings that make it fast."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from acclimate.errors import AcclimateError
from acclimate.runtime.acceleration import cpu_has_bfloat16


def pick_device() -> torch.device:
    """CUDA, else MPS, else the CPU, unless ACCLIMATE_DEVICE names one."""
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    kind = os.environ.get("ACCLIMATE_DEVICE") or next(k for k, there in available.items() if there)
    if not available.get(kind):
        choices = ", ".join(name for name, there in available.items() if there)
        raise AcclimateError(f"ACCLIMATE_DEVICE is {kind!r}, but this machine has: {choices}.")
    if kind == "cuda":
        return torch.device(kind, int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    return torch.device(kind)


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


def tune_process() -> None:
    """Process-wide settings, so only the command applies them, never the library."""
    torch.backends.cudnn.benchmark = True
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
