"""How wide a table may be, and how much of a long one is in memory at once."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import pyarrow as pa

from acclimate.errors import AcclimateError

MAX_COLUMNS = 20_000
CELLS_IN_PART = 2_000_000
T = TypeVar("T")


def check_width(columns: int, name: object) -> None:
    if columns > MAX_COLUMNS + 2:  # A label and an identifier come on top.
        raise AcclimateError(f"{name} is over the limit of {MAX_COLUMNS:,} columns.")


def gathered(pieces: Iterable[T], cells: Callable[[T], int]) -> Iterator[list[T]]:
    """Groups of at least CELLS_IN_PART, unless there is only one: a last few never stand alone."""
    full: list[T] = []
    held: list[T] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        if (count := count + cells(piece)) >= CELLS_IN_PART:
            if full:
                yield full
            full, held, count = held, [], 0
    if full or held:
        yield full + held


def joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    return map(pa.Table.from_batches, gathered(batches, lambda one: len(one) * one.num_columns))
