"""The order in which a target's items are offered for labelling. The user may stop at any point.

The first few are typical items, which are the most useful to train on but cannot measure a model.
All the rest come in random order, so the first N of them are always a random sample. Models differ
in accuracy only where they disagree, so those items have a larger chance. The random order is also
spread over clusters of similar items, since a second label in one cluster adds little.

It is saved in RUN/audit.safetensors at the first draw, so later samples extend the earlier ones.
"""

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import get_args

import numpy as np
import pandas as pd
from scipy import linalg

from acclimate.compute import numpy_generator, thread_pools
from acclimate.errors import AcclimateError
from acclimate.files import load_arrays, save_arrays
from acclimate.labels.intervals import stands_for, strata_of
from acclimate.labels.scoring import FEWEST_LABELS, Predictions, aim_of
from acclimate.models.feature_space import (
    COMPONENTS,
    SMALL_SAMPLE,
    Axes,
    Scaler,
    sample,
    squared_distances,
    typical_length,
)
from acclimate.models.priors import balance
from acclimate.store.features import StoredFeatures
from acclimate.store.labels import Labels
from acclimate.store.run import Run
from acclimate.store.summary import Role, Summary
from acclimate.store.target import stored_predictions, usual_shares

FILE = "audit.safetensors"
MOST_DISPUTED = 0.6
"""The largest share of a sample that goes to items on which the run's two models disagree."""
TYPICAL = 10
"""Fewer are picked for a small target, or for models that were already trained on some labels."""
LEAST_WORTH = 0.2
"""What an item that both models are sure of counts for, where the average item counts for 1."""
AGREEING_STRATA = 3
CLUSTERS = 50
MOST_ITEMS = 50_000
"""A larger target is ordered by the two models' stored predictions alone, without its features."""


@dataclass(frozen=True)
class Plan:
    """Whose predictions an audit compares, and the order in which it draws.

    Everything is for the target items that the models did not train on, in their order.
    """

    run: Run
    summary: Summary
    tables: dict[str, pd.DataFrame]
    """Each role's rows of its predictions file, indexed by their position in it."""
    others: dict[str, np.ndarray] | None = None
    """The other candidates' predicted classes, as numbers, once they have been fitted."""
    weights: np.ndarray = field(default_factory=lambda: np.ones(0))
    """Each item's chance to be drawn, as a multiple of an even chance. That of a typical item is
    infinite, since it is always picked."""
    order: np.ndarray = field(default_factory=lambda: np.arange(0))

    @cached_property
    def ids(self) -> np.ndarray:
        return self.tables["baseline"]["id"].to_numpy(object)

    @property
    def positions(self) -> np.ndarray:
        return self.tables["baseline"].index.to_numpy()

    @property
    def strata(self) -> np.ndarray:
        return strata_of(self.weights)

    @property
    def is_typical(self) -> np.ndarray:
        return np.isinf(self.weights)

    @property
    def labels_to_measure(self) -> int:
        """How many items must be labelled before anything is measured."""
        return min(len(self.ids), int(self.is_typical.sum()) + FEWEST_LABELS)

    @cached_property
    def _labels(self) -> dict[str, np.ndarray]:
        return {role: table["label"].to_numpy(object) for role, table in self.tables.items()}

    @cached_property
    def _ordered_ids(self) -> pd.Index:
        return pd.Index(self.ids[self.order], object)

    def predicted(self) -> dict[str, np.ndarray]:
        """Return the labels that both roles and the other candidates predict."""
        classes = np.array(self.summary.classes, object)
        return self._labels | {
            name: classes[numbers] for name, numbers in (self.others or {}).items()
        }

    def predictions(self) -> dict[str, Predictions]:
        """Return both roles' probabilities. The files have them unless the metric is accuracy."""
        classes = self.summary.classes
        return {role: Predictions.of(table, classes) for role, table in self.tables.items()}

    def mean_probabilities(self) -> np.ndarray:
        """Average both roles' probabilities, and undo any class weights of the user's estimator."""
        mean = np.mean([one.probabilities for one in self.predictions().values()], 0)
        shares = usual_shares(self.summary, "baseline")
        return mean if shares is None else balance(mean, shares, 1, iterations=100)

    def expected_losses(self, predicted: np.ndarray) -> np.ndarray:
        """Guess how likely each label is to be wrong, from both roles and their confidence."""
        if not self.summary.classes:
            return np.zeros(len(predicted))
        votes = np.mean([predicted == one for one in self._labels.values()], 0)
        confidence = self.tables[self.summary.runnable]["confidence"].to_numpy()
        return np.asarray(1 - (votes * confidence + (1 - votes) * (1 - confidence)))

    def among(self, ids: set[str]) -> np.ndarray:
        """Return the positions of those items, in the order of drawing."""
        turns = self._ordered_ids.get_indexer(list(ids))
        return np.asarray(self.order[np.sort(turns[turns >= 0])])

    def answered(self, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of the drawn items that have an answer, and those answers."""
        drawn = self.among(labels.drawn & labels.answers.keys())
        return drawn, np.array([labels.answers[item] for item in self.ids[drawn]], object)

    def measuring_weights(self, drawn: np.ndarray) -> np.ndarray:
        """Return how many items each drawn one represents, which is 0 for a typical item."""
        return np.where(self.is_typical[drawn], 0, stands_for(self.weights, drawn))

    def save(self) -> None:
        arrays, others = {"weights": self.weights, "order": self.order}, self.others
        arrays |= {f"other.{number}": one for number, one in enumerate((others or {}).values())}
        save_arrays(self.run / FILE, arrays, {"others": None if others is None else list(others)})


def audit_plan(run: Run, labels: Labels) -> Plan:
    """Return the run's saved plan, or make one."""
    summary, record = run.summary(), run.record()
    plan = Plan(run, summary, _tables(run, summary, labels))
    if (run / FILE).exists():
        arrays, notes = load_arrays(run / FILE)
        if notes["others"] is not None:
            others = {name: arrays[f"other.{n}"] for n, name in enumerate(notes["others"])}
            plan = replace(plan, others=others)
        return replace(plan, weights=arrays["weights"], order=arrays["order"])
    # A sample that was drawn without a saved plan is continued without using the features.
    stored = None if labels.drawn else whole_target(plan)
    features = stored.target.features[summary.delivered_name][plan.positions] if stored else None
    generator = numpy_generator("audit", record["data"])
    # On matrices this small, BLAS threads spend longer waiting than working.
    with thread_pools().limit(limits=1, user_api="blas"):
        plan = ordered(plan, features, generator, len(labels.trained))
    begun = pd.Index(plan.ids).get_indexer(labels.samples.get("audit", []))
    return replace(plan, order=pd.unique(np.concatenate([begun, plan.order])))


def whole_target(plan: Plan) -> StoredFeatures | None:
    """Return the run's stored features, if they cover its target and that is not too large."""
    count = plan.summary.counts.target
    stored = None if count > MOST_ITEMS else StoredFeatures.of(plan.run)
    return stored if stored and len(stored.positions) == count else None


def ordered(
    plan: Plan, features: np.ndarray | None, generator: np.random.Generator, taught: int = 0
) -> Plan:
    """Return the plan with its weights and order. The models were trained on `taught` labels."""
    clusters = weights = _weights(plan)
    typical = np.arange(0)
    if features is not None:
        points = _points(features)
        if plan.summary.decision.metric == "accuracy":
            typical = _typical_items(plan, points, min(TYPICAL - taught, len(points) // 5))
        clusters = _clusters(points, weights)
    order = pd.unique(np.concatenate([typical, random_order(weights, clusters, generator)]))
    weights[typical] = np.inf
    return replace(plan, weights=weights, order=order)


def sampling_weights(run: Run, labels: Labels) -> dict[str, float]:
    """Return the `Plan.measuring_weights` of the sample's answered items, by their ids."""
    if not labels.drawn & labels.fresh:
        return {}
    plan = audit_plan(run, labels)
    drawn, _ = plan.answered(labels)
    return dict(zip(plan.ids[drawn], plan.measuring_weights(drawn), strict=True))


def _tables(run: Run, summary: Summary, labels: Labels) -> dict[str, pd.DataFrame]:
    """Return each role's stored predictions, for the items that the models did not train on."""
    if not summary.counts.target:
        raise AcclimateError(f"{run.folder} had no TARGET, so there is nothing to audit.")
    tables = {}
    for role in get_args(Role):
        table = stored_predictions(run, role)
        tables[role] = table[~table["id"].isin(labels.trained)]
    if not len(tables["baseline"]):
        raise AcclimateError(f"{run.folder} trained on its whole target, so it cannot be audited.")
    return tables


def _weights(plan: Plan) -> np.ndarray:
    """Return each item's chance to be drawn, as a multiple of an even chance."""
    if not plan.summary.classes:  # A number's intervals are calibrated on the sample: keep it even.
        return np.ones(len(plan.ids))
    baseline, adapted = plan.predicted().values()
    disputed, aim = baseline != adapted, aim_of(plan.summary)
    if aim.metric == "accuracy":
        return with_disputes(disputed, np.ones(len(disputed)))
    strata = strata_for_metric(disputed, plan.mean_probabilities(), aim.positive)
    return with_disputes(disputed, 1 / np.bincount(strata)[strata])


def with_disputes(disputed: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each item's chance, as a multiple of an even one.

    The `disputed` items get a fixed share of the sample. The rest share it by their `weights`.
    """
    share = disputed.mean()
    if share == 1:
        return np.ones(len(disputed))
    # A handful of disagreements bounds the gain anyway, and the accuracy needs the labels more.
    wanted = max(share, min(MOST_DISPUTED, 1.5 * np.sqrt(share)))
    weights = (1 - wanted) * len(weights) * weights / weights[~disputed].sum()
    return np.where(disputed, wanted / max(share, 1e-12), weights)


def strata_for_metric(
    disputed: np.ndarray, probabilities: np.ndarray, positive: int | None
) -> np.ndarray:
    """Put the `disputed` items in stratum 1, and the rest in equally informative strata.

    A plain sample holds hardly any item of a rare class. An item of a class with share s moves the
    metric by 1/s, so Neyman's allocation is in proportion to the root of the expected 1/s**2.
    """
    if positive is not None:
        chances = probabilities[:, positive]
        probabilities = np.column_stack([chances, 1 - chances])
    worth = np.sqrt(probabilities @ probabilities.mean(0).clip(1 / len(disputed)) ** -2.0)
    order = np.flatnonzero(~disputed)[np.argsort(worth[~disputed], kind="stable")]
    before = worth[order].cumsum() - worth[order]
    levels = (AGREEING_STRATA * before / worth[order].sum()).astype(int)
    strata = np.ones(len(disputed), int)
    strata[order] = levels + (levels > 0)
    return strata


def _points(features: np.ndarray) -> np.ndarray:
    """Project the items on their whitened principal axes, where similar ones lie close together.

    `Axes.of` is not used, because importing scikit-learn would double the wait for the first item.
    """
    placed = Scaler.of(features).place(features)
    some = sample(placed, SMALL_SAMPLE).astype(np.float64)
    kept = max(0, len(some) - COMPONENTS), len(some) - 1
    sizes, mixtures = linalg.eigh(some @ some.T, subset_by_index=kept)
    sizes = sizes.clip(1e-9 * sizes.max() + 1e-12)
    axes = Axes(some.T @ mixtures / np.sqrt(sizes), sizes / len(some))
    return placed @ axes.whitened(0.5)


def _votes(table: pd.DataFrame, classes: list[str]) -> np.ndarray:
    """Return rough probabilities, since a file of predictions may have only the confidence."""
    is_chosen = table["label"].to_numpy(object)[:, None] == np.array(classes, object)
    confidence = table[["confidence"]].to_numpy(float)
    return np.where(is_chosen, confidence, (1 - confidence) / (len(classes) - 1))


def _typical_items(plan: Plan, points: np.ndarray, count: int) -> np.ndarray:
    """Pick items one by one, each to represent the most items that are not yet represented.

    This is greedy facility location. An item counts by the chance that the two models would label
    it differently, and items are alike if both their features and their predictions are.
    """
    some = sample(np.arange(len(points)), SMALL_SAMPLE)
    old, new = (_votes(one.iloc[some], plan.summary.classes) for one in plan.tables.values())
    doubt = 1 - (old * new).sum(1)
    worth = doubt / (doubt.mean() + 1e-9) + LEAST_WORTH
    places = np.hstack([points[some] / typical_length(points[some]), old / 2**0.5, new / 2**0.5])
    distances, picked = squared_distances(places, places), []
    nearest = np.full(len(some), np.median(distances))
    for _ in range(count):
        picked.append(np.argmax(worth @ (nearest[:, None] - distances).clip(0)))
        nearest = np.minimum(nearest, distances[picked[-1]])
    return some[np.array(picked, int)]


def _clusters(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return clusters that each lie within one stratum, and have about an equal chance."""
    from scipy.cluster.vq import kmeans2, vq  # Only a new plan needs it.

    clusters = np.zeros(len(weights), int)
    for weight in np.unique(weights):
        rows = weights == weight
        count = int(np.clip(round(CLUSTERS * weights[rows].sum() / weights.sum()), 1, rows.sum()))
        with warnings.catch_warnings(action="ignore"):  # Duplicates may leave a cluster empty.
            some = sample(points[rows], SMALL_SAMPLE)
            means = kmeans2(some, some[:count], minit="matrix")[0]
        clusters[rows] = clusters.max() + 1 + vq(points[rows], means)[0]
    return clusters


def random_order(
    weights: np.ndarray, clusters: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Order the items by an exponential wait at the rate of their weight (Efraimidis and Spirakis).

    The waits within a cluster are evenly spaced quantiles, dealt at random. That leaves each
    item's chance as it is, and only lowers the variance that the intervals allow for.
    """
    clusters = np.unique(clusters, return_inverse=True)[1]
    sizes = np.bincount(clusters)
    ranks = pd.Series(generator.random(len(weights))).groupby(clusters).rank().to_numpy() - 1
    quantiles = (ranks + generator.random(len(sizes))[clusters]) / sizes[clusters]
    return np.argsort(-np.log1p(-quantiles) / weights, kind="stable")
