"""`Method`, which the loop trains, and the pieces that several methods are built from.

To add one, write a subclass in a file of this package, and name it in `stage.STAGES`. The contract
tests then cover its gradients, resuming, and the agreement of two ranks with one.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.compute import rank, world_size
from acclimate.data.domains import Domains, Labelled
from acclimate.data.items import Pool
from acclimate.models.networks.network import Network
from acclimate.settings import validate
from acclimate.training.stage import BothDomains, Training

Metrics = dict[str, Tensor]


@dataclass(frozen=True)
class Batch:
    """The data of one step.

    Attributes:
        views: For each of the config's streams, such as "labelled" and "unlabelled", one tensor
            for each of its views.
        labels: The class numbers of the stream named "labelled". It is empty without one.
        progress: The share of the stage already done.
    """

    views: dict[str, list[Tensor]]
    labels: Tensor
    progress: float = 1


class Method(nn.Module):
    """Gives the loss of a batch. It never touches the optimiser, the device, DDP or the disk.

    A subclass writes `forward(batch)`, which returns the loss and a dict of scalar tensors to log.
    Its nested class `Config` holds its recipe keys and names the data that it needs. Without one,
    that is `BothDomains`. `self.model` gives logits, and has `embed(inputs)` for (N, `width`)
    features and a `head`. If the config sets `has_teacher`, `self.teacher` is the model so far,
    and `self.model` one that has seen no label.

    The loop watches three optional metrics for collapse: `feature_spread`, `uniform_loss` (the
    loss of a model that has learnt nothing) and `label_shares` (of the pseudo-labels).
    """

    Config: ClassVar[type[Training]] = BothDomains

    def __init__(
        self, model: Network, config: Training, domains: Domains, teacher: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.model, self.config, self.domains, self.teacher = model, config, domains, teacher
        if config.freeze_encoder:
            model.encoder.requires_grad_(False)
        if config.keeps_head or not config.fits_classes:
            model.head.requires_grad_(False)
        self.setup()

    @classmethod
    def of(
        cls, encoder: nn.Module, head: nn.Linear, teacher: nn.Module | None = None, **keys: Any
    ) -> Self:
        """Build the method on plain modules, for a training loop of your own.

        `keys` are its recipe keys. Give those that a recipe would choose from the data. Weights
        that the method does not train, such as the head under SHOT, are frozen.
        """
        config = validate(cls.Config, {"method": cls.__name__, "steps": 1} | keys)
        none, classes = np.arange(0), tuple(map(str, range(head.out_features)))
        empty = Labelled(Pool.of(none, none), none, none)
        model = cast(Network, _EncoderAndHead(encoder, head))
        return cls(model, config, Domains(classes, empty, empty, empty.pool), teacher)

    def setup(self) -> None:
        """Add any modules and buffers. Buffers must stay the same on every rank."""

    def embed_both(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the features of the labelled and of the unlabelled items, from their last views.

        They pass the encoder together, so batch norm treats the two domains alike.
        """
        labelled, unlabelled = batch.views["labelled"][-1], batch.views["unlabelled"][-1]
        features = self.model.embed(torch.cat([labelled, unlabelled]))
        return features[: len(labelled)], features[len(labelled) :]


class _EncoderAndHead(nn.Sequential):
    """All that methods use of a `Network`."""

    def __init__(self, encoder: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head
        self.width, self.embed = head.in_features, encoder.__call__


# Pieces of methods


def supervised_loss(model: Network, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Metrics]:
    """Return the cross-entropy of the model on labelled inputs, with its metrics."""
    features = model.embed(inputs)
    logits = model.head(features)
    return F.cross_entropy(logits, labels), accuracy(logits, labels) | spread(features)


def accuracy(logits: Tensor, labels: Tensor) -> Metrics:
    return {"source_accuracy": (logits.argmax(1) == labels).float().mean()}


def entropy(chances: Tensor) -> Tensor:
    """Return the entropy over the last axis."""
    return -(chances * chances.clamp_min(1e-8).log()).sum(-1)


def spread(features: Tensor) -> Metrics:
    return {"feature_spread": features.detach().float().std(0, correction=0).mean()}


def projector(
    inputs: int, outputs: int | None, layers: int = 2, hidden: int | None = None
) -> nn.Module:
    """Build the MLP that contrastive losses look through. It is dropped when the stage ends.

    Widths left unset are the papers' 2,048 for a ResNet, and less where that would outweigh the
    encoder.
    """
    hidden, network = hidden or max(128, min(2048, 4 * inputs)), nn.Sequential()
    widths = [inputs, *[hidden] * (layers - 1)]
    for before, after in pairwise(widths):
        network.extend([nn.Linear(before, after, bias=False), nn.BatchNorm1d(after), nn.ReLU()])
    return network.append(nn.Linear(widths[-1], outputs or hidden)) if layers else network


# Tensors across ranks. With one process these do nothing.


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        parts = [torch.empty_like(rows) for _ in range(world_size())]
        dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        # Every rank's loss depends on this rank's rows, so their gradients add up.
        total = gradients[0].contiguous().clone()
        dist.all_reduce(total)
        return local_rows(total)


def gather(rows: Tensor) -> Tensor:
    """Join each rank's (N, ...) into (ranks * N, ...) on all of them, differentiably."""
    return _Gather.apply(rows) if world_size() > 1 else rows


def local_rows(gathered: Tensor) -> Tensor:
    """Return this rank's part of gathered rows."""
    return gathered.chunk(world_size())[rank()]


def mean_over_ranks(value: Tensor) -> Tensor:
    """Return the average of every rank's `value`, without a gradient."""
    return gather(value.detach()[None]).mean(0)
