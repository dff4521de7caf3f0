"""Leaving out what a column of dates cannot tell about the target.

Later data has later dates. Whatever weight a model gives them by chance then pushes every target
row the same way, which no other idle column does.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from acclimate.data.dataset import Dataset
from acclimate.data.items import Items
from acclimate.data.tables import is_among, listing
from acclimate.modalities.tables import dates
from acclimate.modalities.tables.layout import Column, Dates, TableFormat
from acclimate.runtime.progress import warn
from acclimate.runtime.seeding import numpy_generator

SAMPLE = 20_000
BINS = {"year": 12, "week": 7, "day": 12}
TREND_BINS = 5
PERMUTATIONS, DEVIATIONS = 100, 4


def _quantiles(values: np.ndarray, count: int) -> np.ndarray:
    return np.asarray(pd.Series(values).rank(pct=True).mul(count).fillna(-1).to_numpy(), float)


def _tells(places: np.ndarray, classes: np.ndarray) -> bool:
    """Whether chi-squared, with `places` rounded up to bins, is beyond that of shuffled labels."""
    bins = pd.factorize(np.ceil(places), use_na_sentinel=False)[0]
    expected = np.outer(np.bincount(bins), np.bincount(classes)).ravel()

    def dependence(numbers: np.ndarray) -> float:
        counts = np.bincount(bins * (classes.max() + 1) + numbers, minlength=len(expected))
        return float((counts**2 / expected).sum())

    generator = numpy_generator("idle dates", "chance")
    chance = [dependence(generator.permutation(classes)) for _ in range(PERMUTATIONS)]
    return bool(dependence(classes) > np.mean(chance) + DEVIATIONS * np.std(chance) + 1e-9)


def _lies_beyond(target: Items | None, name: str, source: Dates) -> bool:
    """Whether nearly all the target is later, or earlier, than the source."""
    if target is None or not isinstance(frame := target.content, pd.DataFrame):
        return False
    if not (found := [column for column in frame.columns if is_among(column, [name])]):
        return False
    cells = frame[name if name in found else found[0]]
    days = dates.read_days(cells.iloc[:: 1 + len(cells) // SAMPLE], source.day_first).values
    is_within = (days >= source.first) & (days <= source.last)
    return bool(is_within.sum() < 0.1 * np.isfinite(days).sum())


def _useful_part(
    column: Column, cells: pd.Series, classes: np.ndarray, target: Items | None
) -> Column:
    assert column.dates
    days = dates.read_days(cells, column.dates.day_first).values
    cycles = tuple(
        cycle
        for cycle in column.dates.cycles
        if _tells((days / dates.CYCLE_DAYS[cycle] % 1 * BINS[cycle] + 1e-6) // 1, classes)
    )
    # Beyond the source's range all dates count as its end, so the trend tells no rows apart.
    is_beyond = _lies_beyond(target, column.name, column.dates)
    has_trend = not is_beyond and _tells(_quantiles(days, TREND_BINS), classes)
    flat = {} if has_trend else {"first": column.median, "last": column.median}
    kept = column.dates.model_copy(update={"cycles": cycles, **flat})
    return column.model_copy(update={"dates": kept})


def without_idle_dates(
    layout: TableFormat, frame: pd.DataFrame, sources: Sequence[Items], dataset: Dataset
) -> TableFormat:
    """`frame` holds the rows of `sources` in turn. An idle date stays, as a constant."""
    if not any(column.dates for column in layout.columns):
        return layout
    rows = numpy_generator("idle dates").permutation(len(frame))[:SAMPLE]
    labels = np.concatenate([dataset.task.encode(source) for source in sources])
    classes = pd.factorize(dataset.task.strata(labels)[rows])[0]
    columns = tuple(
        _useful_part(column, frame[column.name].iloc[rows], classes, dataset.target)
        if column.dates
        else column
        for column in layout.columns
    )
    idle = [
        column.name
        for column in columns
        if column.dates and column.dates.first == column.dates.last and not column.dates.cycles
    ]
    if idle:
        warn(
            f"Not learning from dates in {sources[0].name} that say nothing about the target's "
            f"labels: {listing(idle)}."
        )
    return layout.model_copy(update={"columns": columns})
