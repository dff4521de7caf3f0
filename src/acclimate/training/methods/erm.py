"""Empirical risk minimisation: cross-entropy on augmented source items."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from acclimate.data.domains import Domains
from acclimate.models.formats import View
from acclimate.models.networks.network import Network
from acclimate.training.method import Batch, Method, Metrics, Stream, accuracy, spread
from acclimate.training.trained_stage import Training

# Empirical risk minimisation: cross-entropy on augmented source items.


class ERMConfig(Training):
    view: View = "strong"

    def build(self, model: Network, domains: Domains) -> Method:
        return ERM(model, self)

    @property
    def is_own_baseline(self) -> bool:
        return not self.reads_target


class ERM(Method):
    def __init__(self, model: Network, config: ERMConfig) -> None:
        super().__init__(model)
        self.config = config

    def streams(self) -> dict[str, Stream]:
        return {"labelled": Stream("source", self.config.batch, (self.config.view,))}

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        features = self.model.embed(batch.views["labelled"][0])
        logits = self.model.head(features)
        loss = F.cross_entropy(logits, batch.labels)
        return loss, accuracy(logits, batch.labels) | spread(features)


# A linear probe: only the head learns, on lightly augmented source items.


class ProbeConfig(Training):
    view: View = "weak"
    freeze_encoder: Literal[True] = True

    def build(self, model: Network, domains: Domains) -> Method:
        return Probe(model, self)


class Probe(Method):
    def __init__(self, model: Network, config: ProbeConfig) -> None:
        super().__init__(model)
        self.stream = Stream("source", config.batch, (config.view,))

    def streams(self) -> dict[str, Stream]:
        return {"labelled": self.stream}

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        logits = self.model(batch.views["labelled"][0])
        return F.cross_entropy(logits, batch.labels), accuracy(logits, batch.labels)
