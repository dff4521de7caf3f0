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


def accuracy(predictions, target):
    table = pd.read_csv(predictions, dtype=str, keep_default_na=False)
    truth = table["id"].str.split("/").str[0] if target.is_dir() else labels_of(target).astype(str)
    return 100 * np.mean(table["label"].str.lstrip("'") == truth)


def measure(case):
    began = time.monotonic()
    run = acclimate.adapt(case.source, case.target, quiet=True)
    keys = "verdict", "delivered", "estimated_interval", "chance_helped"
    found = {key: run.summary.get(key) for key in keys} | {"seconds": time.monotonic() - began}
    for role in ("", "baseline_", "adapted_"):
        found[f"{role}accuracy"] = accuracy(run.folder / f"{role}predictions.csv", case.target)
    return found


def measure_once(folder, case):
    return kept(folder / f"{case.name}.json", partial(measure, case))


def main():
    arguments = with_case_options(parser(__doc__))
    arguments.add_argument("--label", default="The command", help="the title of its column")
    options = arguments.parse_args()
    found = cases(options.data, options.out / "inputs", options.only)
    once = partial(measure_once, options.out / "commands" / options.label)
    each_in_parallel(once, found, options.workers)


if __name__ == "__main__":
    main()
