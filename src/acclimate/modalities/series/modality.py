"""Time series: arrays of (items, channels, time), lists of any lengths, and long tables."""

import json
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from acclimate.compute import Budget, ItemCost
from acclimate.console import warning_only_if
from acclimate.data.changes import SPREAD
from acclimate.data.dataset import Dataset
from acclimate.data.items import Failures, Items, Pool, blocks
from acclimate.data.options import Reading
from acclimate.errors import AcclimateError
from acclimate.modalities.base import C, Choices, Export, Modality, Shown
from acclimate.modalities.series import long_table as arrays
from acclimate.modalities.series.encoder import (
    RANDOM_FEATURES,
    RandomFeatures,
    SeriesFormat,
    feature_flops,
)
from acclimate.modalities.series.long_table import (
    MOST_STEPS,
    TimedItems,
    aligned,
    channel_count,
    content_of,
    length_of,
)
from acclimate.modalities.series.reader import SeriesReader
from acclimate.modalities.signals.formats import (
    HEADROOM,
    PAPER_VIEWS,
    PaddedRows,
    from_signals,
    sketch_of,
    usual_length,
)
from acclimate.modalities.signals.networks import (
    SMALL_CNN,
    SmallNetwork,
    built_in,
    network_flops,
    with_size,
)
from acclimate.models.formats import Architecture, Views
from acclimate.models.networks.network import Network
from acclimate.settings import filled

# The format, encoder and views for series, where the user leaves them open.

SAMPLE = 500
LONGEST_SPAN = 4096
AXES_ALIKE = 5
"""The three axes of one sensor vary within this factor of each other."""
LARGEST_OFFSET = 30
"""In deviations. Gravity is a few; pressure or a temperature in kelvin is far more."""


def _may_be_vectors(sample: np.ndarray) -> bool:
    """A wrong yes only adds features that tell little, so the test is loose."""
    if len(sample[0]) % 3:
        return False
    values = np.ma.masked_invalid(np.hstack([one[:, :LONGEST_SPAN] for one in sample]))
    means, spreads = (
        np.ma.filled(of(values, 1, float), 0).reshape(-1, 3) for of in (np.ma.mean, np.ma.std)
    )
    alike = spreads.max(1) < AXES_ALIKE * spreads.min(1)
    return bool((alike & (np.abs(means).max(1) < LARGEST_OFFSET * spreads.max(1))).all())


def source_format(dataset: Dataset) -> SeriesFormat:
    """The target has a say only in where long series are cut."""
    first = dataset.sources[0]
    channels = channel_count(first)
    lengths = [
        np.maximum([length_of(one) for one in content_of(items)], 1)
        for items in dataset.by_role.values()
    ]
    usual = {int(usual_length(own)) for own in lengths}
    all_equal = len(np.unique(np.concatenate(lengths))) == 1
    timed = first if isinstance(first, TimedItems) else None
    return SeriesFormat(
        channels=channels,
        length=min(MOST_STEPS, max(usual) * (1 if all_equal else HEADROOM)),
        span=min(LONGEST_SPAN, int(usual_length(lengths[0]))),
        names=timed.channels if timed else (),
        interval=timed.interval if timed else None,
        vectors=_may_be_vectors(content_of(first)[:: max(1, len(first) // SAMPLE)]),
    )


def choose_model(choices: C, budget: Budget, trains: bool) -> C:
    if choices.backbone not in (None, RANDOM_FEATURES, SMALL_CNN):
        raise AcclimateError(
            f"The backbone {choices.backbone!r} does not take series. They use "
            f"{RANDOM_FEATURES!r} or {SMALL_CNN!r}."
        )
    if choices.image_size:
        raise AcclimateError("--image-size does not apply to series.")
    choices = filled(choices, backbone=SMALL_CNN if trains else RANDOM_FEATURES)
    choices = choices.model_copy(update={"pretrained": False})
    return with_size(choices, budget) if choices.backbone == SMALL_CNN else choices


def choose_views(views: Views) -> Views:
    """Stretching is slight, since a frequency is often what tells the classes apart."""
    return filled(views, flip=False, zoom=1.1, crop_area=0.6, shift=0.1, levels=0.2, cutout=0.2)


# Each channel of a series as a small picture. Pillow draws them, as a page may hold thousands.

WIDTH, HEIGHT, MARGIN = 840, 96, 4


def _lane(channel: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Gaps are left open."""
    image = Image.new("L", (WIDTH, HEIGHT), "white")
    if not len(seen):
        return np.asarray(image)[..., None]
    pen, low, reach = ImageDraw.Draw(image), channel[seen].min(), np.ptp(channel[seen])
    across = np.linspace(MARGIN, WIDTH - MARGIN, len(channel))
    down = HEIGHT - MARGIN - (channel - low) / (reach or 1) * (HEIGHT - 2 * MARGIN)
    for run in np.split(seen, np.flatnonzero(np.diff(seen) > 1) + 1):
        points = np.column_stack([across[run], down[run]])
        if len(points) == 1:
            pen.circle(tuple(points[0]), 2, "#333")
        else:
            pen.line(points.ravel().tolist(), "#333", 2 if len(across) < WIDTH else 1)
    return np.asarray(image)[..., None]


def lanes(series: np.ndarray, names: Sequence[str]) -> list[tuple[str, np.ndarray]]:
    """A caption and uint8 (H, W, 1) pixels for each channel of a (C, T) series."""
    drawn = []
    for place, channel in enumerate(series.astype(float)):
        seen = np.flatnonzero(np.isfinite(channel))
        name = names[place] if names else f"channel {place}"
        values = channel[seen]
        reach = f"{values.min():.4g} to {values.max():.4g}" if len(seen) else "no values"
        drawn.append((f"{name}: {reach}", _lane(channel, seen)))
    return drawn


# A set of series as columns, so that its channels can be compared as a table's columns are.


def _reading_and_spread(series: np.ndarray) -> np.ndarray:
    """(C, T) to (C, 2), with NaN for an empty channel."""
    seen = np.isfinite(series)
    counts = seen.sum(1)
    middle = (seen.cumsum(1) > counts[:, None] // 2).argmax(1)
    readings = series[np.arange(len(series)), middle]
    # Measured from one of its own values, a flat channel's spread is exactly 0.
    offsets = np.where(seen, series - np.nan_to_num(readings, posinf=0, neginf=0)[:, None], 0)
    spreads = np.ma.masked_array(offsets, ~seen, np.float64).std(1).filled(np.nan)
    return np.column_stack([np.where(counts, readings, np.nan), spreads])


def raw_columns(items: Items, layout: SeriesFormat, positions: np.ndarray) -> dict[str, pd.Series]:
    """One reading from the middle of each series: more would not be independent."""
    with warning_only_if(lambda _: False):  # Loading the items says it all.
        series_at = aligned(items, layout)
    values = np.full((len(positions), layout.channels, 2), np.nan, np.float32)
    for row, position in zip(values, positions, strict=True):
        if (series := series_at(position)).size:
            row[:] = _reading_and_spread(series)
    names = layout.names or [f"channel {place}" for place in range(layout.channels)]
    return {
        f"{name}{suffix}": pd.Series(values[:, place, part])
        for place, name in enumerate(names)
        for part, suffix in enumerate(("", SPREAD))
    }


# Time series: arrays of (items, channels, time), lists of any lengths, and long tables.

FLOPS_PER_VALUE = 3000
BATCHES_IN_BLOCK = 32
SKETCH_BANDS = 6


class _MaskedNetwork(SmallNetwork):
    def forward(self, inputs: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(inputs[:, :-1], inputs[:, -1:])


class Series(Modality[SeriesFormat]):
    reader = SeriesReader()
    Format = SeriesFormat
    default_seconds = 120
    paper_views = PAPER_VIEWS

    def load(self, items: Items, layout: SeriesFormat) -> tuple[Pool, Failures]:
        series_at = arrays.aligned(items, layout)
        failures = arrays.inspect(items, series_at, layout)
        return Pool.of(PaddedRows(series_at, len(items), layout), items.keys), failures

    def stream(
        self, items: Items, layout: SeriesFormat
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Failures]]:
        pool, failures = self.load(items, layout)
        for index in blocks(len(items), BATCHES_IN_BLOCK * layout.batch_size(torch.device("cpu"))):
            yield index, pool.take(index), failures

    def sketch(self, dataset: Dataset, items: Items) -> tuple[Pool, Failures]:
        layout = dataset.once(source_format)
        pool, failures = self.load(items, layout)
        sketches = []
        for position in range(len(items)):
            (row,) = pool.take(np.array([position]))
            steps = np.arange(max(1, arrays.length_of(row)))
            whole = arrays.interpolated(row[:, steps], steps, steps)
            sketches.append(sketch_of(np.nan_to_num(whole), SKETCH_BANDS))
        return Pool.of(np.stack(sketches), items.keys), failures

    def show(self, items: Items, position: int) -> Shown:
        series = arrays.content_of(items)[position]
        names = items.channels if isinstance(items, arrays.TimedItems) else ()
        return Shown(lanes=lanes(series[:, : arrays.length_of(series)], names))

    def show_row(self, row: np.ndarray, layout: SeriesFormat) -> Shown:
        length = np.flatnonzero(np.isfinite(row).any(0)).max(initial=0) + 1
        return Shown(lanes=lanes(row[:, :length], layout.names))

    def column_layout(self, dataset: Dataset) -> SeriesFormat:
        return dataset.once(source_format)

    def raw_columns(
        self, items: Items, layout: SeriesFormat, positions: np.ndarray
    ) -> dict[str, pd.Series]:
        return raw_columns(items, layout, positions)

    def roles(self, dataset: Dataset) -> dict[str, str]:
        return dict.fromkeys(dataset.once(source_format).names, "channel")

    def choose_recipe(self, wishes: Choices, dataset: Dataset, budget: Budget) -> tuple[str, str]:
        if wishes.backbone == SMALL_CNN:
            return "balanced-stoc", f"{SMALL_CNN} has no pretrained weights"
        return "frozen", "fixed features suit series, and need no training"

    def fill_choices(
        self, choices: C, dataset: Dataset, budget: Budget, trains: bool, has_model: bool
    ) -> tuple[C, list[str]]:
        if trains:
            choices = choices.model_copy(update={"views": choose_views(choices.views)})
        return choices if has_model else choose_model(choices, budget, trains), []

    def layout(self, choices: Choices, dataset: Dataset) -> SeriesFormat:
        return dataset.once(source_format)

    def architecture(self, choices: Choices) -> Architecture:
        return built_in(choices)

    def cost(self, architecture: Architecture, layout: SeriesFormat) -> ItemCost:
        traffic = FLOPS_PER_VALUE * layout.channels * layout.span
        if architecture.name != SMALL_CNN:
            return ItemCost(feature_flops(layout), traffic)
        flops = network_flops(layout.channels, layout.span, **architecture.options)
        return ItemCost(flops, traffic)

    def describe(self, choices: Choices) -> str:
        if choices.backbone == SMALL_CNN:
            return "a small 1-D network"
        return "random-convolution and spectral features"

    def build_encoder(self, architecture: Architecture, layout: SeriesFormat) -> nn.Module:
        if architecture.name == SMALL_CNN:
            return _MaskedNetwork(layout.channels, layout.span, **architecture.plain_options)
        return RandomFeatures(layout)

    def example(self, layout: SeriesFormat, reading: Reading) -> pd.DataFrame:
        steps = np.arange(reading.window or layout.span)
        values = np.sin(0.3 * steps + np.arange(layout.channels)[:, None]).round(2)
        if not (reading.has_rows_of_steps and layout.names):
            return pd.DataFrame({"series": [values]})
        stated = {reading.id_column: "example", reading.time_column: steps * (layout.interval or 1)}
        columns = {name: cells for name, cells in stated.items() if name}
        return pd.DataFrame(columns | dict(zip(layout.names, values, strict=True)))

    def export(self, model: Network, layout: SeriesFormat, rows: np.ndarray) -> Export:
        facts = {"channels": layout.names or None, "interval": layout.interval}
        notes = {name: json.dumps(fact) for name, fact in facts.items() if fact}
        return from_signals(model, layout, rows, "series", model.to_inputs(rows), notes)
