"""The default on every pair of wild/regression, beside its peers, with no labels and with 50."""

import json
import shutil
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from saved import Table, save
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler, scale
from suites import kept, parser, skip_pictures, wild_pairs

import acclimate

KINDS = ("business", "sensor")
LABELS, DRAWS = 50, 2
PENALTIES = np.logspace(-3, 4, 15)


def trees():
    return LGBMRegressor(verbosity=-1, n_jobs=1)


def encoded(source, target):
    both = pd.get_dummies(pd.concat([source, target]).drop(columns="label"), dtype=float)
    rows = both.fillna(both.iloc[: len(source)].median()).to_numpy()
    return rows[: len(source)], rows[len(source) :]


def peers(rows, labels, target):
    scaler = StandardScaler().fit(rows)
    ours, theirs = scaler.transform(rows), scaler.transform(target)
    ridge, boosted = RidgeCV(PENALTIES).fit(ours, labels), trees().fit(rows, labels).predict(target)
    domains = np.repeat([0, 1], [len(rows), len(target)])
    told = LogisticRegression(max_iter=300).fit(np.vstack([ours, theirs]), domains)
    weights = np.exp(told.decision_function(ours)).clip(0.01, 10)
    return {
        "LightGBM": boosted,
        "Ridge": ridge.predict(theirs),
        "The average of LightGBM and ridge": (boosted + ridge.predict(theirs)) / 2,
        "Ridge, with each domain standardised separately": ridge.predict(scale(target)),
        "LightGBM with importance weights": trees().fit(rows, labels, weights).predict(target),
    }


def split_conformal(rows, labels, target, truth):
    known, held, known_labels, held_labels = train_test_split(rows, labels, random_state=0)
    model = trees().fit(known, known_labels)
    reach = np.quantile(np.abs(model.predict(held) - held_labels), 0.9)
    return 2 * reach, np.mean(np.abs(model.predict(target) - truth) <= reach)


def coverage(table, truth):
    return float(np.mean((table["low"] <= truth) & (truth <= table["high"])))


def with_labels(run, rows, labels, target, truth, boosted, constant):
    """One draw: the audit, then the update."""
    given = pd.read_csv(acclimate.audit(run, size=LABELS)["sheet"])["id"].to_numpy()
    rest = np.delete(np.arange(len(truth)), given)
    audit = acclimate.audit(run, labels=pd.DataFrame({"id": given, "label": truth[given]}))
    audited = pd.read_csv(run / "predictions.csv")
    new = acclimate.update(run, quiet=True)
    updated = pd.read_csv(new.folder / "predictions.csv")
    standard = scale(target)
    residuals = RidgeCV(PENALTIES).fit(standard[given], (truth - boosted)[given]).predict(standard)
    retrained = trees().fit(np.vstack([rows, target[given]]), np.append(labels, truth[given]))
    predictions = {
        "acclimate": updated["label"].to_numpy(),
        "LightGBM retrained": retrained.predict(target),
        "Ridge on LightGBM's residuals": boosted + residuals,
    }
    scale_by, (low, high) = np.abs(truth - constant)[rest].mean(), audit["error_interval"]
    return {
        **{name: np.abs(own - truth)[rest].mean() / scale_by for name, own in predictions.items()},
        "audited coverage": coverage(audited.iloc[rest], truth[rest]),
        "updated coverage": coverage(updated.iloc[rest], truth[rest]),
        "audit holds": float(low <= np.abs(audited["label"] - truth).mean() <= high),
    }


def measure(pair, out):
    source, target = (pd.read_csv(path) for path in (pair.source, pair.target))
    labels, truth = (frame["label"].to_numpy(float) for frame in (source, target))
    unlabelled, run, began = target.drop(columns="label"), out / pair.name, time.process_time()
    shutil.rmtree(run, ignore_errors=True)
    summary = acclimate.adapt(pair.source, unlabelled, run, task="regression", quiet=True).summary
    seconds = time.process_time() - began
    tables = {
        name: pd.read_csv(run / f"{prefix}predictions.csv")
        for name, prefix in (("acclimate", ""), ("Source-only", "baseline_"), ("best", "adapted_"))
    }
    rows, target_rows = encoded(source, target)
    predictions = {name: table["label"] for name, table in tables.items()}
    predictions |= peers(rows, labels, target_rows)
    errors = {name: float(np.abs(own - truth).mean()) for name, own in predictions.items()}
    constant, delivered = np.median(labels), tables["acclimate"]
    width, plain_coverage = split_conformal(rows, labels, target_rows, truth)
    labelled = []
    for draw in range(DRAWS):
        # The audit's order follows the fingerprints of the run's data.
        copy = shutil.copytree(run, out / f"{pair.name}.{draw}", dirs_exist_ok=True)
        record = json.loads((copy / "run.json").read_text())
        record["data"]["draw"] = str(draw)
        (copy / "run.json").write_text(json.dumps(record))
        boosted = predictions["LightGBM"]
        labelled.append(with_labels(copy, rows, labels, target_rows, truth, boosted, constant))
        shutil.rmtree(copy)
    low, high = summary["estimated_interval"]
    return {
        "errors": {name: error / np.abs(truth - constant).mean() for name, error in errors.items()},
        "labelled": pd.DataFrame(labelled).mean().to_dict(),
        "chance": summary["chance_helped"],
        "delivered": summary["delivered"],
        "coverage": coverage(delivered, truth),
        "plain coverage": plain_coverage,
        "width": (delivered["high"] - delivered["low"]).mean() / width,
        "estimate": summary["estimated_error"] / errors["acclimate"],
        "estimate holds": low <= errors["acclimate"] <= high,
        "seconds": seconds,
    }


def tables_of(found):
    kinds = found["kind"]
    errors, labelled = (
        pd.DataFrame(list(found[key]), found.index) for key in ("errors", "labelled")
    )

    def by_kind(name, values, form, geometric=False):
        means = (np.log(values) if geometric else values.astype(float)).groupby(kinds).mean()
        return [name, *(format(np.exp(means[k]) if geometric else means[k], form) for k in KINDS)]

    models = [name for name in labelled if "coverage" not in name and "holds" not in name]
    harm = errors["acclimate"] / errors["Source-only"]
    is_better, is_adapted = errors["best"] < errors["Source-only"], harm != 1
    has_chance = found["chance"].notna()
    honesty = [
        by_kind("Coverage of the peer's intervals", found["plain coverage"], ".0%"),
        by_kind("Coverage of acclimate's intervals, without labels", found["coverage"], ".0%"),
        by_kind("Width of acclimate's intervals, divided by the peer's", found["width"], ".2f"),
        by_kind("Estimated error, divided by the true error", found["estimate"], ".2f", True),
        by_kind("Pairs whose likely range contains the true error", found["estimate holds"], ".0%"),
        *(
            by_kind(title, labelled[key], ".0%")
            for key, title in (
                ("audited coverage", "Coverage after the audit"),
                ("updated coverage", "Coverage after the update"),
                ("audit holds", "Audits whose 95% interval contains the true error"),
            )
            if key in labelled
        ),
        by_kind("Pairs over 10% worse than source-only", harm > 1.1, ".0%"),
        by_kind("Pairs where the adapted model is delivered", is_adapted, ".0%"),
        by_kind("Mean `chance_helped`", found["chance"].astype(float), ".0%"),
        by_kind("How often the adapted model is better", is_better.where(has_chance), ".0%"),
        by_kind("CPU seconds to adapt", found["seconds"], ".1f"),
    ]
    shown = errors[["acclimate", "Source-only", "LightGBM"]]
    shown = shown.assign(labels=labelled.get("acclimate", np.nan)).map("{:.3f}".format)
    each = shown.assign(
        coverage=found["coverage"].map("{:.0%}".format), delivered=found["delivered"]
    )
    header = ["", "Business", "Sensor"]
    return [
        Table(
            "Relative error without target labels",
            header,
            [by_kind(n, errors[n], ".3f", True) for n in errors if n != "best"],
        ),
        Table(
            "Relative error with 50 target labels",
            header,
            [by_kind(n, labelled[n], ".3f", True) for n in models],
        ),
        Table("Intervals, estimates and harm", header, honesty),
        Table(
            "Each pair",
            [
                "Pair",
                "acclimate",
                "Source-only",
                "LightGBM",
                "acclimate with 50 labels",
                "Coverage",
                "Delivered model",
            ],
            each.reset_index().to_numpy().tolist(),
        ),
    ]


def main():
    options, found = parser(__doc__).parse_args(), {}
    warnings.simplefilter("ignore")
    skip_pictures()
    out = options.out / "regression"
    for kind in KINDS:
        for pair in wild_pairs(options.data / "wild/regression", kind):
            own = kept(out / f"{pair.name}.json", partial(measure, pair, out))
            found[pair.title] = own | {"kind": kind}
    tables = tables_of(pd.DataFrame.from_dict(found, orient="index"))
    save("regression", tables)


if __name__ == "__main__":
    main()
