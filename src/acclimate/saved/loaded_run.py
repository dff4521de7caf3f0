"""A finished run in memory, for `monitor` to look through and `update` to change."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from acclimate.models.model import Model
from acclimate.models.view_pairs import Families
from acclimate.runs.run import Run
from acclimate.runs.summary import Summary
from acclimate.saved.features import Stored
from acclimate.saved.model_files import load_model
from acclimate.tasks.base import Task


@dataclass(frozen=True)
class LoadedRun:
    models: dict[str, Model]
    """By the name of their folder."""
    stored: Stored
    summary: Summary
    recipe: dict[str, Any]
    """As run.json has it."""
    views: Families | None = None
    """Of a target that it is about to be adapted to."""

    @property
    def delivered(self) -> str:
        return self.summary.delivered_name

    @property
    def model(self) -> Model:
        return self.models[self.delivered]

    @property
    def task(self) -> Task:
        """That of the stored labels, which may have classes that the model lacks."""
        return self.model.task.extended(np.array(self.summary.classes, object))


def load_models(run: Run, summary: Summary) -> dict[str, Model]:
    return {name: load_model(run / "models" / name) for name in summary.models.values()}
