"""Views of rows that are float32 vectors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from acclimate.models.formats import InputFormat
from acclimate.models.views import View, Views

if TYPE_CHECKING:
    from torch import Tensor


def make_view(rows: Tensor, view: View, views: Views) -> Tensor:
    """Noise in units of each column's spread; strong views also borrow cells from other rows."""
    import torch

    if view == "plain":
        return rows
    noise = torch.randn_like(rows) * rows.std(0, correction=0) * views.noise
    if view == "weak":
        return rows + noise / 4
    if views.shrink:  # At 1, the augmentation of Garg et al.'s theory.
        rows = rows * (1 - views.shrink * torch.rand_like(rows))
    donors = torch.randint(len(rows), rows.shape, device=rows.device)
    return torch.where(torch.rand_like(rows) < views.swap, rows.gather(0, donors), rows) + noise


class VectorFormat(InputFormat):
    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        return make_view(inputs, view, views)
