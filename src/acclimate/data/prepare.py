"""The rows of an input, and what becomes of the items that cannot be read."""

from dataclasses import dataclass

import numpy as np

from acclimate.data.items import Items
from acclimate.data.pool import Pool
from acclimate.errors import AcclimateError
from acclimate.runtime.progress import warn

MAX_UNREADABLE_SHARE = 0.1
UNREADABLE_ALWAYS_ALLOWED = 3

Failures = dict[int, str]
"""Why the item at each position cannot be read."""


@dataclass(frozen=True)
class Prepared:
    """The readable items of an input, in its own order."""

    items: Items
    pool: Pool
    skipped: dict[str, str]

    @classmethod
    def of(cls, items: Items, pool: Pool, failures: Failures) -> "Prepared":
        """`pool` has a row for every item, readable or not."""
        pool = pool.made_from(items)
        if not failures:
            return cls(items, pool, {})
        kept = np.delete(np.arange(len(items)), list(failures))
        skipped = {str(items.ids[position]): reason for position, reason in failures.items()}
        return cls(items.select(kept), pool.select(kept), skipped)

    @property
    def ids(self) -> np.ndarray:
        return self.items.ids


def report_unreadable(items: Items, failures: Failures, noun: str, strict: bool) -> None:
    """With `strict`, many unreadable items are an error instead of a warning."""
    if not failures:
        return
    named = "; ".join(f"{items.ids[place]} ({why})" for place, why in list(failures.items())[:10])
    summary = f"{len(failures)} of {len(items)} {noun} in {items.name} cannot be read: {named}"
    allowed = max(UNREADABLE_ALWAYS_ALLOWED, MAX_UNREADABLE_SHARE * len(items))
    if len(failures) == len(items) or (strict and len(failures) > allowed):
        raise AcclimateError(f"{summary}. That is too many to skip; mend or remove them.")
    warn(f"{summary}. Skipping them.")
