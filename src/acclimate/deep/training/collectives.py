"""Tensors across ranks. With one process these do nothing."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from acclimate.runtime.distributed import rank, world_size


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
        return own_rows(total)


def gather(rows: Tensor) -> Tensor:
    """(N, ...) on each rank to (ranks * N, ...) on all of them, differentiably."""
    return _Gather.apply(rows) if world_size() > 1 else rows


def own_rows(gathered: Tensor) -> Tensor:
    return gathered.chunk(world_size())[rank()]


def mean(value: Tensor) -> Tensor:
    """The average over ranks, without a gradient."""
    return gather(value.detach()[None]).mean(0)


def copy_from_writer(module: torch.nn.Module) -> None:
    """Unsynchronised batch-norm statistics drift apart; predictions must use the saved ones."""
    if world_size() > 1:
        for buffer in module.buffers():
            dist.broadcast(buffer, 0)
