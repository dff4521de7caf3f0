"""Every task, and which one some labels call for."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from acclimate.console import say
from acclimate.data.domains import MAX_CLASSES
from acclimate.data.items import Items
from acclimate.data.numbers import read_numbers
from acclimate.errors import AcclimateError
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.regression import Regression

# Telling labels that are quantities from classes that happen to be numbered.

FEW_VALUES, MANY_VALUES = 10, 20
MOSTLY = 0.9
ITEMS_A_FRACTION, ITEMS_A_WHOLE_NUMBER = 10, 2
"""With fewer items for each value than these, values are not classes."""
SMOOTH, UNEVEN = 0.7, 10
"""A quantity's neighbouring values are about as common as each other, and its extremes are rare."""


@dataclass(frozen=True)
class Values:
    """The distinct labels, in order."""

    numbers: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, items: Items) -> Self | None:
        """None if they are few, or are not numbers in one unit."""
        counts = pd.Series(items.known_labels, dtype=object).value_counts(sort=False)
        if len(counts) <= FEW_VALUES:
            return None
        found = read_numbers(counts.index.to_series())
        is_number = np.isfinite(found.values)
        if is_number.mean() < MOSTLY or (len(found.units) > 1 and len(counts) < len(items) / 2):
            return None
        order = np.argsort(found.values[is_number])
        return cls(found.values[is_number][order], counts.to_numpy()[is_number][order])

    @property
    def has_fractions(self) -> bool:
        return bool((self.numbers % 1 != 0).any())

    @property
    def is_numbering(self) -> bool:
        return not self.has_fractions and bool(np.ptp(self.numbers) < 1.1 * len(self.numbers))

    @property
    def is_histogram(self) -> bool:
        heights = np.log(self.counts) - np.log(self.counts).mean()
        is_uneven = self.counts.max() >= UNEVEN * self.counts.min()
        return bool(is_uneven and heights[1:] @ heights[:-1] > SMOOTH * heights @ heights)


def cannot_be_classes(items: Items) -> bool:
    values = Values.of(items)
    if values is None or len(values.numbers) <= MANY_VALUES:
        return False
    fewest = ITEMS_A_FRACTION if values.has_fractions else ITEMS_A_WHOLE_NUMBER
    is_sparse = len(items) < fewest * len(values.numbers)
    return len(values.numbers) > MAX_CLASSES or (is_sparse and not values.is_numbering)


def quantity_notice(items: Items) -> str | None:
    """For labels that are taken as classes, and may not be meant as such."""
    values = Values.of(items)
    if values is None or (values.is_numbering and not values.is_histogram):
        return None
    return (
        f"The source's labels look like a quantity: {len(values.numbers):,} different numbers "
        f"from {values.numbers[0]:,.12g} to {values.numbers[-1]:,.12g}. Each is taken as a class. "
        "To predict a number instead, add --task regression."
    )


# Every task, and which one some labels call for.

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, Regression)}


def task_for(source: Items, stated: str | None) -> tuple[type[Task], tuple[str, ...]]:
    """With any doubts about it. Unless the user says which, labels are classes if they can be."""
    if stated is not None:
        if stated not in TASKS:
            raise AcclimateError(f"--task takes {' or '.join(TASKS)}, not {stated!r}.")
        return TASKS[stated], ()
    if cannot_be_classes(source):
        say(
            f"The labels of {source.name} are too many different numbers to be classes, so "
            "this is regression."
        )
        return Regression, ()
    return Classification, tuple(filter(None, [quantity_notice(source)]))


def known_metric(name: str) -> str:
    """Of any task, in its one spelling."""
    spelling = str(name).lower().replace("_", "-")
    known = [metric for task in TASKS.values() for metric in task.metrics]
    if spelling not in known:
        raise AcclimateError(f"Unknown metric {name!r}. Choose from: {', '.join(known)}.")
    return spelling


def check_metric(metric: str | None, task: Task) -> None:
    for other in TASKS.values():
        if metric in other.metrics and not isinstance(task, other):
            raise AcclimateError(
                f"--metric {metric} is for {other.name}, and this is {task.name}. Add --task "
                f"{other.name}, or choose from: {', '.join(task.metrics)}."
            )
