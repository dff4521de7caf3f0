"""Whether quotation marks enclose a delimited file's cells, or are only part of their text.

Taken for the start of a quoted cell, a stray mark joins every row up to the next one into a cell.
"""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc

from acclimate.errors import AcclimateError
from acclimate.runtime.progress import warn

LONGEST_CELL = 1 << 24
STANDARD: dict[str, Any] = {}
BACKSLASHES = {"escape_char": "\\"}
"""As Spark and MySQL write a quotation mark inside a cell."""
UNQUOTED = {"quote_char": False}


@dataclass
class _Rows:
    """What a strict parser finds."""

    count: int = 0
    width: int = 0
    spanning: int = 0
    """How many take several lines."""
    are_even: bool = True
    has_escapes: bool = False
    broken_at: int | None = None
    """The line of the first row whose quotation marks do not pair up."""

    @property
    def are_sound(self) -> bool:
        return self.are_even and self.broken_at is None


def _blocks(file: TextIO) -> Iterator[str]:
    return iter(lambda: file.read(1 << 20) + file.readline(), "")


def _quotes_end_on_their_line(file: TextIO, delimiter: str) -> bool:
    """True of most files, and far quicker to tell than by parsing."""
    mark = re.escape(delimiter).replace("\\\t", r"\t")
    cell = rf'(?:"(?:[^"\n]|"")*" *|[^"\n{mark}][^\n{mark}]*)?'
    whole = rf"\A{cell}(?:[\n{mark}]{cell})*\z"
    return all(
        '"' not in block or pc.match_substring_regex(pa.scalar(block), whole).as_py()
        for block in _blocks(file)
    )


def _parsed(file: TextIO, delimiter: str, **dialect: Any) -> _Rows:
    rows, line = _Rows(), 0
    reader = csv.reader(file, delimiter=delimiter, **dialect)
    usual_limit = csv.field_size_limit(LONGEST_CELL)
    try:
        for cells in reader:
            if text := "".join(cells).strip():
                rows.width = rows.width or len(cells)
                rows.count += 1
                rows.spanning += reader.line_num > line + 1
                rows.are_even &= len(cells) == rows.width
                rows.has_escapes |= reader.line_num > line + 1 and '"' in text
            line = reader.line_num
    except csv.Error:
        rows.broken_at = line + 1
    finally:
        csv.field_size_limit(usual_limit)
    return rows


def quoting_of(open_text: Callable[[], TextIO], delimiter: str, name: str) -> dict[str, Any]:
    """Arrow's options for the reading that accounts for every line."""
    with open_text() as file:
        if _quotes_end_on_their_line(file, delimiter):
            return STANDARD

    def parsed(**dialect: Any) -> _Rows:
        with open_text() as file:
            return _parsed(file, delimiter, **dialect)

    quoted = parsed(strict=True)
    if not quoted.are_sound and parsed(strict=True, escapechar="\\").are_sound:
        return BACKSLASHES
    lines = parsed(quoting=csv.QUOTE_NONE)
    if quoted.are_sound:
        if lines.are_sound and lines.width > 1 and lines.count > quoted.count:
            return _either(quoted, lines, name)
        return STANDARD
    if lines.are_sound:
        return UNQUOTED
    if quoted.broken_at and parsed().spanning:
        raise AcclimateError(
            f"Cannot read {name}: a cell on line {quoted.broken_at:,} opens with a quotation mark "
            'that is not closed at its end. Remove the mark, or quote the cell and write each " '
            'inside it as "".'
        )
    return STANDARD


def _either(quoted: _Rows, lines: _Rows, name: str) -> dict[str, Any]:
    """Both readings give a table. A real cell is unlikely to hold a whole row of it."""
    holds_rows = lines.count - quoted.count > quoted.spanning and not quoted.has_escapes
    chosen, other = (lines, quoted) if holds_rows else (quoted, lines)
    meaning = "are part of the text" if holds_rows else "enclose cells of several lines"
    warn(
        f"{name} is read as {chosen.count - 1:,} rows, taking it that its quotation marks "
        f"{meaning}. If it should have {other.count - 1:,}, save it as Parquet or JSON Lines."
    )
    return UNQUOTED if holds_rows else STANDARD
