"""From what the user gives to `Items`: open it once, find whose it is, and let that kind read."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from acclimate.console import warn, warning_only_if
from acclimate.data.dataset import Dataset
from acclimate.data.inputs import (
    Array,
    Container,
    Folder,
    Input,
    is_stored_table,
    open_in_parts,
    open_input,
)
from acclimate.data.items import Items, Margins
from acclimate.data.label_files import labelled_by, sheet_if_any
from acclimate.data.options import DEFAULT_READING, Reading
from acclimate.data.roles import (
    check_exist,
    check_stated_columns,
    checked_weights,
    without_totals,
    without_weightless,
)
from acclimate.data.splitters import GROUP_FOLDS, grouped, with_groups
from acclimate.data.tables import find_column, listing
from acclimate.data.user_predictions import read_own_predictions
from acclimate.errors import AcclimateError
from acclimate.modalities.base import Modality, Reader
from acclimate.modalities.images.reader import ImageReader
from acclimate.modalities.series.reader import SeriesReader
from acclimate.modalities.sound.reader import SoundReader
from acclimate.modalities.tables.modality import TableReader
from acclimate.modalities.text.reader import TextReader
from acclimate.models.formats import InputFormat
from acclimate.models.tasks.choice import task_for

# Settling how a dataset's source is split: by what the user stated, or by what it came in.


def _times(dataset: Dataset) -> pd.Series | None:
    """Of the sources' items, indexed by the times as they are written."""
    column = dataset.reading.time_column
    if not column or dataset.reading.has_rows_of_steps:
        return None
    from acclimate.modalities.tables.cells import read_times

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


# Every kind of data. Of two equal claims on an input, the earlier wins.

_KINDS = [ImageReader(), TableReader(), TextReader(), SoundReader(), SeriesReader()]
READERS: dict[str, Reader] = {reader.kind: reader for reader in _KINDS}


def reader_of(kind: str) -> Reader:
    """`kind` is that of some `Items`, a `Dataset` or a model's layout."""
    if kind not in READERS:
        raise AcclimateError(f"This acclimate has no models of kind {kind!r}. Upgrade acclimate.")
    return READERS[kind]


def modality_of(kind: str) -> Modality[Any]:
    """Any kind but a table imports torch."""
    return reader_of(kind).modality()


# From what the user gives to `Items`: open it once, find whose it is, and let that kind read.


def _unrecognised(container: Container) -> AcclimateError:
    name = container.name
    if isinstance(container, Array):
        nouns = " or ".join(reader.noun for reader in READERS.values())
        return AcclimateError(f"The shape of {name} is {container.shape}; expected {nouns}.")
    nouns = " or ".join(reader.noun for reader in READERS.values() if reader.suffixes)
    if isinstance(container, Folder) and Path(name).parent != container.root:
        found = f", only {listing(container.files, 3)}" if container.files else ""
        return AcclimateError(f"There are no {nouns} in {name}{found}.")
    return AcclimateError(
        f"Cannot use {name}. Give a folder or an archive of {nouns}, a table (.csv, .tsv, .xlsx, "
        ".jsonl or .parquet) or an .npz file."
    )


def recognise(container: Container, reading: Reading) -> Reader:
    claims = {kind: reader.claim(container, reading) for kind, reader in READERS.items()}
    best = max(claims, key=claims.__getitem__)
    if not claims[best]:
        raise _unrecognised(container)
    return READERS[best]


def _other_kind(name: str, held: str, wanted: str) -> AcclimateError:
    return AcclimateError(
        f"Expected {reader_of(wanted).called}, like the source, but {name} holds "
        f"{reader_of(held).called}."
    )


def read(
    given: Input,
    *,
    labelled: bool,
    reading: Reading = DEFAULT_READING,
    like: str | None = None,
    is_source: bool = False,
) -> Items:
    """`like` is the kind to read it as: the source's, or the model's."""
    if isinstance(given, Items):
        if like and given.kind != like:
            raise _other_kind(given.name, given.kind, like)
        return given if labelled else replace(given, labels=None)
    keys = [reader.array_key for reader in READERS.values() if reader.array_key]
    container = open_input(given, labelled, reading, keys, is_source or like is None)
    items = _items(container, labelled, reading, like)
    items = without_totals(items) if labelled else items
    if items.labels is not None and reading.rename_label:
        codes, names = pd.factorize(items.labels)
        items = replace(items, labels=np.array([*map(reading.renamed, names)], object)[codes])
    return _weighted(items, reading) if is_source and reading.weight_column else items


def _weighted(source: Items, reading: Reading) -> Items:
    column, aside = str(reading.weight_column), source.margins.aside
    check_exist("--weight-column", [column], [source])
    if aside is None or reading.has_rows_of_steps:
        raise AcclimateError(
            "--weight-column needs one row for each item, and here a row is one time step."
        )
    where = f"column {column!r} of {source.name}"
    return replace(source, weights=checked_weights(aside[find_column(aside, column)], where))


def read_in_parts(given: Input, reading: Reading, like: str) -> Iterator[Items]:
    """The unlabelled items of `read`, with few of a long table's rows in memory at once."""
    is_read = False
    if reader_of(like).item_in_each_row and is_stored_table(given):
        for part in open_in_parts(Path(given), reading):
            yield _items(part, False, reading, like)
            is_read = True
    if not is_read:
        yield read(given, labelled=False, reading=reading, like=like)


def _items(container: Container, labelled: bool, reading: Reading, like: str | None) -> Items:
    reader = reader_of(like) if like else recognise(container, reading)
    items = reader.read(container, reading)
    if items is None:
        raise _other_kind(container.name, recognise(container, reading).kind, reader.kind)
    if not isinstance(container, Folder) and container.margins.roles and not items.margins.roles:
        items = replace(items, margins=Margins(container.margins.roles))  # Many rows to an item.
    if reading.window and not reader.cuts_windows:
        raise AcclimateError(
            f"--window is for time series, and {items.name} holds {reader.called}."
        )
    if not len(items):
        raise AcclimateError(f"There are no rows in {items.name}.")
    if labelled and items.labels is None:
        raise AcclimateError(
            f"There are no labels in {items.name}. Give a pair (inputs, labels), or an .npz file "
            "with a 'labels' array."
        )
    return items


def read_dataset(
    sources: Input | list[Input],
    target: Input | None,
    labelled_target: Input | None = None,
    reading: Reading = DEFAULT_READING,
    like: str | None = None,
    own: Any = None,
    groups: Any = None,
) -> Dataset:
    """The first source settles the kind of all the rest. `own` are the user's predictions."""
    given = sources if isinstance(sources, list) else [sources]
    if not given:
        raise AcclimateError("Give at least one labelled source.")
    first = read(given[0], labelled=True, reading=reading, like=like, is_source=True)

    def read_alike(other: Input, labelled: bool = True, is_source: bool = False) -> Items:
        return read(other, labelled=labelled, reading=reading, like=first.kind, is_source=is_source)

    labelled = (first, *(read_alike(other, is_source=True) for other in given[1:]))
    unlabelled = None if target is None else read_alike(target, labelled=False)
    labelled, unlabelled = with_given_groups(labelled, unlabelled, groups, reading)
    labelled = tuple(map(without_weightless, labelled))
    task_type, notices = task_for(labelled[0], reading.task)
    task = task_type.of(labelled)
    for old, new in (renames := reading.rename_label or {}).items():
        if new not in task.classes:
            raise AcclimateError(
                f"--rename-label names {old!r} and {new!r}, but neither is a class of the source. "
                f"Its classes are {listing(task.classes, 10) or 'numbers, which have no names'}."
            )
        others = [name for name in task.classes if name not in renames.values()]
        if close := difflib.get_close_matches(old, others, n=1, cutoff=0.8):
            warn(f"--rename-label names {old!r}, and the class {close[0]!r} is left as it is.")
    for notice in notices:
        warn(notice)
    check_stated_columns(reading, first, unlabelled)
    if sheet := sheet_if_any(labelled_target, reading):
        labelled_target = labelled_by(sheet, unlabelled, partial(task.sheet_labels, may_add=True))
    taught = None if labelled_target is None else read_alike(labelled_target)
    if taught:
        with warning_only_if(lambda message: taught.name in message):
            task = task_type.of([*labelled, taught])
    dataset = Dataset(labelled, unlabelled, taught, reading, task=task, notices=notices)
    dataset = with_grouping(dataset, groups is not None)
    if own is None:
        return dataset
    return replace(dataset, own=read_own_predictions(own, unlabelled, dataset.classes, reading))


# A sample of any input's columns as they came, to describe it and to compare others with.

MOST_CELLS, MOST_ROWS, FEWEST_ROWS = 2_000_000, 2000, 200


def _joined(parts: list[pd.Series]) -> pd.Series:
    if isinstance(parts[0].dtype, pd.CategoricalDtype):
        named = [part.cat.set_categories(part.cat.categories.astype(object)) for part in parts]
        return pd.Series(union_categoricals(named))
    return pd.concat(parts, ignore_index=True)


def sampled_positions(count: int, layout: InputFormat, most: int = MOST_ROWS) -> np.ndarray:
    most = min(most, max(MOST_CELLS // max(1, len(layout.groups)), FEWEST_ROWS))
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def sampled_columns(
    inputs: Sequence[Items], layout: InputFormat, most: int = MOST_ROWS
) -> dict[str, pd.Series]:
    """Of the items of all `inputs` together. It is empty for data that has no named parts."""
    sizes = [len(items) for items in inputs]
    chosen, parts = sampled_positions(sum(sizes), layout, most), []
    for items, start in zip(inputs, np.cumsum([0, *sizes]), strict=False):
        if len(own := chosen[(chosen >= start) & (chosen < start + len(items))] - start):
            parts.append(modality_of(layout.kind).raw_columns(items, layout, own))
    if len(parts) <= 1:
        return parts[0] if parts else {}
    return {name: _joined([part[name] for part in parts]) for name in parts[0]}
