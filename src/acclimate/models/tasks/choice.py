"""Which task some labels call for: are they quantities, or classes that happen to be numbered?"""

import numpy as np
import pandas as pd

from acclimate.console import say
from acclimate.data.domains import MAX_CLASSES
from acclimate.data.items import Items
from acclimate.data.numbers import read_numbers
from acclimate.errors import AcclimateError
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.metrics import checked_metric
from acclimate.models.tasks.regression import Regression

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, Regression)}

FEW_VALUES, MANY_VALUES = 10, 20
"""With at most FEW_VALUES distinct numbers, labels are classes and no notice is given. With at most
MANY_VALUES, they are still classes."""
MOSTLY_NUMBERS = 0.9
ITEMS_A_FRACTION, ITEMS_A_WHOLE_NUMBER = 10, 2
"""With fewer items for each value than these, the values are not classes."""
SMOOTH, UNEVEN = 0.7, 10
"""A quantity's neighbouring values are about as common as each other, and its extremes are rare."""


def _numbers_and_counts(items: Items) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the distinct labels in order, unless they are few or not numbers in one unit."""
    counts = pd.Series(items.known_labels, dtype=object).value_counts(sort=False)
    if len(counts) <= FEW_VALUES:
        return None
    found = read_numbers(counts.index.to_series())
    is_number = np.isfinite(found.values)
    if is_number.mean() < MOSTLY_NUMBERS or (len(found.units) > 1 and len(counts) < len(items) / 2):
        return None
    order = np.argsort(found.values[is_number])
    return found.values[is_number][order], counts.to_numpy()[is_number][order]


def _is_histogram(counts: np.ndarray) -> bool:
    heights = np.log(counts) - np.log(counts).mean()
    is_uneven = counts.max() >= UNEVEN * counts.min()
    return bool(is_uneven and heights[1:] @ heights[:-1] > SMOOTH * heights @ heights)


def task_for(source: Items, stated: str | None) -> tuple[type[Task], tuple[str, ...]]:
    """Return the task, and any notice for the user. Labels are classes if they can be."""
    if stated is not None:
        if stated not in TASKS:
            raise AcclimateError(f"--task takes {' or '.join(TASKS)}, not {stated!r}.")
        return TASKS[stated], ()
    if (found := _numbers_and_counts(source)) is None:
        return Classification, ()
    numbers, counts = found
    has_fractions = (numbers % 1 != 0).any()
    is_numbering = not has_fractions and np.ptp(numbers) < 1.1 * len(numbers)
    fewest = ITEMS_A_FRACTION if has_fractions else ITEMS_A_WHOLE_NUMBER
    is_sparse = len(numbers) > MANY_VALUES and len(source) < fewest * len(numbers)
    if len(numbers) > MAX_CLASSES or (is_sparse and not is_numbering):
        say(
            f"The labels of {source.name} have too many different values to be classes, so "
            "this is regression: the model will predict a number."
        )
        return Regression, ()
    if is_numbering and not _is_histogram(counts):
        return Classification, ()
    return Classification, (
        f"The source's labels look like a quantity: {len(numbers):,} different numbers from "
        f"{numbers[0]:,.12g} to {numbers[-1]:,.12g}. Each is treated as a class. To predict a "
        "number instead, add --task regression.",
    )


def known_metric(name: str) -> str:
    """Return the canonical spelling of a metric of any task."""
    return checked_metric(name, [metric for task in TASKS.values() for metric in task.metrics])


def check_metric(metric: str | None, task: Task) -> None:
    """Refuse a metric that belongs to the other task."""
    for other in TASKS.values():
        if metric in other.metrics and not isinstance(task, other):
            raise AcclimateError(
                f"--metric {metric} is for {other.name}, and this is {task.name}. Add --task "
                f"{other.name}, or choose from: {', '.join(task.metrics)}."
            )
