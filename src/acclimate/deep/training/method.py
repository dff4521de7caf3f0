"""What the loop trains: a module that names the data it needs and returns a loss."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from pydantic import Field
from torch import Tensor, nn

from acclimate.deep.network import Network
from acclimate.models.views import View
from acclimate.runtime.settings import Settings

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
