"""DANN (Ganin et al. 2016) and CDAN (Long et al. 2018): features that hide an item's domain.

A discriminator learns to predict the domain, and the encoder gets its reversed gradient.
"""

import math

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from acclimate.training.methods import Batch, Method, Metrics, class_loss, entropy, mean_over_ranks
from acclimate.training.stage import BothDomains

WIDEST_PRODUCT, PROJECTION = 4096, 1024
"""As in CDAN's paper, a wider outer product is replaced by a random projection of it."""


def reverse_gradient(values: Tensor, strength: float = 1) -> Tensor:
    """Return `values` unchanged. In the backward pass, multiply their gradient by -`strength`."""
    return values.detach() - strength * (values - values.detach())


def ramp(progress: float) -> float:
    """Return the reversal's strength. It grows from 0, since a new discriminator gives noise."""
    return 2 / (1 + math.exp(-10 * progress)) - 1


def discriminator(inputs: int, hidden: int) -> nn.Module:
    """Build the MLP that maps (N, inputs) to (N,) logits. A high logit means "from the target"."""
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(hidden, 1), nn.Flatten(0))


def domain_loss(source: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the binary cross-entropy of a domain discriminator, as in DANN and CDAN.

    `source` and `target` are its (N,) logits for each domain's items. A high logit means "from the
    target". `weights` has one weight for each source item, followed by one for each target item.
    Each domain makes up half of the loss.
    """
    losses = F.softplus(source.float()), F.softplus(-target.float())
    if weights is None:
        return (losses[0].mean() + losses[1].mean()) / 2
    parts = zip(losses, weights.split([len(source), len(target)]), strict=True)
    return torch.stack([(loss * w).mean() / mean_over_ranks(w.mean()) for loss, w in parts]).mean()


class DANN(Method):
    """Cross-entropy on the source, while the encoder learns to fool a domain discriminator."""

    class Config(BothDomains):
        weight: float = Field(1, ge=0)
        hidden: int = Field(256, ge=1)

    config: Config

    def setup(self) -> None:
        self.discriminator = discriminator(self.model.width, self.config.hidden)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        source, target = self.embed_both(batch)
        loss, metrics = class_loss(self.model.head(source), batch.labels, source)
        strength = self.config.weight * ramp(batch.progress)
        guesses = self.discriminator(reverse_gradient(torch.cat([source, target]), strength))
        confusion = domain_loss(*guesses.split([len(source), len(target)]))
        return loss + confusion, metrics | {"domain_loss": confusion.detach()}


class CDAN(Method):
    """Like DANN, but the discriminator sees the outer product of features and predictions.

    With `entropy_weights`, confident predictions count for more. The paper calls that CDAN+E.
    """

    class Config(DANN.Config):
        entropy_weights: bool = False

    config: Config

    def setup(self) -> None:
        width, classes = self.model.width, len(self.domains.classes)
        projection = PROJECTION if width * classes > WIDEST_PRODUCT else 0
        self.of_features = nn.Buffer(torch.randn(width, projection))
        self.of_classes = nn.Buffer(torch.randn(classes, projection))
        self.discriminator = discriminator(projection or width * classes, self.config.hidden)

    def conditioned(self, features: Tensor, chances: Tensor) -> Tensor:
        """Combine (N, width) features and (N, classes) probabilities, by equation 7."""
        if not self.of_classes.numel():
            return (chances[:, :, None] * features[:, None]).flatten(1)
        return (features @ self.of_features) * (chances @ self.of_classes) / PROJECTION**0.5

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        features, count = torch.cat(self.embed_both(batch)), len(batch.labels)
        logits, strength = self.model.head(features), self.config.weight * ramp(batch.progress)
        loss, metrics = class_loss(logits[:count], batch.labels, features)
        chances = logits.detach().float().softmax(1)
        seen = self.conditioned(reverse_gradient(features, strength), chances)
        guesses = self.discriminator(seen)
        weights = 1 + (-entropy(chances)).exp() if self.config.entropy_weights else None
        confusion = domain_loss(guesses[:count], guesses[count:], weights)
        return loss + confusion, metrics | {"domain_loss": confusion.detach()}
