"""Choosing the device, and the settings that make it fast."""

import os

import torch
from torch import nn

from acclimate.errors import AcclimateError
from acclimate.runtime import process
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
        torch.backends.cudnn.benchmark |= process.tuned.is_set()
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
