"""Items that are files: finding them in cells, and decoding many of them at once.

Images, clips and text files all come this way. Importing this module does not import torch.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from acclimate.compute import one_core_workers
from acclimate.console import track
from acclimate.data.inputs import SAMPLE, Array, Table
from acclimate.data.items import Failures, Items

BLOCK = 256
"""How many items are decoded or tokenised at once."""
IN_MEMORY_BYTES = 600_000_000
"""Decoded items that take more than this go to disk."""
LONGEST_RECORDING = 100_000_000
"""No more samples or steps than this are taken from one recording."""

T = TypeVar("T")
File: TypeAlias = Path | bytes
"""A file's path, or its content."""


class Unreadable(Exception):
    """A file cannot be decoded. The message gives the reason, without the file's name."""


def file_in(cell: Any, root: Path) -> File:
    """Return the file in a cell: bytes, a path from `root`, or Hugging Face's {bytes, path}.

    Any other cell gives no bytes, so that decoding names the item and skips it.
    """
    if isinstance(cell, Mapping):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, str | Path):
        return root / cell
    return cell if isinstance(cell, bytes) else b""


def first_cells(array: Array) -> np.ndarray:
    """Return the first items of a list of objects, or none if the array is not such a list."""
    is_list = array.key is None and array.dtype == object and len(array.shape) == 1
    return array.load()[:SAMPLE] if is_list else np.empty(0, object)


def columns_where(table: Table, test: Callable[[np.ndarray], bool]) -> Iterator[str]:
    """Yield the names of the columns of objects whose first cells pass the test."""
    for name, dtype in table.frame.dtypes.items():
        if dtype.kind in "OS" and test(table.frame[name].head(SAMPLE).dropna().to_numpy(object)):
            yield str(name)


def as_objects(values: Iterable[Any]) -> np.ndarray:
    """Return a 1-D array of the values, which stay apart even if they are arrays of one shape."""
    return np.fromiter(values, object)


def array_of(items: Items) -> np.ndarray:
    """Return the content of items that are known to be in an array."""
    return cast(np.ndarray, items.content)


def sample_of(items: Items, count: int) -> Items:
    """Return some items, chosen by content so that names and order change nothing."""
    return items.select(np.argsort(items.keys, kind="stable")[:count])


def decode_each(
    items: Items, index: np.ndarray, decode: Callable[[Any], T], blank: T
) -> tuple[list[T], Failures]:
    """Decode the items at `index` in parallel. Those that are `Unreadable` give `blank`."""
    import torch

    failures: Failures = {}

    def attempt(position: int) -> T:
        try:
            return decode(items.content[position])
        except Unreadable as error:
            failures[int(position)] = str(error)
            return blank

    # One task for each thread, since a task costs nearly as much as a small image.
    shares = np.array_split(index, torch.get_num_threads())
    with one_core_workers(len(shares)) as threads:
        decoded = list(chain(*threads.map(lambda share: list(map(attempt, share)), shares)))
    return decoded, dict(sorted(failures.items()))


def read_all(
    items: Items,
    stream: Iterable[tuple[np.ndarray, T, Failures]],
    keep: Callable[[np.ndarray, T], object],
) -> Failures:
    """Hand each block of a stream to `keep`, under a progress bar, and gather the failures."""
    failures: Failures = {}
    with track(f"Reading {items.name}", len(items)) as done:
        for index, block, failed in stream:
            keep(index, block)
            failures |= failed
            done(int(index[-1]) + 1)
    return failures


@dataclass
class LazyRows:
    """`Rows` that are made only when they are taken, as all of them would need much memory."""

    count: int
    take: Callable[[np.ndarray], np.ndarray]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: np.ndarray, /) -> np.ndarray:
        return self.take(index)
