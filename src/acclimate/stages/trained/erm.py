"""Empirical risk minimisation: cross-entropy on augmented source items."""

import torch.nn.functional as F
from torch import Tensor

from acclimate.data.domains import Domains
from acclimate.modalities.images.augment.views import View
from acclimate.models.model import Model
from acclimate.stages.base import Batch, Method, Metrics, Stream, Training
from acclimate.stages.trained.parts import accuracy, spread


class ERMConfig(Training):
    view: View = "strong"


class ERM(Method):
    Config = ERMConfig

    def __init__(self, model: Model, config: ERMConfig, domains: Domains) -> None:
        super().__init__(model, config, domains)
        self.config = config

    def streams(self) -> dict[str, Stream]:
        return {"labelled": Stream("source", self.config.batch, (self.config.view,))}

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        features = self.model.embed(batch.views["labelled"][0])
        logits = self.model.head(features)
        loss = F.cross_entropy(logits, batch.labels)
        return loss, accuracy(logits, batch.labels) | spread(features)
