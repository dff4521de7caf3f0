"""What is passed between stages, saved and exported."""

from dataclasses import dataclass

import numpy as np

from acclimate.data.pool import Pool
from acclimate.heads.base import Head
from acclimate.heads.linear import Linear
from acclimate.models.encoder import Encoder
from acclimate.models.formats import InputFormat
from acclimate.tasks.base import Task
from acclimate.tasks.classification.decision import Decision
from acclimate.tasks.classification.task import Classification


@dataclass(frozen=True, eq=False)
class Model:
    """Rows become features, features become scores, and the task says what those mean."""

    encoder: Encoder
    head: Head
    task: Task

    @classmethod
    def unfitted(cls, encoder: Encoder, task: Task) -> "Model":
        head = Linear(np.zeros((task.outputs, encoder.width)), np.zeros(task.outputs))
        return cls(encoder, head, task)

    @property
    def layout(self) -> InputFormat:
        return self.encoder.layout

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    @property
    def decision(self) -> Decision:
        assert isinstance(self.task, Classification)
        return self.task.decision

    def on_features(self, features: np.ndarray) -> np.ndarray:
        """float32 (N, outputs) predictions."""
        return self.task.link(self.head.all_scores(features))

    def on_pool(self, pool: Pool, title: str = "Predicting") -> np.ndarray:
        return self.encoder.embed(pool, title, self.on_features)
