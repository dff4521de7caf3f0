"""Clips as the user gives them: recognising them, and decoding them with soundfile.

Importing this module imports neither soundfile nor torch.
"""

import io
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from acclimate.data.inputs import Array, Table
from acclimate.data.items import Items
from acclimate.data.options import Reading
from acclimate.extras import require
from acclimate.modalities import files
from acclimate.modalities.base import Modality, Reader
from acclimate.modalities.files import File, Unreadable

READABLE = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf")
UNREADABLE = (".m4a", ".aac", ".wma", ".amr")
"""Sound all the same: they count as clips, so that the user is told to convert them."""
SUFFIXES = frozenset(READABLE + UNREADABLE)

# Lists and a table's cells

_MAGIC = rb"RIFF....WAVE|RF64|OggS|fLaC|FORM....AIF|\.snd|caff|ID3[\2-\4]|\xff[\xe3\xf3\xfb]"
"""Cells are told by these first bytes, so that a table of other binary cells needs no soundfile."""


def _is_clip(cell: Any) -> bool:
    """Hugging Face's cells are {bytes, path}, or once decoded {array, sampling_rate}."""
    if isinstance(cell, Mapping):
        is_named_so = Path(str(cell.get("path"))).suffix.lower() in SUFFIXES
        return is_named_so or {"array", "sampling_rate"} <= set(cell) or _is_clip(cell.get("bytes"))
    return isinstance(cell, bytes) and bool(re.match(_MAGIC, cell, re.DOTALL))


def _are_clips(cells: np.ndarray) -> bool:
    return sum(map(_is_clip, cells)) > sum(cell is not None for cell in cells) / 2


def holds_clips(container: Table | Array) -> bool:
    """Return whether a list's items, or the cells of one of a table's columns, are clips."""
    if isinstance(container, Array):
        return _are_clips(files.first_cells(container))
    return any(files.columns_where(container, _are_clips))


def _clip_in(cell: Any, root: Path) -> File:
    if isinstance(cell, Mapping) and cell.get("array") is not None and cell.get("sampling_rate"):
        samples = np.asarray(cell["array"], np.float32).T
        return as_file(samples, int(cell["sampling_rate"]), "AU", "FLOAT")
    return files.file_in(cell, root)


def as_file(samples: np.ndarray, rate: int, form: str = "WAV", subtype: str = "PCM_16") -> bytes:
    require("sound", "Reading sound")
    import soundfile

    soundfile.write(buffer := io.BytesIO(), samples, rate, subtype, format=form)
    return buffer.getvalue()


class SoundReader(Reader):
    kind, called, noun = "sound", "sound", "clips"
    suffixes = SUFFIXES

    def read(self, container: Table | Array, reading: Reading) -> Items | None:
        if isinstance(container, Array):
            cells, root = container.load() if len(files.first_cells(container)) else (), Path()
            if not any(isinstance(cell, bytes | Mapping) for cell in cells):
                return None
        elif column := next(files.columns_where(container, _are_clips), None):
            cells, root = container.frame[column], container.root
        else:
            return self.listed_in(container)
        return container.items(self.kind, files.as_objects(_clip_in(cell, root) for cell in cells))

    def modality(self) -> Modality[Any]:
        from acclimate.modalities.sound.modality import Sound

        return Sound()


# From a file to mono samples at a given rate. Only the part that will be used is read.

FULL_RATE = 16_000
FULL_SCALE = np.iinfo(np.int16).max
SILENCE = 1e-4
"""-80 dB, which is the dither of an empty 16-bit file."""
WHOLE = 0.9
"""An MP3's stated length is rough, so only a file with less than this of it is cut short."""
UNSTATED_SIZE = 0x7FFF0000
"""A WAV file written to a pipe states a size this large, for want of the real one."""
NO_LENGTH = "its header does not state its length; convert it to FLAC"


@dataclass(frozen=True)
class Clip:
    samples: np.ndarray
    """int16, with the loudest at full scale."""
    seconds: float
    """Of the whole file."""
    rate: int
    """The file's own."""


@contextmanager
def _opened(clip: File) -> Iterator[Any]:
    """Open a clip by its content. From a name, libsndfile would guess at an unknown file."""
    import soundfile

    try:
        stream = io.BytesIO(clip) if isinstance(clip, bytes) else clip.open("rb")
        with stream, soundfile.SoundFile(stream) as file:
            # soundfile would seek after each read, which fails in a FLAC file of unstated length.
            file.seekable = lambda: False
            yield file, stream
    except OSError as error:
        raise Unreadable((error.strerror or "it cannot be opened").lower()) from error
    except soundfile.SoundFileError as error:
        if isinstance(clip, Path) and clip.suffix.lower() in UNREADABLE:
            raise Unreadable("convert it to WAV, FLAC, OGG or MP3") from error
        raise Unreadable("it is truncated, damaged or not sound") from error


def _beginning(file: Any, wanted: int) -> tuple[np.ndarray, int]:
    """Return the first `wanted` frames, and how many there are in all."""
    frames = file.read(min(wanted, file.frames), "float32", always_2d=True)
    if file.frames < sys.maxsize:  # That many stands for a length that is not stated.
        return frames, file.frames
    count = len(frames)
    while count < files.LONGEST_RECORDING and (more := len(file.read(file.samplerate, "int16"))):
        count += more
    return frames, count


def seconds_and_rate(clip: File) -> tuple[float, int]:
    with _opened(clip) as (file, _):
        return _beginning(file, 0)[1] / file.samplerate, file.samplerate


def _check_whole(file: Any, stream: Any, wanted: int, got: int) -> None:
    """Raise `Unreadable` where libsndfile has read only a part, which it does without an error."""
    log, is_mp3 = file.extra_info, file.format == "MP3"
    size = re.search(r"(?m)^ *(?:data|SSND) *: (\d+) \(should be (\d+)\)", log)
    lacks_data = int(size[2]) + 64 < int(size[1]) < UNSTATED_SIZE if size else got < WHOLE * wanted
    # A streamed Ogg file lacks its end flag as a truncated one does, but its pages are whole.
    if lacks_data or ("lacks an end-of-stream" in log and "Junk after the last page" in log):
        raise Unreadable(f"it is truncated, or {NO_LENGTH}" if is_mp3 else "it is truncated")
    # Where the length is not stated, an MP3's is guessed and a WAV file's is taken for 0. Reading
    # then stops with frames left over, which in an MP3 all begin with the same two bytes.
    rest = stream.read(1 << 16) if got == file.frames else b""
    if (rest and not got) or (is_mp3 and rest[:1] == b"\xff" and rest.count(rest[:2]) > 2):
        raise Unreadable(NO_LENGTH)


def _mono(frames: np.ndarray) -> np.ndarray:
    mixed = frames.mean(1)
    if frames.shape[1] == 1:
        return mixed
    spreads = frames.std(0)
    # Channels wired in opposite phase cancel.
    return mixed if mixed.std() > 0.1 * spreads.max() else frames[:, spreads.argmax()]


def decode(clip: File, rate: int, length: int) -> Clip:
    """Return the clip's first `length` samples at `rate`."""
    from scipy.signal import resample_poly

    with _opened(clip) as (file, stream):
        file_rate = file.samplerate
        wanted = min(-(-length * file_rate // rate), files.LONGEST_RECORDING // file.channels)
        frames, count = _beginning(file, wanted)
        _check_whole(file, stream, min(wanted, count), len(frames))
    if not len(frames):
        raise Unreadable("it is empty")
    if not np.isfinite(frames).all():
        raise Unreadable("some of its samples are not numbers")
    samples, seconds = _mono(frames), count / file_rate
    if np.ptp(samples) < SILENCE:
        part = "it is" if seconds <= length / rate else f"its first {length / rate:g} s are"
        raise Unreadable(f"{part} silent")
    if file_rate != rate:
        ratio = max(Fraction(rate, file_rate).limit_denominator(1000), Fraction(1, 1000))
        samples = resample_poly(samples, *ratio.as_integer_ratio(), padtype="mean")[:length]
    samples = samples / max(np.abs(samples).max(), 1e-12) * FULL_SCALE
    return Clip(samples.round().astype(np.int16), seconds, file_rate)
