"""The user's classifier as an encoder and a head, and as one set of weights again.

The head is its last linear layer, and the encoder is all that comes before. The module itself stays
whole, so its weights keep their names.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.errors import AcclimateError, explained
from acclimate.models.heads import Head, Linear
from acclimate.models.networks.tracing import Traced


class _Reached(Exception):
    """Ends a pass early."""


def input_of(part: nn.Module, call: Callable[[], object]) -> Tensor:
    """Return what `part` is given during `call`, which is stopped there."""
    found: list[Tensor] = []

    def keep(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        found.append(arguments[0])
        if not torch.compiler.is_exporting():  # An exporter cannot follow an exception.
            raise _Reached

    with part.register_forward_pre_hook(keep), suppress(_Reached):
        call()
    return found[0]


def _output(network: nn.Module, inputs: Tensor, mask: Tensor | None = None) -> Any:
    output = network(inputs) if mask is None else network(inputs, attention_mask=mask)
    return output.get("logits", output) if isinstance(output, dict) else output


class Trunk(nn.Module):
    """Returns the input of a classifier's layer `head`, or its logits if `head` is None.

    `markers` turns a text's tokens into the classifier's token numbers and their mask.
    """

    def __init__(
        self, network: nn.Module, head: str | None, markers: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.network, self.head, self.markers = network, head, markers
        for name, part in network.named_modules():
            # The model's own head stands in for this one. Token vectors are too many to train.
            if name == head or name.endswith("word_embeddings"):
                for key, weight in list(part.named_parameters(recurse=False)):
                    delattr(part, key)
                    part.register_buffer(key, weight.detach())

    def forward(self, *inputs: Tensor) -> Tensor:
        call = partial(_output, self.network, *(self.markers(*inputs) if self.markers else inputs))
        if self.head is None or isinstance(self.network, Traced):  # A trace ends before the head.
            return call()
        return input_of(self.network.get_submodule(self.head), call)

    def linear_head(self, outputs: int) -> Linear:
        """Return the classifier's own head. A single logit is for the second of two classes."""
        weight, bias = np.eye(outputs), np.zeros(outputs)
        if self.head is not None:
            layer = self.network.get_submodule(self.head).state_dict()
            weight, bias = (np.array(layer[name].cpu().numpy()) for name in ("weight", "bias"))
        if outputs == 1:
            weight, bias = np.vstack([0 * weight, weight]), np.append(0, bias)
        return Linear(weight, bias)

    def whole_weights(self, head: Head, outputs: int) -> dict[str, Tensor]:
        """Return the classifier's state dict, with `head` as its last layer."""
        assert type(head) is Linear
        weights = dict(self.network.state_dict())
        if self.head is not None:
            old, new = weights[f"{self.head}.weight"], {"weight": head.weight, "bias": head.bias}
            if outputs == 1:
                new = {name: np.diff(values, axis=0) for name, values in new.items()}
            # A module may hold its last layer under several names.
            for key in [key for key, one in weights.items() if torch.equal(one, old.to(one))]:
                weights |= {key.removesuffix("weight") + n: torch.tensor(new[n]) for n in new}
        return {name: tensor.cpu().contiguous().clone() for name, tensor in weights.items()}


@torch.no_grad()
def find_head(network: nn.Module, inputs: Sequence[Tensor], name: str) -> tuple[str | None, int]:
    """Try a classifier on a batch. Return the layer that gives its logits, and their number.

    The layer is None unless it is a linear one with a bias.
    """
    outputs: list[tuple[str, Tensor]] = []
    with ExitStack() as hooks:
        for path, part in network.named_modules():
            if path and type(part) is nn.Linear and part.bias is not None:
                keep = partial(lambda path, _, __, output: outputs.append((path, output)), path)
                hooks.enter_context(part.register_forward_hook(keep))
        with explained(f"{name} cannot take a batch of shape {tuple(inputs[0].shape)}."):
            logits = _output(network, *inputs)
    count = len(inputs[0])
    rule = f"{name} must return logits of shape (items, classes). For {count} items it returns"
    if not isinstance(logits, Tensor):
        raise AcclimateError(f"{rule} a {type(logits).__name__}.")
    if logits.ndim != 2 or len(logits) != count:
        raise AcclimateError(f"{rule} a tensor of shape {tuple(logits.shape)}.")
    if not (logits.is_floating_point() and logits.isfinite().all()):
        raise AcclimateError(f"{rule} values that are not finite floating-point numbers.")
    path, last = outputs[-1] if outputs else (None, logits[:0])
    path, last = (path, last) if last.shape == logits.shape else (None, logits)
    sum_to_one = logits.shape[1] > 1 and torch.allclose(logits.abs().sum(1), torch.ones(count))
    if (sum_to_one and logits.min() >= 0) or torch.allclose(logits, last.sigmoid(), atol=1e-5):
        raise AcclimateError(
            f"{name} returns probabilities, and acclimate needs logits. Give it without its final "
            "softmax or sigmoid."
        )
    if not any(torch.allclose(logits, one, atol=1e-5) for one in (last, last.log_softmax(1))):
        path = None
    return path, logits.shape[1]
