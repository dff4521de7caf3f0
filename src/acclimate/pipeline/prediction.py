"""Running a model over an input of any length, a block at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from acclimate.data.items import Items
from acclimate.data.prepare import prepare, report_unreadable, require_kind
from acclimate.engine import inference
from acclimate.modalities.images.pixels import BLOCK, Failures, blocks, decode_block
from acclimate.modalities.tables.columns import TableFormat
from acclimate.models.model import Model
from acclimate.runtime.progress import track

Block = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Results:
    positions: np.ndarray
    """Of the items that could be read."""
    values: np.ndarray


def readable_blocks(model: Model, items: Items, title: str) -> Iterator[Block]:
    """Positions and model-ready rows. Unreadable images are left out, and reported at the end."""
    layout = model.layout
    require_kind(items, not model.takes_images)
    failures: Failures = {}
    table = prepare(items, layout).pool if isinstance(layout, TableFormat) else None
    with track(title, len(items)) as done:
        for index in blocks(len(items), inference.BLOCK if table else BLOCK):
            if isinstance(layout, TableFormat):
                assert table
                yield index, table.take(index)
            else:
                rows, failed = decode_block(items, index, layout)
                failures |= failed
                readable = ~np.isin(index, list(failed))
                yield index[readable], rows[readable]
            done(int(index[-1]) + 1)
    report_unreadable(items, failures, strict=False)


def _apply(
    model: Model, items: Items, title: str, finish: Callable[[np.ndarray], np.ndarray], width: int
) -> Results:
    embedder, readable = inference.Embedder(model), np.zeros(len(items), bool)
    values = np.empty((len(items), width), np.float32)
    for index, rows in readable_blocks(model, items, title):
        keys = items.select(index).keys if embedder.cache else index
        readable[index] = True
        values[index] = finish(embedder.block(keys, rows.__getitem__))
    return Results(np.flatnonzero(readable), values[readable])


def features_of(model: Model, items: Items) -> Results:
    return _apply(model, items, "Embedding", lambda features: features, model.width)


def probabilities_of(model: Model, items: Items) -> Results:
    classify = partial(inference.classify, model)
    return _apply(model, items, "Predicting", classify, len(model.classes))


def prediction_table(
    ids: np.ndarray, probabilities: np.ndarray, classes: tuple[str, ...]
) -> pd.DataFrame:
    labels = np.array(classes, object)[probabilities.argmax(1)]
    return pd.DataFrame({"id": ids, "label": labels, "confidence": probabilities.max(1)})
