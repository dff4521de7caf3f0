"""The default command on every case of `adapting`, which then shows it beside its own figures.

It uses only what users can, so it also measures another release: put that one's src folder on
PYTHONPATH, and give its name as --label.
"""

import time
from functools import partial

import numpy as np
import pandas as pd
from draws import cases, each_in_parallel, labels_of, with_case_options
from suites import kept, parser

import acclimate


def predictions(path, target):
    """A file of predictions, with each item's true label."""
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    truth = table["id"].str.split("/").str[0] if target.is_dir() else labels_of(target).astype(str)
    return table.assign(truth=truth)


def accuracy(table):
    return 100 * np.mean(table["label"].str.lstrip("'") == table["truth"])


def with_labels(run, target, count):
    """The accuracy on the other items, once `update` has learnt from an audit of that size."""
    known = predictions(run.folder / "predictions.csv", target)
    drawn = pd.read_csv(acclimate.audit(run.folder, size=count)["sheet"], dtype=str)["id"]
    labels = known[known["id"].isin(drawn)].assign(label=lambda rows: rows["truth"])
    updated = acclimate.update(run.folder, labels=labels[["id", "label"]], quiet=True)
    table = predictions(updated.folder / "predictions.csv", target)
    return accuracy(table[~table["id"].isin(drawn)])


def measure(case, labels):
    began = time.monotonic()
    run = acclimate.adapt(case.source, case.target, quiet=True)
    keys = "verdict", "delivered", "estimated_interval", "chance_helped"
    found = {key: run.summary.get(key) for key in keys} | {"seconds": time.monotonic() - began}
    for role in ("", "baseline_", "adapted_"):
        table = predictions(run.folder / f"{role}predictions.csv", case.target)
        found[f"{role}accuracy"] = accuracy(table)
    return found | ({"updated_accuracy": with_labels(run, case.target, labels)} if labels else {})


def measure_once(folder, labels, case):
    return kept(folder / f"{case.name}.json", partial(measure, case, labels))


def main():
    arguments = with_case_options(parser(__doc__))
    arguments.add_argument("--label", default="The command", help="the title of its column")
    arguments.add_argument("--labels", type=int, help="go on to audit and update, for `labels`")
    options = arguments.parse_args()
    found = cases(options.data, options.out / "inputs", options.only)
    folder = options.out / (
        f"commands with {options.labels} labels" if options.labels else "commands"
    )
    once = partial(measure_once, folder / options.label, options.labels)
    if options.labels:  # In this process, so that the plan is the one for all the cores.
        list(map(once, sorted((c for c in found if c.draw < 2), key=lambda case: case.draw)))
    else:
        each_in_parallel(once, found, options.workers)


if __name__ == "__main__":
    main()
