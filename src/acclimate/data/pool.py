"""Model-ready rows that can be selected and joined without copying them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np


class Rows(Protocol):
    """An array in memory, a memory-mapped one, or files decoded on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Pool:
    """Rows of one `InputFormat`, each with a hash of its content."""

    stores: tuple[Rows, ...]
    store_of: np.ndarray
    row_of: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, rows: Rows, keys: np.ndarray) -> "Pool":
        return cls((rows,), np.zeros(len(keys), np.int32), np.arange(len(keys)), keys)

    @classmethod
    def join(cls, pools: Sequence["Pool"]) -> "Pool":
        offsets = np.cumsum([0, *(len(pool.stores) for pool in pools[:-1])])
        return cls(
            tuple(store for pool in pools for store in pool.stores),
            np.concatenate([pool.store_of + o for pool, o in zip(pools, offsets, strict=True)]),
            np.concatenate([pool.row_of for pool in pools]),
            np.concatenate([pool.keys for pool in pools]),
        )

    def __len__(self) -> int:
        return len(self.keys)

    def select(self, index: np.ndarray) -> "Pool":
        return Pool(self.stores, self.store_of[index], self.row_of[index], self.keys[index])

    def take(self, index: np.ndarray | slice) -> np.ndarray:
        store_of, row_of = self.store_of[index], self.row_of[index]
        if len(self.stores) == 1 or not len(row_of):
            return self.stores[0][row_of]
        parts = [self.stores[store][row_of[store_of == store]] for store in np.unique(store_of)]
        return np.concatenate(parts)[np.argsort(np.argsort(store_of, kind="stable"))]


def blocks(count: int, size: int) -> Iterator[np.ndarray]:
    for start in range(0, count, size):
        yield np.arange(start, min(start + size, count))
