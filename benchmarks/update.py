"""What 50 labels buy: `update` beside the unlabelled run and the retrained reference.

A quarter of each target is kept from the run. It is also monitored, as a batch that has not moved.
"""

import json
import tempfile
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from suites import header, parser, row

import acclimate
from acclimate.data.domains import FROM_TARGET, class_numbers
from acclimate.learners.feature_set import FeatureSet
from acclimate.learners.source_only import fit_source_only
from acclimate.runs.run import Run
from acclimate.saved.features import Stored
from acclimate.saved.model_files import load_model
from acclimate.tasks.classification.task import Classification

LABELS, ROWS, RUNS_SHARE = 50, 3000, 0.75
COLUMNS = ["Unlabelled run", "Reference, retrained", "update", "update, --teach"]


def skip_pictures():
    """They are slow, and nobody looks at these reports."""
    for name in ("feature_maps", "history_plot", "finding_plot"):
        patch(f"acclimate.report.figures.{name}", return_value=None).start()


def shuffled(path, rows=ROWS):
    """At most `rows` of a table, or of an .npz of features and labels, in random order."""
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            frame = pd.DataFrame(arrays["features"]).assign(label=arrays["labels"].astype(str))
    else:
        frame = pd.read_csv(path, dtype=str, keep_default_na=False)
    return frame.sample(frac=1, random_state=0)[:rows].reset_index(drop=True)


def wild_pairs(data):
    """Each pair's kind, name, source and target."""
    root = data / "wild" / "tables"
    for entry in json.loads((root / "index.json").read_text()):
        for a, b in entry["pairs"]:
            paths = (root / entry["set"] / f"{name}.csv" for name in (a, b))
            yield entry["kind"], f"{entry['set']}: {a} to {b}", *paths


def retrained_reference(run, ids, labels, target):
    """Its labels for `target`, with the labelled items added to the source."""
    stored, model = Stored.of(Run(run)), load_model(run / "models" / "baseline")
    features = stored.target.features["baseline"]
    classes = list(dict.fromkeys([*model.classes, *labels]))
    problem = FeatureSet(
        np.concatenate([stored.source.features["baseline"], features[ids]]),
        np.concatenate([stored.labels, class_numbers(labels, classes)]),
        np.concatenate([stored.sample_domain, np.full(len(ids), FROM_TARGET)]),
        features,
        Classification(tuple(classes)),
        model.encoder.columns,
    )
    guesses = fit_source_only(problem).head.probabilities(acclimate.load(run).embed(target))
    return np.array(classes)[guesses.argmax(1)]


def score_pair(source, target, scratch):
    truth, target = target["label"].to_numpy(object), target.drop(columns="label")
    run, count = scratch / "run", round(RUNS_SHARE * len(target))
    target[:count].to_csv(scratch / "target.csv", index=False)
    first = acclimate.adapt(source, scratch / "target.csv", run, quiet=True)
    status = acclimate.monitor(run, target[count:], quiet=True)["status"]
    updated, labelled = [], []
    for teach in (True, False):
        ids = pd.read_csv(acclimate.audit(run, size=LABELS, teach=teach)["sheet"])["id"].to_numpy()
        sheet = pd.DataFrame({"id": ids, "label": [f"new: {name}" for name in truth[ids]]})
        updated.insert(0, acclimate.update(run, labels=sheet, quiet=True))
        labelled.insert(0, ids)
        (run / "audit.json").unlink()
        (run / ("teach.csv" if teach else "audit.csv")).unlink()

    def accuracy(guesses, ids=labelled[0]):
        return 100 * float(np.delete(np.asarray(guesses) == truth, ids).mean())

    scores = [
        accuracy(first.predict(target)["label"]),
        accuracy(retrained_reference(run, labelled[0], truth[labelled[0]], target)),
        *(accuracy(m.predict(target)["label"], i) for m, i in zip(updated, labelled, strict=True)),
    ]
    low, high = updated[0].summary["estimated_interval"]
    stated = 100 * updated[0].summary["estimated_accuracy"]
    return dict(zip(COLUMNS, scores, strict=True)) | {
        "Stated": stated,
        "Covered": low <= scores[2] / 100 <= high,
        "Unmoved batch": status,
    }


def summarise(results):
    header("Pairs", *COLUMNS)
    tables = results[results["Kind"] != "features"]
    for name, part in [*results.groupby("Kind", sort=False), ("all tables", tables)]:
        row(f"{name} ({len(part)})", *part[COLUMNS].mean())
    print()
    for peer in COLUMNS[:2]:
        lead = results["update"] - results[peer]
        print(f"Worst against '{peer}': {lead.min():+.1f}, {results['Pair'][lead.idxmin()]}.")
    error = results["Stated"] - results["update"]
    print(f"Stated accuracy: bias {error.mean():+.1f}, mean error {error.abs().mean():.1f}.")
    print(f"Its interval covers {results['Covered'].sum()} of {len(results)}.")
    print(f"Alarms on unmoved batches: {(results['Unmoved batch'] != 'ok').sum()}.")


def main():
    arguments = parser(__doc__)
    arguments.add_argument(
        "--features", nargs=2, type=Path, action="append", default=[], help="a pair of .npz files"
    )
    arguments = arguments.parse_args()
    warnings.simplefilter("ignore")
    skip_pictures()
    extra = [("features", f"{a.stem} to {b.stem}", a, b) for a, b in arguments.features]
    arguments.out.mkdir(parents=True, exist_ok=True)
    record = arguments.out / "update.json"
    results = json.loads(record.read_text()) if record.exists() else {}
    header("Pair", *COLUMNS, "Stated", "Covered", "Unmoved batch")
    for kind, name, source, target in [*wild_pairs(arguments.data), *extra]:
        if name not in results:
            with tempfile.TemporaryDirectory() as scratch:
                scores = score_pair(shuffled(source), shuffled(target), Path(scratch))
            results[name] = {"Kind": kind, "Pair": name} | scores
            record.write_text(json.dumps(results))
        row(*list(results[name].values())[1:])
    summarise(pd.DataFrame(results.values()))


if __name__ == "__main__":
    main()
