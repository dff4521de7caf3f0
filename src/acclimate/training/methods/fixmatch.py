"""FixMatch (Sohn et al. 2020): confident predictions on a weak view label the strong view."""

from typing import ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from acclimate.models.formats import View
from acclimate.settings import filled
from acclimate.training.methods import Batch, Method, Metrics, class_loss, mean_over_ranks
from acclimate.training.stage import Situation, Stream, Training

SHARE_MOMENTUM = 0.95
"""The momentum of the running average of the predicted class priors."""


def pseudo_label_loss(
    weak_probabilities: Tensor, strong_logits: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    """Return FixMatch's loss on unlabelled items (Sohn et al. 2020, equation 4), and a mask.

    Both inputs have shape (N, classes). An item's pseudo-label is its most likely class in the weak
    view, and is used only if its probability reaches `threshold`. The (N,) mask is 1 for the items
    that were used. The loss is the mean over all N items, in which the others count as 0.
    """
    confidence, labels = weak_probabilities.max(1)
    used = (confidence >= threshold).float()
    return (F.cross_entropy(strong_logits, labels, reduction="none") * used).mean(), used


class FixMatch(Method):
    """Self-training: cross-entropy on the source, plus `pseudo_label_loss` on unlabelled items."""

    class Config(Training):
        usual_batch: ClassVar[int] = 32
        useful_epochs: ClassVar[int] = 80
        pool: Literal["target", "pooled"] = "pooled"
        threshold: float = Field(0.9, ge=0, le=1)
        unlabelled_weight: float = Field(1, ge=0)
        source_weight: float = Field(1, ge=0)
        unlabelled_ratio: int | None = Field(None, ge=1)
        balance: float | None = Field(None, ge=0, le=4)
        split_norm: bool = False
        view: View = "strong"
        relax: float = Field(1, ge=0, le=1)

        def streams(self) -> dict[str, Stream]:
            unlabelled = self.batch * (self.unlabelled_ratio or 1)
            return {
                "labelled": Stream("source", self.batch, (self.view,)),
                "unlabelled": Stream(self.pool, unlabelled, ("weak", self.view)),
            }

        def with_defaults(self, situation: Situation) -> Self:
            ratio = 7 if situation.device_type == "cuda" else 3
            balance = 1.0 if situation.recipe.target_shares else 0.0
            return filled(super().with_defaults(situation), unlabelled_ratio=ratio, balance=balance)

        def passes(self, learning: int) -> float:
            return learning + (learning + 1) * (self.unlabelled_ratio or 1)

    config: Config

    def setup(self) -> None:
        self.expected_shares = nn.Buffer(torch.tensor(self.domains.expected_priors).float())
        self.predicted_shares = nn.Buffer(self.expected_shares.clone())

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        config = self.config
        (labelled,), (weak, strong) = batch.views["labelled"], batch.views["unlabelled"]
        # In separate passes, each domain gets its own batch statistics, which aligns the two.
        parts = [labelled, strong] if config.split_norm else [torch.cat([labelled, strong])]
        features = torch.cat([self.model.embed(part) for part in parts])
        logits, strong_logits = self.model.head(features).split([len(labelled), len(strong)])
        with torch.no_grad():
            probabilities = self._balanced(self.model(weak).float().softmax(1), batch.progress)
        unlabelled_loss, used = pseudo_label_loss(probabilities, strong_logits, config.threshold)
        source_loss, source_metrics = class_loss(logits, batch.labels, features)
        loss = config.source_weight * source_loss + config.unlabelled_weight * unlabelled_loss
        votes = F.one_hot(probabilities.argmax(1), probabilities.shape[1]).float()
        metrics = {"pseudo_label_use": used.mean(), "label_shares": votes.mean(0)}
        return loss, metrics | source_metrics

    def _balanced(self, probabilities: Tensor, progress: float) -> Tensor:
        """Rescale towards the expected class priors, so that no class takes over similar ones.

        If the priors were only estimated, this stops after the `relax` share of the stage.
        """
        if not self.config.balance:
            return probabilities
        self.predicted_shares.lerp_(mean_over_ranks(probabilities.mean(0)), 1 - SHARE_MOMENTUM)
        if self.domains.target_shares is None and progress >= self.config.relax:
            return probabilities
        ratio = self.expected_shares / self.predicted_shares.clamp_min(1e-6)
        return F.normalize(probabilities * ratio**self.config.balance, p=1, eps=1e-30)
