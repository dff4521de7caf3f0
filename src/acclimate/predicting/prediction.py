"""Running a model over an input of any length, a block at a time."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from acclimate.data.items import Items
from acclimate.data.prepare import Failures, report_unreadable
from acclimate.errors import AcclimateError
from acclimate.faults.watch import FeedWatch
from acclimate.modalities.registry import modality_of
from acclimate.models.encoder import Block, Results, Use
from acclimate.models.model import Model


def _block(items: Items, positions: np.ndarray, rows: np.ndarray) -> Block:
    own = partial(items.select, positions)
    return Block(positions, rows.__getitem__, lambda: own().keys, on_items=lambda of: of(own()))


def readable_blocks(model: Model, items: Items, skips_unreadable: bool = True) -> Iterator[Block]:
    """Unreadable items are left out, and reported at the end."""
    modality = modality_of(model.layout.kind)
    failures: Failures = {}
    for index, rows, failed in modality.stream(items, model.layout):
        if failed and not skips_unreadable:
            place, why = next(iter(failed.items()))
            raise AcclimateError(f"Item {items.ids[place]} of {items.name} cannot be read: {why}.")
        failures |= failed
        if (readable := ~np.isin(index, list(failed))).any():
            yield _block(items, index[readable], rows[readable])
    report_unreadable(items, failures, modality.noun, strict=False)


def features_of(model: Model, items: Items) -> Results:
    return model.encoder.run(readable_blocks(model, items), len(items), "Embedding", Use.FEATURES)


def predictions_of(
    model: Model, items: Items, skips_unreadable: bool = True, watch: FeedWatch | None = None
) -> Results:
    """With a `watch`, it warns if the items come from a broken feed."""
    parts, first = readable_blocks(model, items, skips_unreadable), list[np.ndarray]()

    def finish(features: np.ndarray) -> np.ndarray:
        if not first:
            first.append(features)
        return model.on_features(features)

    results = model.encoder.run(parts, len(items), "Predicting", Use.PREDICTIONS, finish)
    if watch and first:
        watch.check(items, first[0], model)
    return results
