"""CDAN (Long et al. 2018): DANN whose discriminator also sees the predicted classes."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from acclimate.training.methods import Batch, Method, Metrics, accuracy, entropy, spread
from acclimate.training.methods.dann import discriminator, domain_loss, ramp, reverse_gradient
from acclimate.training.stage import BothDomains

WIDEST_PRODUCT, PROJECTION = 4096, 1024
"""The paper's: a wider outer product is replaced by a random projection of it."""


class CDAN(Method):
    """Aligns the outer product of features and predictions. `entropy_weights` gives CDAN+E."""

    class Config(BothDomains):
        weight: float = Field(1, ge=0)
        hidden: int = Field(256, ge=1)
        entropy_weights: bool = False

    config: Config

    def setup(self) -> None:
        width, classes = self.model.width, len(self.domains.classes)
        projection = PROJECTION if width * classes > WIDEST_PRODUCT else 0
        self.of_features = nn.Buffer(torch.randn(width, projection))
        self.of_classes = nn.Buffer(torch.randn(classes, projection))
        self.discriminator = discriminator(projection or width * classes, self.config.hidden)

    def conditioned(self, features: Tensor, chances: Tensor) -> Tensor:
        """Equation 7: join (N, width) features and (N, classes) probabilities."""
        if not self.of_classes.numel():
            return (chances[:, :, None] * features[:, None]).flatten(1)
        return (features @ self.of_features) * (chances @ self.of_classes) / PROJECTION**0.5

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        features, count = torch.cat(self.embed_both(batch)), len(batch.labels)
        logits, strength = self.model.head(features), self.config.weight * ramp(batch.progress)
        chances = logits.detach().float().softmax(1)
        guesses = self.discriminator(
            self.conditioned(reverse_gradient(features, strength), chances)
        )
        weights = 1 + (-entropy(chances)).exp() if self.config.entropy_weights else None
        confusion = domain_loss(guesses[:count], guesses[count:], weights)
        metrics = accuracy(logits[:count], batch.labels) | spread(features)
        loss = F.cross_entropy(logits[:count], batch.labels) + confusion
        return loss, metrics | {"domain_loss": confusion.detach()}
