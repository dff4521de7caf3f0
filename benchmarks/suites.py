"""The real source and target pairs, and running the command on them as a user would."""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from unittest.mock import patch

import numpy as np
from saved import Table, cell

OFFICE = [("amazon", "webcam"), ("amazon", "dslr"), ("webcam", "amazon"), ("dslr", "amazon")]
# The largest pair comes first, so that it is the one timed with an empty cache.
PACS = list(permutations(["art_painting", "sketch", "photo"], 2))
DIGITS = [("usps", "mnist"), ("mnist", "usps"), ("mnist", "mnistm")]
LAYOUTS = {
    "digits": ("digits/{}_train.npz", DIGITS),
    "office": ("office/{}", OFFICE),
    "pacs": ("pacs/{}", PACS),
    "gas": ("gas/{}.csv", [("batch1", f"batch{number}") for number in range(2, 7)]),
    "surf": ("surf/{}.npz", OFFICE),
}
IDLE_OPTIONS = ("data", "out", "workers")
TABLES = ("business", "sensor", "gas", "surf")
WILD = {
    "photos": ("images", ""),
    "sound": ("audio", ""),
    "series": ("signals", ".npz"),
    "business": ("tables", ".csv"),
    "sensor": ("tables", ".csv"),
    "text": ("text", ".csv"),
    "thirds": ("regression", ".csv"),
}


@dataclass(frozen=True)
class Pair:
    family: str
    """The data set, which is left out whole when something fitted is scored on it."""
    name: str
    source: Path
    target: Path

    @property
    def title(self):
        return f"{self.family}: {self.source.stem} to {self.target.stem}"


def wild_pairs(folder, kind=None, suffix=".csv"):
    return [
        Pair(
            name, f"{name}-{a}-{b}", folder / name / f"{a}{suffix}", folder / name / f"{b}{suffix}"
        )
        for entry in json.loads((folder / "index.json").read_text())
        if kind in (None, entry.get("kind")) and (name := entry["set"])
        for a, b in entry["pairs"]
    ]


def pairs(data, suite):
    if suite in WILD:
        folder, suffix = WILD[suite]
        if suite in TABLES:
            return wild_pairs(data / "wild" / folder, suite, suffix)
        folders = data / "wild" / folder, data / "wild" / "more" / folder
        return [pair for one in folders if one.exists() for pair in wild_pairs(one, None, suffix)]
    pattern, names = LAYOUTS[suite]
    return [
        Pair(suite, f"{a}-{b}", data / pattern.format(a), data / pattern.format(b))
        for a, b in names
    ]


def domain(path, most):
    """At most so many labelled items, drawn at random."""
    from acclimate.modalities.reading import read

    items = read(path, labelled=True)
    return items.select(np.sort(np.random.default_rng(0).permutation(len(items))[:most]))


def kept(path, measure):
    """What `measure` gives, as JSON in `path`, so that a stopped benchmark goes on where it was."""
    if not path.exists():
        found = json.dumps(measure(), default=lambda value: value.item())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(found)
    return json.loads(path.read_text())


class _ReachedError(Exception):
    pass


def arguments_of(owner, name, work):
    """Do `work` only until it calls that function, and return the arguments of the call."""
    stopping = patch.object(owner, name, autospec=True, side_effect=_ReachedError)
    with stopping as spy, suppress(_ReachedError):
        work()
    return spy.call_args.args


def skip_pictures():
    """They are slow, and nobody looks at these reports."""
    patch("acclimate.report.figures.map_points", return_value=None).start()


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("data", type=Path, help="the data folder; see benchmarks/README.md")
    arguments.add_argument("--out", type=Path, default=Path("runs"), help="where runs are kept")
    return arguments


def is_standard(arguments, options):
    """Whether no option changes what is measured. Only then are the figures saved."""
    given = {name: value for name, value in vars(options).items() if name not in IDLE_OPTIONS}
    return all(arguments.get_default(name) == value for name, value in given.items())


def acclimate(*arguments, environment=None):
    """Run the command, and return its stdout, wall-clock seconds and peak memory in GB."""
    command = [sys.executable, "-m", "acclimate", *map(str, arguments)]
    began = time.monotonic()
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | (environment or {})
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {' '.join(command)}")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return output, time.monotonic() - began, usage.ru_maxrss * bytes_per_unit / 1e9


def assignments(**keys):
    return [f"--set={key}={value}" for key, value in keys.items()]


def timed_adapt(run, *arguments, environment=None):
    """Seconds, peak GB and CPU seconds of one adapt command. A finished run keeps its first."""
    record = run.with_name(f"{run.name}.cost.json")
    if not record.exists():
        before = sum(os.times()[2:4])
        _, seconds, memory = acclimate("adapt", *arguments, "--out", run, environment=environment)
        record.write_text(json.dumps([seconds, memory, sum(os.times()[2:4]) - before]))
    return json.loads(record.read_text())


def accuracy(predictions, truth):
    """Of a predictions.csv, in percent, against labelled `Items` in the same order."""
    from acclimate.data.tables import read_predictions

    table = read_predictions(predictions)
    assert table["id"].tolist() == [str(name) for name in truth.ids]
    return 100 * float((table["label"].to_numpy(object) == truth.labels).mean())


PRINTED = []
"""The tables that `header` and `row` have printed so far, for `save`."""


def row(*cells):
    PRINTED[-1].rows.append(list(cells))
    print("| " + " | ".join(map(cell, cells)) + " |", flush=True)


def header(*cells, caption=""):
    PRINTED.append(Table(caption, list(cells), []))
    print("\n| " + " | ".join(cells) + " |\n|" + "---|" * len(cells))
