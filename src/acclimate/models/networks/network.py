"""A model as one torch module, for training, attacks and export: scaling, encoder and head.

Each kind of data supplies the encoder. Any module will do, and the three base classes here are
for those that need special treatment.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from acclimate import files
from acclimate.compute import numpy_generator
from acclimate.data.domains import Domains
from acclimate.errors import explained
from acclimate.models.formats import Architecture, InputFormat
from acclimate.models.heads import Head, Linear, stored_values
from acclimate.models.networks.hardware import EAGER, ItemCost, seeded

STATISTICS_SAMPLE_VALUES = 5_000_000
"""The scaling of inputs is measured on about this many of the source's values."""


class Network(nn.Module):
    """Maps unscaled inputs, as `layout.to_inputs` gives them, to (N, classes) logits."""

    def __init__(
        self,
        layout: InputFormat,
        architecture: Architecture,
        encoder: nn.Module,
        classes: tuple[str, ...],
    ) -> None:
        super().__init__()
        self.layout, self.architecture, self.classes = layout, architecture, classes
        self.encoder = encoder
        self.encoder_is_pretrained = False
        """True until training changes downloaded weights: only then are features worth caching."""
        self.runtime = EAGER
        """What a pretrained encoder's features were computed with, when the head was fitted."""
        self.item_cost: Callable[[], ItemCost] | None = None
        self.mean: Tensor = nn.Buffer(torch.zeros(layout.scaling_shape))
        self.deviation: Tensor = nn.Buffer(torch.ones(layout.scaling_shape))
        self.to(next(encoder.parameters(), self.mean).device)  # The trial pass runs there.
        problem = (
            f"The backbone {architecture.name!r} cannot take inputs of shape {layout.shape}. "
            "Try another --image-size."
        )
        wrong_shape = RuntimeError, AssertionError, ValueError
        with explained(problem, wrong_shape), torch.no_grad(), evaluating(self):
            self.width: int = self.embed(self.blank_inputs(1)).shape[1]
        self.head: nn.Module = nn.Linear(self.width, max(1, len(classes))).to(self.device)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def to_inputs(self, rows: np.ndarray) -> Tensor:
        return self.layout.to_inputs(rows, self.device)

    def blank_inputs(self, count: int) -> Tensor:
        return self.to_inputs(np.zeros((count, *self.layout.shape), self.layout.row_type))

    def normalised(self, inputs: Tensor) -> Tensor:
        """Return what the encoder is called with."""
        return self.layout.normalise(inputs, self.mean, self.deviation, self.architecture)

    def embed(self, inputs: Tensor) -> Tensor:
        """Return (N, width) features."""
        return self.encoder(self.normalised(inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.embed(inputs))


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Switch to evaluation mode for a block, then restore each part's own mode."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


# Encoders


class UnlearntFeatures(nn.Module):
    """An encoder that measures whatever might matter, so that much of its output is noise."""


class SequenceEncoder(nn.Module, ABC):
    """An encoder of inputs of any length, padded with zeros at the end of their last axis.

    `from_tokens(*to_tokens(inputs))` is its output. Only the second step is ever converted.
    """

    @abstractmethod
    def to_tokens(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Do the cheap start, with all that needs float32. Only axes 0 and 1 vary in size."""

    @abstractmethod
    def from_tokens(self, *tokens: Tensor) -> Tensor:
        """Return (N, D) features."""


class TwoPartEncoder(nn.Module, ABC):
    """A costly pretrained network, then a cheap part that is fitted to each run's items.

    Only the first part is cached, since the whole is tied to one pair of domains.
    """

    costly: nn.Module | None
    costly_width: int

    @abstractmethod
    def fit(self, domains: Domains) -> None:
        """Fit the cheap part of a new model, without reading any label."""

    @abstractmethod
    def costly_settings(self) -> str:
        """Return all that `costly`'s output depends on, besides its weights and its inputs."""

    @cached_property
    def costly_digest(self) -> str:
        """A hash of the costly part. It is taken once, so it holds only until training."""
        assert self.costly
        return digest(self.costly.state_dict(), self.costly_settings())

    @abstractmethod
    def costly_inputs(self, inputs: Tensor) -> Tensor:
        """Return what `costly` reads, padded with zeros on the right if at all."""

    @abstractmethod
    def finish(self, inputs: Tensor, costly: Tensor | None) -> Tensor:
        """Return the features, given `costly`'s output."""

    def forward(self, inputs: Tensor) -> Tensor:
        return self.finish(inputs, self.costly(self.costly_inputs(inputs)) if self.costly else None)


def vector_encoder(architecture: Architecture, features: int) -> nn.Module:
    """Build one of VECTOR_ENCODERS, for (N, features) inputs."""
    if architecture.name == "none":
        return nn.Identity()
    width, layers = architecture.options["width"], nn.Sequential()
    for inputs in (features, *[width] * (architecture.options["depth"] - 1)):
        layers.extend([nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU()])
    return layers


# The network that a run starts from


@dataclass(frozen=True)
class Backbone:
    """An encoder as it was built or loaded."""

    architecture: Architecture
    encoder: nn.Module
    statistics: tuple[Tensor, Tensor] | None = None
    """The input mean and deviation that pretrained weights expect."""
    revision: str | None = None
    """The commit on the hub that the weights came from."""


def _source_statistics(model: Network, domains: Domains, seed: int) -> tuple[Tensor, Tensor] | None:
    """Return the mean and deviation of the source's inputs, or None if they are not scaled."""
    count = max(64, STATISTICS_SAMPLE_VALUES // int(np.prod(model.layout.shape)))
    index = numpy_generator(seed, "statistics").permutation(len(domains.source))[:count]
    measured = model.layout.measure_scaling(model.to_inputs(domains.source.pool.take(index)))
    if measured is None:
        return None
    deviation, mean = measured
    deviation = torch.where(deviation > 1e-6 * mean.abs(), deviation, mean.abs().clamp_min(1))
    return mean.view_as(model.mean), deviation.view_as(model.mean)


def new_network(
    make_backbone: Callable[[], Backbone],
    pretrained: bool,
    layout: InputFormat,
    domains: Domains,
    seed: int,
) -> Network:
    """Build a network whose inputs are scaled as its backbone states, or else as the source is."""
    with seeded(seed, "model"):
        backbone = make_backbone()
        if isinstance(backbone.encoder, TwoPartEncoder):
            backbone.encoder.fit(domains)
        model = Network(layout, backbone.architecture, backbone.encoder, domains.classes)
    model.encoder_is_pretrained = pretrained
    if statistics := backbone.statistics or _source_statistics(model, domains, seed):
        model.mean.copy_(statistics[0])
        model.deviation.copy_(statistics[1])
    return model.eval()


# Heads as modules, and back

TRAINABLE = ("weight", "bias")


class HeadModule(nn.Module):
    """Runs a head's own formula, with tensors in the place of its arrays."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head.for_tensors()
        self.names = list(stored_values(self.head))
        for name in self.names:
            tensor = torch.tensor(getattr(self.head, name))
            setattr(self, name, nn.Parameter(tensor) if name in TRAINABLE else nn.Buffer(tensor))
        self.parts = nn.ModuleList(map(HeadModule, head.parts))

    def scores(self, features: Tensor) -> Tensor:
        head = copy.copy(self.head)
        vars(head).update({name: getattr(self, name) for name in self.names}, parts=self.parts)
        return head.scores(features)

    def forward(self, features: Tensor) -> Tensor:
        return self.scores(features.float())


def as_module(head: Head) -> nn.Module:
    """Return a head as a module: `nn.Linear` for a plain linear one."""
    if type(head) is not Linear:
        return HeadModule(head)
    module: nn.Module = nn.utils.skip_init(nn.Linear, *head.weight.shape[::-1])
    module.load_state_dict({name: torch.tensor(getattr(head, name)) for name in TRAINABLE})
    return module


def as_head(module: nn.Module) -> Head:
    """Return a module as a head: the inverse of `as_module`."""
    if not isinstance(module, HeadModule):
        return Linear(*as_arrays(module.state_dict()).values())
    values = as_arrays({name: getattr(module, name) for name in module.names})
    return replace(module.head, parts=tuple(map(as_head, module.parts)), **values)


# Tensors in the checksummed files of `files`


def as_arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}


def digest(tensors: Mapping[str, Tensor], notes: str = "") -> str:
    return files.digest(as_arrays(tensors), notes)


def save_tensors(path: Path, tensors: Mapping[str, Tensor], notes: dict[str, Any]) -> None:
    files.save_arrays(path, as_arrays(tensors), notes)


def load_tensors(path: Path, remedy: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    arrays, notes = files.load_arrays(path, remedy)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, notes
