"""TENT (Wang et al. 2021): the normalisation layers learn to make the target's predictions sure."""

from torch import Tensor

from acclimate.models.formats import View
from acclimate.training.methods import Batch, Method, Metrics, entropy
from acclimate.training.stage import OnTarget


class TENT(Method):
    """Entropy minimisation on the target, in the normalisation layers alone."""

    class Config(OnTarget):
        view: View = "plain"

    def setup(self) -> None:
        for part in self.model.encoder.modules():
            for weight in part.parameters(recurse=False):
                weight.requires_grad_(weight.requires_grad and "Norm" in type(part).__name__)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        chances = self.model(batch.views["unlabelled"][0]).float().softmax(1)
        return entropy(chances).mean(), {"label_shares": chances.mean(0).detach()}
