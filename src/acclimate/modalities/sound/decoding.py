"""From a file to mono samples at a given rate. Only the part that will be used is read."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from acclimate.errors import AcclimateError

FULL_RATE = 16_000
FULL_SCALE = 32767
READABLE = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf")
UNREADABLE = (".m4a", ".aac", ".wma", ".amr")
"""Sound all the same: they count as clips, so that the user is told to convert them."""
SUFFIXES = frozenset(READABLE + UNREADABLE)
SILENCE = 1e-4
"""-80 dB, which is the dither of an empty 16-bit file."""
WHOLE = 0.9
"""An MP3's length is an estimate, so only a file with less than this of it is cut short."""
UNSTATED_SIZE = 0x7FFF0000
"""A WAV file written to a pipe states a size this large, for want of the real one."""
MOST_VALUES = 100_000_000
_DATA_SIZE = re.compile(r"^ *(?:data|SSND) *: (\d+) \(should be (\d+)\)", re.MULTILINE)


class UnreadableClip(Exception):
    """The message completes "this clip cannot be read: ..."."""


@dataclass(frozen=True)
class Clip:
    samples: np.ndarray
    """int16, with the loudest at full scale."""
    seconds: float
    """Of the whole file."""
    rate: int
    """The file's own."""


def library() -> Any:
    try:
        import soundfile
    except ImportError as error:
        raise AcclimateError(
            'Reading sound needs soundfile: pip install "acclimate[sound]"'
        ) from error
    return soundfile


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    soundfile = library()
    try:
        # Given a name, libsndfile would guess at a file that it does not recognise.
        with path.open("rb") as stream, soundfile.SoundFile(stream.fileno(), closefd=False) as file:
            yield file
    except OSError as error:
        raise UnreadableClip((error.strerror or "it cannot be opened").lower()) from error
    except soundfile.SoundFileError as error:
        if path.suffix.lower() in UNREADABLE:
            raise UnreadableClip("convert it to WAV, FLAC, OGG or MP3") from error
        raise UnreadableClip("it is truncated, damaged or not sound") from error


def _is_truncated(file: Any, wanted: int, got: int) -> bool:
    """libsndfile reads what there is of most formats, and mentions the rest only in its log."""
    log = file.extra_info
    if size := _DATA_SIZE.search(log):
        return int(size[2]) + 64 < int(size[1]) < UNSTATED_SIZE
    return got < WHOLE * wanted or "lacks an end-of-stream" in log or "without an End-Of" in log


def _mono(frames: np.ndarray) -> np.ndarray:
    mixed = frames.mean(1)
    if frames.shape[1] == 1:
        return mixed
    spreads = frames.std(0)
    # Channels wired in opposite phase cancel.
    return mixed if mixed.std() > 0.1 * spreads.max() else frames[:, spreads.argmax()]


def decode(path: Path, rate: int, length: int) -> Clip:
    """Its first `length` samples at `rate`."""
    from scipy.signal import resample_poly

    with opened(path) as file:
        own_rate, seconds = file.samplerate, file.frames / file.samplerate
        wanted = min(file.frames, -(-length * own_rate // rate), MOST_VALUES // file.channels)
        frames = file.read(wanted, "float32", always_2d=True)
        if _is_truncated(file, wanted, len(frames)):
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


def playable(path: Path, seconds: int) -> tuple[bytes, float]:
    """A WAV file of the clip's beginning, which any browser plays, and the whole clip's seconds."""
    clip, buffer = decode(path, FULL_RATE, seconds * FULL_RATE), io.BytesIO()
    library().write(buffer, clip.samples // 2, FULL_RATE, format="WAV")
    return buffer.getvalue(), clip.seconds
