"""Any encoder cut in two before its last blocks, without knowing how it is put together."""

import copy
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

from acclimate.deep.network import Network


class _Reached(Exception):
    """Ends a pass early."""


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def blocks_of(encoder: nn.Module) -> list[nn.Module]:
    """Its largest run of like modules: a transformer's layers, or a ResNet's last stage."""
    runs = [
        module
        for module in encoder.modules()
        if isinstance(module, nn.ModuleList | nn.Sequential)
        and len(set(map(type, module.children()))) == 1
    ]
    return list(max(runs, key=_size).children()) if runs else []


class LastBlocks(nn.Module):
    """Activations (N, 1, ...) -> features (N, D), on a copy of a network.

    Only the blocks are its parameters. What follows them is run by the whole network, on one blank
    item whose activations are exchanged for the batch's.
    """

    def __init__(self, network: Network, count: int) -> None:
        super().__init__()
        whole = copy.deepcopy(network).eval().requires_grad_(False)
        whole.encoder_is_pretrained = False
        self.blocks = nn.ModuleList(blocks_of(whole.encoder)[-count:])
        self._unregistered = (whole,)

    @property
    def whole(self) -> Network:
        """It holds the blocks themselves, so it changes as they are trained."""
        return self._unregistered[0]

    def train(self, mode: bool = True) -> Self:
        """Batch statistics stay as pretraining left them."""
        return super().train(False)

    def activations(self, inputs: Tensor) -> Tensor:
        """What the first of the blocks is given."""
        found = []

        def keep(_: nn.Module, arguments: tuple[Any, ...]) -> None:
            found.append(arguments[0])
            raise _Reached

        with self.blocks[0].register_forward_pre_hook(keep), torch.no_grad(), suppress(_Reached):
            self.whole.embed(inputs)
        return found[0]

    def forward(self, activations: Tensor) -> Tensor:
        def exchange(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            return activations[:, 0], *arguments[1:]

        with self.blocks[0].register_forward_pre_hook(exchange):
            return self.whole.embed(self.whole.blank_inputs(1))

    def is_faithful(self, inputs: Tensor) -> bool:
        """False where more than one tensor passes between the blocks, or a path skips them."""
        try:
            with torch.no_grad():
                own, expected = self(self.activations(inputs)[:, None]), self.whole.embed(inputs)
            return bool((own - expected).norm() <= 0.01 * expected.norm())
        except (IndexError, RuntimeError, TypeError, ValueError):
            return False
