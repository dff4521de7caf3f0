"""What labels buy: audits that are looked at again and again, and `update` with 50 labels.

It reads the runs that scoreboard and stoc have left in the same --out.
"""

import shutil
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from saved import Table, save
from stoc import SAMPLED, domain
from suites import ENCODED, TABLES, kept, pairs, parser, skip_pictures

import acclimate
from acclimate.data.domains import FROM_TARGET
from acclimate.data.tables import read_predictions
from acclimate.labels.intervals import mean_difference, mean_interval
from acclimate.labels.sampling import audit_plan, random_order
from acclimate.models.learners.base import FeatureSet
from acclimate.models.learners.source_only import fit_source_only
from acclimate.store.features import StoredFeatures
from acclimate.store.labels import LabelRecord
from acclimate.store.model_files import load_model
from acclimate.store.run import Run

LABELS, AUDITS, LOOKS = 50, 8, range(10, 301, 10)
COLUMNS = ["Before", "Retrained", "`update`"]
METHOD = (
    f"A simulated labeller. Each of {AUDITS} audits a pair is looked at after every 10 labels, "
    f"up to {LOOKS[-1]}, and misses if an interval ever excludes the truth. `update` learns from "
    f"one audit of {LABELS} labels, and is scored on the target's other items. *Retrained* is the "
    f"source-only model with {LABELS} random target items added to its source."
)


def misses(plan, truth):
    """The shares of audits in which the accuracy's interval, and the gain's, ever miss."""
    predicted, found = plan.predicted(), []
    own = predicted[plan.summary.delivered]
    right, expected = own == truth, 1 - plan.expected_losses(own)
    differ = predicted["adapted"] != predicted["baseline"]
    gains = (predicted["adapted"] == truth).astype(int) - (predicted["baseline"] == truth)
    for seed in range(AUDITS):
        order = random_order(plan.weights, plan.strata, np.random.default_rng(seed))
        missed = np.zeros(2, bool)
        for drawn in (order[:size] for size in LOOKS if size <= len(order)):
            accuracy = mean_interval(plan.weights, drawn, right[drawn], expected)
            gain = mean_difference(plan.weights, differ, drawn, gains[drawn])
            missed[0] |= not accuracy.low <= right.mean() <= accuracy.high
            missed[1] |= not gain.low <= gains.mean() <= gain.high
        found.append(missed)
    return (100 * np.mean(found, 0)).tolist()


def retrained(run, given, truth):
    stored, model = StoredFeatures.of(run), load_model(run / "models/baseline")
    rows, task = stored.target.features["baseline"], model.task.extended(truth[given])
    data = FeatureSet(
        np.concatenate([stored.source.features["baseline"], rows[given]]),
        np.concatenate([stored.labels, task.encode(truth[given])]),
        np.concatenate([stored.sample_domain, np.full(len(given), FROM_TARGET)]),
        rows,
        task,
        model.encoder.columns,
    )
    return task.names(fit_source_only(data).head.probabilities(rows))


def measure(folder, truth):
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(Path(shutil.copytree(folder, Path(scratch, "run"))))
        acclimate.audit(run.folder, size=LABELS)
        plan = audit_plan(run, LabelRecord(run).target)
        given = plan.order[:LABELS]
        sheet = pd.DataFrame({"id": plan.ids[given], "label": "new: " + truth[given]})
        updated = acclimate.update(run.folder, labels=sheet, quiet=True)
        others = np.random.default_rng(0).permutation(len(truth))[:LABELS]
        labels = [
            plan.predicted()[plan.summary.delivered],
            retrained(run, others, truth),
            read_predictions(updated.folder / "predictions.csv")["label"].to_numpy(object),
        ]
    scored = np.setdiff1d(np.arange(len(truth)), [*given, *others])
    scores = {
        name: 100 * np.mean((own == truth)[scored])
        for name, own in zip(COLUMNS, labels, strict=True)
    }
    return scores | dict(zip(("Accuracy missed", "Gain missed"), misses(plan, truth), strict=True))


def main():
    options, found = parser(__doc__).parse_args(), {}
    warnings.simplefilter("ignore")
    skip_pictures()
    for suite in (*TABLES, *ENCODED):
        for pair in pairs(options.data, suite):
            if not Run(folder := options.out / suite / pair.name).finished:
                continue
            truth = domain(pair.target, SAMPLED.get(suite)).labels
            if len(truth) >= 3 * LABELS:
                path = options.out / "labels" / f"{suite}-{pair.name}.json"
                found[suite, pair.name] = kept(path, partial(measure, folder, truth))
    each, rows = pd.DataFrame.from_dict(found, orient="index"), []
    for name, own in [*each.groupby(level=0, sort=False), ("**All**", each)]:
        worst = (own["`update`"] - own["Before"]).min()
        means = own.mean()
        rows.append([name, len(own), *means[COLUMNS], f"{worst:+.1f}", *means.drop(COLUMNS)])
    columns = ["Suite", "Pairs", *COLUMNS, "Worst pair", "Accuracy missed, %", "Gain missed, %"]
    save("labels", "A few labels", METHOD, [Table("", columns, rows)])


if __name__ == "__main__":
    main()
