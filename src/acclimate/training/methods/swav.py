"""SwAV (Caron et al. 2020): predict one view's cluster assignment from the other views."""

import math
from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from acclimate.data.domains import Domains
from acclimate.models.formats import View
from acclimate.models.networks.network import Network
from acclimate.settings import filled
from acclimate.training import method as collectives
from acclimate.training.method import (
    Batch,
    Method,
    Metrics,
    Stream,
    full_precision,
    projector,
    projector_width,
    spread,
)
from acclimate.training.stage import Situation
from acclimate.training.trained_stage import Contrastive

LARGE_CROPS = 2


def _usual_prototypes(classes: int) -> int:
    return min(3000, max(30, 10 * classes))


class SwAVConfig(Contrastive):
    prototypes: int | None = Field(None, ge=2)
    local_crops: int | None = Field(None, ge=0)
    temperature: float = Field(0.1, gt=0)
    epsilon: float = Field(0.03, ge=0.015)  # exp(1 / epsilon) must fit in float32
    sinkhorn_iterations: int = Field(3, ge=1)
    projection: int = Field(128, ge=2)
    freeze_prototypes: float = Field(0.02, ge=0, le=1)
    queue: int = Field(0, ge=0)
    queue_start: float = Field(0.1, ge=0, le=1)

    def build(self, model: Network, domains: Domains) -> Method:
        return SwAV(model, self)

    def with_defaults(self, situation: Situation) -> Self:
        return filled(
            super().with_defaults(situation),
            prototypes=_usual_prototypes(situation.profile.classes),
            local_crops=situation.habits.local_crops,
        )

    def passes(self, learning: int) -> float:
        return learning * (LARGE_CROPS + 0.3 * (self.local_crops or 0))


@torch.no_grad()
def sinkhorn(scores: Tensor, epsilon: float, iterations: int) -> Tensor:
    """Equation 3: (N, K) codes whose rows sum to 1 and which use all prototypes about equally."""
    codes = (scores / epsilon).softmax(0)
    for _ in range(iterations):
        codes = F.normalize(F.normalize(codes, p=1, dim=0, eps=1e-36), p=1, dim=1, eps=1e-36)
    return codes


def swapped_prediction_loss(
    scores: Sequence[Tensor], codes: Sequence[Tensor], temperature: float
) -> Tensor:
    """Equation 6. `scores` holds (N, K) for every crop, `codes` for the leading large ones."""
    log_probabilities = (torch.stack(list(scores)) / temperature).log_softmax(2)
    all_crops = log_probabilities.sum(0)
    losses = [
        -(code * (all_crops - log_probabilities[crop])).sum(1).mean()
        for crop, code in enumerate(codes)
    ]
    return torch.stack(losses).mean() / (len(scores) - 1)


class SwAV(Method):
    queue: Tensor

    def __init__(self, model: Network, config: SwAVConfig) -> None:
        super().__init__(model)
        self.config = config
        self.projector = projector(model.width, projector_width(model.width), config.projection)
        count = config.prototypes or _usual_prototypes(len(model.classes))
        self.prototypes = nn.Parameter(F.normalize(torch.randn(count, config.projection)))
        # Holds every rank's rows, so all ranks agree and one checkpoint restores them all.
        self.register_buffer("queue", torch.zeros(LARGE_CROPS, config.queue, config.projection))

    def streams(self) -> dict[str, Stream]:
        views: list[View] = ["contrastive"] * LARGE_CROPS
        views += ["local"] * (self.config.local_crops or 0)
        return {"unlabelled": Stream(self.config.pool, self.config.batch, tuple(views))}

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        crops = batch.views["unlabelled"]
        by_size = [group for group in (crops[:LARGE_CROPS], crops[LARGE_CROPS:]) if group]
        features = torch.cat([self.model.embed(torch.cat(group)) for group in by_size])
        projections = self.projector(features)
        with full_precision(features):
            embeddings = F.normalize(projections.float()).chunk(len(crops))
            prototypes = F.normalize(self.prototypes)
            if batch.progress < self.config.freeze_prototypes:
                # A zero gradient, not a missing one, which DDP would wait for.
                prototypes = prototypes.detach() + 0 * prototypes
            codes = [
                self._codes(crop, embeddings[crop], prototypes, batch.progress)
                for crop in range(LARGE_CROPS)
            ]
            scores = [embedding @ prototypes.T for embedding in embeddings]
            loss = swapped_prediction_loss(scores, codes, self.config.temperature)
        uniform = loss.new_full((), math.log(len(prototypes)))
        return loss, spread(features) | {"uniform_loss": uniform}

    @torch.no_grad()
    def _codes(self, crop: int, embedding: Tensor, prototypes: Tensor, progress: float) -> Tensor:
        config, current = self.config, collectives.gather(embedding)
        with_queue = torch.cat([current, self.queue[crop]])
        self.queue[crop] = with_queue[: config.queue]
        queued = (
            round(progress * config.length) * len(current) if progress >= config.queue_start else 0
        )
        rows = with_queue[: len(current) + queued]
        codes = sinkhorn(rows @ prototypes.T, config.epsilon, config.sinkhorn_iterations)
        return collectives.own_rows(codes[: len(current)])
