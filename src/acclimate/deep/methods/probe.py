"""A linear probe: only the head learns, on lightly augmented source items."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from acclimate.data.domains import Domains
from acclimate.deep.methods.parts import accuracy
from acclimate.deep.methods.training import Training
from acclimate.deep.network import Network
from acclimate.deep.training.method import Batch, Method, Metrics, Stream
from acclimate.models.views import View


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
