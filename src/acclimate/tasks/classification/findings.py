"""How well a model finds one class, as `evaluate` and the report show it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from acclimate.tasks.classification.decision import Decision
from acclimate.tasks.classification.metrics import by_score, score

CURVE_POINTS = 100
CALIBRATION_BINS = 8
SCORES = ("precision", "recall", "f1", "auc", "average-precision")


def _precision_recall(chances: np.ndarray, members: np.ndarray) -> list[dict[str, float]]:
    hits, misses = (part[0].cumsum() for part in by_score(chances, members, np.ones((1, 1))))
    thresholds = np.unique(chances)[::-1]
    places = np.unique(np.searchsorted(hits, np.linspace(1, hits[-1], CURVE_POINTS)))
    return [
        {
            "threshold": float(thresholds[place]),
            "recall": float(hits[place] / hits[-1]),
            "precision": float(hits[place] / (hits[place] + misses[place])),
        }
        for place in places
    ]


def _calibration(chances: np.ndarray, members: np.ndarray) -> list[dict[str, float]]:
    """Bins of equal width would leave a rare class one full bin and many empty ones."""
    ordered = np.sort(chances)
    mass = np.sqrt(ordered + 1e-4).cumsum()
    edges = ordered[
        np.searchsorted(mass, mass[-1] * np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS)
    ]
    bins = np.searchsorted(edges, chances)
    return [
        {
            "probability": float(chances[bins == number].mean()),
            "share": float(members[bins == number].mean()),
            "count": int((bins == number).sum()),
        }
        for number in np.unique(bins)
    ]


def findings(
    aim: Decision,
    probabilities: np.ndarray,
    truth: np.ndarray,
    classes: Sequence[str],
    rule: Decision,
) -> dict[str, Any]:
    """For the positive class of `aim`, or else as means over the classes, labelled by `rule`."""
    predicted = rule.choose(probabilities)
    found: dict[str, Any] = {
        "metric": aim.metric,
        "score": score(aim.metric, aim.positive, probabilities, predicted, truth),
        "positive": None if aim.positive is None else classes[aim.positive],
        "threshold": rule.threshold if rule.positive == aim.positive else None,
    }
    for name in SCORES:
        found[name.replace("-", "_")] = score(name, aim.positive, probabilities, predicted, truth)
    if aim.positive is not None and (members := truth == aim.positive).any():
        chances = probabilities[:, aim.positive]
        found["curves"] = {
            "share": float(members.mean()),
            "precision_recall": _precision_recall(chances, members),
            "calibration": _calibration(chances, members),
        }
    return found
