"""Preprocessing, encoder, head and class names in one module."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.data.prepare import InputFormat
from acclimate.errors import AcclimateError
from acclimate.models.backbones import Architecture


class Model(nn.Module):
    """Maps (N, C, S, S) pixels in [0, 1], or (N, D) unscaled table rows, to (N, classes) logits."""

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
        per_input = (layout.shape[-1], 1, 1) if self.takes_images else layout.shape
        self.register_buffer("mean", torch.zeros(per_input))
        self.register_buffer("deviation", torch.ones(per_input))
        try:
            with torch.no_grad(), evaluating(self):
                self.width: int = self.embed(self.blank_inputs(1)).shape[1]
        except (RuntimeError, AssertionError, ValueError) as error:
            raise AcclimateError(
                f"The backbone {architecture.name!r} cannot take inputs of shape {layout.shape}. "
                f"Try another --image-size. ({str(error).splitlines()[0]})"
            ) from error
        self.head: nn.Module = nn.Linear(self.width, len(classes))

    @property
    def takes_images(self) -> bool:
        return self.layout.kind == "images"

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def blank_inputs(self, count: int) -> Tensor:
        dtype = np.uint8 if self.takes_images else np.float32
        return to_inputs(np.zeros((count, *self.layout.shape), dtype), self.device)

    def embed(self, inputs: Tensor) -> Tensor:
        """(N, width) features."""
        if self.architecture.fixed_size and inputs.shape[-1] != self.layout.shape[0]:
            inputs = F.interpolate(inputs, self.layout.shape[:2], mode="bilinear")
        inputs = (inputs - self.mean) / self.deviation
        if self.takes_images and self.device.type != "mps":
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        features: Tensor = self.encoder(inputs)
        return features

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.head(self.embed(inputs))
        return logits


def to_inputs(rows: np.ndarray, device: torch.device) -> Tensor:
    """Rows of a `Pool` as a model takes them. Pixels cross to the device as bytes."""
    tensor = torch.from_numpy(rows)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    tensor = tensor.to(device, non_blocking=device.type == "cuda")
    if tensor.ndim == 2:
        return tensor
    return tensor.permute(0, 3, 1, 2).contiguous().float().div_(255)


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
