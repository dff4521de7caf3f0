"""Tensors in the files of `runs.array_files`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acclimate.runs import array_files


def as_arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}


def digest(tensors: Mapping[str, Tensor], notes: str = "") -> str:
    return array_files.digest(as_arrays(tensors), notes)


def save_tensors(path: Path, tensors: Mapping[str, Tensor], notes: dict[str, Any]) -> None:
    array_files.save_arrays(path, as_arrays(tensors), notes)


def load_tensors(path: Path, remedy: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    arrays, notes = array_files.load_arrays(path, remedy)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, notes
