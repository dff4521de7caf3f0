"""Whether a batch differs from the items that a model is known on, and where."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import counted
from acclimate.data.changes import (
    HAIR,
    Change,
    beyond_chance,
    change,
    column_changes,
    share_p_values,
)
from acclimate.data.items import Items
from acclimate.data.label_files import OTHER
from acclimate.data.tables import listing
from acclimate.modalities.prediction import can_weigh, reliance
from acclimate.modalities.reading import modality_of, sampled_columns
from acclimate.models.feature_space import Scaler, sample, squared_distances
from acclimate.models.model import Model
from acclimate.monitoring.scores import score_of
from acclimate.report.page import COLUMNS_LISTED
from acclimate.store.features import LoadedRun, Sample, sample_of
from acclimate.store.feed import Domain, Feed, load_columns
from acclimate.store.run import Run

# Whether a batch differs from the items that a model is known on, and where.
#
# Five families of tests share one false-alarm rate. A difference must also be large enough to
# matter, since a big batch makes every trifle significant.

FALSE_ALARMS = 0.05
LEVELS = {"columns": 0.4, "clusters": 0.15, "remoteness": 0.15, "centre": 0.15, "classes": 0.15}
"""Each family's part of the false alarms."""
LEAST_DISTANCE = 0.1
CLUSTERS, ITEMS_PER_CLUSTER = 8, 15
KNOWN_SAMPLE, BATCH_SAMPLE = 3000, 5000
FEWEST_KNOWN = 8
NEIGHBOUR = 3
"""Remoteness is the distance to this neighbour, so that duplicates do not make a region dense."""
USUAL = 0.95


@dataclass(frozen=True)
class Seen:
    """Some items, as the delivered model sees them."""

    features: np.ndarray
    labels: np.ndarray
    """Its predictions for them, as `Score.categories`."""
    columns: Mapping[str, pd.Series]


@dataclass(frozen=True)
class Cluster:
    label: str
    """The class most often predicted in it."""
    before: float
    after: float
    examples: list[int]
    """Positions of the batch's items that are nearest its centre."""


@dataclass(frozen=True)
class Drift:
    """Each field is empty where nothing moved."""

    columns: list[Change]
    clusters: list[Cluster]
    overall: list[Change]
    """In how remote items are, and in where their centre lies."""
    classes: list[Change]
    unknown_share: float
    """The share of the batch that is further from the known items than those are themselves."""
    distance: float
    """The largest among the changes, from 0 to 1."""


def seen(loaded: LoadedRun, sample: Sample) -> Seen:
    model, features = loaded.models[loaded.delivered], sample.features[loaded.delivered]
    labels = score_of(loaded).predicted(features)
    layout, has_rows = model.layout, len(sample.rows) > 0
    columns = modality_of(layout.kind).columns(sample.rows, layout) if has_rows else {}
    return Seen(features, labels, columns)


def _moved(changes: list[Change], family: str) -> list[Change]:
    found = beyond_chance(changes, FALSE_ALARMS * LEVELS[family])
    return [one for one in found if one.distance >= LEAST_DISTANCE]


def _remoteness(points: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    return np.partition(squared_distances(points, landmarks), NEIGHBOUR - 1)[:, NEIGHBOUR - 1]


def _centre(landmarks: np.ndarray, before: np.ndarray, after: np.ndarray) -> list[Change]:
    """Many features may each move too little to show. Half of the batch finds their direction."""
    if len(after) < 2:
        return []
    pointing, tested = np.array_split(after, 2)
    direction = pointing.mean(0) - landmarks.mean(0)
    along = (pd.Series((points @ direction).round(6)) for points in (before, tested))
    return _moved([change("centre", *along)], "centre")


def _clusters(
    landmarks: np.ndarray, labels: np.ndarray, before: np.ndarray, after: np.ndarray
) -> tuple[list[Change], list[Cluster]]:
    from sklearn.cluster import KMeans  # Slow to import.

    count = min(CLUSTERS, len(landmarks) // ITEMS_PER_CLUSTER, len(np.unique(landmarks, axis=0)))
    if count < 2:
        return [], []
    means = KMeans(count, n_init=1, max_iter=20, random_state=0).fit(landmarks)
    gaps = [squared_distances(points, means.cluster_centers_) for points in (before, after)]
    homes = [gap.argmin(1) for gap in gaps]
    if not (moved := _moved([change("clusters", *map(pd.Series, homes))], "clusters")):
        return [], []
    counts = [np.bincount(home, minlength=count) for home in homes]
    shares = [row / row.sum() for row in counts]
    significant = share_p_values(*counts) < FALSE_ALARMS
    clusters = []
    for number in np.argsort(-np.abs(shares[1] - shares[0])):
        if significant[number]:
            members = np.flatnonzero(homes[1] == number)
            typical = members[np.argsort(gaps[1][members, number])[:3]].tolist()
            label = pd.Series(labels[means.labels_ == number]).mode().get(0, "")
            was, now = (float(row[number]) for row in shares)
            clusters.append(Cluster(label, was, now, typical))
    return moved, clusters


def drift(known: Seen, batch: Seen) -> Drift:
    columns = _moved(column_changes(known.columns, batch.columns), "columns")
    classes = _moved(
        [change("classes", pd.Series(known.labels), pd.Series(batch.labels))], "classes"
    )
    found, overall, unknown = columns + classes, [], 0.0
    clusters: list[Cluster] = []
    if len(known.features) >= FEWEST_KNOWN:
        # One half sets the scales and landmarks. The other is then as new to them as the batch.
        first, second = np.array_split(sample(np.arange(len(known.features)), KNOWN_SAMPLE), 2)
        some = sample(np.arange(len(batch.features)), BATCH_SAMPLE)
        scaler = Scaler.of(known.features[first])
        landmarks, before, after = (
            scaler.place(rows).astype(np.float64)
            for rows in (known.features[first], known.features[second], batch.features[some])
        )
        moved, clusters = _clusters(landmarks, known.labels[first], before, after)
        for cluster in clusters:
            cluster.examples[:] = some[cluster.examples].tolist()
        usual, gaps = (_remoteness(points, landmarks).round(6) for points in (before, after))
        overall = _moved([change("remoteness", pd.Series(usual), pd.Series(gaps))], "remoteness")
        overall += _centre(landmarks, before, after)
        limit = np.quantile(usual, USUAL, method="higher")
        expected = (np.sum(usual > limit) + 1) / (len(usual) + 1)
        unknown = float(max(0, np.mean(gaps > limit) - expected) / (1 - expected))
        found += moved + overall
    distance = max((one.distance for one in found), default=0)
    return Drift(columns, clusters, overall, classes, unknown, distance)


# Whether the columns that moved are ones that matter.

FEW_VALUES = 10


def weighted_shift(
    model: Model, rows: np.ndarray, items: Items, moved: list[Change]
) -> float | None:
    """The columns' distances, averaged by the model's reliance on them. None if that is unknown."""
    if not can_weigh(model, rows, items):
        return None
    shares = reliance(model, rows, items) if moved else {}
    return sum((shares.get(one.name, 1) * one.distance for one in moved), 0.0)


def _has_new_codes(before: pd.Series, after: pd.Series) -> bool:
    """Whether a column of a few numbers now mostly holds others."""
    if not pd.api.types.is_float_dtype(before) or not 1 < before.nunique() <= FEW_VALUES:
        return False
    gaps = np.abs(after.dropna().to_numpy()[:, None] - before.dropna().unique())
    return bool(np.sum(gaps.min(1) > HAIR * before.std()) >= len(after) / 2)


def broken_columns(known: Seen, batch: Seen, moved: list[Change]) -> list[str]:
    """Sentences on changes that point to a fault upstream, however little the column matters."""
    found = []
    for name in (one.name for one in moved):
        before, after = known.columns[name], batch.columns[name]
        if (gaps := after.isna().mean()) - (usual := before.isna().mean()) >= 2 * LEAST_DISTANCE:
            found.append(
                f"{name!r} is missing in {gaps:.0%} of the rows, against {usual:.0%} before."
            )
        elif _has_new_codes(before, after):
            found.append(f"{name!r} had a few fixed values, and now mostly has others.")
    return found[:3]


# What can be told of a batch without labels: whether it moved, and whether that should matter.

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
