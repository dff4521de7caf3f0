"""Running a model over an input of any length, and finding which columns it relies on."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from acclimate.console import silenced, warning_only_if
from acclimate.data.items import Failures, Items, Pool, report_unreadable, row_keys
from acclimate.data.tables import find_column
from acclimate.errors import AcclimateError
from acclimate.modalities.reading import modality_of
from acclimate.models.feature_space import sample
from acclimate.models.model import Block, Model, Results, Use

if TYPE_CHECKING:
    from acclimate.store.feed import FeedWatch


def _block(items: Items, positions: np.ndarray, rows: np.ndarray) -> Block:
    some = partial(items.select, positions)
    return Block(positions, rows.__getitem__, lambda: some().keys, on_items=lambda of: of(some()))


def readable_blocks(model: Model, items: Items, skips_unreadable: bool = True) -> Iterator[Block]:
    """Yield the items' rows a block at a time. Unreadable ones are reported at the end."""
    modality = modality_of(model.layout.kind)
    failures: Failures = {}
    for index, rows, failed in modality.stream(items, model.layout):
        if failed and not skips_unreadable:
            place, why = next(iter(failed.items()))
            raise AcclimateError(f"Item {items.ids[place]} of {items.name} cannot be read: {why}.")
        failures |= failed
        if (readable := ~np.isin(index, list(failed))).any():
            yield _block(items, index[readable], rows[readable])
    report_unreadable(items, failures, modality.reader.noun, strict=False)


def features_of(model: Model, items: Items) -> Results:
    return model.encoder.run(readable_blocks(model, items), len(items), "Embedding", Use.FEATURES)


def predictions_of(
    model: Model, items: Items, skips_unreadable: bool = True, watch: "FeedWatch | None" = None
) -> Results:
    """Predict for the items. A `watch` warns if they have a data fault."""
    parts, first = readable_blocks(model, items, skips_unreadable), list[np.ndarray]()

    def finish(features: np.ndarray) -> np.ndarray:
        if not first:
            first.append(features)
        return model.on_features(features)

    results = model.encoder.run(parts, len(items), "Predicting", Use.PREDICTIONS, finish)
    if watch and first:
        watch.check(items, first[0], model)
    return results


# Which columns a model relies on: how much its predictions change when each is shuffled.

MOST_PREDICTIONS, FEWEST_ROWS, MOST_ROWS = 10_000, 10, 200
MOST_THROUGH_A_NETWORK = 400


def can_weigh(model: Model, rows: np.ndarray, items: Items | None) -> bool:
    """Return whether `reliance` is possible. The user's estimator needs the `items` themselves."""
    if model.encoder.user_estimator and not (items and isinstance(items.content, pd.DataFrame)):
        return False
    return len(rows) > 0 and 0 < len(model.layout.groups) <= MOST_PREDICTIONS // FEWEST_ROWS


def _on_rows(model: Model, rows: np.ndarray) -> np.ndarray:
    """Predict for the rows as they are, and then with each column shuffled in turn."""
    spans = model.layout.groups.values()
    versions = np.repeat(rows[None], 1 + len(spans), 0)
    for version, span in zip(versions[1:], spans, strict=True):
        version[:, span] = np.roll(rows[:, span], 1, 0)
    flat = np.concatenate(versions)
    keys = row_keys(pd.DataFrame(flat.reshape(len(flat), -1), copy=False))
    return model.on_pool(Pool.of(flat, keys))


def _on_items(model: Model, items: Items, some: np.ndarray) -> np.ndarray:
    """Do as `_on_rows` on the table itself, which the user's estimator reads."""
    names, count = list(model.layout.groups), len(some)
    copies = items.select(np.tile(some, 1 + len(names)))
    assert isinstance(copies.content, pd.DataFrame)
    table = copies.content.reset_index(drop=True)
    for place, name in enumerate(names, 1):
        if (column := find_column(table, name)) is not None:
            order = np.arange(len(table))
            order[place * count : (place + 1) * count] = np.roll(order[:count], 1)
            table[column] = table[column].array[order]
    return predictions_of(model, replace(copies, content=table, estimator_scores=None)).values


def reliance(model: Model, rows: np.ndarray, items: Items | None) -> dict[str, float]:
    """Return each column's share of the total change. `rows` are the items as model inputs."""
    names = model.layout.groups
    most = MOST_PREDICTIONS if model.encoder.columns else MOST_THROUGH_A_NETWORK
    count = int(np.clip(most // len(names), FEWEST_ROWS, MOST_ROWS))
    with silenced(), warning_only_if(lambda _: False):
        if model.encoder.user_estimator and items:
            predictions = _on_items(model, items, sample(np.arange(len(items)), count))
        else:
            predictions = _on_rows(model, sample(rows, count))
    usual, *shuffled = np.split(predictions, 1 + len(names))
    moves = np.array([np.abs(one - usual).mean() for one in shuffled], float)
    return dict(zip(names, (moves / max(moves.sum(), 1e-12)).tolist(), strict=True))


def leaned_on(model: Model, rows: np.ndarray, items: Items | None) -> list[tuple[str, float]]:
    """Return `reliance` with the largest share first, or nothing if it cannot be measured."""
    shares = reliance(model, rows, items) if can_weigh(model, rows, items) else {}
    return sorted(shares.items(), key=lambda one: -one[1])
