"""Opening a clip with libsndfile, also where it was written as a stream, with no length stated."""

import io
import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeAlias

from acclimate.errors import AcclimateError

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
