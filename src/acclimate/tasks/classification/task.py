"""Classification: a label is one of some classes, and predictions are their probabilities."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from acclimate.data.domains import class_numbers, find_classes
from acclimate.data.items import Items
from acclimate.data.labels import check_classes, natural_order
from acclimate.data.sheets import OTHER, Sheet
from acclimate.errors import AcclimateError
from acclimate.heads.base import Array, padded, softmax
from acclimate.tasks.base import Task
from acclimate.tasks.classification import evaluation, metrics, thresholds
from acclimate.tasks.classification.aim import aim, checked_metric, checked_positive
from acclimate.tasks.classification.decision import LIKELIEST, Decision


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
        found |= evaluation.always_guessing(self.classes, labels)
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
        truth = evaluation.true_classes(classes, items.known_labels, items.name)
        return evaluation.evaluation(classes, rule, asked, predictions, truth)
