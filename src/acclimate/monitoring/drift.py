"""Whether two sets of items differ as a model sees them, and where.

Five families of tests share one false-alarm rate: the columns, the predicted classes, the sizes of
clusters, how remote the items are, and where their centre lies. A difference must also be large
enough to matter, since a big batch makes every trifle significant.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from acclimate.console import amount
from acclimate.data.changes import Change, beyond_chance, change, column_changes, share_p_values
from acclimate.modalities.reading import modality_of
from acclimate.models.feature_space import Scaler, sample, squared_distances
from acclimate.models.tasks.evaluation import BANDS
from acclimate.store.features import LoadedRun, Sample

FALSE_ALARMS = 0.05
COLUMNS_SHARE = 0.4
"""The columns' part of the false alarms. The other four families share the rest evenly."""
LEAST_DISTANCE = 0.1
CLUSTERS, ITEMS_PER_CLUSTER = 8, 15
KNOWN_SAMPLE, BATCH_SAMPLE = 3000, 5000
NEIGHBOUR = 3
"""Remoteness is the distance to this neighbour, so that duplicates do not make a region dense."""


@dataclass(frozen=True)
class Seen:
    """Some items, as the delivered model sees them."""

    features: np.ndarray
    labels: np.ndarray
    """The class that it predicts for each, or the band of its number."""
    columns: Mapping[str, pd.Series]
    categories: Sequence[str] = ()
    """All those classes or bands."""

    @property
    def shares(self) -> dict[str, float]:
        return {name: float(np.mean(self.labels == name)) for name in self.categories}


@dataclass(frozen=True)
class Cluster:
    """A cluster of look-alike items whose share has changed."""

    label: str
    """The class most often predicted in it."""
    before: float
    after: float
    examples: list[int]
    """Positions of the batch's items that are nearest its centre."""


@dataclass(frozen=True)
class Drift:
    """What moved. Each list is empty where nothing did."""

    columns: list[Change]
    classes: list[Change]
    overall: list[Change]
    """In the clusters' sizes, in how remote the items are, and in where their centre lies."""
    clusters: list[Cluster]
    unknown_share: float
    """The share of the batch that is further from the known items than those are themselves."""

    @property
    def distance(self) -> float:
        """The largest among the changes, from 0 to 1."""
        return max((one.distance for one in self.columns + self.classes + self.overall), default=0)


def home_features(loaded: LoadedRun) -> np.ndarray:
    """Return the features of the items that the run states its score for."""
    stored = loaded.stored
    return (stored.target if len(stored.positions) else stored.source).features[loaded.delivered]


def seen(loaded: LoadedRun, items: Sample) -> Seen:
    """Return `items` as the delivered model sees them, with any gaps in their columns filled."""
    model, features = loaded.model, items.features[loaded.delivered]
    labels = model.task.labels(model.on_features(features))
    named = modality_of(model.layout.kind).named_columns
    columns = named.from_rows(items.rows, model.layout) if len(items.rows) else {}
    if model.classes:
        names = np.array(model.classes, object)[labels]
        return Seen(features, names, columns, loaded.summary.classes)
    # A number has no classes, so bands that are equally common in the run's data stand in.
    usual = model.task.labels(model.on_features(home_features(loaded)))
    # The edges are rounded as they are written, so that each band has a name of its own.
    quantiles = np.quantile(usual, np.arange(1, BANDS) / BANDS)
    edges = np.unique([float(amount(edge).replace(",", "")) for edge in quantiles])
    between = (f"{amount(low)} to {amount(high)}" for low, high in pairwise(edges))
    bands = [f"up to {amount(edges[0])}", *between, f"over {amount(edges[-1])}"]
    return Seen(features, np.array(bands, object)[np.searchsorted(edges, labels)], columns, bands)


def drift(known: Seen, batch: Seen) -> Drift:
    """Compare a batch with the `known` items."""
    columns = _notable(column_changes(known.columns, batch.columns), COLUMNS_SHARE)
    classes = _moved("classes", known.labels, batch.labels)
    if len(known.features) < 2 * (NEIGHBOUR + 1):  # Each half needs that many neighbours.
        return Drift(columns, classes, [], [], 0.0)
    # One half sets the scales and landmarks. The other is then as new to them as the batch is.
    first, second = np.array_split(sample(np.arange(len(known.features)), KNOWN_SAMPLE), 2)
    some = sample(np.arange(len(batch.features)), BATCH_SAMPLE)
    scaler = Scaler.of(known.features[first])
    landmarks, before, after = (
        scaler.place(rows).astype(np.float64)
        for rows in (known.features[first], known.features[second], batch.features[some])
    )
    overall, clusters = _clusters(landmarks, known.labels[first], before, after, some)
    usual, gaps = _remoteness(before, landmarks), _remoteness(after, landmarks)
    overall += _moved("remoteness", usual, gaps) + _centre(landmarks, before, after)
    limit = np.quantile(usual, 1 - FALSE_ALARMS, method="higher")
    expected = (np.sum(usual > limit) + 1) / (len(usual) + 1)
    unknown = float(max(0, np.mean(gaps > limit) - expected) / (1 - expected))
    return Drift(columns, classes, overall, clusters, unknown)


def _notable(changes: list[Change], share: float) -> list[Change]:
    found = beyond_chance(changes, FALSE_ALARMS * share)
    return [one for one in found if one.distance >= LEAST_DISTANCE]


def _moved(family: str, before: np.ndarray, after: np.ndarray) -> list[Change]:
    """Test a family that has one value for each item. Returns its change, if that is notable."""
    return _notable([change(family, pd.Series(before), pd.Series(after))], (1 - COLUMNS_SHARE) / 4)


def _remoteness(points: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    gaps = squared_distances(points, landmarks)
    return np.partition(gaps, NEIGHBOUR - 1)[:, NEIGHBOUR - 1].round(6)


def _centre(landmarks: np.ndarray, before: np.ndarray, after: np.ndarray) -> list[Change]:
    """Test for many features that each move too little to show. Half the batch finds which way."""
    if len(after) < 2:
        return []
    pointing, tested = np.array_split(after, 2)
    direction = pointing.mean(0) - landmarks.mean(0)
    return _moved("centre", (before @ direction).round(6), (tested @ direction).round(6))


def _clusters(
    landmarks: np.ndarray, labels: np.ndarray, before: np.ndarray, after: np.ndarray, at: np.ndarray
) -> tuple[list[Change], list[Cluster]]:
    """Test the sizes of the landmarks' clusters. `at` has the positions of `after` in the batch."""
    from sklearn.cluster import KMeans  # Slow to import.

    count = min(CLUSTERS, len(landmarks) // ITEMS_PER_CLUSTER, len(np.unique(landmarks, axis=0)))
    if count < 2:
        return [], []
    means = KMeans(count, n_init=1, max_iter=20, random_state=0).fit(landmarks)
    known, gaps = (squared_distances(points, means.cluster_centers_) for points in (before, after))
    homes = known.argmin(1), gaps.argmin(1)
    counts = [np.bincount(home, minlength=count) for home in homes]
    was, now = (row / row.sum() for row in counts)
    moved, p_values, clusters = _moved("clusters", *homes), share_p_values(*counts), []
    for number in np.argsort(-np.abs(now - was)):
        if moved and p_values[number] < FALSE_ALARMS:
            members = np.flatnonzero(homes[1] == number)
            typical = at[members[np.argsort(gaps[members, number])[:3]]].tolist()
            label = pd.Series(labels[means.labels_ == number]).mode().get(0, "")
            clusters.append(Cluster(label, float(was[number]), float(now[number]), typical))
    return moved, clusters
