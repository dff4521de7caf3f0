"""Large tables, each beside a plain script that does the same in its own process."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from saved import save
from suites import PRINTED, header, row

FLOATS, COUNTS, CATEGORIES = 40, 5, 5
WRITTEN_AT_ONCE = 100_000

PLAIN_LIGHTGBM = """
import sys, lightgbm, pandas as pd
read = pd.read_csv if sys.argv[1].endswith(".csv") else pd.read_parquet
source, target = read(sys.argv[1]), read(sys.argv[2]).drop(columns="label")
labels = source.pop("label")
for name in source.select_dtypes(exclude="number"):
    source[name] = source[name].astype("category")
    target[name] = target[name].astype(source[name].dtype)
model = lightgbm.LGBMClassifier(verbosity=-1).fit(source, labels)
chances = model.predict_proba(target)
results = {"label": model.classes_[chances.argmax(1)], "confidence": chances.max(1)}
pd.DataFrame(results).to_csv(sys.argv[3], index_label="id", float_format="%.6g")
"""


def some_rows(count, seed, is_target):
    """Two classes from sums, products, steps and categories. The target's population has moved."""
    import numpy as np
    import pyarrow as pa

    fixed, generator = np.random.default_rng(0), np.random.default_rng([seed, is_target])
    x = generator.normal(0.3 * is_target * fixed.normal(size=FLOATS), 1, (count, FLOATS))
    counts = generator.poisson(3 * 2 ** np.arange(COUNTS), (count, COUNTS))
    codes = generator.integers(0, 3 + 2 * np.arange(CATEGORIES), (count, CATEGORIES))
    logits = x[:, :15] @ fixed.normal(0, 0.4, 15) + x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2])
    logits += (counts[:, 0] > 3) * x[:, 3] + fixed.normal(0, 0.6, 20)[codes].sum(1)
    is_yes = logits + generator.logistic(size=count) > 0
    gaps = generator.random((count, FLOATS)) < 0.05 * (np.arange(FLOATS) % 10 == 9)
    words = pa.array([f"kind {letter}" for letter in "abcdefghijk"])
    return pa.table(
        {f"x{n}": pa.array((10 * x[:, n]).round(3), mask=gaps[:, n]) for n in range(FLOATS)}
        | {f"count{n}": counts[:, n] for n in range(COUNTS)}
        | {f"group{n}": words.take(codes[:, n]) for n in range(CATEGORIES)}
        | {"label": pa.array(["no", "yes"]).take(is_yes.astype(int))}
    )


def write_table(path, count, is_target):
    from pyarrow import csv, parquet

    writer = csv.CSVWriter if path.suffix == ".csv" else parquet.ParquetWriter
    with writer(path, some_rows(1, 0, is_target).schema) as file:
        for start in range(0, count, WRITTEN_AT_ONCE):
            file.write_table(some_rows(min(WRITTEN_AT_ONCE, count - start), start, is_target))


def percent_right(predictions, target):
    import pandas as pd

    is_csv = target.suffix == ".csv"
    truth = pd.read_csv(target, usecols=["label"]) if is_csv else pd.read_parquet(target)
    return 100 * float((pd.read_csv(predictions)["label"] == truth["label"]).mean())


def apart(function, *arguments):
    """A child's peak memory starts at its parent's, so this process must stay small."""
    with ProcessPoolExecutor(1) as process:
        return process.submit(function, *arguments).result()


def table(folder, count, suffix, is_target=True):
    path = folder / f"{'target' if is_target else 'source'}-{count}.{suffix}"
    if not path.exists():
        apart(write_table, path, count, is_target)
    return path


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    gigabytes: float

    def cells(self):
        return self.seconds, self.cpu_seconds, f"{self.gigabytes:.2f}"

    def over(self, other):
        return f"{self.seconds / other.seconds:.2f}", f"{self.cpu_seconds / other.cpu_seconds:.2f}"


def python(*arguments):
    began = time.monotonic()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: python {arguments}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return Cost(time.monotonic() - began, usage.ru_utime + usage.ru_stime, peak)


def command(*arguments):
    return python("-m", "acclimate", *arguments)


def adapting(folder, options):
    titles = "s", "CPU s", "GB", "accuracy"
    sides = [f"{side}, {title}" for side in ("`adapt`", "LightGBM") for title in titles]
    header("Source and target rows", *sides, "Time ratio", "CPU time ratio")
    for suffix in options.formats:
        for count in options.source_rows:
            inputs = table(folder, count, suffix, False), table(folder, options.rows, suffix)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                run, plain = Path(scratch, "run"), Path(scratch, "plain.csv")
                ours = command("adapt", *inputs, "--out", run)
                theirs = python("-c", PLAIN_LIGHTGBM, *inputs, plain)
                right = [
                    f"{apart(percent_right, file, inputs[1]):.2f}"
                    for file in (run / "predictions.csv", plain)
                ]
            name = f"{count:,} and {options.rows:,}, {suffix}"
            row(name, *ours.cells(), right[0], *theirs.cells(), right[1], *ours.over(theirs))


def small_run(folder):
    if not (folder / "run/summary.json").exists():
        inputs = table(folder, 5000, "csv", False), table(folder, 1000, "csv")
        command("adapt", *inputs, "--out", folder / "run")
    return folder / "run"


def streaming(folder, options):
    run = small_run(folder)
    header("Rows for `predict`", "s", "CPU s", "GB")
    for suffix in options.formats:
        for count in options.streamed_rows:
            rows = table(folder, count, suffix)
            cost = command("predict", run, rows, "--out", folder / "out.csv")
            row(f"{count:,}, {suffix}", *cost.cells())


PARTS = {"adapt": adapting, "stream": streaming}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--formats", nargs="+", default=["csv"])
    parser.add_argument("--rows", type=int, default=10**6, help="of adapt's target")
    parser.add_argument("--source-rows", type=int, nargs="+", default=[10**6])
    parser.add_argument("--streamed-rows", type=int, nargs="+", default=[10**6, 10**7])
    parser.add_argument("--keep", type=Path, help="a folder in which the tables are kept")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        for part in options.parts:
            PARTS[part](folder, options)
    save("scale", PRINTED, len(options.parts) == len(PARTS))


if __name__ == "__main__":
    main()
