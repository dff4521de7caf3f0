"""What encoders of every kind share: their stored description and their cost."""

import importlib.util
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from acclimate.errors import AcclimateError
from acclimate.runtime.settings import Settings

VECTOR_ENCODERS = ("mlp", "none")
_LOADS = re.compile(r"auto_map|_implementation|checkpoint_path|pretrained_(cfg|backbone)")


class Architecture(Settings):
    """Enough to rebuild an encoder with no download."""

    library: Literal["acclimate", "timm", "transformers"]
    name: str
    options: dict[str, Any] = Field(default_factory=dict)
    small_stem: bool = False
    fixed_size: bool = False
    pooling: Literal["pooler", "trained"] = Field("pooler", repr=False)
    """For transformers' models: their pooler as it is, or only what pretraining has trained."""
    revision: str | None = Field(None, repr=False)
    """The commit on the hub that its first weights came from."""

    @property
    def plain_options(self) -> dict[str, Any]:
        """Without those that make a library load other files or code: a run may be a stranger's."""
        return {key: value for key, value in self.options.items() if not _LOADS.search(key)}


@dataclass(frozen=True)
class Backbone:
    architecture: Architecture
    encoder: nn.Module
    statistics: tuple[Tensor, Tensor] | None = None
    """The input mean and deviation that pretrained weights expect."""
    revision: str | None = None
    """The commit on the hub that the weights came from."""


def has_transformers() -> bool:
    return importlib.util.find_spec("transformers") is not None


def transformers_library(name: str) -> Any:
    if not has_transformers():
        raise AcclimateError(
            f"The backbone {name!r} needs transformers: install acclimate's 'dinov2' extra."
        )
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def vector_encoder(architecture: Architecture, features: int) -> nn.Module:
    """One of VECTOR_ENCODERS, for (N, features) inputs."""
    if architecture.name == "none":
        return nn.Identity()
    return _mlp(features, **architecture.plain_options)


def _mlp(features: int, width: int, depth: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs in (features, *[width] * (depth - 1)):
        layers += [nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU()]
    return nn.Sequential(*layers)


def vector_flops(architecture: Architecture, features: int) -> float:
    if architecture.name == "none":
        return 0
    width, depth = architecture.options["width"], architecture.options["depth"]
    return 2.0 * width * (features + (depth - 1) * width)


def count_flops(build: Callable[[], nn.Module], shape: tuple[int, ...]) -> float:
    """For one float input of `shape`, counted without allocating any weights."""
    from torch.utils.flop_counter import FlopCounterMode

    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        batch = torch.empty(1, *shape)
        try:
            build().eval()(batch)
        except (RuntimeError, AssertionError, NotImplementedError):
            return 1e5 * batch.numel()  # Some networks need real values; guess a ResNet-50's.
    return float(counter.get_total_flops())
