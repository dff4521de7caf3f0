"""What encoder networks of every kind share: building them, and counting their cost."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.errors import AcclimateError
from acclimate.models.architecture import Architecture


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


def head_classes(config: dict[str, Any]) -> int:
    """Return the classes of the head in a config.json of timm or transformers, or 0 without one."""
    if "architecture" in config:
        return int(config.get("num_classes") or 0)
    has_head = any("Classification" in name for name in config.get("architectures") or ())
    return len(config.get("id2label") or range(2)) if has_head else 0  # Two is left unstated.


def head_notes(name: str, config: dict[str, Any]) -> list[str]:
    """Return what the plan must say if the backbone has a classification head."""
    note = (
        f"The classification head in {name} is not used. acclimate fits a new head to the "
        "network's features, so even the source-only model can differ from the original."
    )
    return [note] if head_classes(config) else []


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
