"""Which encoding a file of text has."""

import codecs
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

from acclimate.runtime.progress import warn

BLOCKS_SAMPLED = 8
ADVICE = "If that is garbled, save it as UTF-8, or give adapt its --encoding."
_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_SEPARATOR = re.compile(rb'[,;\t\r\n"]')


def _is_utf8(content: bytes) -> bool:
    with suppress(UnicodeError):
        # Incremental, because a sample may end in the middle of a character.
        codecs.getincrementaldecoder("utf-8")("surrogatepass").decode(content)
        return b"\0" not in content[:100]
    return False


def encoding_of(content: bytes, stated: str | None) -> str | None:
    """None if it is not text. A run keeps `stated`, so it yields to a file that is Unicode."""
    if _is_utf8(content) and not (stated and content.isascii()):
        return "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8"
    if stated and not content.startswith(_MARKS):
        return stated
    import chardet

    if b"\0" not in content:  # Digits and repeats would drown the few letters that tell.
        cells = dict.fromkeys(_SEPARATOR.split(content))
        content = b" ".join(cell for cell in cells if not cell.isascii())
    return chardet.detect(content, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]


def is_guess(encoding: str, stated: str | None) -> bool:
    return encoding != stated and not encoding.lower().startswith("utf")


def telling_words(text: str) -> str:
    """A few that between them hold many different accents, to show how a guess came out."""
    words = dict.fromkeys(word[:30] for word in re.split(r'[\s,;|"]+', text) if not word.isascii())
    seen = set(map(chr, range(128)))
    chosen = []
    for word in words:
        if not seen.issuperset(word):
            seen.update(word)
            chosen.append(repr(word))
    return ", ".join(chosen[:5])


def table_encoding(path: Path, name: str, stated: str | None) -> str:
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(1 << 16) + file.readline(), b"")
        telling = (block for block in blocks if not block.isascii() or b"\0" in block)
        sample = b"".join(islice(telling, BLOCKS_SAMPLED))
    found = encoding_of(sample, stated) or "utf-8"
    if is_guess(found, stated):
        words = telling_words(sample.decode(found, "replace"))
        warn(f"{name} is not UTF-8. Read as {found}, it has {words}. {ADVICE}")
    return found


def whole_characters(text: str) -> str:
    """A text cut in the middle of an emoji ends in half a character, which Arrow refuses."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
