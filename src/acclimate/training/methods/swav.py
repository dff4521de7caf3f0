"""SwAV (Caron et al. 2020): predict one view's cluster assignment from the other views."""

import math
from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from acclimate.models.formats import View
from acclimate.settings import filled
from acclimate.training.methods import Batch, Method, Metrics, gather, local_rows, projector, spread
from acclimate.training.stage import Contrastive, Situation, Stream

LARGE_CROPS: tuple[View, ...] = ("contrastive", "contrastive")
"""The views that get codes. Any local crops follow them."""


@torch.no_grad()
def sinkhorn(scores: Tensor, epsilon: float, iterations: int) -> Tensor:
    """Return SwAV's codes (Caron et al. 2020, equation 3) for the scores of N items.

    A code assigns an item softly to K prototypes, which are cluster centres. Scores and codes have
    shape (N, K). Each code sums to 1, and together they use all prototypes about equally.
    """
    codes = (scores / epsilon).softmax(0)
    for _ in range(iterations):
        codes = F.normalize(F.normalize(codes, p=1, dim=0, eps=1e-36), p=1, dim=1, eps=1e-36)
    return codes


def swapped_prediction_loss(
    scores: Sequence[Tensor], codes: Sequence[Tensor], temperature: float
) -> Tensor:
    """Return the loss of SwAV (Caron et al. 2020, equation 6).

    `scores` has an (N, K) tensor for every crop, with the large crops first. `codes` has the result
    of `sinkhorn` for each large crop. Each code is predicted from the scores of the other crops.
    """
    log_probabilities = (torch.stack(list(scores)) / temperature).log_softmax(2)
    all_crops = log_probabilities.sum(0)
    losses = [
        -(code * (all_crops - log_probabilities[crop])).sum(1).mean()
        for crop, code in enumerate(codes)
    ]
    return torch.stack(losses).mean() / (len(scores) - 1)


class SwAV(Method):
    """Contrastive pretraining with `swapped_prediction_loss`.

    A recipe chooses the number of `prototypes` from the data unless you set it.
    """

    class Config(Contrastive):
        prototypes: int | None = Field(None, ge=2)
        local_crops: int | None = Field(None, ge=0)
        temperature: float = Field(0.1, gt=0)
        epsilon: float = Field(0.03, ge=0.015)  # exp(1 / epsilon) must fit in float32.
        sinkhorn_iterations: int = Field(3, ge=1)
        projection: int = Field(128, ge=2)
        freeze_prototypes: float = Field(0.02, ge=0, le=1)
        queue: int = Field(0, ge=0)
        queue_start: float = Field(0.1, ge=0, le=1)

        def streams(self) -> dict[str, Stream]:
            local: list[View] = ["local"] * (self.local_crops or 0)
            return {"unlabelled": Stream(self.pool, self.batch, (*LARGE_CROPS, *local))}

        def with_defaults(self, situation: Situation) -> Self:
            prototypes = min(3000, max(30, 10 * situation.profile.classes))
            stage = super().with_defaults(situation)
            return filled(stage, prototypes=prototypes, local_crops=situation.traits.local_crops)

        def passes(self, learning: int) -> float:
            return learning * (len(LARGE_CROPS) + 0.3 * (self.local_crops or 0))

    config: Config

    def setup(self) -> None:
        config = self.config
        assert config.prototypes is not None, "SwAV needs a number of prototypes"
        self.projector = projector(self.model.width, config.projection)
        prototypes = torch.randn(config.prototypes, config.projection)
        self.prototypes = nn.Parameter(F.normalize(prototypes))
        # It holds every rank's rows, so all ranks agree and one checkpoint restores them all.
        self.queue = nn.Buffer(torch.zeros(len(LARGE_CROPS), config.queue, config.projection))

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        crops, large = batch.views["unlabelled"], len(LARGE_CROPS)
        by_size = [group for group in (crops[:large], crops[large:]) if group]
        features = torch.cat([self.model.embed(torch.cat(group)) for group in by_size])
        embeddings = F.normalize(self.projector(features).float()).chunk(len(crops))
        with torch.autocast(features.device.type, enabled=False):
            prototypes = F.normalize(self.prototypes)
            if batch.progress < self.config.freeze_prototypes:
                # A zero gradient, not a missing one, which DDP would wait for.
                prototypes = prototypes.detach() + 0 * prototypes
            codes = [
                self._codes(crop, embeddings[crop], prototypes, batch.progress)
                for crop in range(large)
            ]
            scores = [embedding @ prototypes.T for embedding in embeddings]
            loss = swapped_prediction_loss(scores, codes, self.config.temperature)
        uniform = loss.new_full((), math.log(len(prototypes)))
        return loss, spread(features) | {"uniform_loss": uniform}

    @torch.no_grad()
    def _codes(self, crop: int, embedding: Tensor, prototypes: Tensor, progress: float) -> Tensor:
        """Return a large crop's codes, balanced over all ranks and the filled part of the queue."""
        config, current = self.config, gather(embedding)
        with_queue = torch.cat([current, self.queue[crop]])
        self.queue[crop] = with_queue[: config.queue]
        earlier_steps = round(progress * config.length) if progress >= config.queue_start else 0
        rows = with_queue[: (1 + earlier_steps) * len(current)]
        codes = sinkhorn(rows @ prototypes.T, config.epsilon, config.sinkhorn_iterations)
        return local_rows(codes[: len(current)])
