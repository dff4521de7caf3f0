"""Limits on the thread teams of numeric libraries, and work done ahead in another thread."""

import contextvars
import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")


@functools.cache
def thread_pools() -> ThreadpoolController:
    """Made once, since it searches every loaded library."""
    return ThreadpoolController()


def _keep_to_one_core() -> None:
    import torch

    torch.get_num_threads()  # torch applies its own count to a thread on first use.
    thread_pools().limit(limits=1, user_api="openmp")  # OpenMP's limit is per thread.


def one_core_workers(count: int) -> ThreadPoolExecutor:
    """In an ordinary pool, torch would start a team of threads inside every worker."""
    return ThreadPoolExecutor(count, initializer=_keep_to_one_core)


def one_ahead(values: Iterable[T]) -> Iterator[T]:
    """The same values, none of them None, each made while the caller works on the one before."""
    remaining, context = iter(values), contextvars.copy_context()

    def advance() -> T | None:
        return context.run(lambda: next(remaining, None))

    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(advance)
        while (value := coming.result()) is not None:
            coming = thread.submit(advance)
            yield value
