"""What the loop trains: a module that names the data it needs and returns a loss."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Literal

import torch
import torch.distributed as dist
from pydantic import Field
from torch import Tensor, nn

from acclimate.compute import rank, world_size
from acclimate.models.formats import View
from acclimate.models.networks.network import Network
from acclimate.settings import Settings

# What the loop trains: a module that names the data it needs and returns a loss.

PoolName = Literal["source", "target", "pooled"]
Metrics = dict[str, Tensor]


class LoopSettings(Settings):
    """Keys left unset are chosen from the data and hardware."""

    fits_classes: ClassVar[bool] = True
    name: str = ""
    steps: int | None = Field(None, ge=1)
    epochs: float | None = Field(None, gt=0)
    batch_size: int | None = Field(None, ge=2)
    optimizer: Literal["adamw", "sgd", "lars"] = "adamw"
    learning_rate: float | None = Field(None, gt=0)
    weight_decay: float | None = Field(None, ge=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    nesterov: bool = True
    schedule: Literal["cosine", "thirds", "constant"] = "cosine"
    warmup: float = Field(0.05, ge=0, lt=1)
    ema: float = Field(0, ge=0, lt=1)
    freeze_encoder: bool = False
    patience: int = Field(0, ge=0)
    target_norm: bool = False

    @property
    def batch(self) -> int:
        assert self.batch_size is not None, "the recipe is not resolved"
        return self.batch_size

    @property
    def length(self) -> int:
        assert self.steps is not None, "the recipe is not resolved"
        return self.steps


@dataclass(frozen=True)
class Stream:
    """`size` items a step over all ranks, each seen through every one of `views`."""

    pool: PoolName
    size: int
    views: tuple[View, ...]


@dataclass(frozen=True)
class Batch:
    views: dict[str, list[Tensor]]
    """For each stream, one tensor per view."""
    labels: Tensor
    """Of the stream named "labelled"; empty without one."""
    progress: float
    """The share of the stage already done."""


class Method(nn.Module):
    """Never touches the optimiser, the device, other ranks' parameters or the disk.

    The loop watches three optional metrics for collapse: `feature_spread`, `uniform_loss` (the
    loss of a model that has learnt nothing) and `label_shares` (of the pseudo-labels).
    """

    def __init__(self, model: Network) -> None:
        super().__init__()
        self.model = model

    def streams(self) -> dict[str, Stream]:
        raise NotImplementedError

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        raise NotImplementedError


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
        return own_rows(total)


def gather(rows: Tensor) -> Tensor:
    """(N, ...) on each rank to (ranks * N, ...) on all of them, differentiably."""
    return _Gather.apply(rows) if world_size() > 1 else rows


def own_rows(gathered: Tensor) -> Tensor:
    return gathered.chunk(world_size())[rank()]


def mean(value: Tensor) -> Tensor:
    """The average over ranks, without a gradient."""
    return gather(value.detach()[None]).mean(0)


def copy_from_writer(module: torch.nn.Module) -> None:
    """Unsynchronised batch-norm statistics drift apart; predictions must use the saved ones."""
    if world_size() > 1:
        for buffer in module.buffers():
            dist.broadcast(buffer, 0)


# Pieces that several methods are built from.


def projector(*widths: int) -> nn.Sequential:
    """The MLP that contrastive losses look through. It is dropped when the stage ends."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1]))


def projector_width(encoder_width: int) -> int:
    """The papers' 2,048 for a ResNet, and less where it would outweigh the encoder."""
    return max(128, min(2048, 4 * encoder_width))


def full_precision(tensor: Tensor) -> torch.autocast:
    return torch.autocast(tensor.device.type, enabled=False)


def spread(features: Tensor) -> Metrics:
    return {"feature_spread": features.detach().float().std(0, correction=0).mean()}


def accuracy(logits: Tensor, labels: Tensor) -> Metrics:
    return {"source_accuracy": (logits.argmax(1) == labels).float().mean()}
