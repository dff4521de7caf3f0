"""The theory lab's studies that decide the two papers' claims about their toy models."""

import argparse
import json

from saved import Table, save
from suites import acclimate

METHODS = ["ERM", "ST", "CL", "STOC"]


def study(command):
    found = json.loads(acclimate("theory", *command.split(), "--json")[0])
    return found.get("rows", [found])


def shown(value):
    if isinstance(value, dict):
        return shown(value["mean"]) + f" ± {value['sd']:.3f}" * (value["sd"] >= 0.0005)
    return f"{value:z.3f}" if isinstance(value, float) else "" if value is None else str(value)


def cells(row, columns):
    return [shown(row.get(column)) for column in columns]


def four_methods():
    for command in ("stoc -k 10", "stoc -k 2", "stoc -k 1", "stoc --kappa 0.2", "stoc --gamma 0.2"):
        yield [f"`{command}`", *cells(study(command)[0], METHODS)]
    for command, key, values in (
        ("pretraining", "step", (500, 1000, 2000)),
        ("samples", "unlabelled", (300, 1000)),
    ):
        for row in study(command):
            if row[key] in values:
                yield [f"`{command}`, {key} {row[key]:,}", *cells(row, METHODS)]
    for command in ("no-shift", "no-shift --labels 30"):
        rows = study(command)
        for head in ("descent", "mean")[: 2 if command == "no-shift" else 1]:
            row = {one["method"]: one["target accuracy"] for one in rows if one["head"] == head}
            yield [f"`{command}`, {head} head", *cells(row, METHODS)]


def table(caption, rows):
    columns = list(rows[0])
    return Table(caption, columns, [cells(row, columns) for row in rows])


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    relu = zip(study("relu --seeds 3"), study("relu --seeds 3 --scaled"), strict=True)
    errors = ["sin_theta", "excess_risk"]
    slopes = [
        {"setting": f"log-log slope in {row['sweep']}", "method": "standard"}
        | {name: row[name] for name in errors}
        for row in study("rates")
        if row["size"] == "log-log slope"
    ]
    tables = [
        Table("Target accuracy", ["Command", *METHODS], list(four_methods())),
        table("`theorems`", study("theorems")),
        table("`margin-bound`", [r for r in study("margin-bound") if r["labels"] in (300, 10_000)]),
        table("`relu`", [raw | {"under shift, scaled": one["under shift"]} for raw, one in relu]),
        table("`transfer` and `rates`", study("transfer") + slopes),
    ]
    save("theory", tables)


if __name__ == "__main__":
    main()
