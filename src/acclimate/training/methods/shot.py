"""SHOT's information maximisation (Liang et al. 2020), with the head kept as it is.

Each target item should get one class surely, and the classes should be about equally common.
"""

from pydantic import Field
from torch import Tensor

from acclimate.training.methods import Batch, Method, Metrics, entropy, gather
from acclimate.training.stage import OnTarget


class SHOT(Method):
    class Config(OnTarget):
        diversity: float = Field(1, ge=0)

    config: Config

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Equation 3: the mean of the entropies, less the entropy of the mean."""
        chances = gather(self.model(batch.views["unlabelled"][0]).float().softmax(1))
        shares = chances.mean(0)
        loss = entropy(chances).mean() - self.config.diversity * entropy(shares)
        return loss, {"label_shares": shares.detach()}
