"""Making several views of a batch at once."""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from acclimate.models.views import View, Views


@torch.inference_mode()  # Views are many small operations, and this makes each one cheaper.
def stacked_views(
    make_view: Callable[[Tensor, View, Views], Tensor],
    inputs: Tensor,
    names: Sequence[View],
    views: Views,
) -> list[Tensor]:
    """One tensor for each name. Repeats of a view are made in one call."""
    made: list[Tensor] = []
    for name, repeats in groupby(names):
        count = len(list(repeats))
        stacked = torch.cat([inputs] * count) if count > 1 else inputs
        made += make_view(stacked, name, views).chunk(count)
    return made
