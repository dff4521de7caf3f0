"""Target accuracy from label-free signals. benchmarks/verdict.py fits and scores the constants."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

FLOOR = 0.05
"""No signal is taken to be lower, and no interval is scaled as if the error rate were."""


@dataclass(frozen=True)
class Estimate:
    accuracy: float
    interval: tuple[float, float]


def shortfalls(signals: Mapping[str, float], model: str) -> np.ndarray:
    """The logarithms of two signals, each of which is 1 for a flawless model."""
    names = (f"{model}_support", f"{model}_backing")
    return np.log(np.clip([signals[name] for name in names], FLOOR, 1))


@dataclass(frozen=True)
class Calibration:
    """Accuracy is a product of powers of the signals, so that each can only lower it."""

    powers: tuple[float, ...] = (0.28, 0.67)
    below: float = 0.39
    above: float = 0.25
    """The interval's reach, in units of `scale`."""

    def accuracy(self, signals: Mapping[str, float], model: str) -> float:
        return float(np.exp(shortfalls(signals, model) @ self.powers))

    @staticmethod
    def scale(accuracy: float) -> float:
        """The lower an estimate, the further off it tends to be."""
        return float(np.sqrt(max(FLOOR, 1 - accuracy)))

    def estimate(self, signals: Mapping[str, float], model: str, items: int) -> Estimate:
        accuracy = self.accuracy(signals, model)
        # Signals from a handful of items say little, however good they look.
        low, high = (
            np.hypot(reach * self.scale(accuracy), 1 / items**0.75)
            for reach in (self.below, self.above)
        )
        return Estimate(accuracy, (max(0.0, accuracy - low), min(1.0, accuracy + high)))
