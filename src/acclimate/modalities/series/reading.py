"""Series from arrays, and bringing them into line with a model's format."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from acclimate.data.inputs import Array
from acclimate.data.items import Items
from acclimate.data.prepare import Failures
from acclimate.data.tables import column_key, listing
from acclimate.errors import AcclimateError
from acclimate.modalities.signals.summaries import warn_about
from acclimate.runtime.progress import warn

if TYPE_CHECKING:
    from acclimate.modalities.series.formats import SeriesFormat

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
