"""Checking a new batch against the data that a run knows, and keeping the history."""

from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.inputs import Input
from acclimate.data.items import Items
from acclimate.data.sheets import OTHER
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.geometry.scaling import sample
from acclimate.modalities.registry import modality_of
from acclimate.monitoring.drift import Drift, Seen, drift, seen
from acclimate.monitoring.estimate import after_a_shift, expected_metric, like_the_runs_own
from acclimate.report.page import COLUMNS_LISTED, render_report
from acclimate.runs.files import read_json, write_json
from acclimate.runs.run import Run
from acclimate.runs.summary import Summary
from acclimate.runtime.progress import warn
from acclimate.saved.features import Sample, Stored, sample_of
from acclimate.saved.inputs import read_like
from acclimate.saved.loaded_run import LoadedRun, load_models
from acclimate.selection.outputs import Comparison

MOST_ITEMS = 10_000
"""A random sample of a larger batch tells as much."""
FEWEST_ITEMS = 30
SERIOUS_LOSS, SERIOUSLY_UNKNOWN = 0.1, 0.5


def _stored(run: Run, summary: Summary) -> Stored:
    """An older run has only the sample that its verdict was drawn from, without the columns."""
    if stored := Stored.of(run):
        return stored
    if not (run / "evidence.safetensors").exists():
        raise AcclimateError(
            f"{run.folder} was saved by an earlier acclimate, without the features that a batch "
            "is compared with. Run acclimate adapt again, or acclimate update with --source and "
            "--target."
        )
    comparison = Comparison.load(run / "evidence.safetensors")
    by_model = {name: getattr(comparison, name) for name in summary.models.values()}
    source, target = (
        Sample(
            {name: getattr(outputs, side) for name, outputs in by_model.items()}, np.zeros((0, 1))
        )
        for side in ("source", "target")
    )
    labels, positions = comparison.source_labels, np.arange(len(comparison.baseline.target))
    return Stored(source, labels, 0 * labels, comparison.held_out, target, positions)


def _changes(found: Drift, home: str) -> list[str]:
    reasons = []
    if found.columns:
        names, count = listing((one.name for one in found.columns), 3), len(found.columns)
        reasons.append(f"{count} column{'s' * (count > 1)} moved since the run's {home}: {names}.")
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


def _status(found: Drift, home: str, loss: float, unknown: float) -> tuple[str, list[str]]:
    if not found.distance:
        return "ok", [f"The batch looks like the run's {home}."]
    reasons = _changes(found, home)
    if unknown >= SERIOUSLY_UNKNOWN:
        return "update", [*reasons, "Most of the batch is unlike anything that the model knows."]
    if loss >= SERIOUS_LOSS:
        return "update", [*reasons, f"The estimated accuracy fell by {100 * loss:.0f} points."]
    return "audit", [*reasons, "Only labels can tell whether that costs accuracy."]


def _suits_the_source(loaded: LoadedRun, source: Seen) -> bool:
    """A model that was moved to its target may have left the source behind."""
    classes = np.array(loaded.summary.classes, object)
    right = np.mean(source.labels == classes[loaded.stored.labels])
    return bool(right > loaded.summary.estimated_accuracy - SERIOUS_LOSS / 2)


def _shares(items: Seen, classes: list[str]) -> dict[str, float]:
    shares = pd.Series(items.labels).value_counts(normalize=True)
    return {name: float(shares.get(name, 0)) for name in classes}


def _examine(loaded: LoadedRun, items: Items) -> dict[str, Any]:
    layout, stored = loaded.models["baseline"].layout, loaded.stored
    some = items.select(np.sort(sample(np.arange(len(items)), MOST_ITEMS)))
    prepared = modality_of(layout.kind).prepare(some, layout)
    embedded = sample_of(loaded.models, prepared.pool, "Embedding the batch")
    batch, source = seen(loaded, embedded), seen(loaded, stored.source)

    home, known = "source", source
    if len(stored.positions):
        home, known = "target", seen(loaded, stored.target)
    found = drift(known, batch)
    unknown, is_unmoved = found.unknown_share, not found.distance
    if found.distance and home == "target":
        from_source = drift(source, batch)
        unknown = min(unknown, from_source.unknown_share)
        if not from_source.distance and _suits_the_source(loaded, source):
            home, known, found = "source", source, from_source

    estimate = like_the_runs_own(loaded, len(items))
    if not is_unmoved:
        estimate = after_a_shift(loaded, embedded)
    loss = loaded.summary.estimated_accuracy - estimate.accuracy
    unknown = max(unknown, float(np.mean(batch.labels == OTHER)))
    status, reasons = _status(found, home, loss, unknown)
    if status == "ok" and min(len(batch.labels), len(known.labels)) < FEWEST_ITEMS:
        reasons.append("With so few items to compare, only a gross shift would show.")
    classes = loaded.summary.classes
    return {
        "status": status,
        "reasons": reasons,
        "count": len(items),
        "estimated_accuracy": estimate.accuracy,
        "estimated_interval": list(estimate.interval),
        "estimated_metric": expected_metric(loaded, embedded),
        "shift": found.distance,
        "unknown_share": unknown,
        "class_shares": _shares(batch, classes),
        "usual_shares": _shares(known, classes),
        "moved_columns": list(map(asdict, found.columns[:COLUMNS_LISTED])),
        "moved_clusters": [
            asdict(cluster) | {"examples": list(map(str, prepared.ids[cluster.examples]))}
            for cluster in found.clusters
        ],
    }


def _remember(run: Run, entry: dict[str, Any]) -> None:
    """The same data under the same name replaces its entry, so a command can be repeated."""
    with run.locked():
        path = run / "monitoring.json"
        batches = read_json(path)["batches"] if path.exists() else []
        keys = [(batch["name"], batch["data"]) for batch in batches]
        key = entry["name"], entry["data"]
        place = keys.index(key) if key in keys else len(batches)
        write_json(path, {"batches": [*batches[:place], entry, *batches[place + 1 :]]})
        render_report(run, run.summary())


def monitor_batch(run: Run, batch: Input, name: str | None) -> dict[str, Any]:
    summary, items = run.summary(), read_like(run, batch)
    models, stored = load_models(run, summary), _stored(run, summary)
    loaded = LoadedRun(models, stored, summary, run.record()["recipe"])
    entry = {
        "name": name or Path(items.name).resolve().name,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "data": items.fingerprint(),
    } | _examine(loaded, items)
    try:
        _remember(run, entry)
    except AcclimateError as error:  # A deployed run may well be read-only.
        warn(f"The batch was not added to the history. {error}")
    return entry
