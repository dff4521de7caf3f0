"""Series from a table with one row for each time step of each item."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from acclimate.data.groups import group_names
from acclimate.data.inputs import Table, class_name, class_names
from acclimate.data.labels import one_each
from acclimate.data.numbers import decimal_mark_of, read_numbers
from acclimate.data.reading_options import Reading
from acclimate.data.tables import find_column, listing
from acclimate.errors import AcclimateError
from acclimate.modalities.series import windows
from acclimate.modalities.series.reading import MOST_STEPS, TimedItems, interpolated
from acclimate.modalities.tables.times import read_times
from acclimate.runtime.progress import warn

ROW_NUMBERS = ("", "Unnamed: 0")
"""The names of the index column that pandas writes."""
LONGEST_RECORDING = 100_000_000
"""In steps, with its gaps."""
ON_GRID = 0.25
"""A time this close to a whole step, in steps, is that step."""


def _column(table: Table, name: str | None, flag: str) -> str | None:
    if name is None:
        return None
    if (found := find_column(table.frame, name)) is None:
        raise AcclimateError(
            f"There is no {name!r} column in {table.name}, only {listing(table.frame.columns)}. "
            f"Name the right one with {flag}."
        )
    return found


def _check_cells(table: Table, column: str, is_bad: np.ndarray, wanted: str) -> None:
    if len(rows := np.flatnonzero(is_bad)):
        raise AcclimateError(
            f"Column {column!r} of {table.name} must hold {wanted}, but data row {rows[0] + 1} is "
            f"{str(table.frame[column].iloc[rows[0]])[:40]!r} ({len(rows):,} such in all)."
        )


def _names(cells: pd.Series) -> np.ndarray:
    codes, distinct = pd.factorize(cells)
    return np.array([*map(class_name, distinct), ""], object)[codes]


def _channels(table: Table, others: list[str], mark: str) -> dict[str, np.ndarray]:
    channels, ignored = {}, []
    for name in table.frame.columns.drop(others):
        numbers = read_numbers(table.frame[name], mark)
        if name in ROW_NUMBERS or numbers.is_word.sum() > np.isfinite(numbers.values).sum():
            ignored.append(name)
            continue
        _check_cells(table, name, numbers.is_word, "numbers or empty cells")
        with np.errstate(over="ignore"):
            channels[name] = numbers.values.astype(np.float32)
    if not channels:
        raise AcclimateError(f"{table.name} has no column of numbers besides {listing(others)}.")
    if ignored:
        warn(f"Ignoring columns of {table.name} that are not measurements: {listing(ignored)}.")
    return channels


def _row_labels(table: Table, item_of: np.ndarray, count: int) -> np.ndarray:
    """Empty where a row has none. They may come one for each row, or for each of `count` series."""
    given = one_each(table.labels, table.name)
    if len(given) == count:
        return np.asarray(class_names(given, count, table.name)[item_of])
    if len(given) != len(item_of):
        raise AcclimateError(
            f"{table.name} has {count:,} series in {len(item_of):,} rows, but {len(given):,} "
            "labels. Give one for each series, or for each row."
        )
    labels = _names(pd.Series(given, dtype=object))
    is_given = labels != ""
    labels[is_given] = class_names(given[is_given], is_given.sum(), table.name)
    return labels


def _labels(table: Table, item_of: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """A series needs its label on one row at least."""
    pairs = pd.DataFrame({"item": item_of, "label": _row_labels(table, item_of, len(ids))})
    pairs = pairs[pairs["label"] != ""].drop_duplicates().sort_values("item")
    if len(mixed := pairs["item"][pairs["item"].duplicated()]):
        raise AcclimateError(
            f"The series {ids[mixed.iloc[0]]!r} in {table.name} has the labels "
            f"{listing(pairs['label'][pairs['item'] == mixed.iloc[0]])}. To cut recordings "
            "into pieces, pass --window."
        )
    if len(bare := np.delete(ids, pairs["item"])):
        raise AcclimateError(f"These series in {table.name} have no label: {listing(bare)}.")
    return np.asarray(pairs["label"], object)


def _groups(table: Table, item_of: np.ndarray, ids: np.ndarray) -> np.ndarray | None:
    if table.margins.groups is None:
        return None
    of_rows = group_names(table.margins.groups, table.name)
    groups = of_rows[np.unique(item_of, return_index=True)[1]]
    if len(odd := np.flatnonzero(groups[item_of] != of_rows)):
        item = item_of[odd[0]]
        raise AcclimateError(
            f"The series {ids[item]!r} in {table.name} is in the groups "
            f"{listing([groups[item], of_rows[odd[0]]])}. Give each series an id of its own."
        )
    return np.asarray(groups)


def _usual_interval(waits: np.ndarray) -> float | None:
    """The mean of those near the median, which alone would keep the rounding of the times."""
    if not len(waits):
        return None
    median = np.percentile(waits, 50, method="lower")
    return float(waits[np.abs(waits / median - 1) < 0.5].mean())


def _on_grid(
    values: np.ndarray, times: np.ndarray, interval: float, most: int = MOST_STEPS
) -> np.ndarray:
    """(C, rows) at rising times -> (C, T) at even steps."""
    # A pause is kept no longer than the rows around it, or the series would be mostly filling.
    places = np.append(0, (np.diff(times) / interval).clip(max=len(times)).cumsum())
    steps = places.round().astype(int)
    count = min(steps[-1] + 1, max(len(times), most + 1))
    if count <= steps[-1] or np.abs(places - steps).max() > ON_GRID or not np.diff(steps).all():
        return interpolated(values, places, np.arange(count))
    series = np.full((len(values), count), np.nan, np.float32)
    series[:, steps] = values
    return series


def _stretches(
    name: str,
    group: str,
    values: np.ndarray,
    times: np.ndarray,
    labels: np.ndarray | None,
    interval: float,
    window: int,
) -> Iterator[windows.Stretch]:
    """One recording's rows, parted at each pause that would fill half a window."""
    if labels is not None and (labels != "").sum() == 1:  # Written once, for the whole of it.
        labels = np.repeat(labels[labels != ""], len(labels))
    places = (times - times[0]) / interval
    pauses = np.flatnonzero(np.diff(places) > 1 + window / 2) + 1
    for rows in np.split(np.arange(len(times)), pauses):
        series = _on_grid(values[:, rows], times[rows], interval, LONGEST_RECORDING)
        steps = places[rows[0]] + np.arange(series.shape[1])
        latest = np.searchsorted(places, steps + ON_GRID).clip(max=rows[-1] + 1) - 1
        yield windows.Stretch(
            name, group, series, None if labels is None else labels[latest], round(places[rows[0]])
        )


def from_long_table(table: Table, reading: Reading, kind: str) -> TimedItems:
    """Items come in the order of their first rows.

    With a window, a table without ids is one recording a group, and one without times is in order.
    """
    id_column = _column(table, reading.id_column, "--id-column")
    time_column = _column(table, reading.time_column, "--time-column")
    if not len(table.frame):
        raise AcclimateError(f"There are no rows in {table.name}.")
    mark, names = decimal_mark_of(table.frame), np.full(len(table.frame), "0", object)
    if id_column is not None:
        names = _names(table.frame[id_column])
        _check_cells(table, id_column, names == "", "the name of each row's series")
    elif table.margins.groups is not None:
        names = group_names(table.margins.groups, table.name)
    if time_column is None:
        times = pd.Series(names).groupby(names).cumcount().to_numpy(float)
    else:
        times = read_times(table.frame[time_column], mark)
        _check_cells(table, time_column, ~np.isfinite(times), "numbers, dates or times")
    item_of, ids = pd.factorize(names)
    groups = _groups(table, item_of, ids)

    order = np.lexsort((times, item_of))
    waits, within = np.diff(times[order]), np.diff(item_of[order]) == 0
    if len(repeats := order[1:][within & (waits == 0)]):
        raise AcclimateError(
            f"The series {names[repeats[0]]!r} in {table.name} has several rows at the time "
            f"{table.frame[time_column].iloc[repeats[0]]}. Give each step one row, with a column "
            "for each channel, and each series an id of its own."
        )
    channels = _channels(table, [name for name in (id_column, time_column) if name], mark)
    values = np.stack(list(channels.values()))
    interval = _usual_interval(waits[within]) if time_column else None
    rows_of_each = np.split(order, np.flatnonzero(~within) + 1)
    if reading.window:
        labels = None if table.labels is None else _row_labels(table, item_of, len(ids))
        stretches: list[windows.Stretch] = []
        for name, group, rows in zip(
            ids, ids if groups is None else groups, rows_of_each, strict=True
        ):
            own = None if labels is None else labels[rows]
            stretches += _stretches(
                name, group, values[:, rows], times[rows], own, interval or 1, reading.window
            )
        return windows.cut(stretches, reading, table.name, kind, tuple(channels), interval)
    series = (_on_grid(values[:, rows], times[rows], interval or 1) for rows in rows_of_each)
    return TimedItems(
        table.name,
        ids,
        np.fromiter(series, object, len(ids)),
        None if table.labels is None else _labels(table, item_of, ids),
        kind=kind,
        groups=groups,
        channels=tuple(channels),
        interval=interval,
    )
