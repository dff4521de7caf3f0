"""What both papers' experiments share: a folder that they resume from, and tables of results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from acclimate.compute import explaining_memory, on_writer
from acclimate.console import say
from acclimate.data.items import Items
from acclimate.data.splitters import stratified_sample
from acclimate.data.tables import write_csv
from acclimate.errors import AcclimateError
from acclimate.files import read_json, write_json, write_text
from acclimate.models.model import Model
from acclimate.pipeline.job import MEMORY_REMEDY, Job, claimed, load_job_data
from acclimate.store.run import Run
from acclimate.training.recipe import Recipe, Runner, Watch, build_recipe
from acclimate.training.stage import Stage

Cell = dict[str, Any]
"""One saved result of a study, such as the scores of one model."""


def saved(path: Path, title: str, compute: Callable[[], Cell]) -> Cell:
    """Return the result that is saved there, computing it first if there is none."""
    if not on_writer(path.exists):
        if title:
            say(f"\n{title}")
        found = compute()
        on_writer(lambda: write_json(path, found))
    return on_writer(lambda: read_json(path))


class StudyFolder(Run):
    """The folder of a comparison or a benchmark. It saves each result, so that it can resume."""

    @property
    def finished(self) -> bool:
        """Whether it has a study's results, or else holds an ordinary finished run."""
        return (self / "results.csv").exists() or super().finished

    @contextmanager
    def claimed(self, settings: dict[str, Any], data: dict[str, Items]) -> Iterator[None]:
        """Lock the folder, and refuse one that holds a study with other settings or data."""
        fingerprints = {role: items.fingerprint() for role, items in data.items()}
        with claimed(self, settings, fingerprints) as started, explaining_memory(MEMORY_REMEDY):
            if not started:
                on_writer(lambda: self.begin(settings, fingerprints))
            yield

    def cell(self, name: str, compute: Callable[[], Cell]) -> Cell:
        """Return the saved result with this name, computing it first if there is none."""
        return saved(self / f"cells/{name}.json", name, compute)

    def kept(self, name: str, key: str, value: Any) -> Any:
        """Return the first value that was ever given under this name. It is saved as `key`."""
        return saved(self / f"cells/{name}.json", "", lambda: {key: value})[key]

    def kept_plan(self, planned: Recipe, name: str = "plan") -> Recipe:
        """Return the plan that the study began with, since another machine may plan differently."""
        return build_recipe(self.kept(name, "recipe", planned.draft()))

    def write_tables(self, results: pd.DataFrame, **tables: pd.DataFrame) -> None:
        """Write results.csv, with a row for each seed, and each table as NAME.csv and NAME.md."""
        write_csv(self / "results.csv", results)
        for name, table in tables.items():
            write_csv(self / f"{name}.csv", table)
            write_text(self / f"{name}.md", _markdown(table))


class Experiment:
    """A job's data, loaded once, to train models on that need not be kept as runs."""

    def __init__(
        self, job: Job, recipe: Recipe, store: Path | None = None, watch: Watch = lambda _: {}
    ) -> None:
        data, self.start = load_job_data(job, recipe)
        self.domains, self.runner = data.domains, Runner(recipe, store, watch=watch)

    def trained(self, stages: tuple[Stage, ...]) -> Model:
        """Train a model. Any stage that the store already holds is not trained again."""
        return self.runner.run(self.start, stages, self.domains).model


def split_labelled(items: Items, share: float, purpose: str) -> tuple[Items, Items]:
    """Split off `share` of each class, and return it and the rest.

    The split is the same for every seed, as in both papers.
    """
    if not 0 < share <= 1:
        raise AcclimateError(f"--label-fraction must be above 0 and at most 1, not {share:g}.")
    chosen = stratified_sample(pd.factorize(items.known_labels)[0], share, purpose, least=1)
    return items.select(np.flatnonzero(chosen)), items.select(np.flatnonzero(~chosen))


def require_seeds(seeds: int) -> None:
    if seeds < 1:
        raise AcclimateError(f"--seeds must be at least 1, not {seeds}.")


def summarise(results: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """Return a row for each value of `keys`, with scores as 'mean ± deviation' in percent."""

    def spread(scores: pd.Series) -> str:
        known = 100 * scores.dropna().astype(float)
        if known.empty:
            return "collapsed"
        text = f"{known.mean():.1f}" + (f" ± {known.std():.1f}" if len(known) > 1 else "")
        return text + (f" ({scores.isna().sum()} collapsed)" if scores.isna().any() else "")

    return results.drop(columns="seed").groupby(list(keys), sort=False).agg(spread).reset_index()


def paired_gains(scores: pd.DataFrame, pairs: Iterable[tuple[str, str]]) -> pd.DataFrame:
    """Return by how many points the first of each pair of columns beats the second.

    A row is a seed. Both models start from that seed's weights and data order, so the interval is
    a paired t-interval.
    """
    rows = []
    for first, second in pairs:
        if first in scores and second in scores:
            gains = 100 * (scores[first].astype(float) - scores[second].astype(float)).dropna()
            count, mean = len(gains), gains.mean()
            reach = stdtrit(count - 1, 0.975) * gains.sem()
            interval = f"{mean - reach:+.1f} to {mean + reach:+.1f}" if count > 1 else ""
            gain = f"{mean:+.1f}" if count else ""
            rows.append((f"{first} over {second}", gain, interval, count))
    return pd.DataFrame(rows, columns=["comparison", "gain", "95% interval", "seeds"])


def _markdown(table: pd.DataFrame) -> str:
    rows = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    escapes = str.maketrans({mark: "\\" + mark for mark in "\\|<>[]*`"})
    return "".join(f"| {' | '.join(str(x).translate(escapes) for x in row)} |\n" for row in rows)


def published(benchmark: str, setting: str, method: str) -> str:
    """Return the accuracy that the paper reports, in percent, or "" if it reports none."""
    table = pd.read_csv(Path(__file__).with_name("published.csv"), comment="#", dtype=str)
    return table.set_index(["benchmark", "setting", "method"])["accuracy"].get(
        (benchmark, setting, method), ""
    )
