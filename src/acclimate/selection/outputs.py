"""What the two models make of a sample of each domain. The verdict and report read only this."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from acclimate.runs.array_files import load_arrays, save_arrays, section

SAMPLE_ITEMS = 3000


@dataclass(frozen=True)
class ModelOutputs:
    source: np.ndarray
    """(source sample, D) features."""
    target: np.ndarray
    """(target sample, D) features."""
    probabilities: np.ndarray
    """(target sample, classes)."""


@dataclass(frozen=True)
class HeldOut:
    """The source-only model on source items that it did not learn from."""

    probabilities: np.ndarray
    labels: np.ndarray

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.probabilities.argmax(1) == self.labels))


@dataclass(frozen=True)
class Comparison:
    baseline: ModelOutputs
    adapted: ModelOutputs
    source_labels: np.ndarray
    held_out: HeldOut
    stated_priors: np.ndarray | None = None
    measured: np.ndarray | None = None
    """Of a table's features, those that are quantities and not indicators."""
    untrained: np.ndarray | None = None
    """The target's features before any training, if the source-only model's encoder was trained."""

    def quantities(self, features: np.ndarray) -> np.ndarray:
        return np.ones(features.shape[1], bool) if self.measured is None else self.measured

    def save(self, path: Path) -> None:
        arrays = {
            name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        arrays |= {"held_out": self.held_out.probabilities, "held_out_labels": self.held_out.labels}
        for model in ("baseline", "adapted"):
            arrays |= {f"{model}.{name}": v for name, v in vars(getattr(self, model)).items()}
        if "stated_priors" in arrays:
            arrays["stated_shares"] = arrays.pop("stated_priors")
        save_arrays(path, arrays, {})

    @classmethod
    def load(cls, path: Path) -> "Comparison":
        arrays, _ = load_arrays(path)
        baseline, adapted = (ModelOutputs(**section(arrays, m)) for m in ("baseline.", "adapted."))
        return cls(
            baseline,
            adapted,
            arrays["source_labels"],
            HeldOut(arrays["held_out"], arrays["held_out_labels"]),
            arrays.get("stated_shares"),
            arrays.get("measured"),
            arrays.get("untrained"),
        )
