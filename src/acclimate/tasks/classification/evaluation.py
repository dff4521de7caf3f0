"""Scoring probabilities against known classes, as `evaluate` reports it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.domains import class_numbers
from acclimate.data.sheets import OTHER
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.runtime.progress import say, warn
from acclimate.tasks.classification import metrics
from acclimate.tasks.classification.aim import usual_positive
from acclimate.tasks.classification.decision import Decision
from acclimate.tasks.classification.findings import findings

CALIBRATION_BINS = 10
LARGEST_CONFUSION = 1000


def _calibration(confidence: np.ndarray, correct: np.ndarray) -> list[dict[str, float]]:
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return [
        {
            "confidence": float(confidence[bins == number].mean()),
            "accuracy": float(correct[bins == number].mean()),
            "count": int((bins == number).sum()),
        }
        for number in np.unique(bins)
    ]


def true_classes(classes: Sequence[str], labels: np.ndarray, name: str) -> np.ndarray:
    truth = class_numbers(labels, classes)
    if unknown := sorted(set(labels[truth < 0])):
        message = f"Classes of {name} that the model does not know: {listing(unknown)}."
        if (truth < 0).all() and OTHER not in classes:
            raise AcclimateError(f"{message} It knows {listing(classes, 10)}.")
        if OTHER in classes:
            say(f"{message} For their {(truth < 0).sum()} items, {OTHER} is the right answer.")
            return np.where(truth < 0, classes.index(OTHER), truth)
        warn(f"{message} Their {(truth < 0).sum()} items count as mistakes.")
    return truth


def always_guessing(classes: Sequence[str], truth: np.ndarray) -> dict[str, Any]:
    counts = np.bincount(truth[truth >= 0], minlength=len(classes))
    share = float(counts.max() / len(truth))
    return {"commonest_class": classes[int(counts.argmax())], "commonest_accuracy": share}


def _confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> list[list[int]]:
    from sklearn.metrics import confusion_matrix  # Slow to import, and predict does without it.

    if classes > LARGEST_CONFUSION or (truth < 0).all():
        return []
    return confusion_matrix(truth, predicted, labels=range(classes)).tolist()


def _findings(
    classes: Sequence[str],
    rule: Decision,
    asked: Decision,
    probabilities: np.ndarray,
    truth: np.ndarray,
) -> dict[str, Any]:
    """Many classes are ranked one by one only on request, since that takes a while."""
    if asked.positive is None:
        counts = np.bincount(truth[truth >= 0], minlength=len(classes))
        asked = asked.model_copy(update={"positive": usual_positive(classes, counts)})
    if asked == Decision():
        return {}
    return findings(asked, probabilities, truth, classes, rule)


def _unknowns(
    classes: Sequence[str], rule: Decision, probabilities: np.ndarray, truth: np.ndarray
) -> dict[str, Any]:
    if OTHER not in classes:
        return {}
    other, predicted = classes.index(OTHER), rule.choose(probabilities)
    known, scored = truth != other, (other, probabilities, predicted, truth)
    return {
        "unknown_share": float(np.mean(~known)),
        "unknown_recall": metrics.score("recall", *scored),
        "novelty_auroc": metrics.score("auc", *scored),
        "known_accuracy": float(np.mean((predicted == truth)[known])) if known.any() else None,
    }


def evaluation(
    classes: Sequence[str],
    rule: Decision,
    asked: Decision,
    probabilities: np.ndarray,
    truth: np.ndarray,
) -> dict[str, Any]:
    """`confusion[i][j]` counts items of class i predicted as class j, in `classes` order.

    Labels are given by `rule`. Another metric or positive class in `asked` changes what is scored.
    """
    predicted = rule.choose(probabilities)
    by_class = pd.Series(predicted == truth).groupby(truth).mean().drop(-1, errors="ignore")
    per_class = {classes[number]: float(share) for number, share in by_class.items()}
    calibration = _calibration(rule.confidence(probabilities), predicted == truth)
    gaps = sum(abs(b["confidence"] - b["accuracy"]) * b["count"] for b in calibration)
    return {
        "accuracy": float(np.mean(predicted == truth)),
        "count": len(truth),
        **always_guessing(classes, truth),
        "balanced_accuracy": float(np.mean(list(per_class.values()) or [0])),
        "per_class_accuracy": per_class,
        "classes": list(classes),
        "confusion": _confusion(truth, predicted, len(classes)),
        "calibration_error": gaps / len(truth),
        "calibration": calibration,
        **_findings(classes, rule, asked, probabilities, truth),
        **_unknowns(classes, rule, probabilities, truth),
    }
