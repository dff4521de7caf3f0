"""What labels buy: audits that are looked at again and again, and `update` with 50 labels."""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from draws import cases, with_case_options
from saved import Table, save
from suites import domain, is_standard, kept, parser, skip_pictures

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


def measure(case, truth):
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(Path(scratch, "run"))
        acclimate.adapt(case.source, case.target, run.folder, quiet=True)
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
    arguments, found = with_case_options(parser(__doc__)), {}
    options = arguments.parse_args()
    warnings.simplefilter("ignore")
    skip_pictures()
    for case in cases(options.data, options.out / "inputs", options.only):
        if not case.draw and len(truth := domain(case.target, None).labels) >= 3 * LABELS:
            path = options.out / "labels" / f"{case.name}.json"
            found[case.suite, case.pair] = kept(path, partial(measure, case, truth))
    each, rows = pd.DataFrame.from_dict(found, orient="index"), []
    for name, own in [*each.groupby(level=0, sort=False), ("**All**", each)]:
        worst = (own["`update`"] - own["Before"]).min()
        means = own.mean()
        rows.append([name, len(own), *means[COLUMNS], f"{worst:+.1f}", *means.drop(COLUMNS)])
    columns = ["Suite", "Pairs", *COLUMNS, "Worst pair", "Accuracy missed, %", "Gain missed, %"]
    save(
        "labels",
        "A few labels",
        METHOD,
        [Table("", columns, rows)],
        is_standard(arguments, options),
    )


if __name__ == "__main__":
    main()
