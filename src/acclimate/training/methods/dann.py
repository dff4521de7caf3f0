"""DANN (Ganin et al. 2016): learn features from which a discriminator cannot tell the domain."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from acclimate.training.methods import Batch, Method, Metrics, accuracy, mean_over_ranks, spread
from acclimate.training.stage import BothDomains


def reverse_gradient(values: Tensor, strength: float = 1) -> Tensor:
    """Return the values as they are, with a gradient that is multiplied by -`strength`."""
    return values.detach() - strength * (values - values.detach())


def ramp(progress: float) -> float:
    """Return the strength of the reversal. It grows from 0, since at first it passes on noise."""
    return 2 / (1 + math.exp(-10 * progress)) - 1


def discriminator(inputs: int, hidden: int) -> nn.Module:
    """Build the MLP that gives (N, inputs) one logit each, of being from the target."""
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(hidden, 1), nn.Flatten(0))


def domain_loss(source: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the binary cross-entropy of each domain's (N,) logits of being from the target.

    `weights` are for the source's items and then the target's. Each domain counts for half.
    """
    losses = F.softplus(source.float()), F.softplus(-target.float())
    if weights is None:
        return (losses[0].mean() + losses[1].mean()) / 2
    parts = zip(losses, weights.split([len(source), len(target)]), strict=True)
    return torch.stack([(loss * w).mean() / mean_over_ranks(w.mean()) for loss, w in parts]).mean()


class DANN(Method):
    """Cross-entropy on the source, and a domain discriminator behind a reversed gradient."""

    class Config(BothDomains):
        weight: float = Field(1, ge=0)
        hidden: int = Field(256, ge=1)

    config: Config

    def setup(self) -> None:
        self.discriminator = discriminator(self.model.width, self.config.hidden)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        source, target = self.embed_both(batch)
        logits, strength = self.model.head(source), self.config.weight * ramp(batch.progress)
        guesses = self.discriminator(reverse_gradient(torch.cat([source, target]), strength))
        confusion = domain_loss(*guesses.split([len(source), len(target)]))
        metrics = accuracy(logits, batch.labels) | spread(source)
        loss = F.cross_entropy(logits, batch.labels) + confusion
        return loss, metrics | {"domain_loss": confusion.detach()}
