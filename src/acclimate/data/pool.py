"""Model-ready rows that can be selected and joined without copying them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, cast

import numpy as np

from acclimate.data.items import Items


class Rows(Protocol):
    """An array in memory, a memory-mapped one, or files decoded on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class _Mapped:
    items: Items
    function: Callable[[Items], np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        assert self.function
        return self.function(self.items.select(index))


@dataclass(frozen=True)
class Pool:
    """Rows of one `InputFormat`, each with a hash of its content."""

    stores: tuple[Rows, ...]
    store_of: np.ndarray
    row_of: np.ndarray
    keys: np.ndarray
    originals: "Pool | None" = None
    """The same items as the user gave them. See `on_items`."""

    @classmethod
    def of(cls, rows: Rows, keys: np.ndarray) -> "Pool":
        return cls((rows,), np.zeros(len(keys), np.int32), np.arange(len(keys)), keys)

    @classmethod
    def join(cls, pools: Sequence["Pool"]) -> "Pool":
        originals = [pool.originals for pool in pools if pool.originals is not None]
        offsets = np.cumsum([0, *(len(pool.stores) for pool in pools[:-1])])
        return cls(
            tuple(store for pool in pools for store in pool.stores),
            np.concatenate([pool.store_of + o for pool, o in zip(pools, offsets, strict=True)]),
            np.concatenate([pool.row_of for pool in pools]),
            np.concatenate([pool.keys for pool in pools]),
            cls.join(originals) if len(originals) == len(pools) else None,
        )

    def __len__(self) -> int:
        return len(self.keys)

    def select(self, index: np.ndarray) -> "Pool":
        originals = None if self.originals is None else self.originals.select(index)
        places = self.store_of[index], self.row_of[index]
        return Pool(self.stores, *places, self.keys[index], originals)

    def made_from(self, items: Items) -> "Pool":
        return replace(self, originals=Pool.of(_Mapped(items), self.keys))

    def on_items(self, function: Callable[[Items], np.ndarray]) -> np.ndarray:
        """A row of results for each row, from the items that the rows were made from."""
        assert self.originals is not None
        stores = (replace(cast(_Mapped, one), function=function) for one in self.originals.stores)
        return replace(self.originals, stores=tuple(stores)).take(slice(None))

    def take(self, index: np.ndarray | slice) -> np.ndarray:
        store_of, row_of = self.store_of[index], self.row_of[index]
        if len(self.stores) == 1 or not len(row_of):
            return self.stores[0][row_of]
        parts = [self.stores[store][row_of[store_of == store]] for store in np.unique(store_of)]
        return np.concatenate(parts)[np.argsort(np.argsort(store_of, kind="stable"))]


def blocks(count: int, size: int) -> Iterator[np.ndarray]:
    for start in range(0, count, size):
        yield np.arange(start, min(start + size, count))
