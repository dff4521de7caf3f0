"""CSV and TSV files, with every cell as typed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise, takewhile
from pathlib import Path
from typing import TextIO

import pandas as pd
import pyarrow as pa
from pyarrow import csv

from acclimate.data.files import sizes
from acclimate.data.files.encodings import table_encoding
from acclimate.data.files.quoting import quoting_of
from acclimate.data.reading_options import Reading

BLOCK = 1 << 23
"""Bytes. No row may be longer, and Arrow reads dozens of them ahead."""
DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class _Dialect:
    options: tuple[csv.ReadOptions, csv.ParseOptions, csv.ConvertOptions]
    padding: int
    """How many of the rows that Arrow gives are only blank lines at the end of the file."""


def _delimiter(header: str, below: str, usual: str) -> str:
    candidates = [mark for mark in DELIMITERS if mark in header] or [usual]
    if len(candidates) == 1:
        return candidates[0]
    import clevercsv  # Takes longer to import than most tables take to read.

    sample = (header + below).replace("\0", "")[: 1 << 14]
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=candidates)
    return str((dialect and dialect.delimiter) or usual)


def _blank_lines_around(file: TextIO) -> tuple[int, int]:
    above, below = sum(1 for _ in takewhile(str.isspace, file)), 0
    for line in file:
        below = below + 1 if line == "\n" else 0
    return above, below


def _is_double_spaced(path: Path) -> bool:
    """As Python's csv module leaves a file on Windows."""
    with path.open("rb") as file:
        return file.readline().endswith(b"\r\r\n")


def _dialect(path: Path, name: str, reading: Reading, in_parts: bool = False) -> _Dialect:
    encoding = table_encoding(path, name, reading.encoding)
    open_text = partial(path.open, "r", encoding=encoding, errors="replace")
    with open_text() as text:
        lines = (line for line in text if line.strip())
        header, below = next(lines, ""), "".join(islice(lines, 20))
    delimiter = _delimiter(header, below, "\t" if path.suffix.lower() == ".tsv" else ",")
    sizes.check_width(header.count(delimiter) + 1, name)

    block = BLOCK // 4 if in_parts and len(below) < BLOCK // 200 else BLOCK
    blocks = csv.ReadOptions(block_size=block, encoding=encoding)
    parsing = csv.ParseOptions(
        delimiter=delimiter,
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip(" " + DELIMITERS) else "skip",
        **quoting_of(open_text, delimiter, name),
    )
    with csv.open_csv(path, blocks, parsing) as head:
        names = head.schema.names
    padding = 0
    if len(names) == 1 and not _is_double_spaced(path):  # A blank line is then an empty cell.
        parsing.ignore_empty_lines = False
        with open_text() as text:
            blocks.skip_rows, padding = _blank_lines_around(text)
    as_typed = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    return _Dialect((blocks, parsing, as_typed), padding)


def _frame(table: pa.Table, padding: int) -> pd.DataFrame:
    # Numbered for the conversion, since older releases of Arrow refuse repeated names.
    numbered = table.rename_columns(list(map(str, range(table.num_columns))))
    numbered = numbered.slice(0, max(0, len(table) - padding))
    frame = numbered.to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"))
    return frame.set_axis(table.column_names, axis=1)


def read(path: Path, name: str, reading: Reading) -> pd.DataFrame:
    dialect = _dialect(path, name, reading)
    return _frame(csv.read_csv(path, *dialect.options), dialect.padding)


def read_in_parts(path: Path, name: str, reading: Reading) -> Iterator[pd.DataFrame]:
    dialect = _dialect(path, name, reading, in_parts=True)
    with csv.open_csv(path, *dialect.options) as batches:
        for table, following in pairwise(chain(sizes.joined(batches), [None])):
            yield _frame(table, dialect.padding if following is None else 0)
