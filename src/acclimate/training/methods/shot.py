"""SHOT's information maximisation (Liang et al. 2020), with the head kept as it is.

Each target item should get one class surely, and the classes should be about equally common.
"""

from pydantic import Field
from torch import Tensor

from acclimate.training.methods import Batch, Method, Metrics, entropy, gather
from acclimate.training.stage import OnTarget


def information_maximisation_loss(chances: Tensor, diversity: float = 1) -> Tensor:
    """Equation 3 on (N, classes) probabilities: their mean entropy, less that of their mean."""
    chances = gather(chances)
    return entropy(chances).mean() - diversity * entropy(chances.mean(0))


class SHOT(Method):
    """Information maximisation on the target, with the head kept as it is."""

    class Config(OnTarget):
        diversity: float = Field(1, ge=0)

    config: Config

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        chances = self.model(batch.views["unlabelled"][0]).float().softmax(1)
        loss = information_maximisation_loss(chances, self.config.diversity)
        return loss, {"label_shares": chances.mean(0).detach()}
