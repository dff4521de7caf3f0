"""Gradient descent that cannot diverge."""

from collections.abc import Callable, Iterator

import numpy as np

from acclimate.research.theory.arrays import Array

Objective = Callable[[Array], tuple[float, Array]]

_ROUNDING = 1e-12


def descend(objective: Objective, start: Array, step_size: float, steps: int) -> Iterator[Array]:
    """Yield `start` and every iterate. `objective` returns a loss and its gradient.

    The step is constant, as in the paper, unless it would raise the loss. Then it is halved for
    good: the paper's step sizes suit Example 1, and overflow on inputs of a larger scale.
    """
    point = start
    loss, gradient = objective(point)
    yield point
    for _ in range(steps):
        while True:
            candidate = point - step_size * gradient
            with np.errstate(over="ignore", invalid="ignore"):
                new_loss, new_gradient = objective(candidate)
            if new_loss <= loss + _ROUNDING * (1 + abs(loss)):
                break
            step_size /= 2
        point, loss, gradient = candidate, new_loss, new_gradient
        yield point
