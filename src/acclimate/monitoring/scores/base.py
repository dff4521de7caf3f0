"""What differs by task in judging a batch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from acclimate.monitoring.harm import Harm
from acclimate.runs.summary import Estimate
from acclimate.saved.features import Sample
from acclimate.saved.loaded_run import LoadedRun


@dataclass(frozen=True)
class Scored:
    """A batch's labelled items, in random order."""

    predictions: np.ndarray
    truth: np.ndarray
    count: int
    """Of all its items."""
    is_random: bool
    """False if the user picked some of them."""


@dataclass(frozen=True)
class Score(ABC):
    """That of a run's delivered model."""

    name: ClassVar[str]
    """The field of `Estimate` that holds it."""

    loaded: LoadedRun

    @property
    @abstractmethod
    def categories(self) -> list[str]:
        """Into which predictions fall, so that their shares can be compared."""

    @abstractmethod
    def predicted(self, features: np.ndarray) -> np.ndarray:
        """Each item's category."""

    @abstractmethod
    def unmoved(self, count: int) -> Estimate:
        """For `count` more items from where the run's own came."""

    @abstractmethod
    def after_a_shift(self, batch: Sample) -> Estimate: ...

    @abstractmethod
    def serious_loss(self, estimate: Estimate) -> str | None:
        """A sentence, if it is far worse than the run's own."""

    @abstractmethod
    def suits_the_source(self) -> bool:
        """A model that was moved to its target may have left the source behind."""

    def expected_metric(self, batch: Sample) -> dict[str, Any] | None:
        return None

    @abstractmethod
    def losses(self, scored: Scored) -> np.ndarray: ...

    @abstractmethod
    def measured(self, losses: np.ndarray) -> Estimate: ...

    @abstractmethod
    def measured_metric(self, scored: Scored) -> dict[str, Any] | None:
        """The user's metric, where that is not this score."""

    @abstractmethod
    def limit(self, tolerance: float) -> float:
        """The mean loss beyond which there is harm."""

    @abstractmethod
    def harm(
        self, batches: Sequence[np.ndarray], count: int, tests: Sequence[int], tolerance: float
    ) -> Harm:
        """As `judge_harm`."""

    @abstractmethod
    def written(self, value: float) -> str: ...

    @abstractmethod
    def written_loss(self, tolerance: float) -> str:
        """Completes "a loss of more than ..."."""
