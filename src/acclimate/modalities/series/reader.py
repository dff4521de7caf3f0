"""Series as the user gives them: in arrays, lists, cells and long tables, or cut into windows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from acclimate.console import counted, say, warn
from acclimate.data.inputs import Array, Table
from acclimate.data.items import Items
from acclimate.data.labels import class_name, class_names, one_each
from acclimate.data.numbers import decimal_mark_of, read_numbers
from acclimate.data.options import Reading
from acclimate.data.splitters import group_names
from acclimate.data.tables import check_cells, listing, named_column
from acclimate.errors import AcclimateError
from acclimate.modalities import files
from acclimate.modalities.base import Modality, Reader, Shown
from acclimate.modalities.files import LONGEST_RECORDING, array_of, as_objects
from acclimate.modalities.tables.cells import read_times

MOST_STEPS = 1 << 16
"""The most steps in one series."""
MOST_VALUES = 2_000_000_000
"""The most values in one input."""
SHAPES = "Give series in the shape (items, channels, time), or (items, time) for one channel."


@dataclass(frozen=True)
class TimedItems(Items):
    """Series from a table, with the names of their channels and the time between their steps."""

    channels: tuple[str, ...] = ()
    interval: float | None = None


def _as_timed(items: Items, channels: tuple[str, ...], interval: float | None = None) -> TimedItems:
    return TimedItems(**vars(replace(items, kind="series")), channels=channels, interval=interval)


def timing(items: Items) -> tuple[tuple[str, ...], float | None]:
    """Return the names of the channels and the time between steps, as far as they are known."""
    return (items.channels, items.interval) if isinstance(items, TimedItems) else ((), None)


def channel_names(names: Sequence[str], count: int) -> Sequence[str]:
    """Return the channels' names, or numbered names if they have none."""
    return names or [f"channel {place}" for place in range(count)]


def length_of(series: np.ndarray) -> int:
    """Count the steps up to the last value. In an array, shorter series end in NaN."""
    return int(np.flatnonzero(np.isfinite(series).any(0)).max(initial=-1)) + 1


def interpolated(series: np.ndarray, places: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Interpolate (C, T) values from the times `places` to `wanted`. Empty channels stay empty."""
    result = np.full((len(series), len(wanted)), np.nan, np.float32)
    for out, channel in zip(result, series, strict=True):
        if (seen := np.isfinite(channel)).any():
            out[:] = np.interp(wanted, places[seen], channel[seen])
    return result


# Arrays and lists


def _as_floats(values: np.ndarray, name: str) -> np.ndarray:
    try:
        if np.iscomplexobj(values):
            raise TypeError("give the real and imaginary parts as two channels")
        with np.errstate(over="ignore"):  # What becomes infinite is reported as such.
            return np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise AcclimateError(f"The series in {name} must be real numbers: {error}.") from error


def _of_any_length(values: np.ndarray, name: str) -> np.ndarray:
    """Return a list's series as objects of (C, T), and check that C is always the same."""
    series = [np.atleast_2d(_as_floats(one, name)) for one in values]
    for position, one in enumerate(series):
        if one.ndim != 2 or len(one) != len(series[0]):
            raise AcclimateError(
                f"Series {position} in {name} has shape {one.shape}, and the first has "
                f"{series[0].shape}. Each must be (channels, time), with the same channels."
            )
    return as_objects(series)


def _from_array(array: Array) -> np.ndarray:
    """Return float32 (N, C, T), or N objects of (C, T)."""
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
    values = _as_floats(array.load(), name)
    return values if len(shape) == 3 else values[:, None]


# A table with one row for each item, and a channel's values in each cell


def _is_channel(cell: Any) -> bool:
    if not isinstance(cell, pd.Series | np.ndarray | list | tuple):
        return False
    numbers = ("floating", "integer", "mixed-integer-float", "empty")
    return getattr(cell, "ndim", 1) == 1 and pd.api.types.infer_dtype(cell) in numbers


def _are_channels(cells: np.ndarray) -> bool:
    return all(map(_is_channel, cells)) and any(map(len, cells))


def _values(cell: Any, name: str) -> np.ndarray:
    """Return one cell's values as floats. An empty cell gives a single NaN."""
    if isinstance(cell, pd.Series):
        cell = cell.sort_index(kind="stable")
        # pandas 2 refuses NaN as the gap of whole numbers, even where there is no gap.
        cell = cell.to_numpy(na_value=np.nan) if cell.hasnans else cell.to_numpy()
    return _as_floats(np.ravel(np.nan if cell is None or cell is pd.NA else cell), name)


def _series(cells: np.ndarray, name: str) -> np.ndarray:
    """Return one row's cells as (C, T), with NaN at the end of the shorter ones."""
    channels = [_values(cell, name) for cell in cells]
    series = np.full((len(channels), max(1, *map(len, channels))), np.nan, np.float32)
    for row, values in zip(series, channels, strict=True):
        row[: len(values)] = values
    return series


def _from_cells(table: Table, columns: list[str]) -> Items:
    if len(others := table.frame.columns.drop(columns)):
        warn(f"Ignoring columns of {table.name} that hold no series: {listing(others)}.")
    rows = table.frame[columns].to_numpy(object)
    content = as_objects(_series(cells, table.name) for cells in rows)
    return _as_timed(table.items("series", content), tuple(columns))


def holds_series(container: Table | Array) -> bool:
    """Return whether a list's items, or a table's cells, are series rather than anything else.

    Cells that hold lists of equal length are more likely embeddings, which are read as a table.
    Arrays in a list are more likely images if they are uint8, or differ in more than their length.
    """
    if isinstance(container, Table):
        if not (columns := list(files.columns_where(container, _are_channels))):
            return False
        cells = container.frame[columns[0]].dropna()
        is_uneven = len(columns) == container.frame.shape[1] and cells.map(np.size).nunique() > 1
        return isinstance(cells.iloc[0], pd.Series) or is_uneven
    values = files.first_cells(container)
    if not all(isinstance(value, np.ndarray | list | tuple) for value in values):
        return False
    leading = {np.asarray(value, object).shape[:-1] for value in values}
    is_bytes = any(getattr(value, "dtype", None) == np.uint8 for value in values)
    return len(leading) == 1 and len(leading.pop()) <= 1 and not is_bytes


# Cutting continuous recordings into windows, each of which is one series.


@dataclass(frozen=True)
class Stretch:
    """A recording, or its part between two pauses."""

    recording: str
    group: str
    """The recording's name, unless --group-column names a larger group."""
    values: np.ndarray
    """(channels, steps)."""
    labels: np.ndarray | None
    """One for each step, empty where there is none."""
    start: int = 0
    """The number of steps between the recording's beginning and this part."""


def _sums(values: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Return the sum of the values in each window."""
    before = np.append(0, values.cumsum())
    return np.asarray(before[starts + length] - before[starts])


def _commonest(labels: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Return the label on over half of each window's steps, or an empty one."""
    codes, names = pd.factorize(labels)
    found = np.full(len(starts), "", object)
    for code, name in enumerate(names):
        found[2 * _sums(codes == code, starts, length) > length] = name
    return found


def _mean(labels: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Return each window's mean as text, if it has numbers on over half of its steps."""
    values = read_numbers(pd.Series(labels, dtype=object)).values
    counts = _sums(~np.isnan(values), starts, length)
    means = _sums(np.nan_to_num(values), starts, length) / counts.clip(1)
    return np.where(2 * counts > length, np.char.mod("%.10g", means), "").astype(object)


def _cut(stretches: list[Stretch], reading: Reading, name: str) -> Items:
    """Cut recordings into windows. Each id is the recording and the first step: walk3:128."""
    window = reading.window or 0
    if window > MOST_STEPS:
        raise AcclimateError(f"--window is over the limit of {MOST_STEPS:,} steps.")
    # A recording that is shorter than a window is one series, so that none goes missing.
    longest = {one.recording: one for one in sorted(stretches, key=lambda one: one.values.size)}
    stops = [max(s.values.shape[1] - window + 1, longest[s.recording] is s) for s in stretches]
    starts = [np.arange(0, stop, reading.step or window) for stop in stops]
    total = sum(map(len, starts))
    if total * window * len(stretches[0].values) > MOST_VALUES:
        raise AcclimateError(
            f"The windows of {name} are over the limit of {MOST_VALUES:,} values. Raise --step."
        )
    summary, windows = _mean if reading.task == "regression" else _commonest, []
    for part, firsts in zip(stretches, starts, strict=True):
        labels = np.full(len(firsts), None)
        if part.labels is not None:
            labels = summary(part.labels, firsts, min(window, len(part.labels)))
        for first, label in zip(firsts[labels != ""], labels[labels != ""], strict=True):
            values = part.values[:, first : first + window]
            windows.append((f"{part.recording}:{part.start + first}", values, label, part.group))
    say(f"Cut {counted(len(longest), 'recording')} in {name} into {counted(total, 'window')}.")
    unlabelled = "no single label covers over half of their steps"
    if not windows:
        raise AcclimateError(
            f"The windows of {name} cannot be used: {unlabelled}. Shorten --window, or label "
            "every row. If the label is a number to predict, pass --task regression."
        )
    if left_out := total - len(windows):
        warn(f"Leaving out {left_out:,} of the windows of {name}: {unlabelled}.")
    ids, content, labels, groups = map(as_objects, zip(*windows, strict=True))
    return Items(name, ids, content, None if labels[0] is None else labels, groups=groups)


def _windows_of(items: Items, reading: Reading) -> TimedItems:
    """Cut items that are recordings. An item's label is that of all its windows."""
    stretches = []
    for position, series in enumerate(array_of(items)):
        steps = max(1, length_of(series))
        labels = None if items.labels is None else np.repeat(items.labels[[position]], steps)
        name = str(items.ids[position])
        group = name if items.groups is None else items.groups[position]
        stretches.append(Stretch(name, group, series[:, :steps], labels))
    return _as_timed(_cut(stretches, reading, items.name), *timing(items))


# Series from a table with one row for each time step of each item.

ROW_NUMBERS = ("", "Unnamed: 0")
"""The names of the index column that pandas writes."""
ON_GRID = 0.25
"""A time is rounded to a whole step if it lies within this fraction of a step from it."""
_MIXED_LABELS = (
    "has the labels {}, but may have only one. To cut recordings into pieces, pass --window. If "
    "each row is an item, pass --group-column in place of --id-column."
)
_MIXED_GROUPS = "is in the groups {}, but may be in only one. Give each series an id of its own."


def _names(cells: pd.Series) -> np.ndarray:
    """Return the cells as text, with "" for a gap."""
    codes, distinct = pd.factorize(cells)
    return np.array([*map(class_name, distinct), ""], object)[codes]


def _channels(table: Table, others: list[str], mark: str) -> dict[str, np.ndarray]:
    """Return the columns of numbers, apart from `others`. `mark` is the decimal mark."""
    channels, ignored = {}, []
    for name in table.frame.columns.drop(others):
        numbers = read_numbers(table.frame[name], mark)
        if name in ROW_NUMBERS or numbers.is_word.sum() > np.isfinite(numbers.values).sum():
            ignored.append(name)
            continue
        check_cells(table.frame[name], numbers.is_word, table.name, "numbers or empty cells")
        with np.errstate(over="ignore"):
            channels[name] = numbers.values.astype(np.float32)
    if not channels:
        raise AcclimateError(f"{table.name} has no column of numbers besides {listing(others)}.")
    if ignored:
        warn(f"Ignoring columns of {table.name} that are not measurements: {listing(ignored)}.")
    return channels


def _row_labels(table: Table, item_of: np.ndarray, count: int) -> np.ndarray:
    """Return each row's label, or "". The user gives one for each row or one for each series."""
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


def _one_for_each(
    of_rows: np.ndarray, item_of: np.ndarray, ids: np.ndarray, table: str, problem: str
) -> np.ndarray:
    """Return the value that each series has on its rows, or "" if they are all empty.

    Several values in one series are an error, which `problem` describes.
    """
    found, is_given = np.full(len(ids), "", object), of_rows != ""
    found[item_of[is_given]] = of_rows[is_given]
    if len(mixed := item_of[is_given & (found[item_of] != of_rows)]):
        values = listing(pd.unique(of_rows[is_given & (item_of == mixed.min())]))
        raise AcclimateError(f"The series {ids[mixed.min()]!r} in {table} {problem.format(values)}")
    return found


def _usual_interval(waits: np.ndarray) -> float | None:
    """Return the usual time between steps.

    It is the mean of the waits near the median. The median itself is inexact if times are rounded.
    """
    if not len(waits):
        return None
    median = np.percentile(waits, 50, method="lower")
    return float(waits[np.abs(waits / median - 1) < 0.5].mean())


def _on_grid(values: np.ndarray, times: np.ndarray, interval: float, most: int) -> np.ndarray:
    """Turn (C, rows) values at rising times into (C, T) at even steps, cut after `most` of them."""
    # A pause gets at most as many steps as there are rows, or the series would be mostly gaps.
    places = np.append(0, (np.diff(times) / interval).clip(max=len(times)).cumsum())
    steps = places.round().astype(int)
    count = min(steps[-1] + 1, max(len(times), most + 1))
    if count <= steps[-1] or np.abs(places - steps).max() > ON_GRID or not np.diff(steps).all():
        return interpolated(values, places, np.arange(count))
    series = np.full((len(values), count), np.nan, np.float32)
    series[:, steps] = values
    return series


def _stretches(
    whole: Stretch, times: np.ndarray, interval: float, window: int
) -> Iterator[Stretch]:
    """Split a recording at each pause of over half a window, and space the steps evenly."""
    labels = whole.labels
    if labels is not None and (labels != "").sum() == 1:  # A single label is for all the rows.
        labels = np.repeat(labels[labels != ""], len(labels))
    places = (times - times[0]) / interval
    pauses = np.flatnonzero(np.diff(places) > 1 + window / 2) + 1
    for rows in np.split(np.arange(len(times)), pauses):
        series = _on_grid(whole.values[:, rows], times[rows], interval, LONGEST_RECORDING)
        steps = places[rows[0]] + np.arange(series.shape[1])
        latest = np.searchsorted(places, steps + ON_GRID).clip(max=rows[-1] + 1) - 1
        of_steps = None if labels is None else labels[latest]
        yield Stretch(whole.recording, whole.group, series, of_steps, round(places[rows[0]]))


def _from_long_table(table: Table, reading: Reading) -> TimedItems:
    """Read the series of a long table, in the order of their first rows.

    With --window, ids and times are optional. Without ids, each group is one recording. Without
    times, the rows are taken in their order.
    """
    frame = table.frame
    stated = {"--id-column": reading.id_column, "--time-column": reading.time_column}
    id_column, time_column = (
        name and named_column(frame, name, table.name, flag) for flag, name in stated.items()
    )
    if not len(frame):
        raise AcclimateError(f"There are no rows in {table.name}.")
    mark, names = decimal_mark_of(frame), np.full(len(frame), "0", object)
    groups = None
    if table.metadata.groups is not None:
        names = groups = group_names(table.metadata.groups, table.name)
    if id_column:
        names = _names(frame[id_column])
        check_cells(frame[id_column], names == "", table.name, "the name of each row's series")
    if not time_column:
        times = pd.Series(names).groupby(names).cumcount().to_numpy(float)
    else:
        times = read_times(frame[time_column], mark)
        check_cells(frame[time_column], ~np.isfinite(times), table.name, "numbers, dates or times")
    item_of, ids = pd.factorize(names)
    if groups is not None:
        groups = _one_for_each(groups, item_of, ids, table.name, _MIXED_GROUPS)

    order = np.lexsort((times, item_of))
    waits, within = np.diff(times[order]), np.diff(item_of[order]) == 0
    if len(repeats := order[1:][within & (waits == 0)]):
        raise AcclimateError(
            f"The series {names[repeats[0]]!r} in {table.name} has several rows at the time "
            f"{frame[time_column].iloc[repeats[0]]}. Give each step one row, with a column "
            "for each channel, and each series an id of its own."
        )
    channels = _channels(table, [name for name in (id_column, time_column) if name], mark)
    values = np.stack(list(channels.values()))
    interval = _usual_interval(waits[within]) if time_column else None
    rows_of_each = np.split(order, np.flatnonzero(~within) + 1)
    labels = None if table.labels is None else _row_labels(table, item_of, len(ids))
    if reading.window:
        groups, stretches = ids if groups is None else groups, list[Stretch]()
        for name, group, rows in zip(ids, groups, rows_of_each, strict=True):
            whole = Stretch(name, group, values[:, rows], None if labels is None else labels[rows])
            stretches += _stretches(whole, times[rows], interval or 1, reading.window)
        return _as_timed(_cut(stretches, reading, table.name), tuple(channels), interval)
    series = (_on_grid(values[:, at], times[at], interval or 1, MOST_STEPS) for at in rows_of_each)
    if labels is not None:
        labels = _one_for_each(labels, item_of, ids, table.name, _MIXED_LABELS)
        if len(bare := ids[labels == ""]):
            raise AcclimateError(f"These series in {table.name} have no label: {listing(bare)}.")
    items = Items(table.name, ids, as_objects(series), labels, groups=groups)
    return _as_timed(items, tuple(channels), interval)


# Drawing a series. Pillow does it because it is fast, and a page may hold thousands of series.

WIDTH, HEIGHT, MARGIN = 840, 96, 4


def _lane(name: str, channel: np.ndarray) -> tuple[str, np.ndarray]:
    """Draw one channel. Return a caption and uint8 (H, W, 1) pixels, with the gaps left blank."""
    image, seen = Image.new("L", (WIDTH, HEIGHT), "white"), np.flatnonzero(np.isfinite(channel))
    if not len(seen):
        return f"{name}: no values", np.asarray(image)[..., None]
    pen, low, high = ImageDraw.Draw(image), channel[seen].min(), channel[seen].max()
    across = np.linspace(MARGIN, WIDTH - MARGIN, len(channel))
    down = HEIGHT - MARGIN - (channel - low) / (high - low or 1) * (HEIGHT - 2 * MARGIN)
    for run in np.split(seen, np.flatnonzero(np.diff(seen) > 1) + 1):
        points = np.column_stack([across[run], down[run]])
        if len(points) == 1:
            pen.circle(tuple(points[0]), 2, "#333")
        else:
            pen.line(points.ravel().tolist(), "#333", 2 if len(across) < WIDTH else 1)
    return f"{name}: {low:.4g} to {high:.4g}", np.asarray(image)[..., None]


def drawn(series: np.ndarray, names: Sequence[str]) -> Shown:
    """Draw each channel of a (C, T) series, without the padding at its end."""
    channels = series[:, : length_of(series)].astype(float)
    return Shown(lanes=list(map(_lane, channel_names(names, len(channels)), channels)))


class SeriesReader(Reader):
    kind = noun = array_key = "series"
    called = "time series"

    def read(self, container: Table | Array, reading: Reading) -> Items | None:
        items = None
        if isinstance(container, Table):
            columns = list(files.columns_where(container, _are_channels))
            if reading.has_rows_of_steps and (reading.time_column or not columns):
                return _from_long_table(container, reading)
            items = _from_cells(container, columns) if columns else None
        elif container.key in (None, self.array_key):
            items = container.items(self.kind, _from_array(container))
        return _windows_of(items, reading) if items and reading.window else items

    def show(self, items: Items, position: int) -> Shown:
        return drawn(array_of(items)[position], timing(items)[0])

    def modality(self) -> Modality[Any]:
        from acclimate.modalities.series.modality import Series

        return Series()
