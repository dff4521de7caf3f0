"""The random order in which a target's items are offered for labelling. Any start is a sample.

Models differ in accuracy only where they disagree, so those items have a larger chance. The order
is also spread over clusters of look-alike items, since a label teaches little beside a like one.
It is saved in RUN/audit.safetensors at the first draw, so later samples extend the earlier ones.
"""

import warnings
from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np
import pandas as pd

from acclimate.compute import numpy_generator
from acclimate.errors import AcclimateError
from acclimate.files import load_arrays, save_arrays
from acclimate.labels.intervals import strata_of
from acclimate.labels.learning import other_candidates
from acclimate.labels.scoring import Predictions, aim_of
from acclimate.models.feature_space import Axes, Scaler, sample
from acclimate.models.priors import balance
from acclimate.store.features import LoadedRun, StoredFeatures, load_models
from acclimate.store.labels import Labels
from acclimate.store.run import Run
from acclimate.store.summary import Role, Summary
from acclimate.store.target import stored_predictions, usual_shares

FILE = "audit.safetensors"
MOST_DISPUTED = 0.6
"""The largest share of a sample that goes to items on which the run's two models disagree."""
CONTESTED_WEIGHT = 2
"""For an item on which only some other candidate disagrees."""
AGREEING_STRATA = 3
CLUSTERS, COMPONENTS = 50, 30
MOST_ITEMS = 50_000
"""A larger target is sampled by the run's two models alone, which have already predicted it."""


@dataclass(frozen=True)
class Plan:
    """Whose predictions an audit compares, and the order in which it draws.

    Everything is for the target items that the models did not train on, in their order.
    """

    run: Run
    summary: Summary
    tables: dict[str, pd.DataFrame]
    """Each role's rows of its predictions file, indexed by their position in it."""
    others: dict[str, np.ndarray] = field(default_factory=dict)
    """The other candidates' predicted classes, as numbers."""
    weights: np.ndarray = field(default_factory=lambda: np.ones(0))
    """Each item's chance to be drawn, as a multiple of an even chance."""
    order: np.ndarray = field(default_factory=lambda: np.arange(0))

    @property
    def ids(self) -> np.ndarray:
        return self.tables["baseline"]["id"].to_numpy(object)

    @property
    def positions(self) -> np.ndarray:
        return self.tables["baseline"].index.to_numpy()

    @property
    def strata(self) -> np.ndarray:
        return strata_of(self.weights)

    def predicted(self) -> dict[str, np.ndarray]:
        """Return the labels that both roles and the other candidates predict."""
        classes = np.array(self.summary.classes, object)
        roles = {role: table["label"].to_numpy(object) for role, table in self.tables.items()}
        return roles | {name: classes[numbers] for name, numbers in self.others.items()}

    def predictions(self) -> dict[str, Predictions]:
        """Return both roles' probabilities. A run's files have them unless it aims at accuracy."""
        classes = self.summary.classes
        return {role: Predictions.of(table, classes) for role, table in self.tables.items()}

    def mean_probabilities(self) -> np.ndarray:
        """Average both roles' probabilities, and undo any class weights of the user's estimator."""
        mean = np.mean([one.probabilities for one in self.predictions().values()], 0)
        shares = usual_shares(self.summary, "baseline")
        return mean if shares is None else balance(mean, shares, 1, iterations=100)

    def expected_losses(self, predicted: np.ndarray) -> np.ndarray:
        """Guess how likely each label is to be wrong, from all votes and the run's confidence."""
        if not self.summary.classes:
            return np.zeros(len(predicted))
        votes = np.mean([predicted == other for other in self.predicted().values()], 0)
        confidence = self.tables[self.summary.runnable]["confidence"].to_numpy()
        return np.asarray(1 - (votes * confidence + (1 - votes) * (1 - confidence)))

    def among(self, ids: set[str]) -> np.ndarray:
        """Return the positions of those items, in the order of drawing."""
        return np.asarray(self.order[pd.Index(self.ids[self.order]).isin(ids)])

    def labelled(self, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of the drawn items that have a label, and those labels."""
        drawn = self.among(labels.drawn & labels.fresh)
        return drawn, np.array([labels.given[item] for item in self.ids[drawn]], object)

    def save(self) -> None:
        arrays = {"weights": self.weights, "order": self.order}
        arrays |= {f"other.{number}": one for number, one in enumerate(self.others.values())}
        save_arrays(self.run / FILE, arrays, {"others": list(self.others)})


def audit_plan(run: Run, labels: Labels) -> Plan:
    """Return the run's saved plan, or make one."""
    summary, record = run.summary(), run.record()
    plan = Plan(run, summary, _tables(run, summary, labels))
    if (run / FILE).exists():
        arrays, notes = load_arrays(run / FILE)
        others = {name: arrays[f"other.{n}"] for n, name in enumerate(notes["others"])}
        return replace(plan, others=others, weights=arrays["weights"], order=arrays["order"])
    # A sample that was drawn without a saved plan goes on by the two models, and is not spread.
    stored = None if labels.drawn or summary.counts.target > MOST_ITEMS else StoredFeatures.of(run)
    if stored and len(stored.positions) == summary.counts.target:
        features = {name: rows[plan.positions] for name, rows in stored.target.features.items()}
        if summary.decision.metric == "accuracy":
            loaded = LoadedRun(load_models(run, summary), stored, summary, record["recipe"])
            for name, model in other_candidates(loaded).items():
                plan.others[name] = model.on_features(features["baseline"]).argmax(1)
        weights = _weights(plan)
        clusters = _clusters(features[summary.delivered_name], weights)
    else:
        clusters = weights = _weights(plan)
    order = random_order(weights, clusters, numpy_generator("audit", record["data"]))
    begun = pd.Index(plan.ids).get_indexer(labels.samples.get("audit", []))
    return replace(plan, weights=weights, order=pd.unique(np.concatenate([begun, order])))


def sampling_weights(run: Run, labels: Labels) -> dict[str, float]:
    """Return the inverse of the chance to be drawn, for each labelled item of the audit sample."""
    if not labels.drawn & labels.fresh:
        return {}
    plan = audit_plan(run, labels)
    drawn, _ = plan.labelled(labels)
    return dict(zip(plan.ids[drawn], 1 / plan.weights[drawn], strict=True))


def _tables(run: Run, summary: Summary, labels: Labels) -> dict[str, pd.DataFrame]:
    if not summary.counts.target:
        raise AcclimateError(
            f"The run in {run.folder} had no TARGET, so there is nothing to audit."
        )
    tables = {}
    for role in get_args(Role):
        table = stored_predictions(run, role)
        tables[role] = table[~table["id"].isin(labels.trained)]
    if not len(tables["baseline"]):
        raise AcclimateError(f"The run in {run.folder} trained on every item of its target.")
    return tables


def _weights(plan: Plan) -> np.ndarray:
    if not plan.summary.classes:  # A number's intervals are calibrated on the sample: keep it even.
        return np.ones(len(plan.ids))
    baseline, adapted, *others = plan.predicted().values()
    disputed, aim = baseline != adapted, aim_of(plan.summary)
    if aim.metric == "accuracy":
        contested = np.any([disputed, *(other != baseline for other in others)], 0)
        return with_disputes(disputed, np.where(contested, CONTESTED_WEIGHT, 1))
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
    """Put the `disputed` items in stratum 1, and the rest in strata that tell equally much.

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


def _clusters(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return clusters that each lie within one stratum, and have about an equal chance."""
    from sklearn.cluster import KMeans  # Slow to import.

    scaler = Scaler.of(features)
    axes = Axes.of(scaler.place(sample(features))).whitened(0.5)[:, :COMPONENTS]
    points, clusters = scaler.place(features) @ axes, np.zeros(len(weights), int)
    for weight in np.unique(weights):
        rows = weights == weight
        count = int(np.clip(round(CLUSTERS * weights[rows].sum() / weights.sum()), 1, rows.sum()))
        with warnings.catch_warnings(action="ignore"):  # That copies make fewer clusters.
            means = KMeans(count, n_init=1, max_iter=10, random_state=0).fit(sample(points[rows]))
        clusters[rows] = clusters.max() + 1 + means.predict(points[rows])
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
