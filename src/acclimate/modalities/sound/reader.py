"""Clips as the user gives them: recognising them, and decoding them with soundfile.

Importing this module imports neither soundfile nor torch.
"""

import io
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import numpy as np

from acclimate.console import duration
from acclimate.data.inputs import Array, Table
from acclimate.data.items import Items
from acclimate.data.options import Reading
from acclimate.extras import require
from acclimate.modalities import files
from acclimate.modalities.base import Modality, Reader, Shown
from acclimate.modalities.files import File, Unreadable

READABLE = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf")
UNREADABLE = (".m4a", ".aac", ".wma", ".amr")
"""soundfile cannot decode these. They count as clips, so that the user is told to convert them."""
SUFFIXES = frozenset(READABLE + UNREADABLE)

# Lists and a table's cells

_MAGIC = rb"RIFF....WAVE|RF64|OggS|fLaC|FORM....AIF|\.snd|caff|ID3[\2-\4]|\xff[\xe3\xf3\xfb]"
"""Clips are recognised by these first bytes, so a table of other bytes needs no soundfile."""


def _is_clip(cell: Any) -> bool:
    """Recognise a clip's bytes, and Hugging Face's {bytes, path} or {array, sampling_rate}."""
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
    """Return the clip in a cell. Samples are written as a file, so that all decode in one way."""
    if isinstance(cell, Mapping) and cell.get("array") is not None and cell.get("sampling_rate"):
        samples = np.asarray(cell["array"], np.float32).T
        return as_file(samples, int(cell["sampling_rate"]), "AU", "FLOAT")
    return files.file_in(cell, root)


def as_file(samples: np.ndarray, rate: int, form: str = "WAV", subtype: str = "PCM_16") -> bytes:
    """Return the content of a sound file that holds the samples."""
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

    def show(self, items: Items, position: int) -> Shown:
        try:
            clip = decode(items.content[position], FULL_RATE, LONGEST_LIMIT * FULL_RATE)
        except Unreadable as error:
            return Shown(text=f"This clip cannot be played: {error}.")
        part = (
            f"This is the first {LONGEST_LIMIT} s of {duration(clip.seconds)}. No model uses more."
        )
        audio = playable(clip.samples, FULL_RATE)
        return Shown(audio=audio, text=part if clip.seconds > LONGEST_LIMIT else None)

    def modality(self) -> Modality[Any]:
        from acclimate.modalities.sound.modality import Sound

        return Sound()


# Opening a file, even one that was written as a stream and so does not state its length

HEAD_BYTES = 8192
_CONTAINER = rb"RIF[FX]|RF64|riff|OggS|fLaC|FORM|\.snd|caff|....ftyp"
_UNSIZED_WAV = rb"(RIFF....WAVE.*?data)\0\0\0\0(?!LIST|id3 )"
_MP3_FRAMES = rb"(\xff[\xe2-\xe5\xf2-\xf5\xfa-\xfd])[\x10-\xeb](?:.{20,1730}?\1){2}"
"""The headers of three frames in a row. A single header can occur by chance in any bytes."""


def _piped(content: bytes) -> IO[bytes]:
    """Return the reading end of a pipe that a thread fills with the content."""

    def write() -> None:
        with suppress(OSError), open(inlet, "wb") as pipe:  # The reader may stop early.
            pipe.write(content)

    outlet, inlet = os.pipe()
    threading.Thread(target=write, daemon=True).start()
    return io.FileIO(outlet)


def _decodable(stream: IO[bytes]) -> IO[bytes]:
    """Return the file in a form that libsndfile reads to its end. Most files need no change."""
    start = 0
    while (head := stream.read(HEAD_BYTES)).startswith(b"ID3"):
        tag_size = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))
        start = stream.seek(start + 10 + tag_size)
    stream.seek(start)
    if unsized := re.match(_UNSIZED_WAV, head, re.DOTALL):
        return io.BytesIO(unsized[1] + b"\xff" * 4 + stream.read()[unsized.end() :])
    content = b"" if re.match(_CONTAINER, head, re.DOTALL) else stream.read().lstrip(b"\0")
    if frame := re.search(_MP3_FRAMES, content[:HEAD_BYTES], re.DOTALL):
        content = content[frame.start() :]
        # Unless the first frame states the length, libsndfile guesses one and stops there. It
        # cannot guess that of a pipe.
        return io.BytesIO(content) if re.search(rb"Xing|Info", content[:48]) else _piped(content)
    stream.seek(0)
    return stream


@contextmanager
def _opened(clip: File) -> Iterator[tuple[Any, IO[bytes]]]:
    """Open a clip by its content. Given a name, libsndfile would guess the format from that."""
    import soundfile

    try:
        with ExitStack() as closing:
            given = io.BytesIO(clip) if isinstance(clip, bytes) else clip.open("rb")
            stream = closing.enter_context(_decodable(closing.enter_context(given)))
            source = stream.fileno() if isinstance(stream, io.FileIO) else stream
            file = closing.enter_context(soundfile.SoundFile(source, closefd=False))
            # soundfile would seek after each read, which fails in a FLAC file of unstated length.
            file.seekable = lambda: False
            yield file, stream
    except OSError as error:
        raise Unreadable((error.strerror or "it cannot be opened").lower()) from error
    except soundfile.SoundFileError as error:
        if isinstance(clip, Path) and clip.suffix.lower() in UNREADABLE:
            raise Unreadable("convert it to WAV, FLAC, OGG or MP3") from error
        raise Unreadable("it is truncated, damaged or not sound") from error


# From a file to mono samples at a given rate. Only the part that will be used is decoded.

LONGEST_LIMIT = 30
"""No model uses more seconds of a clip than this, which is the most that Whisper takes at once."""
FULL_RATE = 16_000
FULL_SCALE = np.iinfo(np.int16).max
SILENCE = 1e-4
"""-80 dB, which is the dither of an empty 16-bit file."""
WHOLE = 0.9
"""A file is truncated if it has less than this share of its stated length. An MP3's is inexact."""
UNSTATED_SIZE = 0x7FFF0000
"""A WAV file written to a pipe states at least this size, because the real one is not known."""
_AFTER_SAMPLES = rb"[\w ]{4}...\0|TAG|ID3|APETAG|.{0,1000}\Z"
"""What may follow a WAV file's samples: another chunk, a tag, or too few bytes to matter."""


@dataclass(frozen=True)
class Clip:
    samples: np.ndarray
    """int16, with the loudest at full scale."""
    seconds: float
    """The length of the whole file."""
    rate: int
    """The file's sample rate."""


def _next_block(file: Any) -> np.ndarray:
    """Return a stream's next frames, as many as one MP3 frame holds, or none at its end."""
    import soundfile

    try:
        return np.asarray(file.read(1152, "float32", always_2d=True))
    except soundfile.SoundFileError:
        if file.format != "MP3":  # A recording of an MP3 stream stops inside a frame.
            raise
        return np.empty(0)


def _beginning(file: Any, wanted: int) -> tuple[np.ndarray, int]:
    """Return the first `wanted` frames, and how many there are in all."""
    if file.frames < sys.maxsize:  # libsndfile gives that number if the length is not stated.
        return file.read(min(wanted, file.frames), "float32", always_2d=True), file.frames
    kept, count = [np.empty((0, file.channels), np.float32)], 0
    while count < files.LONGEST_RECORDING and len(block := _next_block(file)):
        if count < wanted:
            kept.append(block)
        count += len(block)
    return np.concatenate(kept)[:wanted], count


def seconds_and_rate(clip: File) -> tuple[float, int]:
    """Return a clip's length in seconds, and its sample rate."""
    with _opened(clip) as (file, _):
        return _beginning(file, 0)[1] / file.samplerate, file.samplerate


def _is_truncated(log: str, wanted: int, got: int) -> bool:
    """Return whether a file lacks its end. libsndfile mentions that only in its log, if at all."""
    if size := re.search(r"(?m)^ *(?:data|SSND) *: (\d+) \(should be (\d+)\)", log):
        return int(size[2]) + 64 < int(size[1]) < UNSTATED_SIZE
    # A streamed Ogg file lacks its end flag as a truncated one does, but its pages are whole.
    ends_inside_a_page = "lacks an end-of-stream" in log and "Junk after the last page" in log
    return ends_inside_a_page or got < WHOLE * wanted


def _has_more_sound(stream: IO[bytes], form: str) -> bool:
    """Return whether sound follows where libsndfile has found the end.

    That is so in files that were joined end to end, and in a WAV file whose recorder stopped
    before it had brought the header up to date.
    """
    if form == "OGG":
        stream.seek(0)
        return stream.read().count(b"OggS\0\2") > 1  # The mark of a stream's first page.
    rest = stream.read(1 << 16)
    if form == "MP3":
        return bool(re.search(_MP3_FRAMES, rest, re.DOTALL))
    is_wav = form in ("WAV", "WAVEX", "RF64")
    return is_wav and not re.match(_AFTER_SAMPLES, rest.strip(b"\0"), re.DOTALL)


def _mono(frames: np.ndarray) -> np.ndarray:
    """Return the mean of the channels, or the loudest channel if they cancel each other."""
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
        if _is_truncated(file.extra_info, min(wanted, count), len(frames)):
            raise Unreadable("it is truncated")
        if count < wanted and _has_more_sound(stream, file.format):
            raise Unreadable("it is damaged, or is longer than its header says")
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


def playable(samples: np.ndarray, rate: int) -> bytes:
    """Return a WAV file at half the level, since samples are scaled to their peak."""
    return as_file(samples // 2, rate)
