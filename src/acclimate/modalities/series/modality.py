"""Time series: choosing their format, and converting an input to that format."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from acclimate.console import warn, warning_only_if
from acclimate.data.changes import SPREAD
from acclimate.data.dataset import Dataset
from acclimate.data.items import Failures, Items, Pool, blocks, warn_about
from acclimate.data.options import Reading, column_key
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.modalities import base, signals
from acclimate.modalities.base import C, Choices, Shown, Traits
from acclimate.modalities.files import array_of
from acclimate.modalities.pretrained import MEASURED_ITEMS
from acclimate.modalities.series import encoders, reader
from acclimate.modalities.series.encoders import MOST_CHANNELS, RANDOM_FEATURES, SeriesFormat
from acclimate.modalities.series.reader import MOST_STEPS, SHAPES, interpolated, length_of, timing
from acclimate.modalities.signals import HEADROOM, SMALL_CNN, usual_length
from acclimate.models.formats import Views
from acclimate.models.networks.hardware import Budget

# Planning

LONGEST_SPAN = 4096
AXES_ALIKE = 5
"""The standard deviations of one sensor's three axes differ by less than this factor."""
LARGEST_OFFSET = 30
"""The largest mean of an axis, in standard deviations. Gravity is a few; air pressure far more."""


def _may_be_vectors(sample: np.ndarray) -> bool:
    """Return whether the channels look like the three axes of sensors.

    The test is loose, because a wrong yes only adds some features that are of little use.
    """
    if len(sample[0]) % 3:
        return False
    values = np.ma.masked_invalid(np.hstack([one[:, :LONGEST_SPAN] for one in sample]))
    means, spreads = (
        np.ma.filled(of(values, 1, float), 0).reshape(-1, 3) for of in (np.ma.mean, np.ma.std)
    )
    alike = spreads.max(1) < AXES_ALIKE * spreads.min(1)
    return bool((alike & (np.abs(means).max(1) < LARGEST_OFFSET * spreads.max(1))).all())


def source_format(dataset: Dataset) -> SeriesFormat:
    """Return the source's format. The target affects only the length at which series are cut."""
    source, inputs = dataset.sources[0], dataset.by_role.values()
    if (channels := len(array_of(source)[0])) > MOST_CHANNELS:
        raise AcclimateError(
            f"{source.name} has {channels:,} channels, over the limit of {MOST_CHANNELS:,}. "
            f"{SHAPES}"
        )
    lengths = [[max(1, length_of(series)) for series in array_of(items)] for items in inputs]
    usual = [int(usual_length(of_input)) for of_input in lengths]
    all_equal = len(np.unique(np.concatenate(lengths))) == 1
    names, interval = timing(source)
    named = pd.Index(names or [])
    if len(alike := named[named.map(column_key).duplicated(keep=False)]):
        raise AcclimateError(
            f"The channels {listing(alike)} of {source.name} differ only in case or spacing, which "
            "acclimate ignores when it looks for a channel. Rename one."
        )
    return SeriesFormat(
        channels=channels,
        length=min(MOST_STEPS, max(usual) * (1 if all_equal else HEADROOM)),
        span=min(LONGEST_SPAN, usual[0]),
        names=names,
        interval=interval,
        vectors=_may_be_vectors(array_of(source)[:: max(1, len(source) // MEASURED_ITEMS)]),
    )


class SeriesPlanner(base.Planner[SeriesFormat]):
    called, fixed_backbone, trained_backbone = "series", RANDOM_FEATURES, SMALL_CNN
    why_frozen = "fixed features work well for time series and need no training"
    default_seconds = 120
    default_views = Views(flip=False, zoom=1.1, crop_area=0.6, shift=0.1, levels=0.2, cutout=0.2)
    """Stretching is slight, because the classes often differ in frequency."""
    paper_views = signals.PAPER_VIEWS

    def choose_model(
        self, choices: C, dataset: Dataset, budget: Budget, trains: bool
    ) -> tuple[C, list[str]]:
        if choices.backbone not in (None, RANDOM_FEATURES, SMALL_CNN):
            raise AcclimateError(
                f"The backbone {choices.backbone!r} does not take series. Set --backbone to "
                f"{RANDOM_FEATURES!r} or {SMALL_CNN!r}."
            )
        return signals.with_network_size(self.with_backbone(choices, trains), budget), []

    def layout(self, choices: Choices, dataset: Dataset) -> SeriesFormat:
        return dataset.once(source_format)

    def traits(self, choices: Choices) -> Traits:
        fixed = "random-convolution and spectral features"
        return Traits("a small 1-D network" if choices.backbone == SMALL_CNN else fixed)


# Converting series to a model's channels and sampling rate

SAME_RATE = 1.02
WIDEST_RATE_CHANGE = 8
"""If two intervals differ by more than this factor, the times are probably in different units."""


def _channel_order(items: Items, layout: SeriesFormat) -> list[int]:
    """Return where each of the model's channels lies among the items'."""
    names = timing(items)[0]
    if not (layout.names and names):
        if (count := len(array_of(items)[0])) != layout.channels:
            raise AcclimateError(
                f"The series in {items.name} have {count} channels, and the source's have "
                f"{layout.channels}. {SHAPES}"
            )
        return list(range(count))
    known = set(layout.names)  # Exact names come last, so that `V` does not hide `v`.
    exact_last = sorted(enumerate(names), key=lambda channel: channel[1] in known)
    place_of = {column_key(name): place for place, name in exact_last}
    if missing := [name for name in layout.names if column_key(name) not in place_of]:
        raise AcclimateError(f"{items.name} lacks the source's channels {listing(missing)}.")
    order = [place_of[column_key(name)] for name in layout.names]
    if extra := np.delete(names, order).tolist():
        warn(f"Ignoring columns of {items.name} that the source lacks: {listing(extra)}.")
    return order


def _stride(items: Items, layout: SeriesFormat) -> float:
    """Return how many of the items' steps make one of the model's."""
    interval = timing(items)[1]
    stride = layout.interval / interval if layout.interval and interval else 1
    if max(stride, 1 / stride) <= SAME_RATE:
        return 1
    fact = (
        f"The time step is {interval:.4g} in {items.name}, but {layout.interval:.4g} in the source."
    )
    if max(stride, 1 / stride) > WIDEST_RATE_CHANGE:
        warn(f"{fact} The times are probably in different units, so the series are not resampled.")
        return 1
    warn(f"{fact} Resampling to the source's rate. Check that both use the same unit of time.")
    return stride


def _aligned(items: Items, layout: SeriesFormat) -> Callable[[int], np.ndarray]:
    """Return a function that gives the series at a position, with the model's channels and rate."""
    order, stride = _channel_order(items, layout), _stride(items, layout)

    def series_at(position: int) -> np.ndarray:
        series = array_of(items)[position][order]
        if stride == 1:
            return series
        steps = length_of(series)
        wanted = np.arange(0, min(steps - 1 + 1e-6, stride * (MOST_STEPS + 1)), stride)
        return interpolated(series[:, :steps], np.arange(steps), wanted)

    return series_at


# Channels as columns, so that they can be compared as a table's columns are


def _reading_and_spread(series: np.ndarray) -> np.ndarray:
    """Return each channel's middle reading and standard deviation as (C, 2), or NaN if empty."""
    seen = np.isfinite(series)
    counts = seen.sum(1)
    middle = (seen.cumsum(1) > counts[:, None] // 2).argmax(1)
    readings = series[np.arange(len(series)), middle]
    # Subtracting one of its own values gives a constant channel a deviation of exactly 0.
    offsets = np.where(seen, series - np.nan_to_num(readings, posinf=0, neginf=0)[:, None], 0)
    spreads = np.ma.masked_array(offsets, ~seen, np.float64).std(1).filled(np.nan)
    return np.column_stack([np.where(counts, readings, np.nan), spreads])


class Channels(base.NamedColumns[SeriesFormat]):
    def layout(self, dataset: Dataset) -> SeriesFormat:
        return dataset.once(source_format)

    def roles(self, dataset: Dataset) -> dict[str, str]:
        return dict.fromkeys(self.layout(dataset).names, "channel")

    def values(
        self, items: Items, layout: SeriesFormat, positions: np.ndarray
    ) -> dict[str, pd.Series]:
        """Take one reading from the middle of each series: more would not be independent."""
        with warning_only_if(lambda _: False):  # Loading the items gives the same warnings.
            series_at = _aligned(items, layout)
        values = np.full((len(positions), layout.channels, 2), np.nan, np.float32)
        for row, position in zip(values, positions, strict=True):
            if (series := series_at(position)).size:
                row[:] = _reading_and_spread(series)
        return {
            f"{name}{suffix}": pd.Series(values[:, place, part])
            for place, name in enumerate(reader.channel_names(layout.names, layout.channels))
            for part, suffix in enumerate(("", SPREAD))
        }


SKETCH_BANDS = 6


class Series(base.Modality[SeriesFormat]):
    reader = reader.SeriesReader()
    Format = SeriesFormat
    planner = SeriesPlanner()
    encoders = encoders.SeriesEncoders()
    named_columns = Channels()

    def load(self, items: Items, layout: SeriesFormat) -> tuple[Pool, Failures]:
        """Return the rows and the empty series, and warn of any series that must be changed."""
        series_at, names = _aligned(items, layout), np.array(layout.names or range(layout.channels))
        failures, long, infinite, partial = {}, {}, {}, {}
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
        these, most = f"series in {items.name}", layout.length
        warn_about(items, long, f"{these} are too long", f"Using their first {most:,} steps.")
        warn_about(items, infinite, f"{these} have infinite values", "Treating those as missing.")
        warn_about(items, partial, f"{these} have an empty channel", "Using the source's mean.")
        return layout.pool(series_at, items.keys), failures

    def sketch(self, dataset: Dataset, items: Items) -> tuple[Pool, Failures]:
        pool, failures = self.load(items, dataset.once(source_format))
        sketches = []
        for (row,) in map(pool.take, blocks(len(items), 1)):
            steps = np.arange(max(1, length_of(row)))
            whole = np.nan_to_num(interpolated(row[:, steps], steps, steps))
            sketches.append(signals.sketch_of(whole, SKETCH_BANDS))
        return Pool.of(np.stack(sketches), items.keys), failures

    def show_row(self, row: np.ndarray, layout: SeriesFormat) -> Shown:
        return reader.drawn(row, layout.names)

    def example(self, layout: SeriesFormat, reading: Reading) -> pd.DataFrame:
        steps = np.arange(reading.window or layout.span)
        values = np.sin(0.3 * steps + np.arange(layout.channels)[:, None]).round(2)
        if not (reading.has_rows_of_steps and layout.names):
            return pd.DataFrame({"series": [values]})
        stated = {reading.id_column: "example", reading.time_column: steps * (layout.interval or 1)}
        columns = {name: cells for name, cells in stated.items() if name}
        return pd.DataFrame(columns | dict(zip(layout.names, values, strict=True)))
