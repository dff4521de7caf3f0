"""Summaries over time that padding does not change. `weights` are (N, 1, T), and 0 on padding."""

import torch
from torch import Tensor


def average(values: Tensor, weights: Tensor) -> Tensor:
    """(N, C, T) -> (N, C, 1)."""
    return values @ (weights / weights.sum(2, keepdim=True).clamp_min(1e-6)).transpose(1, 2)


def spread(values: Tensor, weights: Tensor, floor: float) -> Tensor:
    """The (N, C, 1) standard deviation, kept smoothly above `floor`."""
    return (average((values - average(values, weights)).square(), weights) + floor**2).sqrt()


def outline(values: Tensor, weights: Tensor, parts: int) -> Tensor:
    """(N, C, parts): averages over equal, successive shares of each item's own length."""
    share = weights / weights.sum(2, keepdim=True).clamp_min(1e-6) * parts
    ends, edges = share.cumsum(2), torch.arange(parts, device=values.device).view(1, -1, 1)
    overlap = (ends - edges).clamp(0, 1) - (ends - share - edges).clamp(0, 1)
    return values @ overlap.mT
