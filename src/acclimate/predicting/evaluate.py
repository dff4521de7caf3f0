"""Scoring a model on labelled items. Nothing here ever feeds back into training."""

import math
from typing import Any, get_args

import numpy as np
import pandas as pd
import torch

from acclimate.data.domains import class_numbers
from acclimate.data.items import Items
from acclimate.data.pool import blocks
from acclimate.data.sheets import OTHER
from acclimate.data.tables import listing
from acclimate.deep.attacks import Norm, survivors
from acclimate.deep.network import Network
from acclimate.deep.seeding import reseed
from acclimate.errors import AcclimateError
from acclimate.modalities.registry import modality_of
from acclimate.predicting.prediction import probabilities_of, readable_blocks
from acclimate.runtime.progress import say, track, warn
from acclimate.tasks.classification import metrics
from acclimate.tasks.classification.aim import checked_metric, checked_positive, usual_positive
from acclimate.tasks.classification.decision import Decision
from acclimate.tasks.classification.findings import findings

CALIBRATION_BINS = 10
LARGEST_CONFUSION = 1000
ATTACK_STEPS, ATTACK_RESTARTS = 20, 2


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


def _true_classes(model: Network, items: Items) -> np.ndarray:
    truth = class_numbers(items.known_labels, model.classes)
    if unknown := sorted(set(items.known_labels[truth < 0])):
        message = f"Classes of {items.name} that the model does not know: {listing(unknown)}."
        if (truth < 0).all() and OTHER not in model.classes:
            raise AcclimateError(f"{message} It knows {listing(model.classes, 10)}.")
        if OTHER in model.classes:
            say(f"{message} For their {(truth < 0).sum()} items, {OTHER} is the right answer.")
            return np.where(truth < 0, model.classes.index(OTHER), truth)
        warn(f"{message} Their {(truth < 0).sum()} items count as mistakes.")
    return truth


def _confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> list[list[int]]:
    from sklearn.metrics import confusion_matrix  # Slow to import, and predict does without it.

    if classes > LARGEST_CONFUSION or (truth < 0).all():
        return []
    return confusion_matrix(truth, predicted, labels=range(classes)).tolist()


def _findings(
    model: Network, asked: Decision, probabilities: np.ndarray, truth: np.ndarray
) -> dict[str, Any]:
    """Many classes are ranked one by one only on request, since that takes a while."""
    if asked.positive is None:
        counts = np.bincount(truth[truth >= 0], minlength=len(model.classes))
        asked = asked.model_copy(update={"positive": usual_positive(model.classes, counts)})
    if asked == Decision():
        return {}
    return findings(asked, probabilities, truth, model.classes, model.decision)


def _unknowns(model: Network, probabilities: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
    if OTHER not in model.classes:
        return {}
    other, predicted = model.classes.index(OTHER), model.decision.choose(probabilities)
    known, scored = truth != other, (other, probabilities, predicted, truth)
    return {
        "unknown_share": float(np.mean(~known)),
        "unknown_recall": metrics.score("recall", *scored),
        "novelty_auroc": metrics.score("auc", *scored),
        "known_accuracy": float(np.mean((predicted == truth)[known])) if known.any() else None,
    }


def score(
    model: Network, items: Items, metric: str | None = None, positive: object = None
) -> dict[str, Any]:
    """`confusion[i][j]` counts items of class i predicted as class j, in `classes` order.

    Another `metric` or `positive` class than the run's changes what is scored, and no label.
    """
    rule = model.decision
    asked = Decision(
        metric=checked_metric(metric or rule.metric),
        positive=rule.positive if positive is None else checked_positive(positive, model.classes),
    )
    truth = _true_classes(model, items)
    results = probabilities_of(model, items)
    truth, predicted = truth[results.positions], rule.choose(results.values)
    by_class = pd.Series(predicted == truth).groupby(truth).mean().drop(-1, errors="ignore")
    per_class = {model.classes[number]: float(share) for number, share in by_class.items()}
    calibration = _calibration(rule.confidence(results.values), predicted == truth)
    gaps = sum(abs(b["confidence"] - b["accuracy"]) * b["count"] for b in calibration)
    return {
        "accuracy": float(np.mean(predicted == truth)),
        "count": len(truth),
        "balanced_accuracy": float(np.mean(list(per_class.values()) or [0])),
        "per_class_accuracy": per_class,
        "classes": list(model.classes),
        "confusion": _confusion(truth, predicted, len(model.classes)),
        "calibration_error": gaps / len(truth),
        "calibration": calibration,
        **_findings(model, asked, results.values, truth),
        **_unknowns(model, results.values, truth),
    }


def check_attack(model: Network, attack: str | None, epsilon: float | None) -> None:
    if (attack is None) != (epsilon is None):
        raise AcclimateError("--attack and --epsilon go together, as in --attack l2 --epsilon 0.5.")
    if attack is None or epsilon is None:
        return
    if attack not in get_args(Norm):
        raise AcclimateError(f"Unknown attack {attack!r}. Choose l2 or linf.")
    if not 0 <= epsilon < math.inf:
        raise AcclimateError(f"--epsilon must be zero or more, not {epsilon:g}.")
    if attack == "linf" and epsilon > 1:
        raise AcclimateError(
            f"--epsilon is in pixel units from 0 to 1; {epsilon:g}/255 is {epsilon / 255:.4f}."
        )
    if not model.layout.attackable:
        called = modality_of(model.layout.kind).called
        raise AcclimateError(f"Attacks work on pixels, and this run's model takes {called}.")


def robust_accuracy(
    model: Network,
    items: Items,
    norm: Norm,
    epsilon: float,
    steps: int = ATTACK_STEPS,
    restarts: int = ATTACK_RESTARTS,
) -> float:
    truth = class_numbers(items.known_labels, model.classes)
    held = total = 0
    with torch.random.fork_rng(devices=[]), track("Attacking", len(items)) as done:
        reseed(model.device, "attack")
        for block in readable_blocks(model, items):
            labels = truth[block.positions]
            known = np.flatnonzero(labels >= 0)
            for part in blocks(len(known), model.layout.batch_size(model.device)):
                inputs = model.to_inputs(block.take(known[part]))
                wanted = torch.from_numpy(labels[known[part]]).to(model.device)
                held += len(survivors(model, inputs, wanted, norm, epsilon, steps, restarts))
            total += len(labels)
            done(total)
    return held / total
