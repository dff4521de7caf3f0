"""Every pair as inputs for `adapt`: with the target's own class shares, and with uneven ones."""

import os
import shutil
import zlib
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from suites import pairs

SUITES = {
    "photos": "Natural pictures",
    "pacs": "PACS",
    "office": "Office",
    "text": "Text",
    "sound": "Sound",
    "series": "Series",
    "sensor": "Sensor tables",
    "gas": "Gas sensor drift",
    "surf": "Office as SURF features",
    "business": "Business tables",
    "thirds": "Numbers cut into thirds",
}
MOST_ITEMS = {"pacs": 700, "office": 700, "text": 1000}
"""Of a domain. The other suites are used whole."""
DRAWS = range(4)
"""The first keeps the target's own class shares."""


@dataclass(frozen=True)
class Case:
    suite: str
    family: str
    """The data set, which is left out whole when something fitted is scored on it."""
    pair: str
    draw: int
    source: Path
    target: Path

    @property
    def name(self):
        return f"{self.suite}--{self.pair}--{self.draw}"


def files_in(folder):
    return sorted(folder.glob("*/*"))


def _table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def labels_of(path):
    if path.is_dir():
        return np.array([file.parent.name for file in files_in(path)])
    return np.load(path)["labels"] if path.suffix == ".npz" else _table(path)["label"].to_numpy()


def write_part(path, positions, copy):
    copy.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        for file in np.array(files_in(path))[positions]:
            (copy / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy / file.parent.name)
    elif path.suffix == ".npz":
        np.savez(copy, **{name: array[positions] for name, array in np.load(path).items()})
    else:
        _table(path).iloc[positions].to_csv(copy, index=False)


def kept_in_draw(labels, pair, draw):
    """The positions that are left once each class is thinned by a draw from Dirichlet(1)."""
    if not draw:
        return np.arange(len(labels))
    generator = np.random.default_rng([zlib.crc32(pair.encode()), draw])
    classes, numbers = np.unique(labels.astype(str), return_inverse=True)
    shares = generator.dirichlet(np.ones(len(classes)))
    return np.flatnonzero(generator.random(len(labels)) < (shares / shares.max())[numbers])


def _cut_into_thirds(source, target):
    """Turn the numbers into classes, at the thirds of the source's. Class shares then move too."""
    edges = np.quantile(labels_of(source).astype(float), [1 / 3, 2 / 3])
    for path in (source, target):
        thirds = np.searchsorted(edges, labels_of(path).astype(float))
        _table(path).assign(label=[f"third_{n}" for n in thirds]).to_csv(path, index=False)


def cases(data, folder, suites=SUITES):
    """Write each case's inputs under `folder`, unless they are there, and list the cases."""
    found = []
    for suite in suites:
        for pair in pairs(data, suite):
            name, suffix = pair.name, pair.source.suffix
            place = folder / suite / name
            source, targets = place / f"source{suffix}", [place / f"{n}{suffix}" for n in DRAWS]
            if not targets[-1].exists():
                for whole, part in ((pair.source, source), (pair.target, targets[0])):
                    order = np.random.default_rng(0).permutation(len(labels_of(whole)))
                    write_part(whole, np.sort(order[: MOST_ITEMS.get(suite)]), part)
                if suite == "thirds":
                    _cut_into_thirds(source, targets[0])
                for draw in DRAWS[1:]:
                    kept = kept_in_draw(labels_of(targets[0]), name, draw)
                    write_part(targets[0], kept, targets[draw])
            found += [Case(suite, pair.family, name, n, source, targets[n]) for n in DRAWS]
    return found


def with_case_options(arguments):
    arguments.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    arguments.add_argument("--workers", type=int, default=os.cpu_count())
    return arguments


def each_in_parallel(function, items, workers):
    """A process for each core is faster than threads within one fit."""
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    os.environ["PYTHONWARNINGS"] = "ignore"
    with ProcessPoolExecutor(workers, get_context("spawn")) as processes:
        return list(processes.map(function, items))
