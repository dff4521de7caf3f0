"""The exported form of a table model, with the filling of gaps inside."""

import json

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.modalities.base import Export
from acclimate.modalities.tables.columns import TableFormat
from acclimate.models.model import Model


class _FromColumns(nn.Module):
    """float32 (N, columns) in the source's order and units, NaN where missing."""

    medians: Tensor
    order: Tensor

    def __init__(self, model: Model, layout: TableFormat) -> None:
        super().__init__()
        if categorical := [
            column.name for column in layout.columns if column.categories or column.dates
        ]:
            raise AcclimateError(
                "ONNX export takes numeric columns only, and these are text or dates: "
                f"{listing(categorical)}. "
                "Encode them as numbers, or ship the run's folder and use acclimate.load."
            )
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
        return self.model.forward(both.index_select(1, self.order)).softmax(1)


def from_columns(model: Model, layout: TableFormat, rows: np.ndarray) -> Export:
    module = _FromColumns(model, layout)
    inputs = module.raw(torch.from_numpy(rows))
    notes = {"columns": json.dumps([column.name for column in layout.columns])}
    return Export(module, {"features": inputs}, rows, (torch.cat([inputs, inputs]),), notes=notes)
