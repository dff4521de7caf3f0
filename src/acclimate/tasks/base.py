"""What a kind of label must answer."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
import pandas as pd


class Task(ABC):
    """It travels with a model and is never changed.

    *Scores* are what a head gives, and *predictions* what they mean, both (N, outputs). *Labels*
    are as `Labelled` keeps them.
    """

    classes: tuple[str, ...]

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @abstractmethod
    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Whole numbers from 0, which samples and folds keep in proportion."""

    @abstractmethod
    def link(self, scores: np.ndarray) -> np.ndarray:
        """Scores to predictions."""

    @abstractmethod
    def aimed(self, metric: str | None, positive: object, source_labels: np.ndarray) -> Self:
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
    def evaluate(
        self,
        predictions: np.ndarray,
        labels: np.ndarray,
        name: str,
        metric: str | None,
        positive: object,
    ) -> dict[str, Any]:
        """What `evaluate --json` prints, for `labels` as the input called `name` has them."""
