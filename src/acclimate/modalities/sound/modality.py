"""Sound: folders, manifests and lists of clips."""

import io
import wave
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pandas as pd
from torch import nn

from acclimate.data.dataset import Dataset
from acclimate.data.items import Items, row_keys
from acclimate.data.pool import Pool, blocks
from acclimate.data.prepare import Failures
from acclimate.data.reading_options import Reading
from acclimate.deep.backbones import Backbone
from acclimate.deep.network import Network
from acclimate.modalities.base import C, Choices, Export, Modality, Shown
from acclimate.modalities.signals.export import from_signals
from acclimate.modalities.signals.formats import PaddedRows
from acclimate.modalities.signals.network import SMALL_CNN, built_in
from acclimate.modalities.signals.summaries import sketch_of
from acclimate.modalities.signals.views import PAPER_VIEWS
from acclimate.modalities.sound import decoding, defaults, whisper
from acclimate.modalities.sound.built_in import LOG_MEL, MelFeatures, MelNetwork, built_in_flops
from acclimate.modalities.sound.clips import ClipStore, each_clip
from acclimate.modalities.sound.decoding import FULL_SCALE
from acclimate.modalities.sound.formats import SoundFormat
from acclimate.modalities.sound.reader import SoundReader
from acclimate.models.architecture import Architecture
from acclimate.runtime.progress import duration, track
from acclimate.runtime.speed import Budget, ItemCost
from acclimate.stages.base import Habits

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
                for samples in each_clip(items, dataset.once(defaults.dataset_format), failures)
            ]
        )
        return Pool.of(rows, row_keys(pd.DataFrame(rows))), failures

    def show(self, items: Items, position: int) -> Shown:
        longest = defaults.LONGEST_LIMIT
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
            choices = choices.model_copy(update={"views": defaults.choose_views(choices.views)})
        return (
            (choices, []) if has_model else defaults.choose_model(choices, dataset, budget, trains)
        )

    def layout(self, choices: Choices, dataset: Dataset) -> SoundFormat:
        return dataset.once(defaults.dataset_format)

    def architecture(self, choices: Choices) -> Architecture:
        assert choices.backbone, "the recipe is not resolved"
        if choices.backbone in defaults.BUILT_IN:
            return built_in(choices)
        return whisper.describe(choices.backbone)

    def cost(self, architecture: Architecture, layout: SoundFormat) -> ItemCost:
        traffic = FLOPS_PER_SAMPLE * layout.span
        if architecture.name in defaults.BUILT_IN:
            return ItemCost(built_in_flops(layout, architecture.options), traffic)
        return ItemCost(whisper.Sizes(**architecture.options).flops(layout), traffic)

    def habits(self, choices: Choices) -> Habits:
        if choices.backbone in defaults.BUILT_IN:
            return Habits()
        return Habits(scratch_rate=3e-4, tuning_rate=2e-5, large_items=True)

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
