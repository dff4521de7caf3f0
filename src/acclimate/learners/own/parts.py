"""Every object that an estimator holds."""

from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

_WITHOUT_PARTS = (str, bytes, int, float, np.generic, type, FunctionType, ModuleType)


def _held_by(part: Any) -> list[Any]:
    if isinstance(part, np.ndarray):
        return list(np.asarray(part).flat) if part.dtype == object else []
    if isinstance(part, dict):
        return list(part.values())
    if isinstance(part, list | tuple | set | frozenset):
        return list(part)
    if isinstance(part, partial):
        return [part.func, part.args, part.keywords]
    return list(getattr(part, "__dict__", {}).values())


def parts_of(estimator: Any, skips: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """Yield the estimator and each object inside it once, a pipeline's steps in their order."""
    waiting, seen = [estimator], {}
    while waiting:
        part = waiting.pop()
        if not isinstance(part, _WITHOUT_PARTS) and id(part) not in seen:
            seen[id(part)] = part
            if not skips(part):
                yield part
                waiting += reversed(_held_by(part))


def library_of(part: Any) -> str:
    """Return the top-level package that defines the class of `part`, such as "xgboost"."""
    return type(part).__module__.partition(".")[0]
