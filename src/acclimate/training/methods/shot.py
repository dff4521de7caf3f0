"""SHOT (Liang et al. 2020) and TENT (Wang et al. 2021): lower the entropy of target predictions.

Both train a classifier's encoder without any labels, and leave its head unchanged.
"""

from pydantic import Field
from torch import Tensor

from acclimate.models.formats import View
from acclimate.training.methods import Batch, Method, Metrics, entropy, gather
from acclimate.training.stage import OnTarget


def information_maximisation_loss(chances: Tensor, diversity: float = 1) -> Tensor:
    """Return the loss of SHOT (Liang et al. 2020, equation 3) for (N, classes) probabilities.

    It is their mean entropy, minus `diversity` times the entropy of their mean. So it is low when
    each prediction is confident and the classes are predicted about equally often.
    """
    chances = gather(chances)
    return entropy(chances).mean() - diversity * entropy(chances.mean(0))


class SHOT(Method):
    """Trains the encoder with `information_maximisation_loss` on the target. The head is frozen."""

    class Config(OnTarget):
        diversity: float = Field(1, ge=0)

    config: Config

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        chances = self.model(batch.views["unlabelled"][0]).float().softmax(1)
        loss = information_maximisation_loss(chances, self.config.diversity)
        return loss, {"label_shares": chances.mean(0).detach()}


class TENT(Method):
    """Trains only the normalisation layers, to lower the entropy of predictions on the target."""

    class Config(OnTarget):
        view: View = "plain"

    def setup(self) -> None:
        for part in self.model.encoder.modules():
            for weight in part.parameters(recurse=False):
                weight.requires_grad_(weight.requires_grad and "Norm" in type(part).__name__)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        chances = self.model(batch.views["unlabelled"][0]).float().softmax(1)
        return entropy(chances).mean(), {"label_shares": chances.mean(0).detach()}
