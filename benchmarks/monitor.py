"""`monitor`'s alarms and its estimate beside CBPE's, and how often labels confirm harm."""

import warnings
from collections import defaultdict
from functools import partial

import numpy as np
import pandas as pd
from saved import Table, save
from sklearn.isotonic import IsotonicRegression
from suites import kept, pairs, parser, skip_pictures

import acclimate
from acclimate.labels.intervals import Interval
from acclimate.monitoring.harm import POOLED, judge_harm

TRAINING_SHARE, UNMOVED_BATCHES, SERIOUS_LOSS = 0.7, 3, 10
SOURCE_ROWS, BATCH_ROWS = 1500, 500
TOLERANCE, GRAVE_LOSS = 0.05, 0.2
HISTORIES, BATCHES, LABELS = 8, 50, 100


def shuffled(path, rows):
    frame = pd.read_csv(path, dtype=str, keep_default_na=False)
    return frame.sample(frac=1, random_state=0)[:rows].reset_index(drop=True)


def harm_trials(summary, error_rates):
    """Whether each harmless history confirmed harm, and whether each grave loss was confirmed."""
    low, high = summary["estimated_interval"]
    stated = Interval(1 - summary["estimated_accuracy"], 1 - high, 1 - low)
    generator, usual = np.random.default_rng(0), error_rates[0]

    def is_confirmed(earlier, rate, test):
        earlier.append((test, (generator.random(LABELS) < rate).astype(float)))
        tests, batches = zip(*earlier[-POOLED:], strict=True)
        if batches[-1].mean() <= stated.estimate + TOLERANCE:
            return False  # The test would only go on to rule harm out.
        return judge_harm(batches, BATCH_ROWS, tests, stated, TOLERANCE).harm == "confirmed"

    def history():
        shifts = defaultdict(list)
        rates = generator.choice(
            [rate for rate in error_rates if rate <= usual + TOLERANCE], BATCHES
        )
        return any(is_confirmed(shifts[rate], rate, test) for test, rate in enumerate(rates))

    grave = [rate for rate in error_rates if rate >= usual + GRAVE_LOSS]
    return {
        "false": [history() for _ in range(HISTORIES)],
        "real": [is_confirmed([], rate, 0) for rate in grave * HISTORIES],
        "least": [is_confirmed([], usual + GRAVE_LOSS, 0) for _ in range(HISTORIES)],
    }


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


def score_source(path, paths):
    source = shuffled(path, SOURCE_ROWS)
    targets = {name: shuffled(one, BATCH_ROWS) for name, one in paths.items()}
    count = round(TRAINING_SHARE * len(source))
    classifier, held = acclimate.adapt(source[:count], quiet=True), source[count:]
    usual = classifier.evaluate(held)["accuracy"]

    def watch(batch):
        return acclimate.monitor(classifier.folder, batch.drop(columns="label"), quiet=True)

    unmoved = [watch(held[n::UNMOVED_BATCHES])["status"] for n in range(UNMOVED_BATCHES)]
    moved = []
    for name, batch in targets.items():
        result, accuracy = watch(batch), classifier.evaluate(batch)["accuracy"]
        low, high = result["estimated_interval"] or (np.nan, np.nan)
        expected, alarm = cbpe(classifier, held, batch)
        moved.append(
            {
                "Batch": name,
                "Accuracy": 100 * accuracy,
                "Loss": 100 * (usual - accuracy),
                "Status": result["status"],
                "Estimate": 100 * (result["estimated_accuracy"] or np.nan),
                "Covered": low <= accuracy <= high,
                "CBPE": 100 * expected,
                "CBPE alarm": alarm,
            }
        )
    rates = [1 - usual, *(1 - batch["Accuracy"] / 100 for batch in moved)]
    return {"unmoved": unmoved, "moved": moved} | harm_trials(classifier.summary, rates)


def alarm_table(unmoved, moved):
    groups = {
        f"Loss of {SERIOUS_LOSS} points or more": moved[moved["Loss"] >= SERIOUS_LOSS],
        f"Loss under {SERIOUS_LOSS} points": moved[moved["Loss"] < SERIOUS_LOSS],
    }
    rows = [["No shift", len(unmoved), sum(status != "ok" for status in unmoved), *[""] * 4]]
    for name, part in groups.items():
        errors = [(part[key] - part["Accuracy"]).abs().mean() for key in ("Estimate", "CBPE")]
        counts = (part["Status"] != "ok"), part["CBPE alarm"], part["Covered"]
        rows.append([name, len(part), *(int(one.sum()) for one in counts), *errors])
    columns = [
        "Batches",
        "Count",
        "Alarms",
        "CBPE's alarms",
        "Ranges that contain the truth",
        "Error of the estimate",
        "CBPE's error",
    ]
    return Table("Without labels", columns, rows)


def main():
    options, by_source, found = parser(__doc__).parse_args(), defaultdict(dict), defaultdict(list)
    warnings.simplefilter("ignore")
    skip_pictures()
    for suite in ("business", "sensor", "gas"):
        for pair in pairs(options.data, suite):
            by_source[pair.source][pair.name] = pair.target
    for source, targets in by_source.items():
        path = options.out / "monitor" / f"{next(iter(targets))}.json"
        for key, values in kept(path, partial(score_source, source, targets)).items():
            found[key] += values
    titles = {
        "false": "Histories without harm",
        "real": "Real batches that lose 20 points or more",
        "least": "Simulated batches that lose exactly 20 points",
    }
    rows = [[title, len(found[key]), 100 * np.mean(found[key])] for key, title in titles.items()]
    tables = [
        alarm_table(found["unmoved"], pd.DataFrame(found["moved"])),
        Table("With labels", ["", "Trials", "Harm confirmed, %"], rows),
    ]
    save("monitor", tables)


if __name__ == "__main__":
    main()
