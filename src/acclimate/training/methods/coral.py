"""Deep CORAL (Sun and Saenko 2016): give both domains' features the same covariance."""

import torch
from pydantic import Field
from torch import Tensor

from acclimate.training.methods import Batch, Method, Metrics, class_loss, gather
from acclimate.training.stage import BothDomains


def coral_loss(source: Tensor, target: Tensor) -> Tensor:
    """Return the loss of Deep CORAL (Sun and Saenko 2016, equation 1).

    It is the distance between the covariances of two domains' (N, D) features. The covariances are
    computed over the rows of all devices.
    """
    first, second = (torch.cov(gather(rows.float()).T) for rows in (source, target))
    return (first - second).square().mean() / 4


class DeepCORAL(Method):
    """Cross-entropy on the source, plus `weight` times `coral_loss` of the encoder's features."""

    class Config(BothDomains):
        weight: float = Field(50, ge=0)
        """By the paper's rule: on the small CNN, the two losses then end about equal."""

    config: Config

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        source, target = self.embed_both(batch)
        loss, metrics = class_loss(self.model.head(source), batch.labels, source)
        with torch.autocast(source.device.type, enabled=False):
            distance = coral_loss(source, target)
        return loss + self.config.weight * distance, metrics | {"coral_loss": distance.detach()}
