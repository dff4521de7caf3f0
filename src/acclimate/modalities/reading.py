"""From what the user gives to `Items`: open it, decide its kind, and let that kind read it.

`read` does so for one input, and `read_dataset` for all the inputs of a run.
"""

import difflib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from acclimate.console import say, warn, warning_only_if
from acclimate.data import inputs, roles
from acclimate.data.dataset import Dataset
from acclimate.data.inputs import Array, Container, Folder, Input, Manifest, Table
from acclimate.data.items import Items
from acclimate.data.label_files import label_file_if_any, labelled_by
from acclimate.data.labels import joined_by_index
from acclimate.data.numbers import FEW_ROWS
from acclimate.data.options import DEFAULT_READING, Reading
from acclimate.data.splitters import GROUP_FOLDS, as_strata, grouped, with_groups
from acclimate.data.table_files import CELLS_AT_ONCE
from acclimate.data.tables import ROWS_SAMPLED, check_cells, find_column, listing
from acclimate.data.user_predictions import read_user_predictions
from acclimate.errors import AcclimateError
from acclimate.extras import require
from acclimate.modalities.base import Modality, Reader
from acclimate.modalities.images.reader import ImageReader, holds_images
from acclimate.modalities.series.reader import SeriesReader, holds_series
from acclimate.modalities.sound.reader import SoundReader, holds_clips
from acclimate.modalities.tables.cells import read_times
from acclimate.modalities.tables.modality import TableReader
from acclimate.modalities.text.reader import TextReader, holds_text
from acclimate.models.formats import InputFormat
from acclimate.models.tasks.choice import task_for

# The kinds of data

IMAGES, TABLE, SOUND = ImageReader(), TableReader(), SoundReader()
TEXT, SERIES = TextReader(), SeriesReader()
READERS: dict[str, Reader] = {one.kind: one for one in (IMAGES, TABLE, TEXT, SOUND, SERIES)}
BY_ARRAY_KEY = {reader.array_key: reader for reader in READERS.values() if reader.array_key}
MAX_NUMBERS_BESIDE_CLIPS = 12
"""A table of clips may have this many numeric columns, such as times, folds and speakers. More are
taken to be features, since the smallest usual set has 13 cepstral coefficients."""


def reader_of(kind: str) -> Reader:
    """Return the reader for the `kind` of some `Items`, a `Dataset` or a model's layout."""
    if kind not in READERS:
        raise AcclimateError(f"This acclimate has no models of kind {kind!r}. Upgrade acclimate.")
    return READERS[kind]


def modality_of(kind: str) -> Modality[Any]:
    """Import all that belongs to a kind of data. Any kind but a table needs an extra."""
    reader = reader_of(kind)
    if reader is not TABLE:
        require(kind if reader in (TEXT, SOUND) else "torch", f"Working with {reader.called}")
    return reader.modality()


def recognise(container: Container, reading: Reading) -> Reader:
    """Decide which kind of data an input holds, and return the reader for that kind."""
    if isinstance(container, Table):
        return _kind_of_table(container, reading)
    if isinstance(container, Array):
        return _kind_of_array(container, reading)
    shares = {reader: container.share(reader.suffixes) for reader in (IMAGES, TEXT, SOUND)}
    shares[TEXT] /= 2  # Captions and notes lie beside images and clips.
    # Listed files of no known suffix are tried as images, which are decoded by their content.
    if any(shares.values()) or isinstance(container, Manifest):
        return max(shares, key=shares.__getitem__)
    name, nouns = container.name, " or ".join(reader.noun for reader in shares)
    if Path(name).parent != container.root:
        found = f", only {listing(container.files, 3)}" if container.files else ""
        raise AcclimateError(f"There are no {nouns} in {name}{found}.")
    raise AcclimateError(
        f"Cannot use {name}. Give a folder or an archive of {nouns}, a table (.csv, .tsv, .xlsx, "
        ".jsonl or .parquet) or an .npz file."
    )


def _kind_of_table(table: Table, reading: Reading) -> Reader:
    pictures = _files_to_learn_from(table, IMAGES, inputs.MAX_NUMBERS_BESIDE_FILES)
    clips = _files_to_learn_from(table, SOUND, MAX_NUMBERS_BESIDE_CLIPS)
    if holds_images(table) or (pictures and pictures.found):
        return IMAGES
    if reading.text_columns:
        return TEXT
    if holds_clips(table) or (clips and clips.found):
        return SOUND
    if reading.has_rows_of_steps or holds_series(table):
        return SERIES
    if holds_text(table, reading):
        return TEXT
    # Files that are listed but missing are still read, so that the user is told about them.
    return IMAGES if pictures else SOUND if clips else TABLE


def _files_to_learn_from(table: Table, reader: Reader, most_numbers: int) -> Manifest | None:
    """Return the files of one kind that a table lists, unless its other columns are features."""
    listed = table.listed_files(reader.suffixes)
    if listed and (count := table.count_number_columns()) > most_numbers:
        warn(
            f"{table.name} lists files such as {listed.files[0]!r}, but has {count} columns of "
            "numbers, so it is read as a table. To learn from the files, name their column 'path'."
        )
        return None
    return listed


def _kind_of_array(array: Array, reading: Reading) -> Reader:
    shape = array.shape
    if array.key:
        return BY_ARRAY_KEY[array.key]
    if len(shape) in (3, 4) and array.dtype == np.uint8:
        return IMAGES
    if holds_clips(array):
        return SOUND
    if (reading.window and array.dtype.kind in "fiu") or holds_series(array):
        return SERIES
    if len(shape) == 3 and shape[1] != shape[2]:  # Anything square is more likely an image.
        return SERIES
    if len(shape) in (3, 4) or holds_images(array):
        return IMAGES
    if len(shape) == 2 or holds_text(array, reading):
        return TABLE if len(shape) == 2 else TEXT
    nouns = " or ".join(reader.noun for reader in READERS.values())
    raise AcclimateError(f"The shape of {array.name} is {shape}; expected {nouns}.")


# One input


def read(
    given: Input | Container,
    *,
    labelled: bool,
    reading: Reading = DEFAULT_READING,
    like: str | None = None,
    is_source: bool = False,
) -> Items:
    """Read one input. `like` is the kind to read it as: the source's, or the model's."""
    if isinstance(given, Items):
        if like and given.kind != like:
            raise _other_kind(given.name, reader_of(given.kind), reader_of(like))
        return given if labelled else replace(given, labels=None)
    container = inputs.open_input(given, labelled, reading, [*BY_ARRAY_KEY], is_source or not like)
    items = _items(container, reading, like)
    return roles.checked_labelled(items, reading, is_source) if labelled else items


def read_in_parts(given: Input, reading: Reading, like: str) -> Iterator[Items]:
    """Yield the unlabelled items of `read`, with few of a long table's rows in memory at once."""
    part = None
    if reader_of(like).item_in_each_row and isinstance(given, str | os.PathLike):
        for part in inputs.open_in_parts(Path(given), reading):
            yield _items(part, reading, like)
    if part is None:
        yield read(given, labelled=False, reading=reading, like=like)


def _items(container: Container, reading: Reading, like: str | None) -> Items:
    reader = reader_of(like) if like else recognise(container, reading)
    if isinstance(container, Folder):
        items = container.items(reader.kind, reader.suffixes, reader.noun)
    elif isinstance(container, Manifest):
        is_of_kind = reader in (IMAGES, SOUND) or container.share(reader.suffixes)
        items = container.listed(reader.kind) if is_of_kind else None
    elif (items := reader.read(container, reading)) and not items.metadata.roles:
        items = replace(items, metadata=replace(items.metadata, roles=container.metadata.roles))
    if items is None:
        raise _other_kind(container.name, recognise(container, reading), reader)
    if reading.window and reader is not SERIES:
        raise AcclimateError(
            f"--window is for time series, and {items.name} holds {reader.called}."
        )
    if not len(items):
        raise AcclimateError(f"There are no rows in {items.name}.")
    return replace(items, encoding=reading.encoding)


def _other_kind(name: str, held: Reader, wanted: Reader) -> AcclimateError:
    return AcclimateError(f"Expected {wanted.called}, but {name} holds {held.called}.")


# The inputs of a run


def read_dataset(
    sources: Input | list[Input],
    target: Input | None,
    labelled_target: Input | None = None,
    reading: Reading = DEFAULT_READING,
    like: str | None = None,
    user_predictions: Any = None,
    groups: Any = None,
) -> Dataset:
    """Read a run's inputs, and check them against each other.

    The first source decides the kind of all the rest. `user_predictions` are for the target.
    `groups` has one for each item of the sources, or is a pair: theirs, and the target's.
    """
    given = sources if isinstance(sources, list) else [sources]
    if not given:
        raise AcclimateError("Give at least one labelled source.")
    source, reading = settle_meaning_of_rows(given[0], reading)
    first = read(source, labelled=True, reading=reading, like=like, is_source=True)
    read_alike = partial(read, reading=reading, like=first.kind)
    labelled = (first, *(read_alike(other, labelled=True, is_source=True) for other in given[1:]))
    unlabelled = None if target is None else read_alike(target, labelled=False)
    if groups is not None:
        is_pair = isinstance(groups, tuple) and len(groups) == 2 and not np.isscalar(groups[0])
        labelled = _with_given_groups(labelled, groups[0] if is_pair else groups, reading)
        if is_pair and groups[1] is not None and unlabelled:
            (unlabelled,) = _with_given_groups([unlabelled], groups[1], reading)
    labelled = tuple(map(roles.without_weightless, labelled))

    task_type, notices = task_for(labelled[0], reading.task)
    task = task_type.of(labelled)
    _check_renames(reading.rename_label or {}, task.classes)
    for notice in notices:
        warn(notice)
    roles.check_stated_columns(reading, first, unlabelled)
    if file := label_file_if_any(labelled_target, reading):
        labelled_target = labelled_by(file, unlabelled, partial(task.labels_in_file, may_add=True))
    taught = None if labelled_target is None else read_alike(labelled_target, labelled=True)
    if taught:
        with warning_only_if(lambda message: taught.name in message):
            task = task_type.of([*labelled, taught])
    dataset = Dataset(labelled, unlabelled, taught, reading, task=task, notices=notices)
    if user_predictions is not None:
        predictions = read_user_predictions(user_predictions, unlabelled, task.classes, reading)
        dataset = replace(dataset, user_predictions=predictions)
    return with_grouping(dataset, groups is not None)


def settle_meaning_of_rows(source: Input, reading: Reading) -> tuple[Input | Container, Reading]:
    """Decide whether --id-column with --time-column means time series, and tell the user.

    It does if the source has several rows for each id. The source is returned open if it need not
    be read again. The run stores the decision, since a later input may be too small to show it.
    """
    if not reading.has_rows_of_steps or reading.window or isinstance(source, Items):
        return source, reading
    opened = inputs.open_input(source, True, reading, [*BY_ARRAY_KEY])
    if isinstance(opened, Array):
        return opened, reading
    rows = opened.frame if isinstance(opened, Table) else pd.DataFrame()
    column = find_column(rows, str(reading.id_column))
    if column and 2 * (count := rows[column].nunique()) <= len(rows):
        say(
            f"Reading {opened.name} as {count:,} time series, one for each {column!r}, because "
            "--id-column comes with --time-column. To predict each row instead, leave out "
            f"--id-column, and pass --group-column {column} or --drop {column}."
        )
        return opened, reading
    say(
        f"Reading each row of {opened.name} as one item, in the order of {reading.time_column!r}. "
        f"For time series, --id-column must name a column that repeats on every step of a series."
    )
    return source, reading.model_copy(update={"rows_are_items": True})


def _with_given_groups(inputs: Sequence[Items], groups: Any, reading: Reading) -> tuple[Items, ...]:
    """Apply `groups=`, which is joined to the rows by its index if they all have one."""
    if reading.group_column:
        raise AcclimateError("Give groups= or group_column=, not both.")
    if isinstance(groups, str):
        raise AcclimateError("groups= takes a group for each item. Name a column in group_column=.")
    indexes = [items.metadata.index for items in inputs if items.metadata.index is not None]
    if len(indexes) == len(inputs):
        index = indexes[0].append(indexes[1:])
        groups = joined_by_index(groups, [index], DEFAULT_READING, inputs[0].name, "groups")
    return with_groups(inputs, groups)


def _check_renames(renames: dict[str, str], classes: Sequence[str]) -> None:
    others = [name for name in classes if name not in renames.values()]
    for old, new in renames.items():
        if new not in classes:
            raise AcclimateError(
                f"--rename-label names {old!r} and {new!r}, but neither is a class of the source. "
                f"Its classes are {listing(classes, 10) or 'numbers, which have no names'}."
            )
        if close := difflib.get_close_matches(old, others, n=1, cutoff=0.8):
            warn(f"--rename-label renames {old!r}, but not the similar class {close[0]!r}.")


# How the source is split


def with_grouping(dataset: Dataset, are_given: bool) -> Dataset:
    """Decide which items of the source are held out together. `are_given` is for `groups=`."""
    reading, target, times = dataset.reading, dataset.target, _times(dataset)
    if target and target.groups is not None and not (are_given or reading.group_column):
        # Only stated groups are adapted to one by one. A recording is often of a single class.
        target = replace(target, groups=None)
    column = None if times is None else reading.time_column
    if reading.group_column and any(items.groups is not None for items in dataset.sources):
        column = reading.group_column
    elif reading.group_column:
        warn(f"The source has no column {reading.group_column!r}, so it is not split by it.")
    strata = as_strata(dataset.labels)
    sources, grouping = grouped(dataset.sources, strata, bool(column) or are_given, column, times)
    if grouping is None and reading.window:
        warn(
            "The source has too few recordings of each class to hold out whole recordings, so "
            "parts of each one are held out. The accuracy that is measured on them may be higher "
            "than the accuracy on a new recording."
        )
        spanned = [_in_spans(items, bool(dataset.classes)) for items in dataset.sources]
        sources, grouping = grouped(spanned, strata, False)
    return replace(dataset, sources=sources, target=target, grouping=grouping)


def _times(dataset: Dataset) -> pd.Series | None:
    """Return the time of each source item as a number, indexed by the time as it is written."""
    column = dataset.reading.time_column
    if not column or dataset.reading.has_rows_of_steps:
        return None
    parts = [roles.stated_column("--time-column", column, items) for items in dataset.sources]
    cells = pd.concat(parts, ignore_index=True)
    times, name = read_times(cells), dataset.sources[0].name
    check_cells(cells, ~np.isfinite(times), name, "numbers, dates or times")
    if not np.ptp(times):
        raise AcclimateError(
            f"Column {column!r} of {name} holds only one time, so it cannot order the rows."
        )
    return pd.Series(times, cells.astype(str).str.removesuffix(" 00:00:00"))


def _in_spans(items: Items, by_class: bool) -> Items:
    """Group each recording's windows into spans. Neighbours are too alike to split at random."""
    keys = [items.groups, items.known_labels] if by_class else [items.groups]
    places = pd.Series(np.arange(len(items))).groupby(keys)
    spans = places.cumcount() * GROUP_FOLDS // places.transform("size")
    return replace(items, groups=np.array([f"span {span + 1}" for span in spans], object))


# A sample of an input's columns as they came, to describe it and to compare others with


def sampled_positions(count: int, layout: InputFormat, most: int = ROWS_SAMPLED) -> np.ndarray:
    """Choose at most `most` of `count` items, and fewer of a wide table."""
    most = min(most, max(CELLS_AT_ONCE // max(1, len(layout.groups)), FEW_ROWS))
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def sampled_columns(
    inputs: Sequence[Items], layout: InputFormat, most: int = ROWS_SAMPLED
) -> dict[str, pd.Series]:
    """Sample all the inputs together. The result is empty for data that has no named parts."""
    chosen, parts = sampled_positions(sum(map(len, inputs)), layout, most), []
    for items in inputs:
        if len(positions := chosen[chosen < len(items)]):
            parts.append(modality_of(layout.kind).named_columns.values(items, layout, positions))
        chosen = chosen[len(positions) :] - len(items)
    if len(parts) <= 1:
        return parts[0] if parts else {}
    return {name: _concatenated([part[name] for part in parts]) for name in parts[0]}


def _concatenated(parts: list[pd.Series]) -> pd.Series:
    if isinstance(parts[0].dtype, pd.CategoricalDtype):
        named = [part.cat.set_categories(part.cat.categories.astype(object)) for part in parts]
        return pd.Series(union_categoricals(named))
    return pd.concat(parts, ignore_index=True)
