"""RUN/audit.safetensors: whose predictions an audit compares, and the order in which it draws."""

import warnings
from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np
import pandas as pd

from acclimate.compute import numpy_generator
from acclimate.data.tables import read_predictions
from acclimate.errors import AcclimateError
from acclimate.files import load_arrays, save_arrays
from acclimate.labels.candidates import other_candidates
from acclimate.labels.intervals import Predictions, aim_of, parts_for
from acclimate.models.feature_space import Axes, Scaler, sample
from acclimate.models.priors import balance
from acclimate.store.features import LoadedRun, Stored, load_models
from acclimate.store.labels import Labels
from acclimate.store.run import Run
from acclimate.store.summary import Role, Summary
from acclimate.store.target import usual_shares

# The random order in which items are offered for labelling. Any start of it is a sample.
#
# Models differ in accuracy only where they disagree, so those items have a larger chance. The order
# is also spread over clusters of look-alike items, since a label teaches little beside another.

DISPUTED = 1
"""The stratum of the items on which the run's own two models disagree."""
MOST_DISPUTED = 0.6
CONTESTED_WEIGHT = 2
"""For an item on which only some other candidate disagrees."""
CLUSTERS, COMPONENTS = 50, 30


def with_disputes(disputed: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each item's chance, as a multiple of an even one. `weights` are relative, for the rest."""
    share = disputed.mean()
    if share == 1:
        return np.ones(len(disputed))
    # A handful of disagreements bounds the gain anyway, and the accuracy needs the labels more.
    wanted = max(share, min(MOST_DISPUTED, 1.5 * np.sqrt(share)))
    weights = (1 - wanted) * len(weights) * weights / weights[~disputed].sum()
    return np.where(disputed, wanted / max(share, 1e-12), weights)


def clusters_of(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each lies within one stratum, and has about an equal chance."""
    from sklearn.cluster import KMeans  # Slow to import.

    scaler = Scaler.of(features)
    axes = Axes.of(scaler.place(sample(features))).whitened(0.5)[:, :COMPONENTS]
    points, clusters = scaler.place(features) @ axes, np.zeros(len(weights), int)
    for weight in np.unique(weights):
        own = weights == weight
        count = int(np.clip(round(CLUSTERS * weights[own].sum() / weights.sum()), 1, own.sum()))
        with warnings.catch_warnings(action="ignore"):  # That copies make fewer clusters.
            means = KMeans(count, n_init=1, max_iter=10, random_state=0).fit(sample(points[own]))
        clusters[own] = clusters.max() + 1 + means.predict(points[own])
    return clusters


def random_order(
    weights: np.ndarray, clusters: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Each item waits an exponential time, at the rate of its weight (Efraimidis and Spirakis).

    The times within a cluster are evenly spaced quantiles, dealt at random. That leaves each
    item's chance as it is, and only lowers the variance that the intervals allow for.
    """
    clusters = np.unique(clusters, return_inverse=True)[1]
    sizes = np.bincount(clusters)
    ranks = pd.Series(generator.random(len(weights))).groupby(clusters).rank().to_numpy() - 1
    quantiles = (ranks + generator.random(len(sizes))[clusters]) / sizes[clusters]
    return np.argsort(-np.log1p(-quantiles) / weights, kind="stable")


# RUN/audit.safetensors: whose predictions an audit compares, and the order in which it draws.
#
# It is fixed at the first draw, so that every later sample extends the earlier ones.

FILE = "audit.safetensors"
MOST_ITEMS = 50_000
"""A larger target is drawn from by the run's own two models, which have already predicted it."""


@dataclass(frozen=True)
class Plan:
    """Everything is for the target items that the models did not train on, in their order."""

    run: Run
    summary: Summary
    tables: dict[str, pd.DataFrame]
    """Each role's rows of its predictions file, indexed by their position in it."""
    others: dict[str, np.ndarray] = field(default_factory=dict)
    """The other candidates' predicted classes, as numbers."""
    weights: np.ndarray = field(default_factory=lambda: np.ones(0))
    order: np.ndarray = field(default_factory=lambda: np.arange(0))

    @property
    def ids(self) -> np.ndarray:
        return self.tables["baseline"]["id"].to_numpy(object)

    @property
    def positions(self) -> np.ndarray:
        return self.tables["baseline"].index.to_numpy()

    @property
    def strata(self) -> np.ndarray:
        return np.unique(self.weights, return_inverse=True)[1]

    def predicted(self) -> dict[str, np.ndarray]:
        """Class names, from both roles and the other candidates."""
        classes = np.array(self.summary.classes, object)
        own = {role: table["label"].to_numpy(object) for role, table in self.tables.items()}
        return own | {name: classes[numbers] for name, numbers in self.others.items()}

    def predictions(self) -> dict[str, Predictions]:
        """In full, which a run's files have unless its metric is accuracy."""
        classes = self.summary.classes
        return {role: Predictions.of(table, classes) for role, table in self.tables.items()}

    def mean_probabilities(self) -> np.ndarray:
        """The user's estimator may have been given class weights, which are undone here."""
        mean = np.mean([one.probabilities for one in self.predictions().values()], 0)
        shares = usual_shares(self.summary, "baseline")
        return mean if shares is None else balance(mean, shares, 1, iterations=100)

    def among(self, ids: set[str]) -> np.ndarray:
        """Those items, in the order of drawing."""
        return np.asarray(self.order[pd.Index(self.ids[self.order]).isin(ids)])

    def labelled(self, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
        """The drawn items that have a label, and those labels."""
        drawn = self.among(labels.drawn & labels.fresh)
        return drawn, np.array([labels.given[item] for item in self.ids[drawn]], object)

    def save(self, run: Run) -> None:
        arrays = {"weights": self.weights, "order": self.order}
        arrays |= {f"other.{number}": one for number, one in enumerate(self.others.values())}
        save_arrays(run / FILE, arrays, {"others": list(self.others)})


def _tables(run: Run, summary: Summary, labels: Labels) -> dict[str, pd.DataFrame]:
    if not summary.counts.target:
        raise AcclimateError(
            f"The run in {run.folder} had no TARGET, so there is nothing to audit."
        )
    tables = {}
    for role in get_args(Role):
        table = read_predictions(
            run / f"{role if role in summary.models else 'baseline'}_predictions.csv"
        )
        tables[role] = table[~table["id"].isin(labels.trained)]
    if not len(tables["baseline"]):
        raise AcclimateError(f"The run in {run.folder} trained on every item of its target.")
    return tables


def _weights(plan: Plan) -> np.ndarray:
    if not plan.summary.classes:  # Intervals are calibrated on the sample, so it must be even.
        return np.ones(len(plan.ids))
    baseline, adapted, *others = plan.predicted().values()
    disputed, aim = baseline != adapted, aim_of(plan.summary)
    if aim.metric == "accuracy":
        contested = np.any([disputed, *(other != baseline for other in others)], 0)
        return with_disputes(disputed, np.where(contested, CONTESTED_WEIGHT, 1))
    parts = parts_for(disputed, plan.mean_probabilities(), aim.positive)
    return with_disputes(disputed, 1 / np.bincount(parts)[parts])


def _with_others(run: Run, plan: Plan, stored: Stored) -> Plan:
    summary, features = plan.summary, stored.target.features["baseline"][plan.positions]
    loaded = LoadedRun(load_models(run, summary), stored, summary, run.record()["recipe"])
    others = other_candidates(loaded) if summary.decision.metric == "accuracy" else {}
    return replace(
        plan, others={name: one.on_features(features).argmax(1) for name, one in others.items()}
    )


def plan_of(run: Run, labels: Labels) -> Plan:
    summary = run.summary()
    plan = Plan(run, summary, _tables(run, summary, labels))
    if (run / FILE).exists():
        arrays, notes = load_arrays(run / FILE)
        others = {name: arrays[f"other.{n}"] for n, name in enumerate(notes["others"])}
        return replace(plan, others=others, weights=arrays["weights"], order=arrays["order"])
    # A sample that an earlier release drew goes on as it began: by two models, and unspread.
    stored = None if labels.drawn or summary.counts.target > MOST_ITEMS else Stored.of(run)
    if stored and len(stored.positions) == summary.counts.target:
        plan = _with_others(run, plan, stored)
        features = stored.target.features[summary.delivered_name][plan.positions]
        clusters = clusters_of(features, weights := _weights(plan))
    else:
        clusters = weights = _weights(plan)
    order = random_order(weights, clusters, numpy_generator("audit", run.record()["data"]))
    earlier = pd.Index(plan.ids).get_indexer(labels.sheets.get("audit", []))
    return replace(plan, weights=weights, order=pd.unique(np.concatenate([earlier, order])))
