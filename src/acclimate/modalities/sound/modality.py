"""Sound: folders, manifests and lists of clips."""

import io
import math
import wave
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
import pandas as pd
from torch import nn

from acclimate.compute import Budget, ItemCost
from acclimate.console import duration, track, warn
from acclimate.data.dataset import Dataset
from acclimate.data.items import Failures, Items, Pool, blocks, row_keys
from acclimate.data.options import Reading
from acclimate.errors import AcclimateError
from acclimate.modalities.base import C, Choices, Export, Modality, Shown, Traits
from acclimate.modalities.signals.formats import (
    HEADROOM,
    PAPER_VIEWS,
    PaddedRows,
    from_signals,
    sketch_of,
    usual_length,
)
from acclimate.modalities.signals.networks import SMALL_CNN, built_in, with_size
from acclimate.modalities.sound import encoders as whisper
from acclimate.modalities.sound import reader as decoding
from acclimate.modalities.sound.encoders import LOG_MEL, MelFeatures, MelNetwork, built_in_flops
from acclimate.modalities.sound.formats import LOWEST_RATE, ClipStore, SoundFormat, each_clip
from acclimate.modalities.sound.reader import (
    FULL_RATE,
    FULL_SCALE,
    SoundReader,
    UnreadableClip,
    seconds_and_rate,
)
from acclimate.models.formats import Architecture, Views
from acclimate.models.networks import hub
from acclimate.models.networks.backbones import Backbone, head_notes
from acclimate.models.networks.network import Network
from acclimate.settings import filled

# The format, encoder and views for sound, where the user leaves them open.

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


# Sound: folders, manifests and lists of clips.

FLOPS_PER_SAMPLE = 1500
BLOCK = 256
SKETCH_BANDS = 32


class Sound(Modality[SoundFormat]):
    reader = SoundReader()
    Format = SoundFormat
    paper_views = PAPER_VIEWS

    def load(self, items: Items, layout: SoundFormat) -> tuple[Pool, Failures]:
        store, failures = ClipStore(), Failures()
        with track(f"Reading {items.name}", len(items)) as done:
            for count, samples in enumerate(each_clip(items, layout, failures), 1):
                store.add(samples)
                done(count)
        return Pool.of(PaddedRows(store.read, len(items), layout), items.keys), failures

    def stream(
        self, items: Items, layout: SoundFormat
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Failures]]:
        failures = Failures()
        clips = each_clip(items, layout, failures)
        for index in blocks(len(items), BLOCK):
            yield index, layout.padded(list(islice(clips, len(index)))), failures
        next(clips, None)  # Its warnings come after the last clip.

    def sketch(self, dataset: Dataset, items: Items) -> tuple[Pool, Failures]:
        """Keyed by what the clips hold rather than by their files' bytes."""
        failures = Failures()
        rows = np.stack(
            [
                sketch_of(np.append(samples, 0)[None] / FULL_SCALE, SKETCH_BANDS)
                for samples in each_clip(items, dataset.once(dataset_format), failures)
            ]
        )
        return Pool.of(rows, row_keys(pd.DataFrame(rows))), failures

    def show(self, items: Items, position: int) -> Shown:
        longest = LONGEST_LIMIT
        try:
            audio, seconds = decoding.playable(items.content[position], longest)
        except decoding.UnreadableClip as error:
            return Shown(text=f"This clip cannot be played: {error}.")
        part = f"The first {longest} s of {duration(seconds)}. No model hears more."
        return Shown(audio=audio, text=part if seconds > longest else None)

    def show_row(self, row: np.ndarray, layout: SoundFormat) -> Shown:
        return Shown(audio=decoding.as_wav(np.trim_zeros(row[0], "b"), layout.rate))

    def choose_recipe(self, wishes: Choices, dataset: Dataset, budget: Budget) -> tuple[str, str]:
        if wishes.backbone == SMALL_CNN:
            return "balanced-stoc", f"{SMALL_CNN} has no pretrained weights"
        return "frozen", "fixed features suit sound, and need no training"

    def fill_choices(
        self, choices: C, dataset: Dataset, budget: Budget, trains: bool, has_model: bool
    ) -> tuple[C, list[str]]:
        if trains:
            choices = choices.model_copy(update={"views": choose_views(choices.views)})
        return (choices, []) if has_model else choose_model(choices, dataset, budget, trains)

    def layout(self, choices: Choices, dataset: Dataset) -> SoundFormat:
        return dataset.once(dataset_format)

    def architecture(self, choices: Choices) -> Architecture:
        assert choices.backbone, "the recipe is not resolved"
        if choices.backbone in BUILT_IN:
            return built_in(choices)
        return whisper.describe(choices.backbone)

    def cost(self, architecture: Architecture, layout: SoundFormat) -> ItemCost:
        traffic = FLOPS_PER_SAMPLE * layout.span
        if architecture.name in BUILT_IN:
            return ItemCost(built_in_flops(layout, architecture.options), traffic)
        return ItemCost(whisper.Sizes(**architecture.options).flops(layout), traffic)

    def habits(self, choices: Choices) -> Traits:
        if choices.backbone in BUILT_IN:
            return Traits()
        return Traits(scratch_rate=3e-4, tuning_rate=2e-5, large_items=True)

    def describe(self, choices: Choices) -> str:
        named = {LOG_MEL: "log-mel features", SMALL_CNN: "a small network on log-mel frames"}
        origin = "pretrained " if choices.pretrained else ""
        return named.get(str(choices.backbone), f"{origin}{choices.backbone}")

    def build_encoder(self, architecture: Architecture, layout: SoundFormat) -> nn.Module:
        if architecture.name == LOG_MEL:
            return MelFeatures(layout)
        if architecture.name == SMALL_CNN:
            return MelNetwork(layout, **architecture.plain_options)
        return whisper.WhisperEncoder(whisper.Sizes(**architecture.options), layout.rate)

    def load_encoder(self, name: str, architecture: Architecture, layout: SoundFormat) -> Backbone:
        encoder, revision = whisper.load(name, whisper.Sizes(**architecture.options), layout.rate)
        return Backbone(architecture, encoder, revision=revision)

    def example(self, layout: SoundFormat, reading: Reading) -> pd.DataFrame:
        tone = FULL_SCALE / 2 * np.sin(0.3 * np.arange(layout.rate // 4))
        with wave.open(file := io.BytesIO(), "wb") as clip:
            clip.setparams((1, 2, layout.rate, 0, "NONE", ""))
            clip.writeframes(tone.astype(np.int16).tobytes())
        return pd.DataFrame({"clip": [file.getvalue()]})

    def export(self, model: Network, layout: SoundFormat, rows: np.ndarray) -> Export:
        waveforms, notes = model.to_inputs(rows)[:, 0], {"sample_rate": str(layout.rate)}
        return from_signals(model, layout, rows, "waveforms", waveforms, notes)
