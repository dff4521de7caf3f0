"""`monitor`'s false alarms, its alarms where accuracy falls, and its estimate beside CBPE's.

Each run is trained on 70% of a source. The rest is cut into unmoved batches, gives the accuracy
from which a loss is counted, and is CBPE's labelled reference.
"""

import json
import warnings
from collections import defaultdict

import numpy as np
import pandas as pd
from sklearn.isotonic import IsotonicRegression
from suites import header, pairs, parser, row
from update import shuffled, skip_pictures, wild_pairs

import acclimate

TRAINING_SHARE, UNMOVED_BATCHES, SERIOUS_LOSS = 0.7, 3, 10
SOURCE_ROWS, BATCH_ROWS = 1500, 500
SEQUENCES = ("gas", "electricity: early")


def cbpe(classifier, reference, batch):
    """NannyML's method: the accuracy that isotonically calibrated probabilities expect.

    Its alarm is three standard errors of the batch's size below the reference's accuracy.
    """
    known, new = (classifier.predict_proba(rows) for rows in (reference, batch))
    truth = reference["label"].to_numpy(object)[:, None] == np.array(classifier.classes, object)
    calibrated = np.column_stack(
        [
            IsotonicRegression(out_of_bounds="clip").fit(own, right).predict(later)
            for own, right, later in zip(known.T, truth.T, new.T, strict=True)
        ]
    ).clip(1e-9)
    expected = np.mean(calibrated[np.arange(len(new)), new.argmax(1)] / calibrated.sum(1))
    usual = truth[np.arange(len(known)), known.argmax(1)].mean()
    return float(expected), bool(expected < usual - 3 * np.sqrt(usual * (1 - usual) / len(new)))


def score_source(source, targets):
    count = round(TRAINING_SHARE * len(source))
    classifier, held = acclimate.adapt(source[:count], quiet=True), source[count:]
    usual = classifier.evaluate(held)["accuracy"]

    def watch(batch):
        return acclimate.monitor(classifier.folder, batch.drop(columns="label"), quiet=True)

    unmoved = [watch(held[n::UNMOVED_BATCHES])["status"] for n in range(UNMOVED_BATCHES)]
    moved = []
    for name, batch in targets.items():
        result, accuracy = watch(batch), classifier.evaluate(batch)["accuracy"]
        (low, high), (expected, alarm) = result["estimated_interval"], cbpe(classifier, held, batch)
        moved.append(
            {
                "Batch": name,
                "Accuracy": 100 * accuracy,
                "Loss": 100 * (usual - accuracy),
                "Status": result["status"],
                "Estimate": 100 * result["estimated_accuracy"],
                "Covered": low <= accuracy <= high,
                "CBPE": 100 * expected,
                "CBPE alarm": alarm,
            }
        )
    return {"unmoved": unmoved, "moved": moved}


def summarise(unmoved, moved):
    print(f"\nAlarms on unmoved batches: {sum(s != 'ok' for s in unmoved)} of {len(unmoved)}.")
    header("Batches", "Alarms", "`update`", "CBPE's alarms", "Error", "CBPE's error", "Covered")
    groups = {
        f"Loss of {SERIOUS_LOSS} points or more": moved[moved["Loss"] >= SERIOUS_LOSS],
        "Smaller loss": moved[moved["Loss"] < SERIOUS_LOSS],
    } | {name: moved[moved["Batch"].str.startswith(name)] for name in SEQUENCES}
    for name, part in groups.items():
        alarms = (part["Status"] != "ok").sum(), (part["Status"] == "update").sum()
        errors = [
            float((part[key] - part["Accuracy"]).abs().mean()) for key in ("Estimate", "CBPE")
        ]
        row(
            f"{name} ({len(part)})",
            *alarms,
            part["CBPE alarm"].sum(),
            *errors,
            part["Covered"].sum(),
        )


def main():
    arguments = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    skip_pictures()
    by_source = defaultdict(dict)
    for _, name, source, target in wild_pairs(arguments.data):
        by_source[source][name] = target
    for pair in pairs(arguments.data, "gas"):
        by_source[pair.source][f"gas: {pair.name}"] = pair.target
    arguments.out.mkdir(parents=True, exist_ok=True)
    record = arguments.out / "monitor.json"
    results = json.loads(record.read_text()) if record.exists() else {}
    for source, targets in by_source.items():
        if (key := next(iter(targets))) not in results:
            batches = {name: shuffled(path, BATCH_ROWS) for name, path in targets.items()}
            results[key] = score_source(shuffled(source, SOURCE_ROWS), batches)
            record.write_text(json.dumps(results))
    moved = pd.DataFrame([batch for result in results.values() for batch in result["moved"]])
    header(*moved.columns)
    for cells in moved.itertuples(index=False):
        row(*cells)
    summarise([status for result in results.values() for status in result["unmoved"]], moved)


if __name__ == "__main__":
    main()
