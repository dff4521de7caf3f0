"""Deep CORAL (Sun and Saenko 2016): give both domains' features the same covariance."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from acclimate.training.methods import Batch, Method, Metrics, accuracy, gather, spread
from acclimate.training.stage import BothDomains


def coral_loss(source: Tensor, target: Tensor) -> Tensor:
    """Equation 1 for two domains' (N, D) features, with covariances over every rank's rows."""
    first, second = (torch.cov(gather(rows.float()).T) for rows in (source, target))
    return (first - second).square().mean() / 4


class DeepCORAL(Method):
    """Cross-entropy on the source, and `weight` times `coral_loss` of the encoder's features."""

    class Config(BothDomains):
        weight: float = Field(50, ge=0)
        """By the paper's rule: on the small CNN, the two losses then end about equal."""

    config: Config

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        source, target = self.embed_both(batch)
        logits = self.model.head(source)
        with torch.autocast(source.device.type, enabled=False):
            distance = coral_loss(source, target)
        metrics = accuracy(logits, batch.labels) | spread(source)
        loss = F.cross_entropy(logits, batch.labels) + self.config.weight * distance
        return loss, metrics | {"coral_loss": distance.detach()}
