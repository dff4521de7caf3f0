"""Importing the libraries that report their use to their makers by default."""

import importlib
import os
import sys
from typing import Any

_CONVERTER = "openvino.tools.ovc"


def _converter_on_request(name: str) -> Any:
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return importlib.import_module(_CONVERTER).convert_model


def silent_openvino() -> Any:
    """OpenVINO without its converter, the only part that loads `openvino_telemetry`.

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
    """Only this variable, read as it starts, stops its uploader and its stored device id."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return importlib.import_module("onnxruntime")


def silent_mlflow() -> Any:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    return importlib.import_module("mlflow")
