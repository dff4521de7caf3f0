"""Series from a table with one row for each time step of each item."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from acclimate.console import counted, say, warn
from acclimate.data.inputs import Array, Table
from acclimate.data.items import Failures, Items, warn_about
from acclimate.data.labels import class_name, class_names, one_each
from acclimate.data.numbers import decimal_mark_of, read_numbers
from acclimate.data.options import Reading, column_key
from acclimate.data.splitters import group_names
from acclimate.data.tables import find_column, listing
from acclimate.errors import AcclimateError
from acclimate.modalities.tables.cells import read_times

if TYPE_CHECKING:
    from acclimate.modalities.series.encoder import SeriesFormat


# Series from arrays, and bringing them into line with a model's format.

MOST_STEPS = 1 << 16
MOST_CHANNELS = 2048
MOST_VALUES = 2_000_000_000
SAME_RATE = 1.02
WIDEST_RATE_CHANGE = 8
"""Beyond this, two time columns more likely differ in their units."""
SHAPES = "Series are (items, channels, time), or (items, time) for one channel."


@dataclass(frozen=True)
class TimedItems(Items):
    """Series from a long table, which also tells what the channels are and how far apart steps."""

    channels: tuple[str, ...] = ()
    interval: float | None = None


def as_floats(values: np.ndarray, name: str) -> np.ndarray:
    try:
        if np.iscomplexobj(values):
            raise TypeError("give the real and imaginary parts as two channels")
        with np.errstate(over="ignore"):  # What becomes infinite is reported as such.
            return np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise AcclimateError(f"The series in {name} must be real numbers: {error}.") from error


def _of_any_length(values: np.ndarray, name: str) -> np.ndarray:
    series = [np.atleast_2d(as_floats(one, name)) for one in values]
    for position, one in enumerate(series):
        if one.ndim != 2 or len(one) != len(series[0]):
            raise AcclimateError(
                f"Series {position} in {name} has shape {one.shape}, and the first has "
                f"{series[0].shape}. Each must be (channels, time), with the same channels."
            )
    return np.fromiter(series, object, len(series))


def from_array(array: Array) -> np.ndarray:
    """float32 (N, C, T), or N objects of (C, T)."""
    name, shape = array.name, array.shape
    if array.dtype == object and len(shape) == 1:
        return _of_any_length(array.load(), name)
    if len(shape) not in (2, 3) or 0 in shape[1:]:
        raise AcclimateError(f"The series in {name} have shape {shape}. {SHAPES}")
    if np.prod(shape, dtype=float) > MOST_VALUES:
        raise AcclimateError(f"{name} is over the limit of {MOST_VALUES:,} values.")
    if len(shape) == 3 and shape[1] > shape[2]:
        warn(
            f"{name} is read as {shape[1]:,} channels of {shape[2]:,} steps. If it is (items, "
            "time, channels), give array.transpose(0, 2, 1) instead."
        )
    values = as_floats(array.load(), name)
    return values if len(shape) == 3 else values[:, None]


def content_of(items: Items) -> np.ndarray:
    assert isinstance(items.content, np.ndarray)
    return items.content


def channel_count(items: Items) -> int:
    if (count := len(content_of(items)[0])) > MOST_CHANNELS:
        raise AcclimateError(
            f"{items.name} has {count:,} channels, over the limit of {MOST_CHANNELS:,}. {SHAPES}"
        )
    return count


def length_of(series: np.ndarray) -> int:
    """Up to its last value: an array holds unequal lengths by ending the short ones in NaN."""
    return int(np.flatnonzero(np.isfinite(series).any(0)).max(initial=-1)) + 1


def interpolated(series: np.ndarray, places: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """(C, T) values at `places`, read off at `wanted`. An empty channel stays empty."""
    result = np.full((len(series), len(wanted)), np.nan, np.float32)
    for out, channel in zip(result, series, strict=True):
        if (seen := np.isfinite(channel)).any():
            out[:] = np.interp(wanted, places[seen], channel[seen])
    return result


def _channel_order(items: Items, layout: SeriesFormat) -> list[int]:
    if not (layout.names and isinstance(items, TimedItems)):
        if (count := channel_count(items)) != layout.channels:
            raise AcclimateError(
                f"The series in {items.name} have {count} channels, and the source's have "
                f"{layout.channels}. {SHAPES}"
            )
        return list(range(count))
    place_of = {column_key(name): place for place, name in enumerate(items.channels)}
    if missing := [name for name in layout.names if column_key(name) not in place_of]:
        raise AcclimateError(f"{items.name} lacks the source's channels {listing(missing)}.")
    order = [place_of[column_key(name)] for name in layout.names]
    if extra := [name for place, name in enumerate(items.channels) if place not in order]:
        warn(f"Ignoring columns of {items.name} that the source lacks: {listing(extra)}.")
    return order


def _stride(items: Items, layout: SeriesFormat) -> float:
    """How many of the items' own steps make one of the model's."""
    if not (layout.interval and isinstance(items, TimedItems) and items.interval):
        return 1
    stride = layout.interval / items.interval
    if max(stride, 1 / stride) <= SAME_RATE:
        return 1
    fact = (
        f"Steps in {items.name} are {items.interval:.4g} apart, and the source's "
        f"{layout.interval:.4g}."
    )
    if max(stride, 1 / stride) > WIDEST_RATE_CHANGE:
        warn(f"{fact} Taking that for a change of units, and using the steps as they are.")
        return 1
    warn(f"{fact} Resampling to the source's rate; both times must be in the same units.")
    return stride


def aligned(items: Items, layout: SeriesFormat) -> Callable[[int], np.ndarray]:
    """Gives the series at a position, with the source's channels and rate."""
    content, order, stride = (
        content_of(items),
        _channel_order(items, layout),
        _stride(items, layout),
    )

    def series_at(position: int) -> np.ndarray:
        series = content[position][order]
        if stride == 1:
            return series
        steps = length_of(series)
        wanted = np.arange(0, min(steps - 1 + 1e-6, stride * (MOST_STEPS + 1)), stride)
        return interpolated(series[:, :steps], np.arange(steps), wanted)

    return series_at


def inspect(items: Items, series_at: Callable[[int], np.ndarray], layout: SeriesFormat) -> Failures:
    """Warns of every series that is not used just as it is, and returns those of no use."""
    failures, long, infinite, partial = {}, {}, {}, {}
    names = np.array(layout.names or range(layout.channels))
    for position in range(len(items)):
        series = series_at(position)
        seen = np.isfinite(series[:, : layout.length]).any(1)
        if not seen.any():
            failures[position] = "all its values are missing"
            continue
        if not seen.all():
            partial[position] = f"channel {listing(names[~seen], 3)}"
        if count := np.isinf(series).sum():
            infinite[position] = f"{count:,} of {series.size:,}"
        if series.shape[1] > layout.length and (steps := length_of(series)) > layout.length:
            long[position] = f"{steps:,} steps"
    these = f"series in {items.name}"
    warn_about(items, long, f"{these} are long", f"Using their first {layout.length:,} steps.")
    warn_about(items, infinite, f"{these} have infinite values", "Taking those as gaps.")
    warn_about(items, partial, f"{these} have an empty channel", "Using the source's mean there.")
    return failures


# Cutting continuous recordings into windows, each of which is one series.


@dataclass(frozen=True)
class Stretch:
    """A recording, or its part between two pauses."""

    recording: str
    group: str
    """The recording itself, unless the user names a larger one."""
    values: np.ndarray
    """(channels, steps)."""
    labels: np.ndarray | None
    """One for each step, empty where there is none."""
    start: int = 0
    """In steps from the recording's beginning."""


def _sums(values: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    before = np.append(0, values.cumsum())
    return np.asarray(before[starts + length] - before[starts])


def _commonest(labels: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """For each window, the label on over half of its steps, or none."""
    codes, names = pd.factorize(labels)
    found = np.full(len(starts), "", object)
    for code, name in enumerate(names):
        found[2 * _sums(codes == code, starts, length) > length] = name
    return found


def _mean(labels: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """For each window that has numbers on over half of its steps, their mean as text."""
    values = read_numbers(pd.Series(labels, dtype=object)).values
    counts = _sums(~np.isnan(values), starts, length)
    means = _sums(np.nan_to_num(values), starts, length) / counts.clip(1)
    return np.where(2 * counts > length, np.char.mod("%.10g", means), "").astype(object)


def _starts(stretch: Stretch, window: int, step: int, is_whole: bool) -> np.ndarray:
    """A recording that is shorter than a window is one series, so that none goes missing."""
    steps = stretch.values.shape[1]
    return np.arange(0, max(steps - window + 1, is_whole), step)


def cut(
    stretches: Iterable[Stretch],
    reading: Reading,
    name: str,
    kind: str,
    channels: tuple[str, ...] = (),
    interval: float | None = None,
) -> TimedItems:
    """A window's id is its recording's and its first step, as in walk3:128."""
    window = reading.window or 0
    if window > MOST_STEPS:
        raise AcclimateError(f"--window is over the limit of {MOST_STEPS:,} steps.")
    stretches = list(stretches)
    longest = {one.recording: one for one in sorted(stretches, key=lambda one: one.values.size)}
    starts = [
        _starts(one, window, reading.step or window, longest[one.recording] is one)
        for one in stretches
    ]
    total = sum(map(len, starts))
    if total * window * len(stretches[0].values) > MOST_VALUES:
        raise AcclimateError(
            f"The windows of {name} are over the limit of {MOST_VALUES:,} values. Raise --step."
        )
    ids, groups, content, labels = [], [], [], []
    for stretch, firsts in zip(stretches, starts, strict=True):
        if stretch.labels is not None:
            summary = _mean if reading.task == "regression" else _commonest
            found = summary(stretch.labels, firsts, min(window, len(stretch.labels)))
            firsts = firsts[found != ""]
            labels += list(found[found != ""])
        ids += [f"{stretch.recording}:{stretch.start + first}" for first in firsts]
        groups += [stretch.group] * len(firsts)
        content += [stretch.values[:, first : first + window] for first in firsts]
    _report(name, len(longest), total, len(ids))
    return TimedItems(
        name,
        np.array(ids, object),
        np.fromiter(content, object, len(content)),
        None if stretches[0].labels is None else np.array(labels, object),
        kind=kind,
        groups=np.array(groups, object),
        channels=channels,
        interval=interval,
    )


def of_series(items: Items, reading: Reading) -> TimedItems:
    """Each item is a recording, and its label is that of all its windows."""
    stretches = []
    for position, series in enumerate(content_of(items)):
        steps = max(1, length_of(series))
        labels = None if items.labels is None else np.repeat(items.labels[[position]], steps)
        name = str(items.ids[position])
        group = name if items.groups is None else items.groups[position]
        stretches.append(Stretch(name, group, series[:, :steps], labels))
    return cut(stretches, reading, items.name, items.kind, getattr(items, "channels", ()))


def _report(name: str, recordings: int, windows: int, kept: int) -> None:
    say(f"Cut {counted(recordings, 'recording')} in {name} into {counted(windows, 'window')}.")
    unlabelled = "no one label is on over half of their steps"
    if not kept:
        raise AcclimateError(
            f"The windows of {name} cannot be used: {unlabelled}. Shorten --window, label "
            "every row, or for a number pass --task regression."
        )
    if kept < windows:
        warn(f"Leaving out {windows - kept:,} of the windows of {name}: {unlabelled}.")


# Series from a table with one row for each time step of each item.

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
) -> Iterator[Stretch]:
    """One recording's rows, parted at each pause that would fill half a window."""
    if labels is not None and (labels != "").sum() == 1:  # Written once, for the whole of it.
        labels = np.repeat(labels[labels != ""], len(labels))
    places = (times - times[0]) / interval
    pauses = np.flatnonzero(np.diff(places) > 1 + window / 2) + 1
    for rows in np.split(np.arange(len(times)), pauses):
        series = _on_grid(values[:, rows], times[rows], interval, LONGEST_RECORDING)
        steps = places[rows[0]] + np.arange(series.shape[1])
        latest = np.searchsorted(places, steps + ON_GRID).clip(max=rows[-1] + 1) - 1
        yield Stretch(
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
        stretches: list[Stretch] = []
        for name, group, rows in zip(
            ids, ids if groups is None else groups, rows_of_each, strict=True
        ):
            own = None if labels is None else labels[rows]
            stretches += _stretches(
                name, group, values[:, rows], times[rows], own, interval or 1, reading.window
            )
        return cut(stretches, reading, table.name, kind, tuple(channels), interval)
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
