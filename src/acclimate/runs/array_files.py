"""Arrays and JSON notes in one checksummed safetensors file. Nothing is ever unpickled."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

from acclimate.errors import AcclimateError
from acclimate.runs.files import FORMAT_VERSION, check_version, write_bytes

RESTORE = "Restore it from a copy of the run."
T = TypeVar("T")


def digest(arrays: Mapping[str, np.ndarray], notes: str = "") -> str:
    hashed = hashlib.sha256(notes.encode())
    for name in sorted(arrays):
        hashed.update(name.encode())
        hashed.update(np.ascontiguousarray(arrays[name]).reshape(-1).data)
    return hashed.hexdigest()


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray], notes: dict[str, Any]) -> None:
    plain = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    text = json.dumps(notes)
    header = {"format_version": str(FORMAT_VERSION), "notes": text, "sha256": digest(plain, text)}
    write_bytes(path, safetensors.numpy.save(plain, header))


def load_arrays(path: Path, remedy: str = RESTORE) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "np") as file:
            header = file.metadata()
            # Copies: the originals may keep the file mapped, and Windows then cannot replace it.
            arrays = {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
        version = int(header["format_version"])
        intact = version != FORMAT_VERSION or header["sha256"] == digest(arrays, header["notes"])
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError):
        intact = False
    if not intact:
        raise AcclimateError(f"{path} is missing or damaged. {remedy}")
    check_version(version, path)
    return arrays, json.loads(header["notes"])


def section(arrays: Mapping[str, T], prefix: str) -> dict[str, T]:
    return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
