"""Adversarial training (Madry et al. 2018), as Deng et al. 2021 use it on the source."""

from typing import ClassVar, Self

from pydantic import Field
from torch import Tensor

from acclimate.errors import AcclimateError
from acclimate.models.formats import View
from acclimate.settings import filled
from acclimate.training.attacks import Attack, Norm
from acclimate.training.methods import Batch, Method, Metrics, supervised_loss
from acclimate.training.stage import Situation, Supervised

ATTACK_PASSES = 2.5
"""The cost of an attack step in forward passes. It is 2 in theory, but pixel gradients are slow."""


class Adversarial(Method):
    """Adversarial training: cross-entropy on source images after a `pgd` attack.

    A recipe chooses the size of the attack, `epsilon`, from the data unless you set it.
    """

    class Config(Supervised):
        caveat: ClassVar[str | None] = (
            "This verdict is about accuracy on images that are not attacked, which adversarial "
            "training often lowers. To measure its robustness to attacks, use evaluate --attack."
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
        attacked = Attack(self.model, config.norm, epsilon).pgd(images, batch.labels, *settings)
        return supervised_loss(self.model, attacked, batch.labels)
