"""What the lab's models share: double-precision arrays, range checks and gradient descent."""

import math
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from acclimate.errors import AcclimateError

Array: TypeAlias = NDArray[np.float64]


def unit(vector: Array) -> Array:
    return vector / float(np.linalg.norm(vector))


# Range checks whose messages name the parameter and its allowed values.

# Past these scales the losses cancel to rounding error in double precision.
SMALLEST_SCALE = 1e-6
LARGEST_SCALE = 1e4
# The most numbers one simulated array may hold (400 MB).
LARGEST_ARRAY = 50_000_000


def check_count(name: str, value: int, low: int = 1, high: float = math.inf, why: str = "") -> None:
    given: object = value
    if not isinstance(given, Integral) or not low <= value <= high:
        allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        reason = f" ({why})" if why else ""
        raise AcclimateError(f"{name} is {value}. Use a whole number {allowed}{reason}.")


def check_scale(name: str, value: float, *, allow_zero: bool = False) -> None:
    given: object = value
    low = 0.0 if allow_zero else SMALLEST_SCALE
    if not isinstance(given, Real) or not low <= value <= LARGEST_SCALE:
        raise AcclimateError(f"{name} is {value}. Use a number from {low:g} to {LARGEST_SCALE:g}.")


def check_fits_in_memory(name: str, rows: int, columns: int) -> None:
    check_count(name, rows, 0, LARGEST_ARRAY // columns, "more would not fit in memory")


# Gradient descent that cannot diverge.

Objective = Callable[[Array], tuple[float, Array]]

ROUNDING = 1e-12


def descend(objective: Objective, start: Array, step_size: float, steps: int) -> Iterator[Array]:
    """Yield `start` and every iterate. `objective` returns a loss and its gradient.

    The step is constant, as in the paper, unless it would raise the loss. Then it is halved from
    there on. The paper's step sizes suit Example 1, but overflow on inputs of a larger scale.
    """
    point = start
    loss, gradient = objective(point)
    yield point
    for _ in range(steps):
        while True:
            candidate = point - step_size * gradient
            with np.errstate(over="ignore", invalid="ignore"):
                new_loss, new_gradient = objective(candidate)
            if new_loss <= loss + ROUNDING * (1 + abs(loss)):
                break
            step_size /= 2
        point, loss, gradient = candidate, new_loss, new_gradient
        yield point
