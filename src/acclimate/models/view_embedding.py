"""Drawing views of items, and embedding them beside the items themselves."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from threading import Lock

import numpy as np

from acclimate.compute import derive
from acclimate.data.items import Pool
from acclimate.models.formats import InputFormat
from acclimate.models.model import Encoder

# The features of a sample of items, each as it is and under one family of views.


@dataclass(frozen=True)
class ViewPairs:
    plain: np.ndarray
    """(N, D)."""
    viewed: np.ndarray
    """(N, D), of the same items."""
    in_target: np.ndarray
    """A mask. The others are the source's."""

    @classmethod
    def join(cls, parts: Iterable["ViewPairs"]) -> "ViewPairs":
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, fields))


Families = Mapping[str, ViewPairs]
"""By the name of the family."""


# Drawing views of items, and embedding them beside the items themselves.

ITEMS_PER_FAMILY = 64
"""Of each domain. The map needs only the main directions in which views move features."""
VERSION = 1
"""Raise it when a family changes, or its old features will be found in the cache."""
_DRAWING = Lock()
"""Views draw from torch's one generator, and an encoder asks for rows from several threads."""


@dataclass(frozen=True)
class _ViewedRows:
    pool: Pool
    layout: InputFormat
    family: str

    def __len__(self) -> int:
        return len(self.pool)

    def __getitem__(self, index: np.ndarray, /) -> np.ndarray:
        from acclimate.models.networks.hardware import seeded

        rows = self.pool.take(index).copy()
        for place, key in enumerate(self.pool.keys[index]):
            with _DRAWING, seeded(int(key), self.family):
                rows[place] = self.layout.vary(rows[place : place + 1], self.family)[0]
        return rows


def viewed(pool: Pool, layout: InputFormat, family: str) -> Pool:
    """One view of each item. It depends on the item alone, so its features can be cached."""
    keys = [derive(VERSION, family, int(key)) for key in pool.keys]
    return Pool.of(_ViewedRows(pool, layout, family), np.array(keys, pool.keys.dtype))


def _sample(domain: Pool, turn: int) -> Pool:
    """Each family takes the next items by content, so that few are used twice."""
    order = np.roll(np.argsort(domain.keys), -turn * ITEMS_PER_FAMILY)
    return domain.select(order[:ITEMS_PER_FAMILY])


def embed_views(encoder: Encoder, target: Pool, source: Pool | None = None) -> Families:
    """There are none for a trained encoder, which has learnt from views already."""
    layout, domains = encoder.layout, [target] if source is None else [target, source]
    if not (layout.view_families and encoder.is_cheap):
        return {}
    samples = {
        family: Pool.join([_sample(domain, turn) for domain in domains])
        for turn, family in enumerate(layout.view_families)
    }
    views = [viewed(pool, layout, family) for family, pool in samples.items()]
    features = encoder.embed(Pool.join([*samples.values(), *views]), "Embedding views")
    plain, changed = features.reshape(2, len(samples), -1, encoder.width)
    in_target = np.arange(plain.shape[1]) < min(len(target), ITEMS_PER_FAMILY)
    return {
        family: ViewPairs(plain[turn], changed[turn], in_target)
        for turn, family in enumerate(samples)
    }
