"""Noisy Student (Xie et al. 2020): a fresh, noised model learns a fixed teacher's soft labels.

The noise is the strong view and dropout. The paper's stochastic depth and larger students are left
out, so that the network stays the same as for the other methods. Repeat the stage to iterate.
"""

from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from acclimate.models.networks.network import evaluating
from acclimate.training.methods import Batch, Method, Metrics, class_loss
from acclimate.training.stage import BothDomains, Stream


def soft_label_loss(teacher_chances: Tensor, logits: Tensor, threshold: float = 0) -> Tensor:
    """Return the mean cross-entropy of `logits` against a teacher's probabilities.

    Both have shape (N, classes). An item counts as 0 if the teacher's highest probability for it is
    below `threshold`.
    """
    used = teacher_chances.amax(1) >= threshold
    return (F.cross_entropy(logits, teacher_chances, reduction="none") * used).mean()


class NoisyStudent(Method):
    """A teacher labels unchanged target items, and a student trains on strong views of them."""

    class Config(BothDomains):
        has_teacher: ClassVar[bool] = True
        threshold: float = Field(0.3, ge=0, le=1)
        dropout: float = Field(0.5, ge=0, lt=1)
        unlabelled_ratio: int = Field(3, ge=1)

        def streams(self) -> dict[str, Stream]:
            unlabelled = Stream("target", self.batch * self.unlabelled_ratio, ("plain", self.view))
            return super().streams() | {"unlabelled": unlabelled}

        def passes(self, learning: int) -> float:
            return learning + (learning + 1) * self.unlabelled_ratio

    config: Config

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Step 3 of Algorithm 1."""
        assert self.teacher, "Noisy Student needs a teacher"
        with torch.no_grad(), evaluating(self.teacher):
            chances = self.teacher(batch.views["unlabelled"][0]).float().softmax(1)
        features, count = torch.cat(self.embed_both(batch)), len(batch.labels)
        logits = self.model.head(F.dropout(features, self.config.dropout, self.training))
        loss, metrics = class_loss(logits[:count], batch.labels, features)
        return loss + soft_label_loss(chances, logits[count:], self.config.threshold), metrics
