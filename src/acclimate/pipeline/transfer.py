"""A new task, with its own classes, on a finished run's encoder."""

from torch import nn

from acclimate.data.task import Task
from acclimate.errors import AcclimateError
from acclimate.models.model import Model
from acclimate.runtime.seeding import seeded


def for_new_task(model: Model, task: Task, shrink: int | None) -> Model:
    """Give `model` an untrained head for the task's classes, in place."""
    if model.architecture.name == "none":
        raise AcclimateError(
            "This run works on the table's own columns, so it has no encoder to transfer. Train "
            "one with --backbone mlp, or use acclimate adapt on the new task."
        )
    if shrink is not None:
        model.layout = model.layout.shrunk(shrink)
    model.classes = task.classes
    with seeded("transfer"):
        model.head = nn.Linear(model.width, len(model.classes))
    return model
