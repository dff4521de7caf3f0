"""What can be told of a batch without labels: whether it moved, and whether that should matter."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.items import Items
from acclimate.data.sheets import OTHER
from acclimate.data.tables import listing
from acclimate.faults.feed import Feed
from acclimate.modalities.raw_columns import sampled_columns
from acclimate.modalities.registry import modality_of
from acclimate.monitoring.drift import Drift, Seen, drift, seen
from acclimate.monitoring.reliance import broken_columns, weighted_shift
from acclimate.monitoring.scores.registry import score_of
from acclimate.report.page import COLUMNS_LISTED
from acclimate.runs.column_files import Domain, load_columns
from acclimate.runs.run import Run
from acclimate.runtime.wording import counted
from acclimate.saved.features import Sample, sample_of
from acclimate.saved.loaded_run import LoadedRun

FEWEST_ITEMS = 30
SERIOUSLY_UNKNOWN = 0.5
NOTABLE_SHIFT = 0.2


@dataclass(frozen=True)
class Examined:
    ids: np.ndarray
    """As text, of the items that could be read."""
    sample: Sample
    predicted: np.ndarray
    changes: list[str]
    """Sentences on what moved."""
    entry: dict[str, Any]
    """Its part of the history's entry, with the status that it would have without labels."""


def _changes(found: Drift, home: str) -> list[str]:
    if not found.distance:
        return [f"The batch looks like the run's {home}."]
    reasons = []
    if found.columns:
        names, count = listing((one.name for one in found.columns), 3), len(found.columns)
        reasons.append(f"{counted(count, 'column')} moved since the run's {home}: {names}.")
    if found.clusters:
        most = found.clusters[0]
        reasons.append(
            f"A cluster of look-alike items, mostly {most.label!r}, went from {most.before:.0%} "
            f"to {most.after:.0%} of the items."
        )
    for one in found.classes:
        (before, name), (after, _) = one.before.split(" ", 1), one.after.split(" ", 1)
        reasons.append(f"Predictions of {name!r} went from {before} to {after} of the items.")
    return reasons or [f"Taken together, the items look different from the run's {home}."]


def _status(
    found: Drift, loss: str | None, unknown: float, weighted: float | None, broken: list[str]
) -> tuple[str, list[str]]:
    if not found.distance:
        return "ok", []
    if unknown >= SERIOUSLY_UNKNOWN:
        return "update", ["Most of the batch is unlike anything that the model knows."]
    if weighted is not None and weighted < NOTABLE_SHIFT and not (found.classes or broken or loss):
        return "ok", ["The model hardly leans on what moved, and its predictions are as usual."]
    if loss:
        return "update", [loss]
    return "audit", [*broken, "Only labels can tell whether that does harm."]


def _shares(items: Seen, classes: list[str]) -> dict[str, float]:
    shares = pd.Series(items.labels).value_counts(normalize=True)
    return {name: float(shares.get(name, 0)) for name in classes}


def examine(run: Run, loaded: LoadedRun, items: Items, count: int) -> Examined:
    """`items` are a random sample of a batch of `count`."""
    model, stored, score = loaded.model, loaded.stored, score_of(loaded)
    prepared = modality_of(model.layout.kind).prepare(items, model.layout)
    embedded = sample_of(loaded.models, prepared.pool, "Embedding the batch")
    as_filled, as_they_came = (
        seen(loaded, embedded),
        sampled_columns([prepared.items], model.layout),
    )

    def compared(home: Domain) -> tuple[Seen, Seen, Drift]:
        """An older run has its columns only as the model took them, with their gaps filled."""
        known, batch = seen(loaded, getattr(stored, home)), as_filled
        if columns := load_columns(run, home):
            known, batch = replace(known, columns=columns), replace(batch, columns=as_they_came)
        return known, batch, drift(known, batch)

    home: Domain = "target" if len(stored.positions) else "source"
    known, batch, found = compared(home)
    unknown, estimate = found.unknown_share, score.unmoved(count)
    if found.distance:
        estimate = score.after_a_shift(embedded)
    if found.distance and home == "target":
        source, _, from_source = compared("source")
        unknown = min(unknown, from_source.unknown_share)
        if not from_source.distance and score.suits_the_source():
            home, known, found = "source", source, from_source

    unknown = max(unknown, float(np.mean(batch.labels == OTHER)))
    weighted = weighted_shift(model, getattr(stored, home).rows, prepared.items, found.columns)
    loss = score.serious_loss(estimate)
    status, reasons = _status(
        found, loss, unknown, weighted, broken_columns(known, batch, found.columns)
    )
    if not found.distance and min(len(batch.labels), len(known.labels)) < FEWEST_ITEMS:
        reasons.append("With so few items to compare, only a gross shift would show.")
    ids, classes, changes = (
        prepared.ids.astype(str).astype(object),
        score.categories,
        _changes(found, home),
    )
    faults = Feed.of_run(run, model.layout, stored).faults_of(as_they_came)
    entry = {
        "status": status,
        "reasons": changes + reasons,
        "data_faults": [fault.as_dict() for fault in faults],
        "count": count,
        **estimate.stated,
        "estimated_metric": score.expected_metric(embedded),
        "shift": found.distance,
        "weighted_shift": weighted,
        "unknown_share": unknown,
        "class_shares": _shares(batch, classes),
        "usual_shares": _shares(known, classes),
        "moved_columns": list(map(asdict, found.columns[:COLUMNS_LISTED])),
        "moved_clusters": [
            asdict(cluster) | {"examples": ids[cluster.examples].tolist()}
            for cluster in found.clusters
        ],
    }
    return Examined(ids, embedded, batch.labels, changes, entry)
