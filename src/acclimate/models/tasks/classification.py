"""Classification: a label is one of some classes, and predictions are their probabilities."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from acclimate.data.domains import class_numbers, class_priors, find_classes
from acclimate.data.items import Items
from acclimate.data.label_files import OTHER, LabelFile
from acclimate.data.labels import check_classes, natural_order
from acclimate.errors import AcclimateError
from acclimate.models.heads import Array, softmax
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.metrics import LIKELIEST, TITLES, Decision, Metric, aim, score, settled


@dataclass(frozen=True)
class Classification(Task):
    name: ClassVar[str] = "classification"
    metrics: ClassVar[tuple[str, ...]] = tuple(TITLES)
    score_name: ClassVar[str] = "accuracy"

    classes: tuple[str, ...]
    decision: Decision = LIKELIEST

    @property
    def metric(self) -> Metric:
        return self.decision.metric

    @classmethod
    def of(cls, sources: Sequence[Items]) -> Self:
        for items in sources:
            check_classes(items.known_labels, items.name)
        return cls(find_classes(sources))

    def encode(self, given: Items | np.ndarray) -> np.ndarray:
        """Return positions among the classes, with -1 for a label that is none of them."""
        labels = given.known_labels if isinstance(given, Items) else given
        return class_numbers(labels, self.classes)

    def labels_in_file(self, file: LabelFile, may_add: bool = False) -> dict[str, str]:
        return file.labels(self.classes, may_add)

    def extended(self, labels: np.ndarray) -> Self:
        """Add the new classes last, so that the others keep their place among the probabilities."""
        added = sorted(set(labels) - set(self.classes), key=natural_order)
        return replace(self, classes=(*self.classes, *added))

    def for_refit(self, labels: np.ndarray) -> tuple[Self, np.ndarray]:
        present, labels = np.unique(labels, return_inverse=True)
        return type(self)(tuple(self.classes[number] for number in present)), labels

    def aimed(
        self, metric: str | None, positive: object, labels: np.ndarray, level: float | None = None
    ) -> Self:
        if level is not None:
            raise AcclimateError("--level is only for predicting a number. Add --task regression.")
        priors = class_priors(labels, self.outputs)
        return replace(self, decision=aim(metric, positive, self.classes, priors))

    def settled(self, predictions: np.ndarray, source_labels: np.ndarray) -> Self:
        priors = class_priors(source_labels, self.outputs)
        return replace(self, decision=settled(self.decision, predictions, priors))

    def link(self, scores: np.ndarray) -> np.ndarray:
        return softmax(scores)

    def labels(self, predictions: np.ndarray) -> np.ndarray:
        return self.decision.choose(predictions)

    def names(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the name of each chosen class."""
        return np.array(self.classes, object)[self.labels(probabilities)]

    def drawn(self, predictions: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        levels = generator.random((len(predictions), 1))
        return (predictions.cumsum(1)[:, :-1] < levels).sum(1)

    def score(
        self, predictions: np.ndarray, labels: np.ndarray, source_labels: np.ndarray
    ) -> float:
        """Return the metric, under the rule that a model would be given for these items."""
        chosen = self.settled(predictions, source_labels).labels(predictions)
        return score(self.metric, self.decision.positive, predictions, chosen, labels) or 0.0

    def columns(self, predictions: np.ndarray, in_full: bool | None) -> dict[str, np.ndarray]:
        """Return the label, its probability, and any others that are wanted.

        Under any metric but accuracy a run's files have a column for each class, for the audit.
        """
        confidence = self.decision.confidence(predictions)
        columns = {"label": self.names(predictions), "confidence": confidence}
        if OTHER in self.classes:
            columns["novelty"] = predictions[:, self.classes.index(OTHER)]
        if self.metric != "accuracy" if in_full is None else in_full:
            columns |= {f"p_{name}": predictions[:, n] for n, name in enumerate(self.classes)}
        return columns

    def exported(self, scores: Array) -> dict[str, Array]:
        return {"probabilities": softmax(scores)}

    def notes(self) -> dict[str, str]:
        return {"classes": json.dumps(self.classes)} | self.decision.notes(self.classes)

    def saved(self) -> dict[str, Any]:
        return {"classes": self.classes, "decision": self.decision}
