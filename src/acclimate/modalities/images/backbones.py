"""Image encoders by name or from a local folder: the built-in one, timm's and transformers'."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.errors import AcclimateError
from acclimate.modalities.images.small_cnn import SmallCNN
from acclimate.models.backbones import (
    VECTOR_ENCODERS,
    Architecture,
    Backbone,
    count_flops,
    hub_file,
    transformers_library,
    unavailable,
)
from acclimate.runtime.settings import suggestion

SMALL_CNN = "small-cnn"


@dataclass(frozen=True)
class Description:
    """What can be known about a backbone before loading its weights."""

    architecture: Architecture
    native_size: int = 224
    size_step: int = 32
    has_weights: bool = False


class TokenEncoder(nn.Module):
    """A transformers vision model as (N, 3, S, S) -> (N, D)."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        summary: Tensor = self.network(pixel_values=images).pooler_output
        return summary.flatten(1)


def describe(name: str) -> Description:
    if name in VECTOR_ENCODERS:
        raise AcclimateError(f"The backbone {name!r} takes tables, not images.")
    if name == SMALL_CNN:
        return Description(Architecture(library="acclimate", name=name), size_step=4)
    name = name if Path(name).is_dir() else name.removeprefix("timm/")
    if "/" not in name and not Path(name).is_dir():
        return _describe_timm(name)
    config = hub_file(name, "config.json")
    if "architecture" in config:
        return _describe_timm(config["architecture"], config)
    if config.get("model_type") not in transformers_library(name).CONFIG_MAPPING:
        raise AcclimateError(f"The config.json of {name} is neither timm's nor transformers'.")
    fixed = "patch_size" in config and not config["model_type"].startswith("dino")
    architecture = Architecture(library="transformers", name=name, options=config, fixed_size=fixed)
    native = config["image_size"] if fixed else 224
    return Description(architecture, native, config.get("patch_size", 32), has_weights=True)


def _describe_timm(name: str, saved: dict[str, Any] | None = None) -> Description:
    import timm

    try:
        weights = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError as error:
        raise AcclimateError(f"Unknown backbone {name!r}: {error}") from error
    if not timm.is_model(name):
        known = [*timm.list_models(), SMALL_CNN]
        hint = suggestion(name, known).partition("Choose from")[0]
        raise AcclimateError(
            f"Unknown backbone {name!r}. {hint or 'Give a timm model name or an existing folder.'}"
        )
    architecture = Architecture(
        library="timm",
        name=name,
        options=(saved or {}).get("model_args", {}),
        fixed_size=bool(weights and weights.fixed_input_size),
    )
    native = weights.input_size[-1] if weights else 224
    return Description(
        architecture, native, has_weights=bool(saved or (weights and weights.has_weights))
    )


def build(architecture: Architecture, shape: tuple[int, ...]) -> nn.Module:
    """An encoder with random weights, for rows of (S, S, C)."""
    name, options = architecture.name, architecture.plain_options
    if architecture.library == "timm":
        if ":" in name:  # timm would take it for a repository or a folder to fetch from.
            raise AcclimateError(f"Unknown backbone {name!r}.")
        return _create_timm(name, architecture, shape, pretrained=False)
    if architecture.library == "transformers":
        library = transformers_library(name)
        config = library.AutoConfig.for_model(**options)
        return TokenEncoder(library.AutoModel.from_config(config, trust_remote_code=False).float())
    return SmallCNN(shape[2], shape[0], **options)


def _create_timm(
    location: str, architecture: Architecture, shape: tuple[int, ...], pretrained: bool
) -> nn.Module:
    import timm

    options = architecture.plain_options | {"num_classes": 0, "in_chans": shape[2]}
    if architecture.fixed_size:
        options["img_size"] = shape[0]
    encoder: nn.Module = timm.create_model(location, pretrained, **options)
    if architecture.small_stem:
        stem = getattr(encoder, "conv1", None)
        if not isinstance(stem, nn.Conv2d) or not hasattr(encoder, "maxpool"):
            raise AcclimateError(f"small_stem needs a plain ResNet, which {location!r} is not.")
        encoder.conv1 = nn.Conv2d(shape[2], stem.out_channels, 3, padding=1, bias=False)
        encoder.maxpool = nn.Identity()
    return encoder


def _statistics(
    mean: Sequence[float], deviation: Sequence[float], shape: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    centre, spread = (torch.tensor(values).view(-1, 1, 1) for values in (mean, deviation))
    return (centre.mean(), spread.mean()) if shape[2] == 1 else (centre, spread)


def load_pretrained(name: str, architecture: Architecture, shape: tuple[int, ...]) -> Backbone:
    try:
        if architecture.library == "transformers":
            network = transformers_library(name).AutoModel.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False
            )
            settings = hub_file(name, "preprocessor_config.json")
            statistics = _statistics(settings["image_mean"], settings["image_std"], shape)
            return Backbone(architecture, TokenEncoder(network.float()), statistics)
        location = architecture.name
        if Path(name).is_dir():
            location = f"local-dir:{name}"
        elif "/" in name.removeprefix("timm/"):
            location = f"hf-hub:{name}"
        encoder = _create_timm(location, architecture, shape, pretrained=True)
    except AcclimateError:
        raise
    except Exception as error:  # The hub client raises many unrelated types.
        raise unavailable(name, error) from error
    expected: Any = encoder.pretrained_cfg
    return Backbone(architecture, encoder, _statistics(expected["mean"], expected["std"], shape))


def forward_flops(architecture: Architecture, shape: tuple[int, ...]) -> float:
    return count_flops(lambda: build(architecture, shape), (shape[2], *shape[:2]))
