"""Image encoders by name or from a local folder: the built-in one, timm's and transformers'."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.deep import hub
from acclimate.deep.backbones import Backbone, count_flops
from acclimate.errors import AcclimateError
from acclimate.modalities.images import transformer
from acclimate.modalities.images.small_cnn import SmallCNN
from acclimate.models.architecture import VECTOR_ENCODERS, Architecture
from acclimate.runtime.settings import suggestion

SMALL_CNN = "small-cnn"
USUAL_STATISTICS = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


@dataclass(frozen=True)
class Description:
    """What can be known about a backbone before loading its weights."""

    architecture: Architecture
    native_size: int = 224
    size_step: int = 32
    has_weights: bool = False


def describe(name: str) -> Description:
    if name in VECTOR_ENCODERS:
        raise AcclimateError(f"The backbone {name!r} takes tables, not images.")
    if name == SMALL_CNN:
        return Description(Architecture(library="acclimate", name=name), size_step=4)
    name = name if Path(name).is_dir() else name.removeprefix("timm/")
    if "/" not in name and not Path(name).is_dir():
        return _describe_timm(name)
    config = hub.snapshot(name, ["config.json"]).read_json("config.json")
    if "architecture" in config:
        return _describe_timm(config["architecture"], config)
    return Description(*transformer.describe(name, config), has_weights=True)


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
        return transformer.build(architecture)
    return SmallCNN(shape[2], shape[0], **options)


def _create_timm(
    location: str,
    architecture: Architecture,
    shape: tuple[int, ...],
    pretrained: bool,
    overlay: dict[str, Any] | None = None,
) -> nn.Module:
    import timm

    options = architecture.plain_options | {"num_classes": 0, "in_chans": shape[2]}
    if architecture.fixed_size:
        options["img_size"] = shape[0]
    encoder: nn.Module = timm.create_model(
        location, pretrained, pretrained_cfg_overlay=overlay, **options
    )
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


def _hub_timm(
    name: str, revision: str, architecture: Architecture, shape: tuple[int, ...]
) -> tuple[nn.Module, str | None]:
    """A model by timm's own name for it, and its revision."""
    import timm

    known = timm.models.get_pretrained_cfg(architecture.name)
    if not known.hf_hub_id:
        try:
            return _create_timm(architecture.name, architecture, shape, pretrained=True), None
        except OSError as error:
            raise hub.undownloadable(name, error) from error
    stated = known.hf_hub_filename or "pytorch_model.bin"
    safe = stated.replace("pytorch_model", "model").removesuffix(".bin") + ".safetensors"
    found = hub.snapshot(known.hf_hub_id + (revision and f"@{revision}"), [(safe, stated)])
    file = found.folder / (safe if (found.folder / safe).exists() else stated)
    overlay = {"file": str(file), "custom_load": False}
    encoder = _create_timm(architecture.name, architecture, shape, True, overlay)
    return encoder, found.revision


def _load(name: str, architecture: Architecture, shape: tuple[int, ...]) -> Backbone:
    if architecture.library == "transformers":
        found = hub.with_weights(name, ["config.json", "preprocessor_config.json"])
        settings = USUAL_STATISTICS | found.read_json("preprocessor_config.json")
        statistics = _statistics(settings["image_mean"], settings["image_std"], shape)
        architecture = transformer.describe(architecture.name, found.read_json("config.json"))[0]
        encoder = transformer.load(found.folder, architecture)
        return Backbone(architecture, encoder, statistics, found.revision)
    if Path(name).is_dir() or "/" in name.removeprefix("timm/"):
        found = hub.snapshot(name, ["config.json", (hub.WEIGHTS, "pytorch_model.bin")])
        encoder = _create_timm(f"local-dir:{found.folder}", architecture, shape, pretrained=True)
        revision = found.revision
    else:
        encoder, revision = _hub_timm(name, name.partition("@")[2], architecture, shape)
    expected: Any = encoder.pretrained_cfg
    statistics = _statistics(expected["mean"], expected["std"], shape)
    return Backbone(architecture, encoder, statistics, revision)


def load_pretrained(name: str, architecture: Architecture, shape: tuple[int, ...]) -> Backbone:
    """`name` may end in @revision."""
    try:
        return _load(name, architecture, shape)
    except AcclimateError:
        raise
    except Exception as error:  # The libraries raise many unrelated types for a bad file.
        raise hub.unloadable(name, error) from error


def forward_flops(architecture: Architecture, shape: tuple[int, ...]) -> float:
    return count_flops(lambda: build(architecture, shape), (shape[2], *shape[:2]))
