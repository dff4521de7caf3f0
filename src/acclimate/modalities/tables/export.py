"""The exported form of a table model, with the encoding of its columns inside."""

import json

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.modalities.base import Export
from acclimate.modalities.tables.cells import TableFormat
from acclimate.modalities.tables.graph import raw_columns
from acclimate.models.networks.network import Network


class _FromColumns(nn.Module):
    """float32 (N, columns) in the source's order and units, NaN where missing."""

    medians: Tensor
    order: Tensor

    def __init__(self, model: Network, layout: TableFormat) -> None:
        super().__init__()
        self.model, count = model, len(layout.columns)
        order = [
            n + flag * count
            for n, column in enumerate(layout.columns)
            for flag in range(column.width)
        ]
        self.register_buffer("medians", torch.tensor([column.median for column in layout.columns]))
        self.register_buffer("order", torch.tensor(order))

    def raw(self, rows: Tensor) -> Tensor:
        """The columns that encoded `rows` came from."""
        both = rows.new_zeros(len(rows), 2 * len(self.medians)).index_copy(1, self.order, rows)
        values, missing = both.chunk(2, 1)
        return values.masked_fill(missing > 0, torch.nan)

    def forward(self, inputs: Tensor) -> Tensor:
        missing = inputs.isnan()
        both = torch.cat([torch.where(missing, self.medians, inputs), missing.float()], 1)
        return self.model.forward(both.index_select(1, self.order))


def column_notes(layout: TableFormat) -> dict[str, str]:
    return {"columns": json.dumps([column.name for column in layout.columns])}


def from_columns(model: Network, layout: TableFormat, rows: np.ndarray) -> Export:
    """A table of numbers alone is one matrix. Any other has an input for each column."""
    module: nn.Module
    if any(column.categories is not None or column.dates for column in layout.columns):
        front, rows = raw_columns("features", layout, rows)
        module, inputs = model, torch.from_numpy(rows)
    else:
        front, module = None, (numeric := _FromColumns(model, layout))
        inputs = numeric.raw(torch.from_numpy(rows))
    traced = (torch.cat([inputs, inputs]),)
    return Export(
        module, {"features": inputs}, rows, traced, notes=column_notes(layout), front=front
    )
