"""Barlow Twins (Zbontar et al. 2021): make two views' cross-correlation the identity."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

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


class BarlowConfig(Contrastive):
    off_diagonal_weight: float = Field(0.0051, ge=0)
    projection: int | None = Field(None, ge=2)
    projector_layers: int = Field(3, ge=0)

    def build(self, model: Network, domains: Domains) -> Method:
        return BarlowTwins(model, self)


def barlow_twins_loss(first: Tensor, second: Tensor, off_diagonal_weight: float) -> Tensor:
    """Equation 1 for two views' (N, D) projections, standardised over every rank's rows."""
    first, second = (
        F.batch_norm(collectives.gather(view.float()), None, None, training=True)
        for view in (first, second)
    )
    correlation = first.T @ second / len(first)
    diagonal = correlation.diagonal()
    off_diagonal = correlation.square().sum() - diagonal.square().sum()
    return (diagonal - 1).square().sum() + off_diagonal_weight * off_diagonal


class BarlowTwins(Method):
    def __init__(self, model: Network, config: BarlowConfig) -> None:
        super().__init__(model)
        self.config = config
        widths = [config.projection or projector_width(model.width)] * config.projector_layers
        self.projector = projector(model.width, *widths) if widths else torch.nn.Identity()

    def streams(self) -> dict[str, Stream]:
        return {"unlabelled": Stream(self.config.pool, self.config.batch, ("contrastive",) * 2)}

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        features = self.model.embed(torch.cat(batch.views["unlabelled"]))
        first, second = self.projector(features).chunk(2)
        with full_precision(features):
            loss = barlow_twins_loss(first, second, self.config.off_diagonal_weight)
        return loss, spread(features)
