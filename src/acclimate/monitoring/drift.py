"""Whether a batch differs from the items that a model is known on, and where.

Five families of tests share one false-alarm rate. A difference must also be large enough to
matter, since a big batch makes every trifle significant.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from acclimate.geometry.changes import Change, beyond_chance, change, column_changes, share_p_values
from acclimate.geometry.scaling import Scaler, sample, squared_distances
from acclimate.modalities.registry import modality_of
from acclimate.monitoring.scores.registry import score_of
from acclimate.saved.features import Sample
from acclimate.saved.loaded_run import LoadedRun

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
