"""The ways to run a frozen encoder, and which of them this machine and its settings allow."""

from __future__ import annotations

import importlib.util
import os
from typing import TYPE_CHECKING, Literal, get_args

from acclimate.errors import AcclimateError
from acclimate.runtime.settings import Settings

if TYPE_CHECKING:
    import torch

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
