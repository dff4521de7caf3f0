"""What the two models make of a sample of each domain. The verdict and report read only this."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import torch

from acclimate.storage.tensor_files import load_tensors, save_tensors, section


@dataclass(frozen=True)
class Sight:
    source: np.ndarray
    """(source sample, D) features."""
    target: np.ndarray
    """(target sample, D) features."""
    probabilities: np.ndarray
    """(target sample, classes)."""


@dataclass(frozen=True)
class Evidence:
    baseline: Sight
    adapted: Sight
    source_labels: np.ndarray
    held_out: np.ndarray
    """The source-only model's probabilities for source items it did not train on."""
    held_out_labels: np.ndarray
    committee: np.ndarray
    """Target probabilities from self-trainers on the source-only model's features."""
    agreement: float
    stated_shares: np.ndarray | None

    def save(self, path: Path) -> None:
        arrays = {
            name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        for model in ("baseline", "adapted"):
            arrays |= {
                f"{model}.{name}": value for name, value in vars(getattr(self, model)).items()
            }
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        save_tensors(path, tensors, {"agreement": self.agreement})

    @classmethod
    def load(cls, path: Path) -> "Evidence":
        tensors, notes = load_tensors(path, "Restore it from a copy of the run.")
        values = {name: tensor.numpy() for name, tensor in tensors.items()} | notes
        for model in ("baseline", "adapted"):
            values[model] = Sight(
                **{k: v.numpy() for k, v in section(tensors, f"{model}.").items()}
            )
        return cls(**{field.name: values.get(field.name) for field in fields(cls)})  # type: ignore[arg-type]
