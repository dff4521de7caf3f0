"""Collectives that are the identity in a single process."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from acclimate.errors import AcclimateError

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def is_writer() -> bool:
    return rank() == 0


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


def gather_objects(value: T) -> list[T]:
    if world_size() == 1:
        return [value]
    values = [value] * world_size()
    dist.all_gather_object(values, value)
    return values


def on_writer(action: Callable[[], T]) -> T:
    """Run `action` on the writing rank and give every rank its result, or its error."""
    if world_size() == 1:
        return action()
    outcome: list[Any] = [None]
    if is_writer():
        try:
            outcome = [action()]
        except AcclimateError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], AcclimateError):
        raise outcome[0]
    result: T = outcome[0]
    return result
