"""`Task`: all that differs between predicting a class and predicting a number."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from acclimate.data.items import Items
from acclimate.data.label_files import LabelFile
from acclimate.models.heads import Array


class Task(ABC):
    """What a label is, how a prediction is made from a head's scores, and how it is scored.

    A task travels with a model and is immutable. *Scores* are what a head gives, and
    *predictions* are what they mean; both are (N, outputs). *Labels* are positions among the
    classes, or numbers in the user's units.
    """

    name: ClassVar[str]
    """As --task spells it."""
    metrics: ClassVar[tuple[str, ...]]
    """Those that --metric may name."""
    score_name: ClassVar[str]
    """What a run's estimates call the main figure."""
    classes: tuple[str, ...]
    """Empty if the labels are numbers."""

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    @property
    @abstractmethod
    def metric(self) -> str:
        """The metric that the user asked to be good at."""

    # What a label is.

    @classmethod
    @abstractmethod
    def of(cls, sources: Sequence[Items]) -> Self:
        """Return the task of learning these labels, or refuse labels that cannot be learnt."""

    @abstractmethod
    def encode(self, given: Items | np.ndarray) -> np.ndarray:
        """Return the labels of some items, or of the text that `labels_in_file` gave."""

    @abstractmethod
    def labels_in_file(self, file: LabelFile, may_add: bool = False) -> dict[str, str]:
        """Return the label of each id in a label file, as text in its canonical spelling."""

    @abstractmethod
    def extended(self, labels: np.ndarray) -> Self:
        """Return a task that can also predict these labels, which are text."""

    @abstractmethod
    def for_refit(self, labels: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return the task of a new model that learns only these labels, and its codes for them."""

    # How a prediction is made.

    @abstractmethod
    def aimed(
        self, metric: str | None, positive: object, labels: np.ndarray, level: float | None = None
    ) -> Self:
        """Return the task with the user's --metric, --positive and --level.

        `labels` are the source's.
        """

    def settled(self, predictions: np.ndarray, source_labels: np.ndarray) -> Self:
        """Return the task with any decision threshold that it needs for these predictions."""
        return self

    def link(self, scores: np.ndarray) -> np.ndarray:
        """Turn scores into predictions."""
        return scores

    @abstractmethod
    def labels(self, predictions: np.ndarray) -> np.ndarray:
        """Turn predictions into labels."""

    @abstractmethod
    def drawn(self, predictions: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Draw labels that differ from the predictions as much as the model expects."""

    # How it is scored.

    def losses(self, predicted: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """Return each item's loss: 1 for a wrong class, or the absolute error of a number.

        `predicted` holds predictions, or labels in the form that `truth` has, which may be text.
        """
        labels = self.labels(predicted) if predicted.ndim == 2 else predicted
        if self.classes:
            return np.asarray(labels != truth, float)
        return np.asarray(np.abs(labels.astype(float) - truth.astype(float)))

    @abstractmethod
    def score(
        self, predictions: np.ndarray, labels: np.ndarray, source_labels: np.ndarray
    ) -> float:
        """Return the figure that candidates are validated by. Higher is better; 1 is perfect."""

    # How it is written.

    @abstractmethod
    def columns(self, predictions: np.ndarray, in_full: bool | None) -> dict[str, np.ndarray]:
        """Return the columns of `table` that follow the ids."""

    def table(self, ids: np.ndarray, predictions: np.ndarray, in_full: bool | None) -> pd.DataFrame:
        """Return the rows of predictions.csv. `in_full` is None for the run's own files."""
        return pd.DataFrame({"id": ids} | self.columns(predictions, in_full))

    @abstractmethod
    def exported(self, scores: Array) -> dict[str, Array]:
        """Return an exported file's outputs by name, for any library's arrays."""

    @abstractmethod
    def notes(self) -> dict[str, str]:
        """Return an exported file's metadata."""

    @abstractmethod
    def saved(self) -> dict[str, Any]:
        """Return the task's keys in model.json."""
