"""The pretrained network inside a model: the part that is cached, and that may be converted."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from torch import Tensor, nn

from acclimate.deep.network import Network
from acclimate.deep.tensor_files import digest
from acclimate.deep.two_part import TwoPartEncoder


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
