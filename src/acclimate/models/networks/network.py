"""A model as one torch module: preprocessing, encoder, head and class names."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from acclimate import files as array_files
from acclimate.compute import EAGER, ItemCost
from acclimate.data.domains import Domains
from acclimate.errors import AcclimateError
from acclimate.models.formats import Architecture, InputFormat
from acclimate.models.heads import Head, Linear, own_values

# A model as one torch module: preprocessing, encoder, head and class names.


class UnlearntFeatures(nn.Module):
    """An encoder that measures whatever might matter, so that much of its output is noise."""


class Network(nn.Module):
    """Maps unscaled inputs, as `layout.to_inputs` gives them, to (N, classes) logits."""

    mean: Tensor
    deviation: Tensor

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
        self.register_buffer("mean", torch.zeros(layout.scaling_shape))
        self.register_buffer("deviation", torch.ones(layout.scaling_shape))
        device = next(encoder.parameters(), self.mean).device
        self.to(device)  # The trial pass runs wherever the encoder already is.
        try:
            with torch.no_grad(), evaluating(self):
                self.width: int = self.embed(self.blank_inputs(1)).shape[1]
        except (RuntimeError, AssertionError, ValueError) as error:
            raise AcclimateError(
                f"The backbone {architecture.name!r} cannot take inputs of shape {layout.shape}. "
                f"Try another --image-size. ({str(error).splitlines()[0]})"
            ) from error
        self.head: nn.Module = nn.Linear(self.width, max(1, len(classes))).to(device)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def to_inputs(self, rows: np.ndarray) -> Tensor:
        return self.layout.to_inputs(rows, self.device)

    def blank_inputs(self, count: int) -> Tensor:
        return self.to_inputs(np.zeros((count, *self.layout.shape), self.layout.row_type))

    def normalised(self, inputs: Tensor) -> Tensor:
        return self.layout.normalise(inputs, self.mean, self.deviation, self.architecture)

    def embed(self, inputs: Tensor) -> Tensor:
        """(N, width) features."""
        features: Tensor = self.encoder(self.normalised(inputs))
        return features

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.head(self.embed(inputs))
        return logits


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


# Tensors in the files of `runs.array_files`.


def as_arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}


def digest(tensors: Mapping[str, Tensor], notes: str = "") -> str:
    return array_files.digest(as_arrays(tensors), notes)


def save_tensors(path: Path, tensors: Mapping[str, Tensor], notes: dict[str, Any]) -> None:
    array_files.save_arrays(path, as_arrays(tensors), notes)


def load_tensors(path: Path, remedy: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    arrays, notes = array_files.load_arrays(path, remedy)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, notes


# A head as a torch module, for training on from it, for attacks and for export; and back.

TRAINABLE = ("weight", "bias")


class HeadModule(nn.Module):
    """It runs the head's own formula, on tensors in the place of its arrays."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head.for_tensors()
        self.names = list(own_values(self.head))
        for name in self.names:
            tensor = torch.tensor(getattr(self.head, name))
            if name in TRAINABLE:
                self.register_parameter(name, nn.Parameter(tensor))
            else:
                self.register_buffer(name, tensor)
        self.parts = nn.ModuleList(map(HeadModule, head.parts))

    def scores(self, features: Tensor) -> Tensor:
        head = copy.copy(self.head)
        vars(head).update({name: getattr(self, name) for name in self.names}, parts=self.parts)
        return head.scores(features)

    def forward(self, features: Tensor) -> Tensor:
        return self.scores(features.float())


def as_module(head: Head) -> nn.Module:
    if type(head) is not Linear:
        return HeadModule(head)
    module: nn.Module = nn.utils.skip_init(nn.Linear, *head.weight.shape[::-1])
    module.load_state_dict({name: torch.tensor(getattr(head, name)) for name in TRAINABLE})
    return module


def as_head(module: nn.Module) -> Head:
    if not isinstance(module, HeadModule):
        arrays = as_arrays(module.state_dict())
        return Linear(arrays["weight"], arrays["bias"])
    values = as_arrays({name: getattr(module, name) for name in module.names})
    return replace(module.head, parts=tuple(map(as_head, module.parts)), **values)


# An encoder in two parts, of which only the costly one is cached.


class TwoPartEncoder(nn.Module, ABC):
    """A pretrained network, then a cheap part that is fitted to each run's unlabelled items.

    Caching the whole would tie the features to one pair of domains.
    """

    costly: nn.Module | None
    costly_width: int

    @abstractmethod
    def fit(self, domains: Domains) -> None:
        """Called once on a new model. It must not read labels."""

    @abstractmethod
    def costly_settings(self) -> str:
        """All that `costly`'s output depends on, besides its weights and its inputs."""

    @cached_property
    def costly_digest(self) -> str:
        """Taken once, as the weights are large. It holds only until they are trained."""
        assert self.costly
        return digest(self.costly.state_dict(), self.costly_settings())

    @abstractmethod
    def costly_inputs(self, inputs: Tensor) -> Tensor:
        """Padded with zeros on the right, if at all."""

    @abstractmethod
    def finish(self, inputs: Tensor, costly: Tensor | None) -> Tensor:
        """The features, given `costly`'s output."""

    def forward(self, inputs: Tensor) -> Tensor:
        return self.finish(inputs, self.costly(self.costly_inputs(inputs)) if self.costly else None)


# The pretrained network inside a model: the part that is cached, and that may be converted.


class SequenceEncoder(nn.Module, ABC):
    """Takes inputs of any length, padded with zeros at the end of their last axis.

    `from_tokens(*to_tokens(inputs))` is its output. Only the second step is ever converted.
    """

    @abstractmethod
    def to_tokens(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """The cheap start, with all that needs float32. Only axes 0 and 1 vary in size."""

    @abstractmethod
    def from_tokens(self, *tokens: Tensor) -> Tensor:
        """(N, D) features."""


class FrozenNetwork:
    def __init__(self, model: Network) -> None:
        encoder = model.encoder
        self.model, self.module, self.width = model, encoder, model.width
        self.within: TwoPartEncoder | None = None
        if isinstance(encoder, TwoPartEncoder) and encoder.costly:
            self.module, self.width, self.within = encoder.costly, encoder.costly_width, encoder

    @cached_property
    def identity(self) -> str:
        """Of all that its features depend on, besides the items and the runtime."""
        model, device = self.model, self.model.device.type
        if self.within:
            return f"{self.within.costly_digest[:32]}-{device}"
        weights = {**self.module.state_dict(), "mean": model.mean, "deviation": model.deviation}
        pooling = model.architecture.pooling, model.architecture.options.get("global_pool")
        return digest(weights, repr((model.layout, device, pooling)))[:32]

    def inputs(self, rows: np.ndarray) -> Tensor:
        """What `module` is called with."""
        inputs = self.model.normalised(self.model.to_inputs(rows))
        return self.within.costly_inputs(inputs) if self.within else inputs
