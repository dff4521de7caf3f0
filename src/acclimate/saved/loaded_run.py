"""A finished run in memory, for `monitor` to look through and `update` to change."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from acclimate.models.model import Model
from acclimate.runs.run import Run
from acclimate.runs.summary import Summary
from acclimate.saved.features import Stored
from acclimate.saved.model_files import load_model


@dataclass(frozen=True)
class LoadedRun:
    models: dict[str, Model]
    """By the name of their folder."""
    stored: Stored
    summary: Summary
    recipe: dict[str, Any]
    """As run.json has it."""

    @property
    def delivered(self) -> str:
        return self.summary.delivered_name


def predicted(model: Model, features: np.ndarray) -> np.ndarray:
    """Class names."""
    return np.array(model.classes, object)[model.decision.choose(model.on_features(features))]


def load_models(run: Run, summary: Summary) -> dict[str, Model]:
    return {name: load_model(run / "models" / name) for name in summary.models.values()}
