"""The recipe, encoder and column format for a table, where the user leaves them open."""

import pandas as pd

from acclimate.data.dataset import Dataset
from acclimate.data.tables import is_among
from acclimate.errors import AcclimateError
from acclimate.modalities.base import C, Choices
from acclimate.modalities.tables.columns import TableFormat, learn_format, match_columns
from acclimate.modalities.tables.idle_dates import without_idle_dates
from acclimate.models.architecture import VECTOR_ENCODERS
from acclimate.runtime.settings import filled


def source_format(dataset: Dataset) -> TableFormat:
    first = dataset.sources[0]
    assert isinstance(first.content, pd.DataFrame)
    frames, wanted = [first.content], list(first.content.columns)
    for other in dataset.sources[1:]:
        assert isinstance(other.content, pd.DataFrame)
        names = match_columns(other.content, wanted, other.name)
        frames.append(other.content[list(names.values())].set_axis(wanted, axis=1))
    categorical = [name for name in wanted if is_among(name, dataset.reading.categorical)]
    frame = pd.concat(frames) if len(frames) > 1 else frames[0]
    layout = learn_format(frame, first.name, categorical)
    return without_idle_dates(layout, frame, dataset.sources, dataset)


def choose_recipe(wishes: Choices, dataset: Dataset) -> tuple[str, str]:
    if wishes.backbone == "mlp":
        return "balanced-stoc", "mlp has no pretrained weights"
    return "frozen", "the columns can serve as features just as they are"


def choose_model(choices: C, trains: bool) -> C:
    if choices.backbone not in (None, *VECTOR_ENCODERS):
        raise AcclimateError(
            f"The backbone {choices.backbone!r} takes images. Tables use 'mlp' or 'none'."
        )
    if choices.image_size:
        raise AcclimateError("--image-size does not apply to tables.")
    choices = filled(choices, backbone="mlp" if trains else "none").model_copy(
        update={"pretrained": False}
    )
    return filled(choices, width=128, depth=2) if choices.backbone == "mlp" else choices
