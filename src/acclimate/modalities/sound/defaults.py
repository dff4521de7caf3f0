"""The format, encoder and views for sound, where the user leaves them open."""

import math
from contextlib import suppress

import numpy as np

from acclimate.data.dataset import Dataset
from acclimate.data.items import Items
from acclimate.deep import hub
from acclimate.deep.backbones import head_notes
from acclimate.errors import AcclimateError
from acclimate.modalities.base import C
from acclimate.modalities.signals.formats import HEADROOM, usual_length
from acclimate.modalities.signals.network import SMALL_CNN, with_size
from acclimate.modalities.sound import whisper
from acclimate.modalities.sound.built_in import LOG_MEL
from acclimate.modalities.sound.decoding import FULL_RATE, UnreadableClip, seconds_and_rate
from acclimate.modalities.sound.formats import LOWEST_RATE, SoundFormat
from acclimate.models.views import Views
from acclimate.runtime.progress import duration, warn
from acclimate.runtime.settings import filled
from acclimate.runtime.speed import Budget

BUILT_IN = (LOG_MEL, SMALL_CNN)
BEST_BACKBONE, LIGHT_BACKBONE = "openai/whisper-base", "openai/whisper-tiny"
SAMPLE = 300
SHORTEST_LIMIT, LONGEST_LIMIT = 4, 30
"""Seconds. The longest is all that Whisper hears at once."""
LOW_RATE_PERCENTILE = 10
EMBEDDING_SHARE_OF_BUDGET = 0.8


def _headers(items: Items) -> np.ndarray:
    """The (N, 2) seconds and rates of a sample of the clips."""
    found = []
    for position in np.argsort(items.keys)[:SAMPLE]:
        with suppress(UnreadableClip):
            found.append(seconds_and_rate(items.content[position]))
    return np.array(found or [(1, FULL_RATE)])


def dataset_format(dataset: Dataset) -> SoundFormat:
    """The rate is the lowest in common use: what only one domain can hear would set them apart."""
    headers = [_headers(items) for items in dataset.by_role.values()]
    lowest = min(np.percentile(own[:, 1], LOW_RATE_PERCENTILE, method="lower") for own in headers)
    rate = int(np.clip(lowest // 2000 * 2000, LOWEST_RATE, FULL_RATE))
    usual = min(LONGEST_LIMIT, max(0.01, *(usual_length(own[:, 0]) for own in headers)))
    limit = int(np.clip(math.ceil(HEADROOM * usual), SHORTEST_LIMIT, LONGEST_LIMIT))
    return SoundFormat(rate=rate, length=limit * rate, span=math.ceil(usual * rate))


def _choose_pretrained(dataset: Dataset, budget: Budget) -> tuple[str, list[str]]:
    count = dataset.profile.source_count + dataset.profile.target_count
    notes: list[str] = []
    for name in (BEST_BACKBONE, LIGHT_BACKBONE):
        try:
            sizes = whisper.Sizes(**whisper.describe(name).options)
            hub.require_weights(name)
        except AcclimateError as error:
            warn(f"Using {LOG_MEL} features, which are far less accurate on speech. {error}")
            return LOG_MEL, []
        seconds = budget.speed.embedding_seconds(sizes.flops(dataset.once(dataset_format)), count)
        if seconds <= EMBEDDING_SHARE_OF_BUDGET * budget.seconds:
            return name, notes
        notes = notes or [
            f"{name} is more accurate but would take about {duration(seconds)}. To use it, pass "
            f"--backbone {name}."
        ]
    return LOG_MEL, notes


def choose_model(choices: C, dataset: Dataset, budget: Budget, trains: bool) -> tuple[C, list[str]]:
    if choices.image_size:
        raise AcclimateError("--image-size does not apply to sound.")
    backbone, notes = choices.backbone, list[str]()
    if backbone is None and choices.pretrained:
        backbone, notes = _choose_pretrained(dataset, budget)
    if backbone is None or (trains and backbone == LOG_MEL and not choices.backbone):
        backbone = SMALL_CNN if trains else LOG_MEL
    pretrained = backbone not in BUILT_IN and choices.pretrained is not False
    if pretrained:
        config = hub.snapshot(backbone, ["config.json"]).read_json("config.json")
        notes += head_notes(backbone, config)
    choices = choices.model_copy(update={"backbone": backbone, "pretrained": pretrained})
    return with_size(choices, budget) if backbone == SMALL_CNN else choices, notes


def choose_views(views: Views) -> Views:
    """A change of speed moves pitch and formants together, much as another speaker does."""
    return filled(views, zoom=1.15, crop_area=0.7, shift=0.05, cutout=0.2)
