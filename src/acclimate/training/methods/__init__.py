"""`Method`, which the loop trains, and the pieces that several methods are built from.

To add a method, write a subclass in a file of this package, and list it in `stage.STAGES`. The
contract tests then check its gradients, that it resumes, and that two processes agree with one.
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
    """The data of one training step.

    Attributes:
        views: The inputs. Each key is the name of one of the config's streams, such as "labelled"
            or "unlabelled". Its value is a list with one tensor for each view of that stream.
        labels: The class numbers of the items in the "labelled" stream. It is empty if the method
            has no such stream.
        progress: The fraction of the stage that is already done, from 0 to 1.
    """

    views: dict[str, list[Tensor]]
    labels: Tensor
    progress: float = 1


class Method(nn.Module):
    """The base class of a training method, which computes the loss of a batch.

    A subclass implements `forward(batch)`, which returns the loss and a dict of scalar tensors to
    log. The training loop takes care of the optimiser, the devices and the checkpoints.

    The nested class `Config` holds the method's recipe keys, and says which data a batch contains.
    The default is `BothDomains`.

    Calling `self.model` gives logits. `self.model.embed(inputs)` gives features of shape
    (N, `self.model.width`), and `self.model.head` turns those into logits. If the config sets
    `has_teacher`, then `self.teacher` is the model that the earlier stages trained, and
    `self.model` starts from weights that have not been trained on any label.

    A method may log three metrics that let the loop detect a collapse of training:
    `feature_spread` (the standard deviation of the features within a batch), `uniform_loss` (the
    loss of a model that has learned nothing) and `label_shares` (each class's share of the
    pseudo-labels).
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
        """Build the method from ordinary PyTorch modules, to use in your own training loop.

        `keys` are the method's recipe keys. You must give those that a recipe would choose from
        the data, such as `prototypes` for SwAV. Weights that the method does not train, such as the
        head under SHOT, are frozen.
        """
        config = validate(cls.Config, {"method": cls.__name__, "steps": 1} | keys)
        none, classes = np.arange(0), tuple(map(str, range(head.out_features)))
        empty = Labelled(Pool.of(none, none), none, none)
        model = cast(Network, _EncoderAndHead(encoder, head))
        return cls(model, config, Domains(classes, empty, empty, empty.pool), teacher)

    def setup(self) -> None:
        """Override this to add modules and buffers. A buffer must be equal on all devices."""

    def embed_both(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the features of the labelled items and of the unlabelled items.

        It uses the last view of each stream. Both go through the encoder in one batch, so batch
        normalisation uses the same statistics for the two domains.
        """
        labelled, unlabelled = batch.views["labelled"][-1], batch.views["unlabelled"][-1]
        features = self.model.embed(torch.cat([labelled, unlabelled]))
        return features[: len(labelled)], features[len(labelled) :]


class _EncoderAndHead(nn.Sequential):
    """Stands in for a `Network`, with only the parts that methods use."""

    def __init__(self, encoder: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head
        self.width, self.embed = head.in_features, encoder.__call__


# Pieces of methods


def supervised_loss(model: Network, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Metrics]:
    """Return the cross-entropy of the model on labelled inputs, with its metrics."""
    features = model.embed(inputs)
    return class_loss(model.head(features), labels, features)


def class_loss(logits: Tensor, labels: Tensor, features: Tensor) -> tuple[Tensor, Metrics]:
    """Return the cross-entropy of `logits`, with their accuracy and the spread of `features`."""
    accuracy = (logits.argmax(1) == labels).float().mean()
    return F.cross_entropy(logits, labels), {"source_accuracy": accuracy} | spread(features)


def entropy(chances: Tensor) -> Tensor:
    """Return the entropy, in nats, of the probabilities along the last axis."""
    return -(chances * chances.clamp_min(1e-8).log()).sum(-1)


def spread(features: Tensor) -> Metrics:
    return {"feature_spread": features.detach().float().std(0, correction=0).mean()}


def projector(
    inputs: int, outputs: int | None, layers: int = 2, hidden: int | None = None
) -> nn.Module:
    """Build the MLP between the features and a contrastive loss. It is dropped after the stage.

    The default width is the papers' 2,048 for a ResNet, and smaller for a narrow encoder.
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
    """Concatenate the rows of all devices, so that a loss can use the whole batch.

    Each device passes a tensor of shape (N, ...) and gets one of shape (devices * N, ...).
    Gradients flow back to every device. With one device, it returns `rows` unchanged.
    """
    return _Gather.apply(rows) if world_size() > 1 else rows


def local_rows(gathered: Tensor) -> Tensor:
    """Return this rank's part of gathered rows."""
    return gathered.chunk(world_size())[rank()]


def mean_over_ranks(value: Tensor) -> Tensor:
    """Return the average of every rank's `value`, without a gradient."""
    return gather(value.detach()[None]).mean(0)
