"""Views of items, embedded beside the items themselves, to show how each view moves features."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from threading import Lock

import numpy as np

from acclimate.compute import derive
from acclimate.data.dataset import Profile
from acclimate.data.items import Pool
from acclimate.files import CACHE_VERSION
from acclimate.models.formats import InputFormat
from acclimate.models.model import Encoder, Identity
from acclimate.models.networks.hardware import seeded

_DRAWING = Lock()
"""Views draw from torch's one generator, and an encoder asks for rows from several threads."""


@dataclass(frozen=True)
class ViewPairs:
    """The features of a sample of items, each as it is and under one family of views."""

    plain: np.ndarray
    """(N, D)."""
    viewed: np.ndarray
    """(N, D), of the same items."""
    in_target: np.ndarray
    """A mask of the target's items. The others are the source's."""

    @classmethod
    def join(cls, parts: Iterable["ViewPairs"]) -> "ViewPairs":
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, fields))


Families = Mapping[str, ViewPairs]
"""By the name of the family."""


@dataclass(frozen=True)
class _ViewedRows:
    """A pool's rows, each changed as it is read."""

    pool: Pool
    layout: InputFormat
    family: str

    def __len__(self) -> int:
        return len(self.pool)

    def __getitem__(self, index: np.ndarray, /) -> np.ndarray:
        rows = self.pool.take(index).copy()
        for place, key in enumerate(self.pool.keys[index]):
            with _DRAWING, seeded(int(key), self.family):
                rows[place] = self.layout.vary(rows[place : place + 1], self.family)[0]
        return rows


def viewed(pool: Pool, layout: InputFormat, family: str) -> Pool:
    """Return one view of each item. It depends on the item alone, so its features can be cached."""
    keys = [derive(CACHE_VERSION, family, int(key)) for key in pool.keys]
    return Pool.of(_ViewedRows(pool, layout, family), np.array(keys, pool.keys.dtype))


def _sample(domain: Pool, turn: int, count: int) -> Pool:
    """Return the items for the family number `turn`. Families take turns, so few are used twice."""
    order = np.roll(np.argsort(domain.keys), -turn * count)
    return domain.select(order[:count])


def view_count(layout: InputFormat, profile: Profile) -> int:
    """Return how many views `embed_views` embeds, which is none without a target."""
    counts = (profile.source_count, profile.target_count) if profile.target_count else ()
    return len(layout.view_families) * sum(min(count, layout.viewed_items) for count in counts)


def embed_views(encoder: Encoder, target: Pool, source: Pool | None = None) -> Families:
    """Embed a sample of the domains under each family of views.

    Stored features have no views, and a trained encoder has learned from views already.
    """
    layout, domains = encoder.layout, [target] if source is None else [target, source]
    families, count = layout.view_families, layout.viewed_items
    if isinstance(encoder, Identity) or not (families and encoder.is_cheap):
        return {}
    samples, views = [], []
    for turn, family in enumerate(families):
        samples.append(Pool.join([_sample(one, turn, count) for one in domains]))
        views.append(viewed(samples[-1], layout, family))
    shape = len(families), -1, encoder.width
    plain = encoder.embed(Pool.join(samples), "Embedding").reshape(shape)
    changed = encoder.embed(Pool.join(views), "Embedding views").reshape(shape)
    in_target = np.arange(plain.shape[1]) < min(len(target), count)
    return {name: ViewPairs(plain[n], changed[n], in_target) for n, name in enumerate(families)}
