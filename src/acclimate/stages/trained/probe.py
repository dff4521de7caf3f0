"""A linear probe: only the head learns, on lightly augmented source items."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from acclimate.data.domains import Domains
from acclimate.modalities.images.augment.views import View
from acclimate.models.model import Model
from acclimate.stages.base import Batch, Method, Metrics, Stream, Training
from acclimate.stages.trained.parts import accuracy


class ProbeConfig(Training):
    view: View = "weak"
    freeze_encoder: Literal[True] = True


class Probe(Method):
    Config = ProbeConfig

    def __init__(self, model: Model, config: ProbeConfig, domains: Domains) -> None:
        super().__init__(model, config, domains)
        self.stream = Stream("source", config.batch, (config.view,))

    def streams(self) -> dict[str, Stream]:
        return {"labelled": self.stream}

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        logits = self.model(batch.views["labelled"][0])
        return F.cross_entropy(logits, batch.labels), accuracy(logits, batch.labels)
