"""What encoders of every kind share: their stored description, the hub, and their cost."""

import importlib.util
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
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


def has_transformers() -> bool:
    return importlib.util.find_spec("transformers") is not None


def unavailable(name: str, error: Exception) -> AcclimateError:
    if Path(name).is_dir():
        return AcclimateError(f"Cannot load a backbone from {name}: {str(error).splitlines()[0]}")
    return AcclimateError(
        f"Cannot download the backbone {name!r} ({type(error).__name__}). Check the name and the "
        "network. Offline, pass --backbone a folder holding its config.json and "
        "model.safetensors, or train with --from-scratch."
    )


def transformers_library(name: str) -> Any:
    if not has_transformers():
        raise AcclimateError(
            f"The backbone {name!r} needs transformers: install acclimate's 'dinov2' extra."
        )
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def hub_file(name: str, file: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    try:
        path = Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file))
        content: dict[str, Any] = json.loads(path.read_bytes())
    except Exception as error:  # The hub client raises many unrelated types.
        raise unavailable(name, error) from error
    return content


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
