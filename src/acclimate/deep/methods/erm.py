"""Empirical risk minimisation: cross-entropy on augmented source items."""

import torch.nn.functional as F
from torch import Tensor

from acclimate.data.domains import Domains
from acclimate.deep.methods.parts import accuracy, spread
from acclimate.deep.methods.training import Training
from acclimate.deep.network import Network
from acclimate.deep.training.method import Batch, Method, Metrics, Stream
from acclimate.models.views import View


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
