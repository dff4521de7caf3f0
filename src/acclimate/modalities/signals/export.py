"""The exported form of a model of signals, which takes any length."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.deep.network import Network
from acclimate.modalities.base import Export
from acclimate.modalities.signals.formats import SignalFormat


class _FromSignals(nn.Module):
    """(N, C, T), or (N, T) for one channel."""

    def __init__(self, model: Network, length: int) -> None:
        super().__init__()
        self.model, self.length = model, length

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs[..., : self.length]
        return self.model.forward(inputs if inputs.ndim == 3 else inputs[:, None])


def from_signals(
    model: Network,
    layout: SignalFormat,
    rows: np.ndarray,
    name: str,
    inputs: Tensor,
    notes: Mapping[str, str],
) -> Export:
    """`inputs` are `rows` as the user would give them."""
    return Export(
        _FromSignals(model, layout.length),
        {name: inputs},
        rows,
        (torch.ones(2, *inputs.shape[1:-1], layout.length + 3),),
        free_axes={inputs.ndim - 1: "time"},
        notes={"longest": str(layout.length), **notes},
    )
