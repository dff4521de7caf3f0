"""Views of token rows: a span of the text, with words dropped or borrowed from other texts."""

import torch
from torch import Tensor

from acclimate.models.views import View, Views

CROP_AREA, CUTOUT = 0.3, 0.3
"""Unless the recipe says otherwise: the shortest span, and the share of tokens dropped."""
LOCAL_AREA = 0.1


def _span(tokens: Tensor, shortest: float, longest: float) -> Tensor:
    lengths = (tokens > 0).sum(1, keepdim=True)
    share, offset = torch.rand(2, len(tokens), 1, device=tokens.device)
    sizes = (lengths * (shortest + (longest - shortest) * share)).ceil()
    starts = (offset * (lengths - sizes + 1)).floor()
    places = torch.arange(tokens.shape[1], device=tokens.device)
    return tokens * ((places >= starts) & (places < starts + sizes))


def _borrow(tokens: Tensor, share: float) -> Tensor:
    present = tokens > 0
    if not present.any():
        return tokens
    donors = tokens[present]
    borrowed = donors[torch.randint(len(donors), tokens.shape, device=tokens.device)]
    return torch.where(present & (torch.rand_like(tokens) < share), borrowed, tokens)


def _drop(tokens: Tensor, share: float) -> Tensor:
    """The gaps are closed, and no text is left empty."""
    draws = torch.rand_like(tokens) * (tokens > 0)
    kept = (tokens > 0) & ((draws >= share) | (draws == draws.amax(1, keepdim=True)))
    return (tokens * kept).gather(1, (~kept).byte().argsort(dim=1, stable=True))


def make_view(tokens: Tensor, view: View, views: Views) -> Tensor:
    """`tokens` is float (N, L), padded with 0 on the right."""
    if view == "plain":
        return tokens
    cutout = CUTOUT if views.cutout is None else views.cutout
    if view == "weak":
        return _drop(tokens, cutout / 6)
    if view == "strong":
        return _drop(_borrow(tokens, views.swap / 2), cutout)
    shortest = views.crop_area or CROP_AREA
    bounds = (shortest, 1) if view == "contrastive" else (min(LOCAL_AREA, shortest), shortest)
    return _drop(_span(tokens, *bounds), cutout)
