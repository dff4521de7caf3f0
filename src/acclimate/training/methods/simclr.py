"""SimCLR (Chen et al. 2020): tell an item's other view from all other items' views."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from acclimate import compute as distributed
from acclimate.data.domains import Domains
from acclimate.models.networks.network import Network
from acclimate.training import method as collectives
from acclimate.training.method import (
    Batch,
    Method,
    Metrics,
    Stream,
    full_precision,
    projector,
    projector_width,
    spread,
)
from acclimate.training.trained_stage import Contrastive


class SimCLRConfig(Contrastive):
    temperature: float = Field(0.2, gt=0)
    projection: int = Field(128, ge=2)

    def build(self, model: Network, domains: Domains) -> Method:
        return SimCLR(model, self)


def nt_xent_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Equation 1 for two views' (N, D) projections, with negatives from every rank."""
    own = F.normalize(torch.cat([first, second]).float())
    everyone = collectives.gather(own)
    itself = torch.arange(len(own), device=own.device) + distributed.rank() * len(own)
    logits = (own @ everyone.T / temperature).scatter(1, itself[:, None], -torch.inf)
    return F.cross_entropy(logits, itself.roll(len(first)))


class SimCLR(Method):
    def __init__(self, model: Network, config: SimCLRConfig) -> None:
        super().__init__(model)
        self.config = config
        self.projector = projector(model.width, projector_width(model.width), config.projection)

    def streams(self) -> dict[str, Stream]:
        return {"unlabelled": Stream(self.config.pool, self.config.batch, ("contrastive",) * 2)}

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        features = self.model.embed(torch.cat(batch.views["unlabelled"]))
        first, second = self.projector(features).chunk(2)
        with full_precision(features):
            loss = nt_xent_loss(first, second, self.config.temperature)
        uniform = loss.new_full((), math.log(2 * self.config.batch - 1))
        return loss, spread(features) | {"uniform_loss": uniform}
