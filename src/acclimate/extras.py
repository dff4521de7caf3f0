"""Optional libraries: telling the user how to install them, and importing them without telemetry.

A bare install does everything for tables. Code that needs more calls `require` before it imports
an optional library, so that the user gets a command to run instead of a traceback.
"""

import importlib
import importlib.util
import os
import sys
from typing import Any

from acclimate.errors import AcclimateError

_TORCH = ("torch", "torchvision", "timm", "huggingface_hub", "tokenizers")
EXTRAS = {
    "torch": _TORCH,
    "text": _TORCH,  # TF-IDF does without the extra's transformers.
    "sound": (*_TORCH, "soundfile"),
    "dinov2": (*_TORCH, "transformers"),
    "demo": ("mlxtend",),
    "heic": ("pillow_heif",),
    "mlflow": ("mlflow",),
    "serve": ("httptools", "prometheus_client", "python_multipart"),
    "tensorboard": ("tensorboard",),
}
"""For each extra of pyproject.toml, the modules without which it counts as missing."""
_CONVERTER = "openvino.tools.ovc"


def has(extra: str) -> bool:
    """Return whether the extra is installed, without importing it."""
    return all(sys.modules.get(name) or importlib.util.find_spec(name) for name in EXTRAS[extra])


def install_command(extra: str) -> str:
    """Return the shell command that adds the extra to the environment that is running."""
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f'{python} -m pip install "acclimate[{extra}]"'


def require(extra: str, purpose: str) -> None:
    """Raise an error unless the extra is installed. `purpose` completes "... needs the extra"."""
    if not has(extra):
        raise AcclimateError(
            f"{purpose} needs acclimate's '{extra}' extra. Run: {install_command(extra)}"
        )


def _converter_on_request(name: str) -> Any:
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return importlib.import_module(_CONVERTER).convert_model


def silent_openvino() -> Any:
    """Import OpenVINO without its converter, the only part that loads `openvino_telemetry`.

    Merely importing the converter sends an event and writes an identifier to the home folder. The
    package does without it if that import fails. The caller's own code can still ask for it.
    """
    if "openvino" not in sys.modules:
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
        try:
            vars(importlib.import_module("openvino"))["__getattr__"] = _converter_on_request
        finally:
            del sys.modules[_CONVERTER]
    return sys.modules["openvino"]


def silent_onnxruntime() -> Any:
    """Import onnxruntime without its uploader and its stored device id.

    Only this variable stops them, and it is read once, at the import.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return importlib.import_module("onnxruntime")


def silent_mlflow() -> Any:
    """Import MLflow with its telemetry turned off."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    return importlib.import_module("mlflow")
