"""A new task, with its own classes, on a finished run's encoder."""

from torch import nn

from acclimate.data.dataset import Dataset
from acclimate.deep.network import Network
from acclimate.deep.seeding import seeded
from acclimate.errors import AcclimateError


def for_new_task(model: Network, dataset: Dataset, shrink: int | None) -> Network:
    """Give `model` an untrained head for the task's classes, in place."""
    if model.architecture.name == "none":
        raise AcclimateError(
            "This run works on the table's own columns, so it has no encoder to transfer. Train "
            "one with --backbone mlp, or use acclimate adapt on the new task."
        )
    if shrink is not None:
        model.layout = model.layout.shrunk(shrink)
    model.classes = dataset.classes
    with seeded("transfer"):
        model.head = nn.Linear(model.width, len(model.classes))
    return model
