"""Every site left out in turn, with and without --group-column, beside pooled LightGBM."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from array_peers import boosted, with_categories
from saved import Table, save
from suites import kept, parser, skip_pictures, wild_pairs

import acclimate

MOST_ROWS = 1000
WAYS = {"without sites": {"drop": "site"}, "with sites": {"group_column": "site"}}


def left_out(data):
    """The first pair of a set holds all of its sites."""
    firsts = {pair.family: pair for pair in reversed(wild_pairs(data / "wild/sites"))}
    for family, pair in reversed(firsts.items()):
        source, target = (pd.read_csv(path) for path in (pair.source, pair.target))
        usual = source["site"].value_counts().max()
        whole = pd.concat([source, target]).sample(frac=1, random_state=0)
        for site, own in whole.groupby("site"):
            rest = whole[whole["site"] != site].groupby("site").head(usual)
            yield family, site, rest.reset_index(drop=True), own[:MOST_ROWS].drop(columns="site")


def measure(source, target):
    truth, rows = target["label"].astype(str).to_numpy(), target.drop(columns="label")
    known, unknown = with_categories(source.drop(columns="site"), target)
    found = {
        "LightGBM": 100 * np.mean(boosted(known, source["label"].astype(str), unknown) == truth)
    }
    for way, options in WAYS.items():
        run = acclimate.adapt(source, rows, quiet=True, **options)
        right, summary = np.mean(run.predict(rows)["label"].to_numpy() == truth), run.summary
        before = acclimate.load(run.folder, "baseline").predict(rows)["label"].to_numpy()
        low, high = summary["estimated_interval"]
        found |= {
            f"Accuracy {way}": 100 * right,
            f"Covered {way}": 100.0 * (low <= right <= high),
            f"Width {way}": 100 * (high - low),
            f"Gain {way}": 100 * (right - np.mean(before == truth)),
            f"Claimed {way}": 100.0 * (summary["verdict"] != "unsure"),
        }
    return found


def main():
    options, found = parser(__doc__).parse_args(), {}
    warnings.simplefilter("ignore")
    skip_pictures()
    for family, site, source, target in left_out(options.data):
        path = options.out / "sites" / f"{family}-{site}.json"
        found[family, site] = kept(path, partial(measure, source, target))
    each = pd.DataFrame.from_dict(found, orient="index")
    accuracies = ["LightGBM", *(f"Accuracy {way}" for way in WAYS)]
    intervals = [f"{what} {way}" for what in ("Covered", "Width", "Claimed") for way in WAYS]
    first, second = [], []
    for name, own in [*each.groupby(level=0, sort=False), ("**All**", each)]:
        worst = (own["Accuracy with sites"] - own["LightGBM"]).min()
        losses = (f"{one:+.1f}" for one in (worst, own["Gain with sites"].min()))
        first.append([name, len(own), *own[accuracies].mean(), *losses])
        second.append([name, *own[intervals].mean()])
    caption = "The estimate's interval, and how often the verdict is other than `unsure`"
    tables = [
        Table(
            "",
            [
                "Set",
                "Sites",
                *accuracies,
                "Worst site, against LightGBM",
                "Worst site, against source only",
            ],
            first,
        ),
        Table(caption, ["Set", *intervals], second),
    ]
    save("sites", tables)


if __name__ == "__main__":
    main()
