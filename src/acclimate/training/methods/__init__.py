"""`Method`, which the loop trains, and the pieces that several methods are built from.

To add one, write a subclass in a file of this package, and name it in `stage.STAGES`. The contract
tests then cover its gradients, resuming, and the agreement of two ranks with one.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.compute import rank, world_size
from acclimate.data.domains import Domains
from acclimate.models.networks.network import Network
from acclimate.training.stage import Training

Metrics = dict[str, Tensor]


@dataclass(frozen=True)
class Batch:
    views: dict[str, list[Tensor]]
    """For each of the config's streams, one tensor for each view."""
    labels: Tensor
    """Of the stream named "labelled". It is empty without one."""
    progress: float
    """The share of the stage already done."""


class Method(nn.Module):
    """Gives the loss of a batch. It never touches the optimiser, the device, DDP or the disk.

    A subclass has a nested class `Config`, a `Training` that holds its recipe keys and names the
    data it needs, and writes `forward(batch)`, which returns the loss and `Metrics`.

    The loop watches three optional metrics for collapse: `feature_spread`, `uniform_loss` (the
    loss of a model that has learnt nothing) and `label_shares` (of the pseudo-labels).
    """

    def __init__(self, model: Network, config: Training, domains: Domains) -> None:
        super().__init__()
        self.model, self.config, self.domains = model, config, domains
        self.setup()

    def setup(self) -> None:
        """Add any modules and buffers. Buffers must stay the same on every rank."""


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
