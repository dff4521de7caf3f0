"""Target accuracy without labels: held-out source accuracy, less what the warning signs cost."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from acclimate.runs.summary import Estimate

Signals = Mapping[str, float]


@dataclass(frozen=True)
class Calibration:
    """Fitted by benchmarks/verdict.py. The weights are those of `warning_signs`."""

    weights: tuple[float, ...] = (0.31, 0.07, 0.34, 0.84)
    below: float = 0.37
    above: float = 0.37
    """The interval's reach, in units of `doubt`."""


def warning_signs(signals: Signals, model: str) -> np.ndarray:
    """Each is 0 where the target is like the source, and at most 1."""
    shift = signals["shift"]
    return np.array(
        [
            shift * (1 - signals[f"{model}_forward"]),
            shift * signals["changed"],
            shift * signals["changed"] * (model == "baseline"),
            shift * max(0, signals["lost_confidence"]),
        ]
    )


def starting_accuracy(signals: Signals) -> float:
    """Calibrated confidence follows accuracy while the target is a selection from the source."""
    return signals["source_accuracy"] - (1 - signals["shift"]) * signals["lost_confidence"]


def doubt(signals: Signals, model: str) -> float:
    """Grows with the shift, the models' disagreement and the share that lies outside the source."""
    dispute, disagreement, *_ = warning_signs(signals, model)
    return float(dispute + disagreement + (signals["shift"] + signals["outside"]) / 8)


def sampling_margin(signals: Signals) -> float:
    """Two standard errors: of the held-out accuracy, and of a target this small."""
    held_out, target = signals["held_out_items"], signals["target_items"]
    accuracy = (signals["source_accuracy"] * held_out + 2) / (held_out + 4)
    variance = accuracy * (1 - accuracy) * (1 / held_out + 1 / target)
    # A handful of items cannot show a shift either, however large it is.
    return float(2 * np.sqrt(variance) + 2 / target)


def estimate(signals: Signals, model: str, fitted: Calibration | None = None) -> Estimate:
    """`model` is "baseline" or "adapted"."""
    fitted, start = fitted or Calibration(), starting_accuracy(signals)
    loss = warning_signs(signals, model) @ fitted.weights
    accuracy = float(np.clip(start - loss, min(start, signals["chance"]), 1))
    low, high = (
        float(np.hypot(reach * doubt(signals, model), sampling_margin(signals)))
        for reach in (fitted.below, fitted.above)
    )
    return Estimate(
        accuracy=accuracy, interval=(max(0.0, accuracy - low), min(1.0, accuracy + high))
    )
