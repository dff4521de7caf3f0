"""Sound: choosing its rate and encoder, and decoding all the clips of an input."""

import math
import tempfile
import threading
import weakref
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from acclimate.console import duration, warn
from acclimate.data.dataset import Dataset
from acclimate.data.items import Failures, Items, Pool, blocks, row_keys, warn_about
from acclimate.data.options import Reading
from acclimate.errors import AcclimateError
from acclimate.modalities import files, pretrained, signals
from acclimate.modalities.base import C, Choices, Modality, Planner, Shown, Stream, Traits
from acclimate.modalities.signals import SMALL_CNN
from acclimate.modalities.sound import encoders, reader
from acclimate.modalities.sound.encoders import LOG_MEL, LOWEST_RATE, SoundFormat
from acclimate.modalities.sound.reader import FULL_RATE, FULL_SCALE, LONGEST_LIMIT
from acclimate.models.formats import Architecture, Views
from acclimate.models.networks import hub
from acclimate.models.networks.hardware import Budget
from acclimate.models.view_embedding import view_count
from acclimate.settings import filled

# Planning

BACKBONES = ("openai/whisper-small", "openai/whisper-base", "openai/whisper-tiny")
"""The most accurate first."""
SHORTEST_LIMIT = 4
"""Clips are cut at between this many seconds and `LONGEST_LIMIT`."""
LOW_RATE_PERCENTILE = 10


def _headers(items: Items) -> np.ndarray:
    """Return the length in seconds and the sample rate of some of the clips, as (N, 2)."""
    sample = files.sample_of(items, pretrained.MEASURED_ITEMS)
    found, _ = files.decode_each(sample, np.arange(len(sample)), reader.seconds_and_rate, None)
    return np.array([header for header in found if header] or [(1, FULL_RATE)])


def dataset_format(dataset: Dataset) -> SoundFormat:
    """Choose the sample rate and the length limit for all the inputs.

    The rate is the lowest that many clips have. Frequencies that only one domain holds would make
    the domains look different.
    """
    headers = [_headers(items) for items in dataset.by_role.values()]
    lowest = min(np.percentile(one[:, 1], LOW_RATE_PERCENTILE, method="lower") for one in headers)
    rate = int(np.clip(lowest // 2000 * 2000, LOWEST_RATE, FULL_RATE))
    usual = min(LONGEST_LIMIT, max(0.01, *(signals.usual_length(one[:, 0]) for one in headers)))
    limit = int(np.clip(math.ceil(signals.HEADROOM * usual), SHORTEST_LIMIT, LONGEST_LIMIT))
    return SoundFormat(rate=rate, length=limit * rate, span=math.ceil(usual * rate))


def _choose_whisper(dataset: Dataset, budget: Budget) -> tuple[str | None, list[str]]:
    """Return the best available Whisper model that fits the time budget, if any, and notes."""
    layout, profile = dataset.once(dataset_format), dataset.profile
    count = profile.source_count + profile.target_count + view_count(layout, profile)
    notes, failure = list[str](), None
    for name in BACKBONES:
        try:
            architecture = encoders.describe_whisper(name)
            hub.require_weights(name)
        except AcclimateError as error:
            failure = error
            continue
        flops = Sound.encoders.cost(architecture, layout).flops
        if count <= pretrained.affordable_items(budget, flops):
            return name, notes
        needed = duration(budget.speed.embedding_seconds(flops, count))
        offer = f"To use it, pass --backbone {name}."
        notes = notes or [f"{name} is more accurate but would take about {needed}. {offer}"]
    if failure and not notes:
        warn(f"Using {LOG_MEL} features, which are far less accurate on speech. {failure}")
    return None, notes


class SoundPlanner(Planner[SoundFormat]):
    called, fixed_backbone, trained_backbone = "sound", LOG_MEL, SMALL_CNN
    why_frozen = "fixed features work well for sound and need no training"
    default_views = Views(zoom=1.15, crop_area=0.7, shift=0.05, cutout=0.2)
    """A change of speed moves pitch and formants together, much as another speaker does."""
    paper_views = signals.PAPER_VIEWS

    def choose_model(
        self, choices: C, dataset: Dataset, budget: Budget, trains: bool
    ) -> tuple[C, list[str]]:
        is_open = choices.pretrained and not choices.backbone
        name, notes = _choose_whisper(dataset, budget) if is_open else (None, [])
        choices = self.with_backbone(filled(choices, backbone=name), trains)
        if choices.pretrained and choices.backbone:
            notes += hub.head_notes(choices.backbone, pretrained.config_of(choices.backbone))
        return signals.with_network_size(choices, budget), notes

    def layout(self, choices: Choices, dataset: Dataset) -> SoundFormat:
        return dataset.once(dataset_format)

    def architecture(self, choices: Choices) -> Architecture:
        if choices.backbone in (LOG_MEL, SMALL_CNN):
            return super().architecture(choices)
        return encoders.describe_whisper(str(choices.backbone))

    def traits(self, choices: Choices) -> Traits:
        built_in = {LOG_MEL: "log-mel features", SMALL_CNN: "a small network on log-mel frames"}
        if choices.backbone in built_in:
            return Traits(built_in[choices.backbone])
        description = f"{'pretrained ' if choices.pretrained else ''}{choices.backbone}"
        return Traits(description, scratch_rate=3e-4, tuning_rate=2e-5, large_items=True)


# Loading

SKETCH_BANDS = 32


def _stream_clips(
    items: Items, layout: SoundFormat
) -> Iterator[tuple[np.ndarray, list[np.ndarray], Failures]]:
    """Yield the clips' samples in blocks, then warn of those that are not used as they are."""
    decode = partial(reader.decode, rate=layout.rate, length=layout.length)
    blank, long, muffled = reader.Clip(np.empty(0, np.int16), 0, layout.rate), {}, {}
    for index in blocks(len(items), files.BLOCK):
        clips, failures = files.decode_each(items, index, decode, blank)
        for position, clip in zip(index, clips, strict=True):
            if clip.seconds * layout.rate > layout.length + 1:
                long[position] = duration(clip.seconds)
            if clip.rate < layout.rate:
                muffled[position] = f"{clip.rate:,} Hz"
        yield index, [clip.samples for clip in clips], failures
    these, kept = f"clips in {items.name}", f"{layout.length / layout.rate:g} s"
    advice = "To use the rest too, cut them into shorter clips."
    warn_about(items, long, f"{these} are too long", f"Using the first {kept} of each. {advice}")
    below = f"{these} are sampled below the model's {layout.rate:,} Hz"
    warn_about(items, muffled, below, "They are used, but lack the highest frequencies.")


class ClipStore:
    """Stores the samples of many clips: in memory, or in a temporary file if they are too large."""

    def __init__(self) -> None:
        self.file = tempfile.SpooledTemporaryFile(files.IN_MEMORY_BYTES)  # noqa: SIM115
        self.ends, self.lock = [0], threading.Lock()
        weakref.finalize(self, self.file.close)

    def extend(self, clips: list[np.ndarray]) -> None:
        for samples in clips:
            self.ends.append(self.ends[-1] + self.file.write(samples.tobytes()))

    def read(self, position: int) -> np.ndarray:
        start, end = self.ends[position : position + 2]
        with self.lock:
            self.file.seek(start)
            return np.frombuffer(self.file.read(end - start), np.int16)


class Sound(Modality[SoundFormat]):
    reader = reader.SoundReader()
    Format = SoundFormat
    planner = SoundPlanner()
    encoders = encoders.SoundEncoders()

    def load(self, items: Items, layout: SoundFormat) -> tuple[Pool, Failures]:
        store, stream = ClipStore(), _stream_clips(items, layout)
        failures = files.read_all(items, stream, lambda _, clips: store.extend(clips))
        return layout.pool(store.read, items.keys), failures

    def stream(self, items: Items, layout: SoundFormat) -> Stream:
        for index, clips, failures in _stream_clips(items, layout):
            yield index, layout.padded(clips), failures

    def sketch(self, dataset: Dataset, items: Items) -> tuple[Pool, Failures]:
        """Return each clip's spectrum, keyed by what it holds rather than by its file's bytes."""
        rows, failures = [], Failures()
        for _, clips, failed in _stream_clips(items, dataset.once(dataset_format)):
            waves = (np.append(samples, 0)[None] / FULL_SCALE for samples in clips)
            rows += [signals.sketch_of(wave, SKETCH_BANDS) for wave in waves]
            failures |= failed
        return Pool.of(np.stack(rows), row_keys(pd.DataFrame(np.stack(rows)))), failures

    def show_row(self, row: np.ndarray, layout: SoundFormat) -> Shown:
        return Shown(audio=reader.playable(np.trim_zeros(row[0], "b"), layout.rate))

    def example(self, layout: SoundFormat, reading: Reading) -> pd.DataFrame:
        tone = np.sin(0.3 * np.arange(layout.rate // 4)) / 2
        return pd.DataFrame({"clip": [reader.as_file(tone, layout.rate)]})
