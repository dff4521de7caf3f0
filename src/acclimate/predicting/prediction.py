"""Running a model over an input of any length, a block at a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from acclimate.data.inputs import Input
from acclimate.data.items import Items
from acclimate.data.prepare import Failures, report_unreadable
from acclimate.data.reading_options import Reading
from acclimate.data.sheets import OTHER
from acclimate.data.stated_columns import report_missing_ids
from acclimate.deep.inference.embedder import Block, Embedder
from acclimate.deep.network import Network
from acclimate.modalities.reading import read_in_parts
from acclimate.modalities.registry import modality_of
from acclimate.runtime.progress import warning_only_if
from acclimate.tasks.classification.decision import LIKELIEST, Decision

_PARTICULARS = re.compile(r" \(rows [\d,]+ to [\d,]+\)|\d+% of its rows.*|data row.*")
"""Where two parts of one table differ in a warning about the same thing."""


@dataclass(frozen=True)
class Results:
    positions: np.ndarray
    """Of the items that could be read."""
    values: np.ndarray


def _block(items: Items, positions: np.ndarray, rows: np.ndarray) -> Block:
    return Block(positions, rows.__getitem__, lambda: items.select(positions).keys)


def readable_blocks(model: Network, items: Items) -> Iterator[Block]:
    """Unreadable items are left out, and reported at the end."""
    modality = modality_of(model.layout.kind)
    failures: Failures = {}
    for index, rows, failed in modality.stream(items, model.layout):
        failures |= failed
        if (readable := ~np.isin(index, list(failed))).any():
            yield _block(items, index[readable], rows[readable])
    report_unreadable(items, failures, modality.noun, strict=False)


def features_of(model: Network, items: Items, classified: bool = False) -> Results:
    title = "Predicting" if classified else "Embedding"
    values, read = Embedder(model).run(readable_blocks(model, items), len(items), title, classified)
    return Results(np.flatnonzero(read), values[read])


def probabilities_of(model: Network, items: Items) -> Results:
    return features_of(model, items, classified=True)


def prediction_table(
    ids: np.ndarray,
    probabilities: np.ndarray,
    classes: tuple[str, ...],
    decision: Decision = LIKELIEST,
    each_class: bool | None = None,
) -> pd.DataFrame:
    """By default `each_class` has a column if the metric is not accuracy: the audit needs them."""
    labels = np.array(classes, object)[decision.choose(probabilities)]
    columns = {"id": ids, "label": labels, "confidence": decision.confidence(probabilities)}
    if OTHER in classes:
        columns["novelty"] = probabilities[:, classes.index(OTHER)]
    if decision.metric != "accuracy" if each_class is None else each_class:
        columns |= {f"p_{name}": own for name, own in zip(classes, probabilities.T, strict=True)}
    return pd.DataFrame(columns)


def predictions_in_parts(
    model: Network, given: Input, reading: Reading, each_class: bool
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
            results = probabilities_of(model, items)
        ids = items.ids[results.positions]
        table = prediction_table(ids, results.values, model.classes, model.decision, each_class)
        yield items.margins.restored(table, results.positions)
