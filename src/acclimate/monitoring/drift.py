"""Checking a batch without labels: whether it has shifted, and what that is likely to cost.

`drift` compares any two sets of items as a model sees them, and `examine` uses it on a batch.
Five families of tests share one false-alarm rate. They test the columns, the predicted classes, the
sizes of clusters, the distance to known items, and the mean of the features. A difference must also
be large enough to matter, since in a big batch even a tiny one is significant.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from acclimate.adapters.scaling import MOST_DOUBT
from acclimate.console import amount, counted
from acclimate.data.changes import (
    HAIR,
    Change,
    beyond_chance,
    change,
    column_changes,
    share_p_values,
)
from acclimate.data.faults import FEW_CATEGORIES, MANY_GAPS, DataFault
from acclimate.data.items import Items
from acclimate.data.label_files import OTHER
from acclimate.data.tables import listing
from acclimate.labels.intervals import Interval
from acclimate.labels.scoring import Scorer
from acclimate.modalities.prediction import can_weigh, reliance
from acclimate.modalities.reading import modality_of, sampled_columns
from acclimate.models.feature_space import Scaler, nearest_in, sample, squared_distances
from acclimate.models.heads import padded
from acclimate.models.learners.base import FeatureSet, HeldOut
from acclimate.models.tasks.evaluation import BANDS, score_table
from acclimate.models.tasks.regression import as_regression
from acclimate.selection import verdict
from acclimate.selection.regression import LUCK, UNSEEN_BIAS, WIDENING, misleading, unfamiliar_moves
from acclimate.selection.verdict import SAMPLE_ITEMS, Comparison, ModelOutputs
from acclimate.store.features import LoadedRun, Sample, prepare_for, sample_of
from acclimate.store.feed import FEWEST_ITEMS, Domain, Feed, load_columns
from acclimate.store.history import Entry
from acclimate.store.run import Run
from acclimate.store.summary import LEVEL, Estimate

COLUMNS_LISTED = 15
"""The most that a batch's entry in the history holds."""
COLUMNS_SHARE = 0.4
"""The columns' share of the false-alarm rate. The other four families share the rest evenly."""
LEAST_DISTANCE = 0.1
CLUSTERS, ITEMS_PER_CLUSTER = 8, 15
BATCH_SAMPLE = 5000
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
class Drift:
    """The changes between two sets of items. A list is empty if nothing of its kind changed."""

    columns: list[Change]
    classes: list[Change]
    overall: list[Change]
    """In the clusters' sizes, in the distance to known items, and in the mean of the features."""
    clusters: list[Entry]
    """The clusters of similar items whose share has changed, as `moved_clusters` lists them."""
    unknown_share: float
    """The share of the batch that is further from the known items than those are themselves."""

    @property
    def distance(self) -> float:
        """The largest among the changes, from 0 to 1."""
        return max((one.distance for one in self.columns + self.classes + self.overall), default=0)


def _reference_features(loaded: LoadedRun) -> np.ndarray:
    """Return the features of the run's target, or of its source if it had no target."""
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
    # A number has no classes, so it is cut into bands that are equally common in the run's data.
    usual = model.task.labels(model.on_features(_reference_features(loaded)))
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
    # Half of the known items are landmarks to measure from. The other half is compared with the
    # batch, which is fair because both are new to the landmarks.
    first, second = np.array_split(sample(np.arange(len(known.features)), SAMPLE_ITEMS), 2)
    some = sample(np.arange(len(batch.features)), BATCH_SAMPLE)
    scaler = Scaler.of(known.features[first])
    landmarks, before, after = (
        scaler.place(rows).astype(np.float64)
        for rows in (known.features[first], known.features[second], batch.features[some])
    )
    overall, clusters = _clusters(landmarks, known.labels[first], before, after, some)
    usual, gaps = _remoteness(before, landmarks), _remoteness(after, landmarks)
    overall += _moved("remoteness", usual, gaps) + _centre(landmarks, before, after)
    limit = np.quantile(usual, 1 - LEVEL, method="higher")
    expected = (np.sum(usual > limit) + 1) / (len(usual) + 1)
    unknown = float(max(0, np.mean(gaps > limit) - expected) / (1 - expected))
    return Drift(columns, classes, overall, clusters, unknown)


def _notable(changes: list[Change], share: float) -> list[Change]:
    """Return the changes that are both significant, at that `share` of LEVEL, and large enough."""
    found = beyond_chance(changes, LEVEL * share)
    return [one for one in found if one.distance >= LEAST_DISTANCE]


def _moved(family: str, before: np.ndarray, after: np.ndarray) -> list[Change]:
    """Test a family that has one value for each item. Returns its change, if that is notable."""
    return _notable([change(family, pd.Series(before), pd.Series(after))], (1 - COLUMNS_SHARE) / 4)


def _remoteness(points: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """Return each point's squared distance to its NEIGHBOUR-th nearest landmark."""
    return np.square(nearest_in(landmarks, points, NEIGHBOUR)[1][:, -1]).round(6)


def _centre(landmarks: np.ndarray, before: np.ndarray, after: np.ndarray) -> list[Change]:
    """Test whether the mean has moved, as when many features each move too little to show.

    Half of the batch gives the direction of the move, and the other half is tested along it.
    """
    if len(after) < 2:
        return []
    pointing, tested = np.array_split(after, 2)
    direction = pointing.mean(0) - landmarks.mean(0)
    return _moved("centre", (before @ direction).round(6), (tested @ direction).round(6))


def _clusters(
    landmarks: np.ndarray, labels: np.ndarray, before: np.ndarray, after: np.ndarray, at: np.ndarray
) -> tuple[list[Change], list[Entry]]:
    """Test the sizes of the landmarks' clusters. `at` has the positions of `after` in the batch.

    Each changed cluster is described by its commonest predicted class, its share before and after,
    and the positions of the batch's items that are nearest to its centre.
    """
    from sklearn.cluster import KMeans  # Slow to import.

    count = min(CLUSTERS, len(landmarks) // ITEMS_PER_CLUSTER, len(np.unique(landmarks, axis=0)))
    if count < 2:
        return [], []
    means = KMeans(count, n_init=1, max_iter=20, random_state=0).fit(landmarks)
    known, gaps = (squared_distances(points, means.cluster_centers_) for points in (before, after))
    nearest = known.argmin(1), gaps.argmin(1)
    counts = [np.bincount(numbers, minlength=count) for numbers in nearest]
    was, now = (row / row.sum() for row in counts)
    moved, p_values, clusters = _moved("clusters", *nearest), share_p_values(*counts), []
    for number in np.argsort(-np.abs(now - was)):
        if moved and p_values[number] < LEVEL:
            members = np.flatnonzero(nearest[1] == number)
            typical = at[members[np.argsort(gaps[members, number])[:3]]].tolist()
            label = pd.Series(labels[means.labels_ == number]).mode().get(0, "")
            shares = {"before": float(was[number]), "after": float(now[number])}
            clusters.append({"label": label, **shares, "examples": typical})
    return moved, clusters


# A monitored batch: what moved, and its status if it gets no labels.

SERIOUS_LOSS, SERIOUS_GROWTH = 0.1, 2
"""The estimated drop in accuracy, and the factor on a number's error, that call for an update."""
SERIOUSLY_UNKNOWN = 0.5
NOTABLE_SHIFT = 0.2
SIMULATED_LABELS = 20_000
TOO_FEW = "With so few items to compare, only a very large shift could be detected."
MINOR = "The model hardly relies on the columns that shifted, and its predictions are as usual."
NEEDS_LABELS = "Only labels can show whether this shift makes the model worse."


@dataclass(frozen=True)
class Examined:
    """What is known about a batch without labels."""

    loaded: LoadedRun
    """The run that it is compared with."""
    sample: Sample
    seen: Seen
    table: pd.DataFrame
    """The delivered model's predictions for the items that could be read, with ids as text."""
    changes: list[str]
    """Sentences on what moved."""
    faults: list[DataFault]
    entry: Entry
    """Its part of the history's entry, with the status that it would have without labels."""

    @property
    def has_moved(self) -> bool:
        return bool(self.entry["shift"])


def examine(run: Run, loaded: LoadedRun, items: Items, count: int) -> Examined:
    """Compare a batch of `count` items with the run's data. `items` are a random sample of it."""
    model, stored = loaded.model, loaded.stored
    prepared = prepare_for(model, items)
    embedded = sample_of(loaded.models, prepared.pool, "Embedding the batch")
    as_filled, columns = seen(loaded, embedded), sampled_columns([prepared.items], model.layout)

    def compared(side: Domain) -> tuple[Seen, Seen, Drift]:
        known, batch = seen(loaded, getattr(stored, side)), as_filled
        if kept := load_columns(run, side):  # Raw columns show missing values and new categories.
            known, batch = replace(known, columns=kept), replace(batch, columns=columns)
        return known, batch, drift(known, batch)

    home: Domain = "target" if len(stored.positions) else "source"
    known, batch, found = compared(home)
    unknown, estimate = found.unknown_share, _estimate_if_unmoved(loaded, count)
    if found.distance:
        after_shift = _accuracy_after_shift if model.classes else _error_after_shift
        estimate = after_shift(loaded, embedded)
    if found.distance and home == "target":  # A return to the source's kind of data is no shift.
        source, _, from_source = compared("source")
        unknown = min(unknown, from_source.unknown_share)
        if not from_source.distance and _suits_the_source(loaded, source):
            home, known, found = "source", source, from_source
    unknown = max(unknown, float(np.mean(batch.labels == OTHER)))

    weighted, rows = None, getattr(stored, home).rows
    if can_weigh(model, rows, prepared.items):
        shares = reliance(model, rows, prepared.items) if found.columns else {}
        weighted = sum((shares.get(one.name, 1) * one.distance for one in found.columns), 0.0)
    suspect = _suspect_columns(known, batch, found.columns)
    is_minor = weighted is not None and weighted < NOTABLE_SHIFT and not (found.classes or suspect)
    if not found.distance:
        is_small = min(len(batch.labels), len(known.labels)) < FEWEST_ITEMS
        status, reasons = "ok", [TOO_FEW] if is_small else []
    elif alarm := _reason_to_update(loaded, estimate, unknown):
        status, reasons = "update", [alarm]
    else:
        status, reasons = ("ok", [MINOR]) if is_minor else ("audit", [*suspect, NEEDS_LABELS])
    ids, changes = prepared.ids.astype(str).astype(object), _changes(found, home)
    predictions = model.on_features(batch.features)
    faults = Feed.of_run(run, model.layout, stored).faults_of(columns)
    entry = {
        "status": status,
        "reasons": changes + reasons,
        "data_faults": [fault.as_dict() for fault in faults],
        "count": count,
        **estimate.stated,
        "estimated_metric": _expected_metric(loaded, predictions),
        "shift": found.distance,
        "weighted_shift": weighted,
        "unknown_share": unknown,
        "class_shares": batch.shares,
        "usual_shares": known.shares,
        "moved_columns": list(map(asdict, found.columns[:COLUMNS_LISTED])),
        "moved_clusters": [c | {"examples": ids[c["examples"]].tolist()} for c in found.clusters],
    }
    table = model.task.table(ids, predictions, None)
    return Examined(loaded, embedded, as_filled, table, changes, faults, entry)


def _reason_to_update(loaded: LoadedRun, estimate: Estimate, unknown: float) -> str | None:
    """Return a sentence if a shift is so serious that no labels are needed to show it."""
    accuracy, error = loaded.summary.estimated_accuracy, loaded.summary.estimated_error
    if unknown >= SERIOUSLY_UNKNOWN:
        return (
            f"An estimated {unknown:.0%} of the batch is unlike any data that the model has seen."
        )
    if (drop := accuracy - estimate.accuracy) >= SERIOUS_LOSS:
        return f"The accuracy may have fallen by {100 * drop:.0f} points, as a rough guess."
    if estimate.error > SERIOUS_GROWTH * error:
        return f"The estimated error grew from {amount(error)} to {amount(estimate.error)}."
    return None


def _changes(found: Drift, home: str) -> list[str]:
    """Describe how the batch differs from `home`, which is the run's target or its source."""
    if not found.distance:
        return [f"The batch looks like the run's {home}."]
    reasons = []
    if found.columns:
        names, count = listing((one.name for one in found.columns), 3), len(found.columns)
        reasons.append(f"{counted(count, 'column')} shifted away from the run's {home}: {names}.")
    for most in found.clusters[:1]:
        reasons.append(
            f"A cluster of similar items, mostly predicted as {most['label']!r}, went from "
            f"{most['before']:.0%} to {most['after']:.0%} of the items."
        )
    for one in found.classes:
        (before, name), (after, _) = one.before.split(" ", 1), one.after.split(" ", 1)
        reasons.append(f"Predictions of {name!r} went from {before} to {after} of the items.")
    return reasons or [f"Taken together, the items look different from the run's {home}."]


def _suspect_columns(known: Seen, batch: Seen, moved: list[Change]) -> list[str]:
    """Describe changes that suggest faulty input data, however little the column matters."""
    found = []
    for name in (one.name for one in moved):
        before, after = known.columns[name], batch.columns[name]
        was, now = before.isna().mean(), after.isna().mean()
        if now - was >= MANY_GAPS:
            found.append(f"{name!r} is missing in {now:.0%} of the rows, up from {was:.0%}.")
        elif before.dtype.kind == "f" and 1 < before.nunique() <= FEW_CATEGORIES:
            away = np.abs(after.dropna().to_numpy()[:, None] - before.dropna().unique()).min(1)
            if np.sum(away > HAIR * before.std()) >= len(after) / 2:
                found.append(f"{name!r} had a few fixed values, and now mostly has others.")
    return found[:3]


# The estimated score.


def _estimate_if_unmoved(loaded: LoadedRun, count: int) -> Estimate:
    """Return the run's own score, with its interval widened for a sample of `count` items."""
    scorer = Scorer.of(loaded)
    loss, (low, high) = scorer.stated_loss.estimate, scorer.stated_loss.range
    spread, most = loss, np.inf  # An absolute error varies by about its own mean.
    if loaded.summary.classes:
        smoothed = (loss * count + 2) / (count + 4)
        spread, most = np.sqrt(smoothed * (1 - smoothed)), 1
    below, above = np.hypot([loss - low, high - loss], 2 * spread / count**0.5).tolist()
    return scorer.score(Interval(loss, max(0, loss - below), min(most, loss + above)))


def _accuracy_after_shift(loaded: LoadedRun, batch: Sample) -> Estimate:
    """Estimate the batch's accuracy as `adapt` would.

    The starting point is the target if labels have measured the accuracy there, or else the source.
    """
    summary, stored, model = loaded.summary, loaded.stored, loaded.model
    measured = summary.measured.labelled if summary.measured else summary.cross_validated
    if summary.own_network:  # It has no held-out items, so this starts from its rough estimate.
        measured = measured or 1
    known, labels, held_out = stored.source, stored.labels, stored.held_out
    adapted = summary.models.get("adapted", "baseline")
    if measured:
        guesses = model.on_features(_reference_features(loaded))
        known, labels, adapted = stored.target, guesses.argmax(1), loaded.delivered
        held_out = HeldOut(guesses, labels)
    some = sample(np.arange(len(labels)), SAMPLE_ITEMS)

    def outputs(name: str) -> ModelOutputs:
        features = sample(batch.features[name], SAMPLE_ITEMS)
        chances = padded(loaded.models[name].on_features(features), len(summary.classes))
        return ModelOutputs(known.features[name][some], features, chances)

    before, after = outputs("baseline"), outputs(adapted)
    encoder = loaded.models["baseline"].encoder
    quantities = encoder.columns.measured(encoder.width) if encoder.columns else None
    comparison = Comparison(before, after, labels[some], held_out, measured=quantities)
    signals, role = verdict.measure(comparison), summary.runnable
    if not measured:
        chances = getattr(comparison, role).probabilities
        return verdict.with_rule(verdict.estimate(signals, role), model.decision, chances)
    signals |= {"source_accuracy": summary.estimated_accuracy, "held_out_items": measured}
    signals["lost_confidence"] = float(guesses.max(1).mean() - after.probabilities.max(1).mean())
    return verdict.estimate(signals, "adapted")


def _error_after_shift(loaded: LoadedRun, batch: Sample) -> Estimate:
    """Estimate the batch's error as `adapt` would, by scaling up the run's own error."""
    model, known, summary = loaded.model, _reference_features(loaded), loaded.summary
    task, rows = as_regression(model.task), batch.features[loaded.delivered]
    labels, domain = task.labels(model.on_features(known)), np.zeros(len(known), int)
    data = FeatureSet(known, labels, domain, rows, task, model.encoder.columns)
    doubt = misleading(data, model.head, unfamiliar_moves(data, model.head))
    bias = doubt * (doubt >= MOST_DOUBT)
    biases = np.array([bias, np.hypot(UNSEEN_BIAS, 2 * bias)]) / (task.deviation + 1e-9)
    growth, worst = np.hypot(1 + WIDENING * data.shift.size, biases)
    low, high = summary.estimated_interval
    return Estimate(error=summary.estimated_error * growth, interval=(LUCK * low, high * worst))


def _suits_the_source(loaded: LoadedRun, source: Seen) -> bool:
    """Return whether the model still does well on the source. An adapted one may not."""
    summary, model, labels = loaded.summary, loaded.model, loaded.stored.labels
    if summary.classes:
        right = np.mean(source.labels == np.array(summary.classes, object)[labels])
        return bool(right > summary.estimated_accuracy - SERIOUS_LOSS / 2)
    errors = model.task.labels(model.on_features(source.features)) - labels
    return bool(np.abs(errors).mean() <= summary.estimated_interval[1])


def _expected_metric(loaded: LoadedRun, chances: np.ndarray) -> dict[str, Any] | None:
    """Return the run's metric, if the true labels followed the model's probabilities."""
    if not loaded.summary.classes or Scorer.of(loaded).is_by_loss:
        return None
    task = loaded.model.task
    chances = np.tile(chances, (-(-SIMULATED_LABELS // len(chances)), 1))
    table = task.table(np.arange(len(chances)), chances, None)
    truth = task.drawn(chances, np.random.default_rng(0))
    return metric_entry(loaded, score_table(task, table, truth))


def metric_entry(loaded: LoadedRun, score: float | None) -> dict[str, Any]:
    """Return a score in the run's metric, in the form that the history stores."""
    rule = loaded.summary.decision
    return {"name": rule.metric, "positive": rule.positive, "score": score}
