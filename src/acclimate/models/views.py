"""The views that methods ask for by name. Each kind of data makes them in its own way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from acclimate.runtime.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

View = Literal["plain", "weak", "strong", "contrastive", "local"]


class Views(Settings):
    """How far views may stray. Keys left unset are chosen from the data."""

    flip: bool | None = None
    recolour: bool | None = None
    zoom: float | None = Field(None, ge=1, le=3)
    crop_area: float | None = Field(None, gt=0, le=1)
    shift: float | None = Field(None, ge=0, le=0.5)
    levels: float | None = Field(None, ge=0, le=0.6)
    magnitude: float | None = Field(None, ge=0, le=1)
    tones: float | None = Field(None, ge=0, le=1)
    scratch: float | None = Field(None, ge=0, le=1)
    jitter: float = Field(0.5, ge=0, le=1.25)
    cutout: float | None = Field(None, ge=0, le=1)
    swap: float = Field(0.2, ge=0, le=1)
    noise: float = Field(0.2, ge=0)
    shrink: float = Field(0, ge=0, le=1)


def stacked_views(
    make_view: Callable[[Tensor, View, Views], Tensor],
    inputs: Tensor,
    names: Sequence[View],
    views: Views,
) -> list[Tensor]:
    """One tensor for each name. Repeats of a view are made in one call."""
    import torch

    made: list[Tensor] = []
    with torch.inference_mode():  # Views are many small operations, and each gets cheaper.
        for name, repeats in groupby(names):
            count = len(list(repeats))
            stacked = torch.cat([inputs] * count) if count > 1 else inputs
            made += make_view(stacked, name, views).chunk(count)
    return made
