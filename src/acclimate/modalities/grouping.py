"""Settling how a dataset's source is split: by what the user stated, or by what it came in."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.dataset import Dataset
from acclimate.data.groups import grouped, with_groups
from acclimate.data.items import Items
from acclimate.data.reading_options import Reading
from acclimate.data.splitters import GROUP_FOLDS
from acclimate.errors import AcclimateError
from acclimate.runtime.progress import warn


def _times(dataset: Dataset) -> pd.Series | None:
    """Of the sources' items, indexed by the times as they are written."""
    column = dataset.reading.time_column
    if not column or dataset.reading.has_rows_of_steps:
        return None
    from acclimate.modalities.tables.times import read_times

    parts = []
    for items in dataset.sources:
        if items.margins.times is None:
            raise AcclimateError(f"--time-column names {column!r}, which is not in {items.name}.")
        parts.append(items.margins.times)
    cells = pd.concat(parts, ignore_index=True)
    times = read_times(cells)
    if len(bad := np.flatnonzero(~np.isfinite(times))):
        raise AcclimateError(
            f"Column {column!r} of {dataset.sources[0].name} must hold numbers, dates or times, "
            f"but data row {bad[0] + 1} is {str(cells[bad[0]])[:40]!r} ({len(bad):,} such in all)."
        )
    if not np.ptp(times):
        raise AcclimateError(
            f"Column {column!r} of {dataset.sources[0].name} holds only one time, so it cannot "
            "order the rows."
        )
    return pd.Series(times, cells.astype(str).str.removesuffix(" 00:00:00"))


def with_given_groups(
    sources: Sequence[Items], target: Items | None, groups: Any, reading: Reading
) -> tuple[tuple[Items, ...], Items | None]:
    """`groups` has one for each item of the sources, or is a pair: theirs, and the target's."""
    if groups is None:
        return tuple(sources), target
    if reading.group_column:
        raise AcclimateError("Give groups= or group_column=, not both.")
    if isinstance(groups, str):
        raise AcclimateError("groups= takes a group for each item. Name a column in group_column=.")
    is_pair = isinstance(groups, tuple) and len(groups) == 2 and not np.isscalar(groups[0])
    of_source, of_target = groups if is_pair else (groups, None)
    if of_target is not None and target:
        (target,) = with_groups([target], of_target)
    return tuple(with_groups(sources, of_source)), target


def _in_spans(items: Items, by_class: bool) -> Items:
    """Runs of each recording's windows of a class. Neighbours are too alike to part at random."""
    keys = [items.groups, items.known_labels] if by_class else [items.groups]
    places = pd.Series(np.arange(len(items))).groupby(keys)
    spans = places.cumcount() * GROUP_FOLDS // places.transform("size")
    return replace(items, groups=np.array([f"span {span + 1}" for span in spans], object))


def with_grouping(dataset: Dataset, are_given: bool) -> Dataset:
    """`are_given` is whether the items' groups came from `with_given_groups`."""
    reading, times = dataset.reading, _times(dataset)
    if (
        not (are_given or reading.group_column)
        and dataset.target
        and dataset.target.groups is not None
    ):
        # Only stated groups are adapted to one by one. A recording is often of a single class.
        dataset = replace(dataset, target=replace(dataset.target, groups=None))
    column = None if times is None else reading.time_column
    if reading.group_column and any(items.groups is not None for items in dataset.sources):
        column = reading.group_column
    elif reading.group_column:
        warn(f"Only the target has the column {reading.group_column!r}, so it splits no source.")
    strata = dataset.task.strata(dataset.labels)
    is_stated = bool(column) or are_given
    sources, grouping = grouped(dataset.sources, strata, is_stated, column, times)
    if grouping is None and reading.window:
        warn(
            "The source has too few recordings of each class to hold whole ones out, so parts of "
            "each are. Its accuracy may be higher than on a new recording."
        )
        spanned = [_in_spans(items, bool(dataset.task.classes)) for items in dataset.sources]
        sources, grouping = grouped(spanned, strata, False)
    return replace(dataset, sources=sources, grouping=grouping)
