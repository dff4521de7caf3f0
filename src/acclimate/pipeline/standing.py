"""A finished run in memory, for `monitor` to look through and `update` to change."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from acclimate.engine import hardware
from acclimate.modalities.registry import modality_of
from acclimate.models.decision import Decision
from acclimate.models.model import Model
from acclimate.pipeline.model_files import load_model
from acclimate.pipeline.stored_features import Sample, Stored, classified
from acclimate.storage.run import Run
from acclimate.verdict.drift import Seen


@dataclass(frozen=True)
class Standing:
    models: dict[str, Model]
    """By the name of their folder."""
    stored: Stored
    summary: dict[str, Any]
    recipe: dict[str, Any]
    """As run.json has it."""

    @property
    def delivered(self) -> str:
        return str(self.summary["models"][self.summary["delivered"]])

    def seen(self, sample: Sample) -> Seen:
        model, features = self.models[self.delivered], sample.features[self.delivered]
        labels = predicted(model, features)
        layout, has_rows = model.layout, len(sample.rows) > 0
        columns = modality_of(layout.kind).columns(sample.rows, layout) if has_rows else {}
        return Seen(features, labels, columns)


def predicted(model: Model, features: np.ndarray) -> np.ndarray:
    """Class names."""
    return np.array(model.classes, object)[model.decision.choose(classified(model, features))]


def load_models(run: Run, summary: dict[str, Any]) -> dict[str, Model]:
    models = {name: load_model(run / "models" / name) for name in summary["models"].values()}
    for model in models.values():
        hardware.place(model, hardware.pick_device())
    return models


def with_head(model: Model, head: nn.Module, classes: list[str], decision: Decision) -> Model:
    changed = copy.deepcopy(model)
    changed.head, changed.classes = copy.deepcopy(head).to(model.device), tuple(classes)
    changed.decision = decision
    return changed
