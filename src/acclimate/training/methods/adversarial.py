"""Adversarial training (Madry et al. 2018), as Deng et al. 2021 use it on the source."""

from typing import ClassVar, Self

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from acclimate.data.domains import Domains
from acclimate.errors import AcclimateError
from acclimate.models.formats import View
from acclimate.models.networks.network import Network, evaluating
from acclimate.settings import filled
from acclimate.training.attacks import Norm, pgd
from acclimate.training.method import Batch, Method, Metrics, Stream, accuracy, spread
from acclimate.training.stage import Situation
from acclimate.training.trained_stage import Training

ATTACK_PASSES = 2.5
"""Two in arithmetic, but kernels are slow at the gradient of three-channel pixels."""
CLEAN_ACCURACY_ONLY = (
    "This judges accuracy on clean images, some of which adversarial training gives up for "
    "robustness. Measure that with evaluate --attack."
)


class AdversarialConfig(Training):
    caveat: ClassVar[str | None] = CLEAN_ACCURACY_ONLY
    view: View = "weak"
    norm: Norm = "l2"
    epsilon: float | None = Field(None, ge=0)
    attack_steps: int = Field(3, ge=1)
    step_size: float | None = Field(None, gt=0)
    random_start: bool = False
    ramp: float = Field(0, ge=0, le=1)

    def build(self, model: Network, domains: Domains) -> Method:
        return Adversarial(model, self)

    def with_defaults(self, situation: Situation) -> Self:
        if (radii := situation.habits.attack_radii) is None:
            raise AcclimateError("Adversarial training works on pixels, so it needs images.")
        return filled(super().with_defaults(situation), epsilon=radii[self.norm])

    def passes(self, learning: int) -> float:
        return learning + ATTACK_PASSES * self.attack_steps


class Adversarial(Method):
    def __init__(self, model: Network, config: AdversarialConfig) -> None:
        super().__init__(model)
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
