"""Filling gaps, with operations that an ONNX file can hold."""

import torch
from torch import Tensor

from acclimate.modalities.signals.formats import last_step


def fill_gaps(series: Tensor, fallback: Tensor) -> tuple[Tensor, Tensor]:
    """(N, C, T) with a straight line across each gap, and the items' (N, 1, 1) lengths.

    A channel's first and last values are held beyond them. One with no value at all gets its
    entry in the (C, 1) `fallback`.
    """
    seen = series.isfinite()
    lengths = last_step(seen)
    if not torch.compiler.is_exporting() and seen.all():
        return series, lengths
    values = series.where(seen, fallback)
    steps = torch.arange(series.shape[2], device=series.device).expand_as(series)
    rank = seen.long().cumsum(2)
    # Entry k is the step of the k-th value seen. Entry 0 collects the gaps, and is never read.
    step_of = torch.cat([rank[..., :1], rank], 2).mul(0).scatter(2, rank * seen, steps * seen)
    before = step_of.gather(2, rank.clamp_min(1))
    after = step_of.gather(2, (rank + 1).minimum(rank[..., -1:]).clamp_min(1))
    share = (steps - before).float() / (after - before).clamp_min(1)
    first = values.gather(2, before)
    return first + (values.gather(2, after) - first) * share, lengths
