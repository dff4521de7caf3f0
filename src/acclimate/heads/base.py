"""What every head shares. Its formula is written once, and runs on NumPy arrays or on tensors."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy array, or a tensor where `deep.head_module` has made the head into a module."""
BLOCK = 4096
LEAST_PROBABILITY = 1e-12


@dataclass(eq=False)
class Head(ABC):
    """Its fields are arrays, which are saved under their names. It is never changed once made."""

    kind: ClassVar[str]
    """Its name in model.json."""

    parts: "tuple[Head, ...]" = field(default=(), kw_only=True)
    """The heads that it builds on."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "parts" and not isinstance(value, str | None):
                is_real = np.asarray(value).dtype.kind == "f"
                setattr(self, name, np.asarray(value, np.float32 if is_real else None))

    @abstractmethod
    def scores(self, features: Array) -> Array:
        """float32 (N, features) to (N, outputs): for classes, their logits."""

    def for_tensors(self) -> "Head":
        """The same function, with a formula that tensors can follow."""
        return self

    def all_scores(self, features: np.ndarray) -> np.ndarray:
        """For any number of rows, a block at a time."""
        features = np.asarray(features, np.float32)
        blocks = np.split(features, range(BLOCK, len(features), BLOCK))
        return np.concatenate([self.scores(block) for block in blocks], dtype=np.float32)

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        return softmax(self.all_scores(features))


def library(array: Array) -> Any:
    """NumPy or torch. Formulas use only the functions that the two spell alike."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def softmax(logits: Array) -> Array:
    if not isinstance(logits, np.ndarray):
        return logits.softmax(1)
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def logarithm(probabilities: Array) -> Array:
    return library(probabilities).log(probabilities.clip(LEAST_PROBABILITY))


def padded(rows: Array, width: int, value: float = 0) -> Array:
    """With columns of `value` added, up to `width`."""
    xp = library(rows)
    column = xp.full_like(rows[:, :1], value)
    return xp.concatenate([rows, *[column] * (width - rows.shape[1])], 1)


def on_sphere(rows: Array, height: Array = 1) -> Array:
    """Onto a unit sphere, from a plane `height` above its centre.

    That keeps an item's distance from the centre, which a bare normalisation would lose. With few
    features the distance is most of the signal.
    """
    lifted = padded(rows / height, rows.shape[1] + 1, 1)
    return lifted / library(rows).sqrt((lifted * lifted).sum(1))[:, None]


def compressed(deviations: Array) -> Array:
    """Linear near zero and logarithmic beyond, so that one wild cell decides nothing."""
    return 2 * library(deviations).arcsinh(deviations / 2)
