"""The format, encoder and views for series, where the user leaves them open."""

import numpy as np

from acclimate.data.dataset import Dataset
from acclimate.errors import AcclimateError
from acclimate.modalities.base import C
from acclimate.modalities.series.features import RANDOM_FEATURES
from acclimate.modalities.series.formats import SeriesFormat
from acclimate.modalities.series.reading import (
    MOST_STEPS,
    TimedItems,
    channel_count,
    content_of,
    length_of,
)
from acclimate.modalities.signals.formats import HEADROOM, usual_length
from acclimate.modalities.signals.network import SMALL_CNN, with_size
from acclimate.models.views import Views
from acclimate.runtime.settings import filled
from acclimate.runtime.speed import Budget

SAMPLE = 500
LONGEST_SPAN = 4096
AXES_ALIKE = 5
"""The three axes of one sensor vary within this factor of each other."""
LARGEST_OFFSET = 30
"""In deviations. Gravity is a few; pressure or a temperature in kelvin is far more."""


def _may_be_vectors(sample: np.ndarray) -> bool:
    """A wrong yes only adds features that tell little, so the test is loose."""
    if len(sample[0]) % 3:
        return False
    values = np.ma.masked_invalid(np.hstack([one[:, :LONGEST_SPAN] for one in sample]))
    means, spreads = (
        np.ma.filled(of(values, 1, float), 0).reshape(-1, 3) for of in (np.ma.mean, np.ma.std)
    )
    alike = spreads.max(1) < AXES_ALIKE * spreads.min(1)
    return bool((alike & (np.abs(means).max(1) < LARGEST_OFFSET * spreads.max(1))).all())


def source_format(dataset: Dataset) -> SeriesFormat:
    """The target has a say only in where long series are cut."""
    first = dataset.sources[0]
    channels = channel_count(first)
    lengths = [
        np.maximum([length_of(one) for one in content_of(items)], 1)
        for items in dataset.by_role.values()
    ]
    usual = {int(usual_length(own)) for own in lengths}
    all_equal = len(np.unique(np.concatenate(lengths))) == 1
    timed = first if isinstance(first, TimedItems) else None
    return SeriesFormat(
        channels=channels,
        length=min(MOST_STEPS, max(usual) * (1 if all_equal else HEADROOM)),
        span=min(LONGEST_SPAN, int(usual_length(lengths[0]))),
        names=timed.channels if timed else (),
        interval=timed.interval if timed else None,
        vectors=_may_be_vectors(content_of(first)[:: max(1, len(first) // SAMPLE)]),
    )


def choose_model(choices: C, budget: Budget, trains: bool) -> C:
    if choices.backbone not in (None, RANDOM_FEATURES, SMALL_CNN):
        raise AcclimateError(
            f"The backbone {choices.backbone!r} does not take series. They use "
            f"{RANDOM_FEATURES!r} or {SMALL_CNN!r}."
        )
    if choices.image_size:
        raise AcclimateError("--image-size does not apply to series.")
    choices = filled(choices, backbone=SMALL_CNN if trains else RANDOM_FEATURES)
    choices = choices.model_copy(update={"pretrained": False})
    return with_size(choices, budget) if choices.backbone == SMALL_CNN else choices


def choose_views(views: Views) -> Views:
    """Stretching is slight, since a frequency is often what tells the classes apart."""
    return filled(views, flip=False, zoom=1.1, crop_area=0.6, shift=0.1, levels=0.2, cutout=0.2)
