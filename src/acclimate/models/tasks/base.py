"""What a kind of label must answer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from acclimate.data.items import Items
from acclimate.data.label_files import Sheet
from acclimate.models.heads import Array


class Task(ABC):
    """It travels with a model and is never changed.

    *Scores* are what a head gives, and *predictions* what they mean, both (N, outputs). *Labels*
    are as `Labelled` keeps them.
    """

    name: ClassVar[str]
    """As --task spells it. The layers above find their part for a task under this name."""
    metrics: ClassVar[tuple[str, ...]]
    classes: tuple[str, ...]
    """Empty if the labels are not classes."""

    @classmethod
    @abstractmethod
    def of(cls, sources: Sequence[Items]) -> Self:
        """For learning these labels. It refuses those that cannot be learnt."""

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @abstractmethod
    def saved(self) -> dict[str, Any]:
        """Its keys in model.json."""

    @abstractmethod
    def encode(self, items: Items) -> np.ndarray:
        """Their labels, from the user's text."""

    @abstractmethod
    def encode_stored(self, labels: np.ndarray) -> np.ndarray:
        """From the text that `sheet_labels` gives, and a run's record keeps."""

    @abstractmethod
    def extended(self, labels: np.ndarray) -> Self:
        """Able to answer with these labels too, which are text."""

    @abstractmethod
    def for_refit(self, labels: np.ndarray) -> tuple[Self, np.ndarray]:
        """The task of a new model that learns just these labels, and the labels as it has them."""

    @abstractmethod
    def drawn(self, predictions: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Labels at random, that differ from the predictions as much as the model expects."""

    @abstractmethod
    def sheet_labels(self, sheet: Sheet, may_add: bool = False) -> dict[str, str]:
        """The label of each id that has one, in its one spelling. See `Sheet.labels`."""

    @abstractmethod
    def described(self, labels: np.ndarray) -> dict[str, Any]:
        """What `check` says of the source's labels."""

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """What a learner is fitted to."""
        return labels

    @property
    @abstractmethod
    def boosting(self) -> dict[str, Any]:
        """LightGBM's objective, and any settings that go with it."""

    @abstractmethod
    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Whole numbers from 0, which samples and folds keep in proportion."""

    @abstractmethod
    def link(self, scores: np.ndarray) -> np.ndarray:
        """Scores to predictions."""

    @abstractmethod
    def labels(self, predictions: np.ndarray) -> np.ndarray:
        """Predictions to labels."""

    @abstractmethod
    def as_given(self, threshold: tuple[int, float] | None) -> Self:
        """For the user's model, to whose answers nothing is added but its own class `threshold`."""

    @abstractmethod
    def exported(self, scores: Array) -> dict[str, Array]:
        """An exported file's outputs by name, for arrays or tensors."""

    @abstractmethod
    def notes(self) -> dict[str, str]:
        """An exported file's metadata."""

    @abstractmethod
    def aimed(
        self,
        metric: str | None,
        positive: object,
        source_labels: np.ndarray,
        level: float | None = None,
    ) -> Self:
        """With what the user asked to be good at."""

    @abstractmethod
    def settled(self, predictions: np.ndarray, source_labels: np.ndarray) -> Self:
        """With whatever it needs to answer for items like these, such as a threshold."""

    @abstractmethod
    def score(
        self, predictions: np.ndarray, labels: np.ndarray, source_labels: np.ndarray
    ) -> float:
        """What candidates are validated by. Higher is better, and 1 is perfect."""

    @abstractmethod
    def table(self, ids: np.ndarray, predictions: np.ndarray, in_full: bool | None) -> pd.DataFrame:
        """The rows of predictions.csv. `in_full` is None for the run's own files."""

    @abstractmethod
    def score_table(self, table: pd.DataFrame, labels: np.ndarray) -> float | None:
        """The metric of any model's rows of predictions.csv. None if these labels cannot tell."""

    @abstractmethod
    def given_table(
        self, ids: np.ndarray, labels: np.ndarray, probabilities: np.ndarray | None
    ) -> pd.DataFrame:
        """As `table`, from what a model elsewhere answered."""

    @abstractmethod
    def subgroup(
        self, predictions: np.ndarray, labels: np.ndarray, overall: dict[str, Any]
    ) -> dict[str, Any]:
        """A row of `evaluate --by`: the main score with its 95% "interval", and a few others.

        `overall` is what `evaluate` gave for all the items.
        """

    @abstractmethod
    def evaluate(
        self,
        predictions: np.ndarray,
        items: Items,
        metric: str | None,
        positive: object,
    ) -> dict[str, Any]:
        """What `evaluate --json` prints, for labelled `items`."""
