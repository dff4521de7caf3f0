"""SimCLR (Chen et al. 2020): pick out an item's second view among the views of all items."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from acclimate.compute import rank
from acclimate.training.methods import Batch, Method, Metrics, gather, projector, spread
from acclimate.training.stage import Contrastive


def nt_xent_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Return the loss of SimCLR (Chen et al. 2020, equation 1).

    `first` and `second` are the (N, D) projections of two views of the same items. The other items
    on all devices serve as negative examples.
    """
    local = F.normalize(torch.cat([first, second]).float())
    itself = torch.arange(len(local), device=local.device) + rank() * len(local)
    logits = (local @ gather(local).T / temperature).scatter(1, itself[:, None], -torch.inf)
    return F.cross_entropy(logits, itself.roll(len(first)))


class SimCLR(Method):
    """Contrastive pretraining with `nt_xent_loss`."""

    class Config(Contrastive):
        temperature: float = Field(0.2, gt=0)
        projection: int = Field(128, ge=2)

    config: Config

    def setup(self) -> None:
        self.projector = projector(self.model.width, self.config.projection)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        features = self.model.embed(torch.cat(batch.views["unlabelled"]))
        first, second = self.projector(features).chunk(2)
        with torch.autocast(features.device.type, enabled=False):
            loss = nt_xent_loss(first, second, self.config.temperature)
        uniform = loss.new_full((), math.log(2 * self.config.batch - 1))
        return loss, spread(features) | {"uniform_loss": uniform}
