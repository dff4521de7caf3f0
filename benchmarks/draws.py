"""Every pair as inputs for `adapt`: with the target's own class shares, and with uneven ones."""

import shutil
import zlib
from dataclasses import dataclass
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


def _files(folder):
    return sorted(folder.glob("*/*"))


def _table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def labels_of(path):
    if path.is_dir():
        return np.array([file.parent.name for file in _files(path)])
    return np.load(path)["labels"] if path.suffix == ".npz" else _table(path)["label"].to_numpy()


def _write_part(path, positions, copy):
    copy.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        for file in np.array(_files(path))[positions]:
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
                    _write_part(whole, np.sort(order[: MOST_ITEMS.get(suite)]), part)
                for draw in DRAWS[1:]:
                    kept = kept_in_draw(labels_of(targets[0]), name, draw)
                    _write_part(targets[0], kept, targets[draw])
            found += [Case(suite, pair.family, name, n, source, targets[n]) for n in DRAWS]
    return found
