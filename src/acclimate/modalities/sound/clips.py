"""Decoding all the clips of an input, and telling the user which are not used as they are."""

import tempfile
import threading
import weakref
from collections.abc import Iterator

import numpy as np

from acclimate.data.items import Items
from acclimate.data.prepare import Failures
from acclimate.modalities.signals.summaries import warn_about
from acclimate.modalities.sound.decoding import UnreadableClip, decode
from acclimate.modalities.sound.formats import SoundFormat
from acclimate.runtime.progress import duration

IN_MEMORY_BYTES = 400_000_000


def each_clip(items: Items, layout: SoundFormat, failures: Failures) -> Iterator[np.ndarray]:
    """The samples of every clip in turn. One with none has been added to `failures`."""
    long, muffled = {}, {}
    for position, stored in enumerate(items.content):
        try:
            clip = decode(stored, layout.rate, layout.length)
        except UnreadableClip as error:
            failures[position] = str(error)
            yield np.empty(0, np.int16)
            continue
        if clip.seconds * layout.rate > layout.length + 1:
            long[position] = duration(clip.seconds)
        if clip.rate < layout.rate:
            muffled[position] = f"{clip.rate:,} Hz"
        yield clip.samples
    these, kept = f"clips in {items.name}", f"{layout.length / layout.rate:g} s"
    advice = "To classify the rest, cut them into pieces."
    warn_about(items, long, f"{these} are long", f"Using the first {kept} of each. {advice}")
    below = f"{these} are sampled below the model's {layout.rate:,} Hz"
    warn_about(items, muffled, below, "They lack its highest frequencies.")


class ClipStore:
    """Samples end to end: in memory, or beyond a size in a temporary file."""

    def __init__(self) -> None:
        self.file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        self.ends, self.lock = [0], threading.Lock()
        weakref.finalize(self, self.file.close)

    def add(self, samples: np.ndarray) -> None:
        self.ends.append(self.ends[-1] + self.file.write(samples.tobytes()))

    def read(self, position: int) -> np.ndarray:
        start, end = self.ends[position : position + 2]
        with self.lock:
            self.file.seek(start)
            return np.frombuffer(self.file.read(end - start), np.int16)
