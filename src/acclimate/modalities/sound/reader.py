"""Recognising clips in folders, manifests, lists and a table's cells."""

import io
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
import pandas as pd

from acclimate.data.inputs import Array, Container, Folder, Manifest, Table
from acclimate.data.items import Items
from acclimate.data.options import Reading
from acclimate.errors import AcclimateError
from acclimate.modalities.base import Modality, Reader

# Opening a clip with libsndfile, also where it was written as a stream, with no length stated.

Stored: TypeAlias = Path | bytes
"""A file, or a file's content."""
READABLE = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf")
UNREADABLE = (".m4a", ".aac", ".wma", ".amr")
"""Sound all the same: they count as clips, so that the user is told to convert them."""
SUFFIXES = frozenset(READABLE + UNREADABLE)
HEAD_BYTES = 4096
LONGEST_OGG_PAGE = 65_307
_CONTAINER = re.compile(rb"RIF[FX]|RF64|riff|OggS|fLaC|FORM|\.snd|caff|....ftyp", re.DOTALL)
_MP3_FRAMES = re.compile(
    rb"(\xff[\xe2-\xe5\xf2-\xf5\xfa-\xfd])[\x10-\xeb](?:.{20,1730}?\1){2}", re.DOTALL
)
"""Three frames' headers, since one alone turns up in any bytes."""
_UNSIZED_WAV = re.compile(rb"RIFF....WAVE.*?data(\0\0\0\0)(?!LIST|id3 )", re.DOTALL)


class UnreadableClip(Exception):
    """The message completes "this clip cannot be read: ..."."""


def library() -> Any:
    try:
        import soundfile
    except ImportError as error:
        raise AcclimateError(
            'Reading sound needs soundfile: pip install "acclimate[sound]"'
        ) from error
    return soundfile


@cache
def _read_forwards() -> Any:
    """soundfile seeks after every read, which fails in a FLAC file of unstated length."""
    return type("Forwards", (library().SoundFile,), {"seekable": lambda _: False})


@contextmanager
def _piped(content: bytes) -> Iterator[int]:
    def write() -> None:
        with suppress(OSError), open(inlet, "wb") as pipe:  # The reader may stop early.
            pipe.write(content)

    outlet, inlet = os.pipe()
    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    try:
        yield outlet
    finally:
        os.close(outlet)
        writer.join()


def _after_tags(stream: IO[bytes]) -> bytes:
    """The first bytes after any ID3 tags, at which `stream` is left."""
    while (head := stream.read(HEAD_BYTES)).startswith(b"ID3") and len(head) >= 10:
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))
        stream.seek(10 + size - len(head), os.SEEK_CUR)
    stream.seek(-len(head), os.SEEK_CUR)
    return head


def _ends_inside_a_page(stream: IO[bytes]) -> bool:
    """A streamed Ogg file lacks its end flag as a truncated one does, but its pages are whole."""
    stream.seek(max(0, stream.seek(0, os.SEEK_END) - LONGEST_OGG_PAGE))
    _, mark, rest = stream.read().rpartition(b"OggS\0")
    page = mark + rest
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])


def _source(stream: IO[bytes], closing: ExitStack) -> IO[bytes] | int:
    head = _after_tags(stream)
    if head.startswith(b"OggS") and _ends_inside_a_page(stream):
        raise UnreadableClip("it is truncated")
    if unsized := _UNSIZED_WAV.match(head):
        content = stream.read()
        return io.BytesIO(content[: unsized.start(1)] + b"\xff" * 4 + content[unsized.end(1) :])
    content = b"" if _CONTAINER.match(head) else stream.read().lstrip(b"\0")
    if frame := _MP3_FRAMES.search(content[: 2 * HEAD_BYTES]):
        content = content[frame.start() :]
        if re.search(rb"Xing|Info", content[:48]):
            return io.BytesIO(content)
        # From a file, libsndfile would guess the length by the first frame, and stop there.
        return closing.enter_context(_piped(content))
    stream.seek(0)
    return stream


@contextmanager
def opened(clip: Stored) -> Iterator[Any]:
    """Never by name, from which libsndfile would guess at a file that it does not recognise."""
    soundfile, suffix = library(), clip.suffix.lower() if isinstance(clip, Path) else ""
    try:
        with ExitStack() as closing:
            stream = io.BytesIO(clip) if isinstance(clip, bytes) else clip.open("rb")
            source = _source(closing.enter_context(stream), closing)
            yield closing.enter_context(_read_forwards()(source, closefd=False))
    except OSError as error:
        raise UnreadableClip((error.strerror or "it cannot be opened").lower()) from error
    except soundfile.SoundFileError as error:
        if suffix in UNREADABLE:
            raise UnreadableClip("convert it to WAV, FLAC, OGG or MP3") from error
        raise UnreadableClip("it is truncated, damaged or not sound") from error


def is_sound(content: bytes) -> bool:
    """By its first bytes, so that a table of other binary cells needs no soundfile."""
    known = rb"RIFF....WAVE|RF64|OggS|fLaC|FORM....AIF|\.snd|caff|ID3[\2-\4]|\xff[\xe3\xf3\xfb]"
    return bool(re.match(known, content, re.DOTALL))


# Recognising clips in folders, manifests, lists and a table's cells.

SAMPLE = 20
MAX_NUMBERS_BESIDE_CLIPS = 12
"""A list of clips may give times, folds and speakers. Features start at 13 cepstral numbers."""


def _is_clip(cell: Any) -> bool:
    """Hugging Face's cells are {bytes, path}, or once decoded {array, sampling_rate}."""
    if isinstance(cell, Mapping):
        is_named_so = Path(str(cell.get("path"))).suffix.lower() in SUFFIXES
        return is_named_so or {"array", "sampling_rate"} <= set(cell) or _is_clip(cell.get("bytes"))
    return isinstance(cell, bytes) and is_sound(cell)


def _hold_clips(cells: np.ndarray | pd.Series) -> bool:
    sample = pd.Series(cells[:SAMPLE], dtype=object).dropna()
    return sum(map(_is_clip, sample)) > len(sample) / 2


def _clip_column(table: Table) -> str | None:
    columns = (name for name, dtype in table.frame.dtypes.items() if dtype.kind in "OS")
    return next((str(name) for name in columns if _hold_clips(table.frame[name].array)), None)


def _is_list(array: Array) -> bool:
    return array.key is None and array.dtype == object and len(array.shape) == 1


def _stored(cell: Any, root: Path) -> Stored:
    if isinstance(cell, Mapping):
        if cell.get("array") is not None and cell.get("sampling_rate"):
            samples, buffer = np.asarray(cell["array"], np.float32).T, io.BytesIO()
            library().write(buffer, samples, int(cell["sampling_rate"]), "FLOAT", format="AU")
            return buffer.getvalue()
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, str | Path):
        return root / cell
    return cell if isinstance(cell, bytes) else b""  # Decoding names it and skips it.


def _clips(cells: Iterable[Any], root: Path) -> np.ndarray:
    return np.fromiter((_stored(cell, root) for cell in cells), object)


def holds_clips(container: Table | Array) -> bool:
    if isinstance(container, Array):
        return _is_list(container) and _hold_clips(container.load())
    return bool(_clip_column(container))


class SoundReader(Reader):
    kind = called = "sound"
    noun = "clips"
    suffixes = SUFFIXES

    def read(self, container: Container, reading: Reading) -> Items | None:
        if isinstance(container, Folder):
            return container.items(self.kind, self.suffixes, self.noun)
        if isinstance(container, Manifest):
            return container.listed(self.kind)
        if isinstance(container, Array):
            cells = container.load() if _is_list(container) else ()
            if not any(isinstance(cell, bytes | Mapping) for cell in cells):
                return None
            return container.items(self.kind, _clips(cells, Path()))
        if column := _clip_column(container):
            return container.items(self.kind, _clips(container.frame[column], container.root))
        listed = container.listed_files(self.suffixes)
        return listed.listed(self.kind) if listed else None

    def modality(self) -> Modality[Any]:
        from acclimate.modalities.sound.modality import Sound

        return Sound()


# From a file to mono samples at a given rate. Only the part that will be used is read.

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
