"""What the pretrained encoders of all kinds share: fitting the time budget, and loading safely."""

from contextlib import AbstractContextManager
from typing import Any

from acclimate.console import warn
from acclimate.data.dataset import Dataset
from acclimate.errors import AcclimateError, explained
from acclimate.models.formats import Architecture
from acclimate.models.networks import hub
from acclimate.models.networks.hardware import Budget

EMBEDDING_SHARE_OF_BUDGET = 0.8
SMALLEST_SOURCE_SAMPLE, SMALLEST_CLASS_SAMPLE = 1000, 50
"""However short the time, this many items of the source are embedded: in all, and per class."""
MEASURED_ITEMS = 300
"""How many clips, series or texts of an input are measured to choose the defaults."""
PROCESSOR = "preprocessor_config.json"


def fewest_items(dataset: Dataset, smallest_sample: int = SMALLEST_SOURCE_SAMPLE) -> int:
    """Return how many items must be embedded: all the target's, and a sample of the source's."""
    sample = max(smallest_sample, SMALLEST_CLASS_SAMPLE * len(dataset.classes))
    return dataset.profile.target_count + min(dataset.profile.source_count, sample)


def affordable_items(budget: Budget, flops: float, passes: float = 1) -> int:
    """Return how many items an encoder can embed, `passes` times each, within the budget."""
    return budget.speed.embeddable(flops, EMBEDDING_SHARE_OF_BUDGET * budget.seconds / passes)


def source_limit(dataset: Dataset, affordable: int, noun: str) -> tuple[int | None, list[str]]:
    """Return how many of the source's items fit the time, or None for all, and a note if not."""
    limit = max(affordable, fewest_items(dataset)) - dataset.profile.target_count
    if limit >= dataset.profile.source_count:
        return None, []
    return limit, [f"To fit the time budget, only {limit:,} of the source's {noun} are used."]


def is_available(name: str) -> bool:
    """Return whether a default encoder is cached or can be downloaded, and warn if it is not."""
    try:
        hub.require_weights(name)
    except AcclimateError as error:
        warn(f"Using a smaller encoder, which is usually less accurate. {error}")
        return False
    return True


def config_of(name: str) -> dict[str, Any]:
    """Return the config.json of a folder, or of a model on the hub."""
    return hub.snapshot(name, ["config.json"]).read_json("config.json")


def loading(name: str) -> AbstractContextManager[None]:
    """Turn any error in the block into one that names the backbone."""
    return explained(f"Cannot load a backbone from {name}.")


def transformers_config(architecture: Architecture) -> Any:
    """Return the config object of transformers for a stored architecture."""
    library = hub.transformers_library(architecture.name)
    return library.AutoConfig.for_model(**architecture.plain_options)


def random_network(config: Any) -> Any:
    """Build a network of transformers, to load stored weights into."""
    library = hub.transformers_library(config.model_type)
    return library.AutoModel.from_config(config, trust_remote_code=False).float()


def load_network(name: str, found: hub.Snapshot, **options: Any) -> Any:
    """Load a network of transformers with its published weights."""
    library = hub.transformers_library(name)
    return hub.from_pretrained(name, library.AutoModel, found.folder, **options).float()
