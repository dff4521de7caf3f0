"""A study's folder: each result is saved as it finishes, so a repeated command skips it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from acclimate import compute as distributed
from acclimate.compute import explaining_memory
from acclimate.console import say
from acclimate.data.domains import stratified_sample
from acclimate.data.items import Items
from acclimate.data.tables import write_csv
from acclimate.errors import AcclimateError
from acclimate.files import read_json, write_json, write_text
from acclimate.pipeline.job import MEMORY_REMEDY, claimed
from acclimate.store.run import Run

Cell = dict[str, Any]


@dataclass(frozen=True)
class Cells:
    folder: Path

    @property
    def store(self) -> Path:
        return self.folder / "checkpoints"

    def get(self, name: str, compute: Callable[[], Cell]) -> Cell:
        path = self.folder / "cells" / f"{name}.json"
        if not distributed.on_writer(path.exists):
            say(f"\n{name}")
            cell = compute()
            distributed.on_writer(lambda: write_json(path, cell))
        return distributed.on_writer(lambda: read_json(path))


@contextmanager
def open_study(folder: Path, settings: dict[str, Any], data: dict[str, Items]) -> Iterator[Cells]:
    fingerprints = {role: items.fingerprint() for role, items in data.items()}
    with claimed(Run(folder), settings, fingerprints) as started, explaining_memory(MEMORY_REMEDY):
        if not started:
            distributed.on_writer(lambda: Run(folder).begin(settings, fingerprints))
        yield Cells(folder)


def split_labelled(items: Items, share: float, purpose: str) -> tuple[Items, Items]:
    """`share` of each class, and the rest. The same for every seed, as in both papers."""
    if not 0 < share <= 1:
        raise AcclimateError(f"--label-fraction must be above 0 and at most 1, not {share:g}.")
    chosen = stratified_sample(pd.factorize(items.known_labels)[0], share, purpose, least=1)
    return items.select(np.flatnonzero(chosen)), items.select(np.flatnonzero(~chosen))


def require_seeds(seeds: int) -> None:
    if seeds < 1:
        raise AcclimateError(f"--seeds must be at least 1, not {seeds}.")


def summarise(results: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """One row for each value of `keys`, with each score as 'mean ± deviation' in percent."""

    def spread(scores: pd.Series) -> str:
        known = 100 * scores.dropna().astype(float)
        if known.empty:
            return "collapsed"
        text = f"{known.mean():.1f}" + (f" ± {known.std():.1f}" if len(known) > 1 else "")
        return text + (f" ({scores.isna().sum()} collapsed)" if scores.isna().any() else "")

    return results.drop(columns="seed").groupby(list(keys), sort=False).agg(spread).reset_index()


def paired_gains(scores: pd.DataFrame, pairs: Iterable[tuple[str, str]]) -> pd.DataFrame:
    """How far the first of each pair of columns leads the second, in points. A row is a seed.

    Both start from that seed's weights and data order, so Student's interval is on the differences.
    """
    rows = []
    for first, second in pairs:
        if first in scores and second in scores:
            gains = 100 * (scores[first].astype(float) - scores[second].astype(float)).dropna()
            count, mean = len(gains), gains.mean()
            reach = stdtrit(count - 1, 0.975) * gains.sem()
            interval = f"{mean - reach:+.1f} to {mean + reach:+.1f}" if count > 1 else ""
            rows.append(
                (f"{first} over {second}", f"{mean:+.1f}" if count else "", interval, count)
            )
    return pd.DataFrame(rows, columns=["comparison", "gain", "95% interval", "seeds"])


def write_tables(folder: Path, results: pd.DataFrame, **tables: pd.DataFrame) -> None:
    """results.csv has a row for each seed. Each table is written as .csv and .md, by its name."""
    write_csv(folder / "results.csv", results)
    for name, table in tables.items():
        write_csv(folder / f"{name}.csv", table)
        write_text(folder / f"{name}.md", _markdown(table))


def _markdown(table: pd.DataFrame) -> str:
    rows = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    escapes = str.maketrans({mark: "\\" + mark for mark in "\\|<>[]*`"})
    lines = [
        "| " + " | ".join(str(cell).translate(escapes) for cell in row) + " |\n" for row in rows
    ]
    return "".join(lines)
