"""A model as one torch module: preprocessing, encoder, head and class names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.errors import AcclimateError
from acclimate.models.architecture import Architecture
from acclimate.models.formats import InputFormat
from acclimate.runtime.acceleration import EAGER
from acclimate.runtime.speed import ItemCost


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
