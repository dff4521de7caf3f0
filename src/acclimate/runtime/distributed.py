"""Collectives that are the identity in a single process."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from acclimate.errors import AcclimateError

T = TypeVar("T")


def _dist() -> Any:
    """A process that has not loaded torch is in no group, and need not load it to find out."""
    return sys.modules.get("torch.distributed")


def with_gradients() -> AbstractContextManager[None]:
    """Undoes a caller's `no_grad` or `inference_mode`, under which nothing could be trained."""
    torch = sys.modules.get("torch")
    return torch.inference_mode(False) if torch else nullcontext()


def under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


def world_size() -> int:
    dist = _dist()
    return dist.get_world_size() if dist and dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return _dist().get_rank() if world_size() > 1 else 0


def is_writer() -> bool:
    return rank() == 0


def gather_objects(value: T) -> list[T]:
    if world_size() == 1:
        return [value]
    values = [value] * world_size()
    _dist().all_gather_object(values, value)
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
    _dist().broadcast_object_list(outcome)
    if isinstance(outcome[0], AcclimateError):
        raise outcome[0]
    result: T = outcome[0]
    return result
