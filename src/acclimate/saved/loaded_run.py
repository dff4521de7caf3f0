"""A finished run in memory, for `monitor` to look through and `update` to change."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from acclimate.deep import hardware
from acclimate.deep.network import Network
from acclimate.modalities.registry import modality_of
from acclimate.monitoring.drift import Seen
from acclimate.runs.run import Run
from acclimate.runs.summary import Summary
from acclimate.saved.features import Sample, Stored, classified
from acclimate.saved.model_files import load_model
from acclimate.tasks.classification.decision import Decision


@dataclass(frozen=True)
class LoadedRun:
    models: dict[str, Network]
    """By the name of their folder."""
    stored: Stored
    summary: Summary
    recipe: dict[str, Any]
    """As run.json has it."""

    @property
    def delivered(self) -> str:
        return self.summary.delivered_name

    def seen(self, sample: Sample) -> Seen:
        model, features = self.models[self.delivered], sample.features[self.delivered]
        labels = predicted(model, features)
        layout, has_rows = model.layout, len(sample.rows) > 0
        columns = modality_of(layout.kind).columns(sample.rows, layout) if has_rows else {}
        return Seen(features, labels, columns)


def predicted(model: Network, features: np.ndarray) -> np.ndarray:
    """Class names."""
    return np.array(model.classes, object)[model.decision.choose(classified(model, features))]


def load_models(run: Run, summary: Summary) -> dict[str, Network]:
    models = {name: load_model(run / "models" / name) for name in summary.models.values()}
    for model in models.values():
        hardware.place(model, hardware.pick_device())
    return models


def with_head(model: Network, head: nn.Module, classes: list[str], decision: Decision) -> Network:
    changed = copy.deepcopy(model)
    changed.head, changed.classes = copy.deepcopy(head).to(model.device), tuple(classes)
    changed.decision = decision
    return changed
