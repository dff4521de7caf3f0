"""A head as a torch module, for training on from it, for attacks and for export; and back."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from acclimate.deep.tensor_files import as_arrays
from acclimate.heads.base import Head
from acclimate.heads.linear import Linear
from acclimate.heads.registry import own_values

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
