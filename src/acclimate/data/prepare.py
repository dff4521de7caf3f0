"""From what an input holds to the rows that a model takes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from acclimate.data.items import Items, row_keys
from acclimate.data.pool import Pool
from acclimate.errors import AcclimateError
from acclimate.modalities.images.pixels import Failures, ImageFormat, load_pixels
from acclimate.modalities.tables.columns import TableFormat, encode
from acclimate.runtime.progress import warn

InputFormat = ImageFormat | TableFormat
MAX_UNREADABLE_SHARE = 0.1
UNREADABLE_ALWAYS_ALLOWED = 3


@dataclass(frozen=True)
class Prepared:
    """The readable items of an input, in its own order."""

    pool: Pool
    ids: np.ndarray
    labels: np.ndarray
    skipped: dict[str, str]


def require_kind(items: Items, table: bool) -> None:
    if items.is_table != table:
        held, wanted = ("images", "a table") if table else ("a table", "images")
        raise AcclimateError(f"Expected {wanted}, like the source, but {items.name} holds {held}.")


def report_unreadable(items: Items, failures: Failures, strict: bool) -> dict[str, str]:
    skipped = {str(items.ids[position]): reason for position, reason in failures.items()}
    if not skipped:
        return {}
    named = "; ".join(f"{name} ({reason})" for name, reason in list(skipped.items())[:10])
    summary = f"{len(failures)} of {len(items)} images in {items.name} cannot be read: {named}"
    allowed = max(UNREADABLE_ALWAYS_ALLOWED, MAX_UNREADABLE_SHARE * len(items))
    if len(failures) == len(items) or (strict and len(failures) > allowed):
        raise AcclimateError(f"{summary}. That is too many to skip; mend or remove them.")
    warn(f"{summary}. Skipping them.")
    return skipped


def prepare(items: Items, layout: InputFormat, strict: bool = True) -> Prepared:
    """With `strict`, many unreadable images are an error instead of a warning."""
    require_kind(items, isinstance(layout, TableFormat))
    labels = np.empty(len(items), object) if items.labels is None else items.labels
    if isinstance(layout, TableFormat):
        rows = encode(items.content, layout, items.name)
        return Prepared(
            Pool.of(rows, row_keys(pd.DataFrame(rows, copy=False))), items.ids, labels, {}
        )
    pixels, failures = load_pixels(items, layout)
    skipped = report_unreadable(items, failures, strict)
    kept = np.delete(np.arange(len(items)), list(failures))
    return Prepared(
        Pool.of(pixels, items.keys).select(kept), items.ids[kept], labels[kept], skipped
    )
