"""Adversarial training (Madry et al. 2018), as Deng et al. 2021 use it on the source."""

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from acclimate.data.domains import Domains
from acclimate.modalities.images.attacks import Norm, pgd
from acclimate.modalities.images.augment.views import View
from acclimate.models.model import Model, evaluating
from acclimate.stages.base import Batch, Method, Metrics, Stream, Training
from acclimate.stages.trained.parts import accuracy, spread


class AdversarialConfig(Training):
    view: View = "weak"
    norm: Norm = "l2"
    epsilon: float | None = Field(None, ge=0)
    attack_steps: int = Field(3, ge=1)
    step_size: float | None = Field(None, gt=0)
    random_start: bool = False
    ramp: float = Field(0, ge=0, le=1)


class Adversarial(Method):
    Config = AdversarialConfig

    def __init__(self, model: Model, config: AdversarialConfig, domains: Domains) -> None:
        super().__init__(model, config, domains)
        self.config = config

    def streams(self) -> dict[str, Stream]:
        return {"labelled": Stream("source", self.config.batch, (self.config.view,))}

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        config = self.config
        assert config.epsilon is not None, "the recipe is not resolved"
        epsilon = config.epsilon * (min(1, batch.progress / config.ramp) if config.ramp else 1)
        step_size = config.step_size or 2 * epsilon / config.attack_steps
        with evaluating(self.model):
            attacked = pgd(
                self.model,
                batch.views["labelled"][0],
                batch.labels,
                config.norm,
                epsilon,
                config.attack_steps,
                step_size,
                config.random_start,
            )
        features = self.model.embed(attacked)
        logits = self.model.head(features)
        loss = F.cross_entropy(logits, batch.labels)
        return loss, accuracy(logits, batch.labels) | spread(features)
