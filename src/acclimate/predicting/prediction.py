"""Running a model over an input of any length, a block at a time."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from acclimate.data.inputs import Input
from acclimate.data.items import Items
from acclimate.data.prepare import Failures, report_unreadable
from acclimate.data.reading_options import Reading
from acclimate.data.stated_columns import report_missing_ids
from acclimate.modalities.reading import read_in_parts
from acclimate.modalities.registry import modality_of
from acclimate.models.encoder import Block, Results, Use
from acclimate.models.model import Model
from acclimate.runtime.progress import warning_only_if

_PARTICULARS = re.compile(r" \(rows [\d,]+ to [\d,]+\)|\d+% of its rows.*|data row.*")
"""Where two parts of one table differ in a warning about the same thing."""


def _block(items: Items, positions: np.ndarray, rows: np.ndarray) -> Block:
    own = partial(items.select, positions)
    return Block(positions, rows.__getitem__, lambda: own().keys, on_items=lambda of: of(own()))


def readable_blocks(model: Model, items: Items) -> Iterator[Block]:
    """Unreadable items are left out, and reported at the end."""
    modality = modality_of(model.layout.kind)
    failures: Failures = {}
    for index, rows, failed in modality.stream(items, model.layout):
        failures |= failed
        if (readable := ~np.isin(index, list(failed))).any():
            yield _block(items, index[readable], rows[readable])
    report_unreadable(items, failures, modality.noun, strict=False)


def features_of(model: Model, items: Items) -> Results:
    return model.encoder.run(readable_blocks(model, items), len(items), "Embedding", Use.FEATURES)


def predictions_of(model: Model, items: Items) -> Results:
    parts = readable_blocks(model, items)
    return model.encoder.run(parts, len(items), "Predicting", Use.PREDICTIONS, model.on_features)


def predictions_in_parts(
    model: Model, given: Input, reading: Reading, each_class: bool
) -> Iterator[pd.DataFrame]:
    """Tables with the user's own ids. A warning is given for the first part that calls for it."""
    parts, said = read_in_parts(given, reading, model.layout.kind), set[str]()

    def is_news(message: str) -> bool:
        known = len(said)
        said.add(_PARTICULARS.sub("", message))
        return len(said) > known

    while True:
        with warning_only_if(is_news):
            if (items := next(parts, None)) is None:
                return
            report_missing_ids(items, reading)
            results = predictions_of(model, items)
        ids = items.ids[results.positions]
        table = model.task.table(ids, results.values, each_class)
        yield items.margins.restored(table, results.positions)
