"""FixMatch (Sohn et al. 2020): confident predictions on a weak view label the strong view."""

from typing import ClassVar, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from acclimate.data.dataset import Profile
from acclimate.data.domains import Domains
from acclimate.models.formats import View
from acclimate.models.networks.network import Network
from acclimate.settings import filled
from acclimate.training import method as collectives
from acclimate.training.method import Batch, Method, Metrics, Stream, accuracy, spread
from acclimate.training.stage import Situation
from acclimate.training.trained_stage import Training, pool_size

SHARE_MOMENTUM = 0.95


class FixMatchConfig(Training):
    usual_batch: ClassVar[int] = 32
    pool: Literal["target", "pooled"] = "pooled"
    threshold: float = Field(0.9, ge=0, le=1)
    unlabelled_weight: float = Field(1, ge=0)
    source_weight: float = Field(1, ge=0)
    unlabelled_ratio: int | None = Field(None, ge=1)
    balance: float | None = Field(None, ge=0, le=4)
    split_norm: bool = False
    view: View = "strong"
    relax: float = Field(1, ge=0, le=1)

    @property
    def reads_target(self) -> bool:
        return True

    def build(self, model: Network, domains: Domains) -> Method:
        return FixMatch(model, self, domains)

    def with_defaults(self, situation: Situation) -> Self:
        return filled(
            super().with_defaults(situation),
            unlabelled_ratio=7 if situation.device_type == "cuda" else 3,
            balance=float(situation.shares_stated),
        )

    def epoch_steps(self, profile: Profile) -> float:
        return pool_size(self.pool, profile) / self.batch / (self.unlabelled_ratio or 1)

    def useful_epochs(self, teaches: bool) -> int:
        return 80

    def passes(self, learning: int) -> float:
        return learning + (learning + 1) * (self.unlabelled_ratio or 1)

    def depends_on(self, domains: Domains) -> list[np.ndarray]:
        return super().depends_on(domains) + ([domains.expected_priors] if self.balance else [])


def pseudo_label_loss(
    weak_probabilities: Tensor, strong_logits: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    """Equation 4 on (N, classes), averaged over all N items, and the (N,) mask of those used."""
    confidence, labels = weak_probabilities.max(1)
    used = (confidence >= threshold).float()
    return (F.cross_entropy(strong_logits, labels, reduction="none") * used).mean(), used


class FixMatch(Method):
    expected_shares: Tensor
    predicted_shares: Tensor

    def __init__(self, model: Network, config: FixMatchConfig, domains: Domains) -> None:
        super().__init__(model)
        self.config = config
        self.shares_known = domains.target_shares is not None
        self.register_buffer("expected_shares", torch.tensor(domains.expected_priors).float())
        self.register_buffer("predicted_shares", self.expected_shares.clone())

    def streams(self) -> dict[str, Stream]:
        config = self.config
        unlabelled = config.batch * (config.unlabelled_ratio or 1)
        return {
            "labelled": Stream("source", config.batch, (config.view,)),
            "unlabelled": Stream(config.pool, unlabelled, ("weak", config.view)),
        }

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        config = self.config
        (labelled,), (weak, strong) = batch.views["labelled"], batch.views["unlabelled"]
        # Apart, each domain is normalised by its own batch statistics, which aligns them.
        parts = [labelled, strong] if config.split_norm else [torch.cat([labelled, strong])]
        features = torch.cat([self.model.embed(part) for part in parts])
        logits, strong_logits = self.model.head(features).split([len(labelled), len(strong)])
        with torch.no_grad():
            probabilities = self._balanced(self.model(weak).float().softmax(1), batch.progress)
        unlabelled_loss, used = pseudo_label_loss(probabilities, strong_logits, config.threshold)
        source_loss = F.cross_entropy(logits, batch.labels)
        loss = config.source_weight * source_loss + config.unlabelled_weight * unlabelled_loss
        votes = F.one_hot(probabilities.argmax(1), probabilities.shape[1]).float()
        metrics = {"pseudo_label_use": used.mean(), "label_shares": votes.mean(0)}
        return loss, metrics | accuracy(logits, batch.labels) | spread(features)

    def _balanced(self, probabilities: Tensor, progress: float) -> Tensor:
        """Rescale towards the expected class shares, so that no class swallows its neighbours."""
        if not self.config.balance:
            return probabilities
        self.predicted_shares.lerp_(collectives.mean(probabilities.mean(0)), 1 - SHARE_MOMENTUM)
        if not self.shares_known and progress >= self.config.relax:
            return probabilities
        ratio = self.expected_shares / self.predicted_shares.clamp_min(1e-6)
        return F.normalize(probabilities * ratio**self.config.balance, p=1, eps=1e-30)
