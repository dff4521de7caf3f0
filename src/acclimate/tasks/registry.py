"""Every task, and which one some labels call for."""

from acclimate.data.items import Items
from acclimate.errors import AcclimateError
from acclimate.runtime.progress import say
from acclimate.tasks.base import Task
from acclimate.tasks.classification.task import Classification
from acclimate.tasks.regression.quantities import cannot_be_classes, quantity_notice
from acclimate.tasks.regression.task import Regression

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
