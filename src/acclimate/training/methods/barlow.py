"""Barlow Twins (Zbontar et al. 2021): make two views' cross-correlation the identity."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from acclimate.training.methods import Batch, Method, Metrics, gather, projector, spread
from acclimate.training.stage import Contrastive


def barlow_twins_loss(first: Tensor, second: Tensor, off_diagonal_weight: float) -> Tensor:
    """Return the loss of Barlow Twins (Zbontar et al. 2021, equation 1).

    `first` and `second` are the (N, D) projections of two views of the same items. They are
    standardised over the rows of all devices.
    """
    first = F.batch_norm(gather(first.float()), None, None, training=True)
    second = F.batch_norm(gather(second.float()), None, None, training=True)
    correlation = first.T @ second / len(first)
    diagonal = correlation.diagonal()
    off_diagonal = correlation.square().sum() - diagonal.square().sum()
    return (diagonal - 1).square().sum() + off_diagonal_weight * off_diagonal


class BarlowTwins(Method):
    """Contrastive pretraining with `barlow_twins_loss`."""

    class Config(Contrastive):
        off_diagonal_weight: float = Field(0.0051, ge=0)
        projection: int | None = Field(None, ge=2)
        projector_layers: int = Field(3, ge=0)

    config: Config

    def setup(self) -> None:
        width, layers = self.config.projection, self.config.projector_layers
        self.projector = projector(self.model.width, width, layers, hidden=width)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        features = self.model.embed(torch.cat(batch.views["unlabelled"]))
        first, second = self.projector(features).chunk(2)
        with torch.autocast(features.device.type, enabled=False):
            loss = barlow_twins_loss(first, second, self.config.off_diagonal_weight)
        return loss, spread(features)
