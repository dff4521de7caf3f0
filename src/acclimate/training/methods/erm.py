"""Empirical risk minimisation: cross-entropy on augmented source items."""

from typing import Literal

from torch import Tensor

from acclimate.models.formats import View
from acclimate.training.methods import Batch, Method, Metrics, supervised_loss
from acclimate.training.stage import Supervised


class ERM(Method):
    """Ordinary supervised training (empirical risk minimisation): cross-entropy on the source."""

    Config = Supervised

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        return supervised_loss(self.model, batch.views["labelled"][0], batch.labels)


class Probe(Method):
    """A linear probe: only the head learns, on lightly augmented items."""

    class Config(Supervised):
        view: View = "weak"
        freeze_encoder: Literal[True] = True

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        return supervised_loss(self.model, batch.views["labelled"][0], batch.labels)
