"""Classification: a label is one of some classes, and predictions are their probabilities."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from acclimate.console import say, warn
from acclimate.data.domains import class_numbers, find_classes
from acclimate.data.items import Items
from acclimate.data.label_files import OTHER, Sheet
from acclimate.data.labels import check_classes, natural_order
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.models.heads import Array, padded, softmax
from acclimate.models.tasks import decision as thresholds
from acclimate.models.tasks import metrics
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.decision import aim, checked_metric, checked_positive, usual_positive
from acclimate.models.tasks.metrics import LIKELIEST, Decision, by_score, score

# How well a model finds one class, as `evaluate` and the report show it.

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


# Scoring probabilities against known classes, as `evaluate` reports it.

EVALUATION_CALIBRATION_BINS = 10
LARGEST_CONFUSION = 1000


def _evaluation_calibration(confidence: np.ndarray, correct: np.ndarray) -> list[dict[str, float]]:
    bins = np.minimum(
        (confidence * EVALUATION_CALIBRATION_BINS).astype(int), EVALUATION_CALIBRATION_BINS - 1
    )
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
    calibration = _evaluation_calibration(rule.confidence(probabilities), predicted == truth)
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


# Classification: a label is one of some classes, and predictions are their probabilities.


@dataclass(frozen=True)
class Classification(Task):
    name: ClassVar[str] = "classification"
    metrics: ClassVar[tuple[str, ...]] = tuple(metrics.TITLES)

    classes: tuple[str, ...]
    decision: Decision = LIKELIEST

    @classmethod
    def of(cls, sources: Sequence[Items]) -> Self:
        for items in sources:
            check_classes(items.known_labels, items.name)
        return cls(find_classes(sources))

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def saved(self) -> dict[str, Any]:
        return {"classes": self.classes, "decision": self.decision}

    def encode(self, items: Items) -> np.ndarray:
        return class_numbers(items.known_labels, self.classes)

    def encode_stored(self, labels: np.ndarray) -> np.ndarray:
        return class_numbers(labels, self.classes)

    def extended(self, labels: np.ndarray) -> Self:
        """New classes come last, so that the others keep their place among the probabilities."""
        added = sorted(set(labels) - set(self.classes), key=natural_order)
        return replace(self, classes=(*self.classes, *added))

    def for_refit(self, labels: np.ndarray) -> tuple[Self, np.ndarray]:
        present, labels = np.unique(labels, return_inverse=True)
        return type(self)(tuple(self.classes[number] for number in present)), labels

    def drawn(self, predictions: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        levels = generator.random((len(predictions), 1))
        return np.asarray((predictions.cumsum(1)[:, :-1] < levels).sum(1))

    def sheet_labels(self, sheet: Sheet, may_add: bool = False) -> dict[str, str]:
        return sheet.labels(self.classes, may_add)

    def described(self, labels: np.ndarray) -> dict[str, Any]:
        counts = np.bincount(labels, minlength=self.outputs).tolist()
        return {"classes": dict(zip(self.classes, counts, strict=True))}

    @property
    def boosting(self) -> dict[str, Any]:
        if self.outputs == 2:
            return {"objective": "binary"}
        # Each class needs trees of its own, so there is time for fewer rounds.
        return {"objective": "multiclass", "num_class": self.outputs, "learning_rate": 0.15}

    def _priors(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels, minlength=self.outputs) / len(labels)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def link(self, scores: np.ndarray) -> np.ndarray:
        return softmax(scores)

    def labels(self, predictions: np.ndarray) -> np.ndarray:
        return self.decision.choose(predictions)

    def as_given(self, threshold: tuple[int, float] | None) -> Self:
        if threshold is None:
            return self
        (chosen, value), positive = threshold, self.decision.positive
        rule = {"positive": chosen, "threshold": value}
        if positive not in (None, chosen):
            rule = {"threshold": 1 - value}
        return replace(self, decision=self.decision.model_copy(update=rule))

    def exported(self, scores: Array) -> dict[str, Array]:
        return {"probabilities": softmax(scores)}

    def notes(self) -> dict[str, str]:
        return {"classes": json.dumps(self.classes)} | self.decision.notes(self.classes)

    def aimed(
        self,
        metric: str | None,
        positive: object,
        source_labels: np.ndarray,
        level: float | None = None,
    ) -> Self:
        if level is not None:
            raise AcclimateError("--level is for the intervals of a number. Add --task regression.")
        return replace(
            self, decision=aim(metric, positive, self.classes, self._priors(source_labels))
        )

    def settled(self, predictions: np.ndarray, source_labels: np.ndarray) -> Self:
        decision = thresholds.settled(self.decision, predictions, self._priors(source_labels))
        return replace(self, decision=decision)

    def score(
        self, predictions: np.ndarray, labels: np.ndarray, source_labels: np.ndarray
    ) -> float:
        """With the rule that a model would be given for these items."""
        rule = self.settled(predictions, source_labels).decision
        chosen = rule.choose(predictions)
        return metrics.score(rule.metric, rule.positive, predictions, chosen, labels) or 0.0

    def names(self, probabilities: np.ndarray) -> np.ndarray:
        return np.array(self.classes, object)[self.decision.choose(probabilities)]

    def table(self, ids: np.ndarray, predictions: np.ndarray, in_full: bool | None) -> pd.DataFrame:
        """A run's files have each class's column unless the metric is accuracy, for the audit."""
        confidence = self.decision.confidence(predictions)
        columns = {"id": ids, "label": self.names(predictions), "confidence": confidence}
        if OTHER in self.classes:
            columns["novelty"] = predictions[:, self.classes.index(OTHER)]
        if self.decision.metric != "accuracy" if in_full is None else in_full:
            columns |= {f"p_{name}": predictions[:, n] for n, name in enumerate(self.classes)}
        return pd.DataFrame(columns)

    def score_table(self, table: pd.DataFrame, labels: np.ndarray) -> float | None:
        each = table.reindex(columns=[f"p_{name}" for name in self.classes], fill_value=0)
        chosen, rule = class_numbers(table["label"].to_numpy(object), self.classes), self.decision
        return metrics.score(rule.metric, rule.positive, each.to_numpy(float), chosen, labels)

    def given_table(
        self, ids: np.ndarray, labels: np.ndarray, probabilities: np.ndarray | None
    ) -> pd.DataFrame:
        if probabilities is None:
            probabilities = np.eye(self.outputs, dtype=np.float32)[labels]
        return self.table(ids, padded(probabilities, self.outputs), None).assign(
            label=np.array(self.classes, object)[labels],
            confidence=probabilities[np.arange(len(labels)), labels],
        )

    def subgroup(
        self, predictions: np.ndarray, labels: np.ndarray, overall: dict[str, Any]
    ) -> dict[str, Any]:
        from scipy.stats import binomtest  # Slow to import.

        chosen = self.labels(predictions)
        if OTHER in self.classes:
            labels = np.where(labels < 0, self.classes.index(OTHER), labels)
        right = binomtest(int(np.sum(chosen == labels)), len(labels))
        found = {"accuracy": right.statistic, "interval": list(map(float, right.proportion_ci()))}
        found |= always_guessing(self.classes, labels)
        if positive := overall.get("positive"):
            scored = self.classes.index(positive), predictions, chosen, labels
            found |= {name: metrics.score(name, *scored) for name in ("recall", "precision", "auc")}
        return found

    def evaluate(
        self,
        predictions: np.ndarray,
        items: Items,
        metric: str | None,
        positive: object,
    ) -> dict[str, Any]:
        rule, classes = self.decision, self.classes
        asked = Decision(
            metric=checked_metric(metric or rule.metric),
            positive=rule.positive if positive is None else checked_positive(positive, classes),
        )
        truth = true_classes(classes, items.known_labels, items.name)
        return evaluation(classes, rule, asked, predictions, truth)
