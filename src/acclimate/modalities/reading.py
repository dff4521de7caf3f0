"""From what the user gives to `Items`: open it once, find whose it is, and let that kind read."""

import difflib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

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
from acclimate.data.items import Items
from acclimate.data.margins import Margins
from acclimate.data.own_predictions import read_own_predictions
from acclimate.data.reading_options import DEFAULT_READING, Reading
from acclimate.data.sheets import labelled_by, sheet_if_any
from acclimate.data.stated_columns import check_exist, check_stated_columns
from acclimate.data.tables import find_column, listing
from acclimate.data.totals import without_totals
from acclimate.data.weights import checked_weights, without_weightless
from acclimate.errors import AcclimateError
from acclimate.modalities.base import Reader
from acclimate.modalities.grouping import with_given_groups
from acclimate.modalities.grouping import with_grouping as with_grouping
from acclimate.modalities.registry import READERS, reader_of
from acclimate.runtime.progress import warn, warning_only_if
from acclimate.tasks.registry import task_for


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
