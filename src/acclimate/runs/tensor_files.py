"""Tensors and JSON notes in one checksummed safetensors file. Nothing is ever unpickled."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from acclimate.errors import AcclimateError
from acclimate.runs.files import FORMAT_VERSION, check_version, write_bytes


def digest(tensors: Mapping[str, Tensor], notes: str = "") -> str:
    hashed = hashlib.sha256(notes.encode())
    for name in sorted(tensors):
        hashed.update(name.encode())
        flat = tensors[name].detach().cpu().contiguous().view(-1)
        # A tensor of under two elements counts as contiguous whatever its stride.
        hashed.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def save_tensors(path: Path, tensors: Mapping[str, Tensor], notes: dict[str, Any]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in plain.values())
    for name, tensor in plain.items():
        if users[tensor.untyped_storage().data_ptr()] > 1:  # safetensors refuses shared memory.
            plain[name] = tensor.clone()
    text = json.dumps(notes)
    header = {"format_version": str(FORMAT_VERSION), "notes": text, "sha256": digest(plain, text)}
    write_bytes(path, safetensors.torch.save(plain, header))


def load_tensors(path: Path, remedy: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata()
            # Copies: the originals keep the file mapped, and Windows then cannot replace it.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        version = int(header["format_version"])
        intact = version != FORMAT_VERSION or header["sha256"] == digest(tensors, header["notes"])
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError):
        intact = False
    if not intact:
        raise AcclimateError(f"{path} is missing or damaged. {remedy}")
    check_version(version, path)
    return tensors, json.loads(header["notes"])


def section(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
