"""`transfer`: the model that a new task, with its own classes, starts from."""

from acclimate.data.dataset import Dataset
from acclimate.errors import AcclimateError
from acclimate.models.formats import NO_NETWORK
from acclimate.models.model import Model


def for_new_task(model: Model, dataset: Dataset, shrink: int | None) -> Model:
    """Return a finished run's encoder with an untrained head for the dataset's classes."""
    if model.encoder.architecture == NO_NETWORK:
        raise AcclimateError(
            "This run works on the table's own columns, so it has no encoder to transfer. Train "
            "one with --backbone mlp, or use acclimate adapt on the new task."
        )
    from torch import nn

    from acclimate.models.networks.embedder import as_model, as_network
    from acclimate.models.networks.hardware import seeded

    network = as_network(model)
    if shrink is not None:
        network.layout = network.layout.shrunk(shrink)
    with seeded("transfer"):
        network.head = nn.Linear(network.width, dataset.task.outputs)
    return as_model(network, dataset.task)
