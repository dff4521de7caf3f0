"""RUN/audit.safetensors: whose predictions an audit compares, and the order in which it draws.

It is fixed at the first draw, so that every later sample extends the earlier ones.
"""

from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np
import pandas as pd

from acclimate.data.tables import read_predictions
from acclimate.errors import AcclimateError
from acclimate.geometry.priors import balance
from acclimate.labelling import sampling
from acclimate.labelling.by_metric import aim_of
from acclimate.labelling.candidates import other_candidates
from acclimate.labelling.metric_intervals import Predictions, parts_for
from acclimate.runs.array_files import load_arrays, save_arrays
from acclimate.runs.run import Run
from acclimate.runs.summary import Role, Summary
from acclimate.runtime.seeding import numpy_generator
from acclimate.saved.features import Stored
from acclimate.saved.labels import Labels
from acclimate.saved.loaded_run import LoadedRun, load_models
from acclimate.saved.predictions import usual_shares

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
        return sampling.with_disputes(disputed, np.where(contested, sampling.CONTESTED_WEIGHT, 1))
    parts = parts_for(disputed, plan.mean_probabilities(), aim.positive)
    return sampling.with_disputes(disputed, 1 / np.bincount(parts)[parts])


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
        clusters = sampling.clusters_of(features, weights := _weights(plan))
    else:
        clusters = weights = _weights(plan)
    order = sampling.random_order(weights, clusters, numpy_generator("audit", run.record()["data"]))
    earlier = pd.Index(plan.ids).get_indexer(labels.sheets.get("audit", []))
    return replace(plan, weights=weights, order=pd.unique(np.concatenate([earlier, order])))
