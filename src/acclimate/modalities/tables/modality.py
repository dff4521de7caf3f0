"""Tables: columns of numbers and categories, or an (N, D) array."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from acclimate.data.dataset import Dataset
from acclimate.data.items import Items, row_keys
from acclimate.data.pool import Pool, blocks
from acclimate.data.prepare import Failures
from acclimate.data.reading_options import Reading
from acclimate.modalities.base import STREAM_BLOCK, C, Choices, Export, Modality, Shown
from acclimate.modalities.tables import defaults
from acclimate.modalities.tables.columns import TableFormat, read_cells
from acclimate.modalities.tables.raw import raw_columns, row_cells
from acclimate.modalities.tables.reader import TableReader
from acclimate.modalities.tables.roles import column_roles
from acclimate.models.architecture import Architecture, vector_flops
from acclimate.runtime.speed import Budget, ItemCost

if TYPE_CHECKING:
    from torch import nn

    from acclimate.deep.network import Network

FLOPS_PER_16_FEATURES = 3000
CELLS_AT_ONCE = 10_000_000
"""A larger table is laid out a batch at a time, which is slower but takes no more memory."""


class Tables(Modality[TableFormat]):
    reader = TableReader()
    Format = TableFormat
    default_seconds = 60

    def load(self, items: Items, layout: TableFormat) -> tuple[Pool, Failures]:
        rows, (width,) = read_cells(items.content, layout, items.name), layout.shape
        parts = (rows.by_feature(part) for part in blocks(len(rows), CELLS_AT_ONCE // width + 1))
        keys = np.concatenate([row_keys(pd.DataFrame(part, copy=False)) for part in parts])
        is_small = len(rows) * width <= CELLS_AT_ONCE
        return Pool.of(rows[np.arange(len(rows))] if is_small else rows, keys), {}

    def stream(
        self, items: Items, layout: TableFormat
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Failures]]:
        rows = read_cells(items.content, layout, items.name)
        for index in blocks(len(rows), STREAM_BLOCK):
            yield index, rows[index], {}

    def sketch(self, dataset: Dataset, items: Items) -> tuple[Pool, Failures]:
        return self.load(items, dataset.once(defaults.source_format))

    def show(self, items: Items, position: int) -> Shown:
        assert isinstance(items.content, pd.DataFrame)
        return Shown(cells=row_cells(items.content, position))

    def column_layout(self, dataset: Dataset) -> TableFormat:
        return dataset.once(defaults.source_format)

    def raw_columns(
        self, items: Items, layout: TableFormat, positions: np.ndarray
    ) -> dict[str, pd.Series]:
        return raw_columns(items.content, layout, positions, items.name)

    def columns(self, rows: np.ndarray, layout: TableFormat) -> dict[str, pd.Series]:
        found = {}
        for column, span in layout.spans():
            if column.dates:
                continue  # Later data has later dates, which is no news.
            block = rows[:, span]
            if column.categories is not None:
                names = np.array([name or "(empty)" for name in column.categories], object)
                values = np.where(block.any(1), names[block.argmax(1)], "(empty or new)")
            else:
                values = np.where(column.flags_missing and block[:, 1] > 0, np.nan, block[:, 0])
            found[column.name] = pd.Series(values)
        return found

    def roles(self, dataset: Dataset) -> dict[str, str]:
        return column_roles(dataset.once(defaults.source_format))

    def choose_recipe(self, wishes: Choices, dataset: Dataset, budget: Budget) -> tuple[str, str]:
        return defaults.choose_recipe(wishes, dataset)

    def fill_choices(
        self, choices: C, dataset: Dataset, budget: Budget, trains: bool, has_model: bool
    ) -> tuple[C, list[str]]:
        return choices if has_model else defaults.choose_model(choices, trains), []

    def layout(self, choices: Choices, dataset: Dataset) -> TableFormat:
        return dataset.once(defaults.source_format)

    def architecture(self, choices: Choices) -> Architecture:
        assert choices.backbone, "the recipe is not resolved"
        keys = {"width", "depth"} if choices.backbone == "mlp" else set()
        options = choices.model_dump(include=keys, exclude_none=True)
        return Architecture(library="acclimate", name=choices.backbone, options=options)

    def cost(self, architecture: Architecture, layout: TableFormat) -> ItemCost:
        (features,) = layout.shape
        traffic = FLOPS_PER_16_FEATURES * (features // 16)
        return ItemCost(vector_flops(architecture, features), traffic)

    def describe(self, choices: Choices) -> str:
        return "an MLP" if choices.backbone == "mlp" else "the table's own columns"

    def build_encoder(self, architecture: Architecture, layout: TableFormat) -> nn.Module:
        from acclimate.deep.backbones import vector_encoder

        return vector_encoder(architecture, layout.shape[0])

    def example(self, layout: TableFormat, reading: Reading) -> pd.DataFrame:
        return pd.DataFrame([layout.usual_row()])

    def export(self, model: Network, layout: TableFormat, rows: np.ndarray) -> Export:
        from acclimate.modalities.tables.export import from_columns

        return from_columns(model, layout, rows)
