"""How a model's probabilities become a label."""

import json
from collections.abc import Sequence
from typing import Literal

import numpy as np

from acclimate.runtime.settings import Settings

Metric = Literal["accuracy", "balanced-accuracy", "f1", "auc", "average-precision"]


class Decision(Settings):
    """With neither a threshold nor weights, the label is the likeliest class."""

    metric: Metric = "accuracy"
    positive: int | None = None
    """A position among the model's classes. Without one, a metric is a mean over the classes."""
    threshold: float | None = None
    """The positive class is chosen from this probability on, and otherwise the likeliest other."""
    weights: tuple[float, ...] | None = None
    """One for each class. The label is the class with the largest weighted probability."""

    @property
    def is_likeliest(self) -> bool:
        return self.threshold is None and not self.weights

    def choose(self, probabilities: np.ndarray) -> np.ndarray:
        """(N, classes) to N positions among the classes."""
        if self.threshold is not None:
            is_positive = probabilities[:, self.positive] >= self.threshold
            probabilities = probabilities.copy()
            probabilities[:, self.positive] = np.where(is_positive, 2, -1)
        elif self.weights:
            probabilities = probabilities * self.weights
        return np.asarray(probabilities.argmax(1))

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """The probability of each chosen label."""
        return np.asarray(probabilities[np.arange(len(probabilities)), self.choose(probabilities)])

    def notes(self, classes: Sequence[str]) -> dict[str, str]:
        """For an exported file's metadata."""
        notes = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in self.model_dump(exclude_defaults=True).items()
        }
        return notes | ({} if self.positive is None else {"positive": classes[self.positive]})


LIKELIEST = Decision()
