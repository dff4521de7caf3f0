"""Several pretrained encoders side by side, as one. The backbone "A+B" names them.

One encoder can be far behind another on a kind of image, and without labels there is no way to know
which. Their features together are nearly always as good as the better one's.
"""

import os

import torch
from torch import Tensor, nn

from acclimate.models.formats import Architecture


def part_names(name: str) -> list[str]:
    """Split "A+B". A folder's name may hold a plus of its own."""
    return [name] if os.path.isdir(name) else name.split("+")


def parts_of(architecture: Architecture) -> list[Architecture]:
    """Return the encoders that it joins, or else the architecture itself."""
    is_joined = architecture.library == "acclimate" and "parts" in architecture.options
    parts = architecture.options["parts"] if is_joined else [architecture]
    return list(map(Architecture.model_validate, parts))


def resampling(length: int, size: int) -> Tensor:
    """Return the (size, length) weights of anti-aliased resizing, alike in every runtime."""
    positions = torch.arange(length).float() + 0.5
    scale = (positions[-1] + 0.5) / size
    centres = (torch.arange(size).float() + 0.5) * scale
    weights = (1 - (positions - centres[:, None]).abs() / scale.clamp(min=1)).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)


class Part(nn.Module):
    """One encoder, with the size and the normalisation that it expects."""

    def __init__(self, encoder: nn.Module, given_size: int, size: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.mean, self.deviation = nn.Buffer(torch.zeros(3, 1, 1)), nn.Buffer(torch.ones(3, 1, 1))
        self.resize = None if size == given_size else nn.Buffer(resampling(given_size, size))

    def forward(self, images: Tensor) -> Tensor:
        if self.resize is not None:
            images = self.resize @ (images @ self.resize.T)
        return self.encoder((images - self.mean) / self.deviation)


class JoinedEncoder(nn.ModuleList):
    """Maps (N, 3, S, S) levels in [0, 1] to the features of all its `Part`s."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([part(images) for part in self], 1)
