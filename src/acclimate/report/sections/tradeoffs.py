"""What another threshold would cost on the target, by the model's own probabilities."""

from typing import Any

import numpy as np

from acclimate.runs.run import Run
from acclimate.runs.summary import Summary
from acclimate.saved.predictions import Predicted, best_known_accuracy, positive_class, usual_shares

POINTS = 60


def _running(order: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Counts of items, and the sum of `values` over so many, from the highest by `order`."""
    counts = np.unique(np.linspace(len(values) / POINTS, len(values), POINTS).astype(int).clip(1))
    return counts, values[np.argsort(-order, kind="stable")].cumsum()[counts - 1]


def values(run: Run, summary: Summary) -> dict[str, Any] | None:
    if not (summary.classes and summary.counts.target):
        return None
    shares = usual_shares(summary, summary.runnable)
    predicted = Predicted.of_run(run, tuple(summary.classes), summary.runnable, shares)
    accuracy = best_known_accuracy(summary, summary.runnable)
    counts, errors = _running(predicted.priority, predicted.error_chances(accuracy))
    found: dict[str, Any] = {
        "accepting": np.column_stack([counts / counts[-1], errors / counts]).tolist(),
        "flagging": None,
    }
    if (positive := positive_class(summary)) is not None and predicted.probabilities is not None:
        chances, is_flagged = predicted.chances_of(positive, accuracy), predicted.chosen == positive
        counts, hits = _running(predicted.probabilities[:, positive], chances)
        own = chances[is_flagged].sum()
        found |= {
            "positive": summary.classes[positive],
            "flagging": np.column_stack([hits / hits[-1], hits / counts]).tolist(),
            "in_use": (own / hits[-1], own / is_flagged.sum()) if is_flagged.any() else None,
        }
    return found
