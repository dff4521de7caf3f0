"""Time series: arrays of (items, channels, time), lists of any lengths, and long tables."""

import json
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from acclimate.data.dataset import Dataset
from acclimate.data.items import Items
from acclimate.data.pool import Pool, blocks
from acclimate.data.prepare import Failures
from acclimate.data.reading_options import Reading
from acclimate.deep.network import Network
from acclimate.modalities.base import C, Choices, Export, Modality, Shown
from acclimate.modalities.series import defaults
from acclimate.modalities.series import reading as arrays
from acclimate.modalities.series.features import RandomFeatures, feature_flops
from acclimate.modalities.series.formats import SeriesFormat
from acclimate.modalities.series.plot import lanes
from acclimate.modalities.series.raw import raw_columns
from acclimate.modalities.series.reader import SeriesReader
from acclimate.modalities.signals.export import from_signals
from acclimate.modalities.signals.formats import PaddedRows
from acclimate.modalities.signals.network import SMALL_CNN, SmallNetwork, built_in, network_flops
from acclimate.modalities.signals.summaries import sketch_of
from acclimate.modalities.signals.views import PAPER_VIEWS
from acclimate.models.architecture import Architecture
from acclimate.runtime.speed import Budget, ItemCost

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
        layout = dataset.once(defaults.source_format)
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
        return dataset.once(defaults.source_format)

    def raw_columns(
        self, items: Items, layout: SeriesFormat, positions: np.ndarray
    ) -> dict[str, pd.Series]:
        return raw_columns(items, layout, positions)

    def roles(self, dataset: Dataset) -> dict[str, str]:
        return dict.fromkeys(dataset.once(defaults.source_format).names, "channel")

    def choose_recipe(self, wishes: Choices, dataset: Dataset, budget: Budget) -> tuple[str, str]:
        if wishes.backbone == SMALL_CNN:
            return "balanced-stoc", f"{SMALL_CNN} has no pretrained weights"
        return "frozen", "fixed features suit series, and need no training"

    def fill_choices(
        self, choices: C, dataset: Dataset, budget: Budget, trains: bool, has_model: bool
    ) -> tuple[C, list[str]]:
        if trains:
            choices = choices.model_copy(update={"views": defaults.choose_views(choices.views)})
        return choices if has_model else defaults.choose_model(choices, budget, trains), []

    def layout(self, choices: Choices, dataset: Dataset) -> SeriesFormat:
        return dataset.once(defaults.source_format)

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
