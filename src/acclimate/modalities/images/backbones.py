"""Image encoders by name or from a local folder: the built-in one, timm's and transformers'."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from acclimate.deep import hub
from acclimate.deep.backbones import Backbone, count_flops, head_classes, head_notes
from acclimate.errors import AcclimateError
from acclimate.modalities.images import preprocessing, transformer
from acclimate.modalities.images.small_cnn import SmallCNN
from acclimate.models.architecture import VECTOR_ENCODERS, Architecture
from acclimate.runtime.settings import suggestion

SMALL_CNN = "small-cnn"
PROCESSOR = "preprocessor_config.json"
IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class Description:
    """What can be known about a backbone before loading its weights."""

    architecture: Architecture
    native_size: int = 224
    size_step: int = 32
    has_weights: bool = False
    channels: int = 3
    required_size: preprocessing.Size | None = None
    """Set for a network that may have been fine-tuned, and so may work at no other size."""
    notes: tuple[str, ...] = ()


def describe(name: str) -> Description:
    if name in VECTOR_ENCODERS:
        raise AcclimateError(f"The backbone {name!r} takes tables, not images.")
    if name == SMALL_CNN:
        return Description(Architecture(library="acclimate", name=name), size_step=4)
    name = name if Path(name).is_dir() else name.removeprefix("timm/")
    if "/" not in name and not Path(name).is_dir():
        return _describe_timm(name)
    config = hub.snapshot(name, ["config.json"]).read_json("config.json")
    try:
        return _describe_saved(name, config)
    except (AttributeError, TypeError, ValueError) as error:
        raise hub.unloadable(name, error) from error


def _describe_saved(name: str, config: dict[str, Any]) -> Description:
    may_be_fine_tuned = Path(name).is_dir() or 0 < head_classes(config) < IMAGENET_CLASSES
    if "architecture" in config:
        described = _describe_timm(config["architecture"], config)
        channels, size = preprocessing.timm_input(config)
    else:
        described = Description(*transformer.describe(name, config), has_weights=True)
        options, size = described.architecture.options, None
        channels = options.get("num_channels", 3)
        if may_be_fine_tuned:
            found = hub.snapshot(name, ["config.json"], [PROCESSOR])
            size = preprocessing.processor_size(found.read_optional_json(PROCESSOR))
        if size is None and described.architecture.fixed_size:
            size = preprocessing.as_size(options.get("image_size"))
    if channels not in (1, 3):
        raise AcclimateError(
            f"The backbone {name!r} takes pictures with {channels} channels. acclimate reads only "
            "grey and RGB pictures, so choose a backbone for 1 or 3 channels."
        )
    if size and not 8 <= min(size) <= max(size) <= 2048:
        raise ValueError(f"its input size, {size[1]} x {size[0]}, is not from 8 to 2048 px a side.")
    return replace(
        described,
        channels=channels,
        required_size=size if may_be_fine_tuned else None,
        notes=tuple(head_notes(name, config)),
    )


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
    saved = saved or {}
    # Older releases of timm save the pooling only beside the model's arguments.
    pooling = {"global_pool": saved["global_pool"]} if saved.get("global_pool") else {}
    architecture = Architecture(
        library="timm",
        name=name,
        options=pooling | (saved.get("model_args") or {}),
        fixed_size=bool(weights and weights.fixed_input_size),
    )
    native = weights.input_size[-1] if weights else 224
    return Description(
        architecture, native, has_weights=bool(saved or (weights and weights.has_weights))
    )


def build(architecture: Architecture, shape: tuple[int, ...]) -> nn.Module:
    """An encoder with random weights, for pictures of (H, W, C)."""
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
        options["img_size"] = shape[0] if shape[0] == shape[1] else shape[:2]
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
    mean: ArrayLike, deviation: ArrayLike, shape: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    centre, spread = (torch.tensor(values).float().view(-1, 1, 1) for values in (mean, deviation))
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
        found = hub.with_weights(name, ["config.json", PROCESSOR])
        mean, deviation = preprocessing.processor_statistics(found.read_json(PROCESSOR))
        statistics = _statistics(mean, deviation, shape)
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
