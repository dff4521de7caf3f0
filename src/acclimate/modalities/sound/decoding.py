"""From a file to mono samples at a given rate. Only the part that will be used is read."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from acclimate.modalities.sound.files import Stored, library, opened
from acclimate.modalities.sound.files import UnreadableClip as UnreadableClip

FULL_RATE = 16_000
FULL_SCALE = 32767
SILENCE = 1e-4
"""-80 dB, which is the dither of an empty 16-bit file."""
WHOLE = 0.9
"""An MP3's stated length is rough, so only a file with less than this of it is cut short."""
UNSTATED_LENGTH = 2**62
"""libsndfile gives more frames than this for a stream that does not state its own count."""
BLOCK = 4608
UNSTATED_SIZE = 0x7FFF0000
"""A WAV file written to a pipe states a size this large, for want of the real one."""
MOST_VALUES = 100_000_000
_DATA_SIZE = re.compile(r"^ *(?:data|SSND) *: (\d+) \(should be (\d+)\)", re.MULTILINE)


@dataclass(frozen=True)
class Clip:
    samples: np.ndarray
    """int16, with the loudest at full scale."""
    seconds: float
    """Of the whole file."""
    rate: int
    """The file's own."""


def _blocks(file: Any) -> Iterator[np.ndarray]:
    """Of a stream, up to its end."""
    for _ in range(MOST_VALUES // BLOCK):
        try:
            block = file.read(BLOCK, "float32", always_2d=True)
        except library().SoundFileError:
            if file.format == "MP3":  # A recording of a stream stops in the middle of a frame.
                return
            raise
        if not len(block):
            return
        yield block


def _beginning(file: Any, wanted: int) -> tuple[np.ndarray, int]:
    """The first `wanted` frames, and how many there are in all."""
    if file.frames < UNSTATED_LENGTH:
        return file.read(min(wanted, file.frames), "float32", always_2d=True), file.frames
    kept, count = [np.empty((0, file.channels), np.float32)], 0
    for block in _blocks(file):
        if count < wanted:
            kept.append(block[: wanted - count])
        count += len(block)
    return np.concatenate(kept), count


def seconds_and_rate(clip: Stored) -> tuple[float, int]:
    with opened(clip) as file:
        return _beginning(file, 0)[1] / file.samplerate, file.samplerate


def _is_truncated(file: Any, wanted: int, got: int) -> bool:
    """libsndfile reads what there is of most formats, and mentions the rest only in its log."""
    if size := _DATA_SIZE.search(file.extra_info):
        return int(size[2]) + 64 < int(size[1]) < UNSTATED_SIZE
    return got < WHOLE * wanted


def _mono(frames: np.ndarray) -> np.ndarray:
    mixed = frames.mean(1)
    if frames.shape[1] == 1:
        return mixed
    spreads = frames.std(0)
    # Channels wired in opposite phase cancel.
    return mixed if mixed.std() > 0.1 * spreads.max() else frames[:, spreads.argmax()]


def decode(clip: Stored, rate: int, length: int) -> Clip:
    """Its first `length` samples at `rate`."""
    from scipy.signal import resample_poly

    with opened(clip) as file:
        own_rate = file.samplerate
        wanted = min(-(-length * own_rate // rate), MOST_VALUES // file.channels)
        frames, count = _beginning(file, wanted)
        seconds = count / own_rate
        if _is_truncated(file, min(wanted, count), len(frames)):
            raise UnreadableClip("it is truncated")
    if not len(frames):
        raise UnreadableClip("it is empty")
    if not np.isfinite(frames).all():
        raise UnreadableClip("some of its samples are not numbers")
    samples = _mono(frames)
    if np.ptp(samples) < SILENCE:
        whole = seconds <= length / rate
        raise UnreadableClip(
            "it is silent" if whole else f"its first {length / rate:g} s are silent"
        )
    if own_rate != rate:
        ratio = max(Fraction(rate, own_rate).limit_denominator(1000), Fraction(1, 1000))
        samples = resample_poly(samples, *ratio.as_integer_ratio(), padtype="mean")[:length]
    samples = samples / max(np.abs(samples).max(), 1e-12) * FULL_SCALE
    return Clip(samples.round().astype(np.int16), seconds, own_rate)


def as_wav(samples: np.ndarray, rate: int) -> bytes:
    """At half the level, since samples are scaled to their peak."""
    buffer = io.BytesIO()
    library().write(buffer, samples // 2, rate, format="WAV")
    return buffer.getvalue()


def playable(clip: Stored, seconds: int) -> tuple[bytes, float]:
    """A WAV file of the clip's beginning, which any browser plays, and the whole clip's seconds."""
    start = decode(clip, FULL_RATE, seconds * FULL_RATE)
    return as_wav(start.samples, FULL_RATE), start.seconds
