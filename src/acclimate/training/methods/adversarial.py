"""Adversarial training (Madry et al. 2018), as Deng et al. 2021 use it on the source."""

from typing import ClassVar, Self

from pydantic import Field
from torch import Tensor

from acclimate.errors import AcclimateError
from acclimate.models.formats import View
from acclimate.models.networks.network import evaluating
from acclimate.settings import filled
from acclimate.training.attacks import Attack, Norm
from acclimate.training.methods import Batch, Method, Metrics, supervised_loss
from acclimate.training.stage import Situation, Supervised

ATTACK_PASSES = 2.5
"""Two in arithmetic, but kernels are slow at the gradient of three-channel pixels."""


class Adversarial(Method):
    """Cross-entropy on source images under `pgd`. Its key `epsilon` is chosen from the data."""

    class Config(Supervised):
        caveat: ClassVar[str | None] = (
            "This judges accuracy on clean images, some of which adversarial training gives up for "
            "robustness. Measure that with evaluate --attack."
        )
        view: View = "weak"
        norm: Norm = "l2"
        epsilon: float | None = Field(None, ge=0)
        attack_steps: int = Field(3, ge=1)
        step_size: float | None = Field(None, gt=0)
        random_start: bool = False
        ramp: float = Field(0, ge=0, le=1)
        """The share of the stage over which epsilon grows from 0."""

        def with_defaults(self, situation: Situation) -> Self:
            if (radii := situation.traits.attack_radii) is None:
                raise AcclimateError("Adversarial training works on pixels, so it needs images.")
            return filled(super().with_defaults(situation), epsilon=radii[self.norm])

        def passes(self, learning: int) -> float:
            return learning + ATTACK_PASSES * self.attack_steps

    config: Config

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        config, (images,) = self.config, batch.views["labelled"]
        assert config.epsilon is not None, "adversarial training needs an epsilon"
        epsilon = config.epsilon * (min(1, batch.progress / config.ramp) if config.ramp else 1)
        settings = config.attack_steps, config.step_size, config.random_start
        with evaluating(self.model):
            attacked = Attack(self.model, config.norm, epsilon).pgd(images, batch.labels, *settings)
        return supervised_loss(self.model, attacked, batch.labels)
