"""Encoders by name or from a local folder: the built-in ones, timm's and transformers'."""

import importlib.util
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field
from torch import Tensor, nn

from acclimate.errors import AcclimateError
from acclimate.models import small
from acclimate.runtime.settings import Settings, suggestion

IMAGE_BUILT_INS = ("small-cnn",)
TABLE_BUILT_INS = ("mlp", "none")
Statistics = tuple[float, ...]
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
    statistics: tuple[Statistics, Statistics] | None = None
    """The pixel mean and deviation that pretrained weights expect."""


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


def has_transformers() -> bool:
    return importlib.util.find_spec("transformers") is not None


def _unavailable(name: str, error: Exception) -> AcclimateError:
    if Path(name).is_dir():
        return AcclimateError(f"Cannot load a backbone from {name}: {str(error).splitlines()[0]}")
    return AcclimateError(
        f"Cannot download the backbone {name!r} ({type(error).__name__}). Check the name and the "
        "network. Offline, pass --backbone a folder holding its config.json and "
        "model.safetensors, or train with --from-scratch."
    )


def _transformers(name: str) -> Any:
    if not has_transformers():
        raise AcclimateError(
            f"The backbone {name!r} needs transformers: install acclimate's 'dinov2' extra."
        )
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _hub_file(name: str, file: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    try:
        path = Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file))
        content: dict[str, Any] = json.loads(path.read_bytes())
    except Exception as error:  # The hub client raises many unrelated types.
        raise _unavailable(name, error) from error
    return content


def describe(name: str) -> Description:
    if name in IMAGE_BUILT_INS + TABLE_BUILT_INS:
        return Description(Architecture(library="acclimate", name=name), size_step=4)
    name = name if Path(name).is_dir() else name.removeprefix("timm/")
    if "/" not in name and not Path(name).is_dir():
        return _describe_timm(name)
    config = _hub_file(name, "config.json")
    if "architecture" in config:
        return _describe_timm(config["architecture"], config)
    if config.get("model_type") not in _transformers(name).CONFIG_MAPPING:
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
        known = [*timm.list_models(), *IMAGE_BUILT_INS, *TABLE_BUILT_INS]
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
    """An encoder with random weights, for inputs of (S, S, C) or (D,)."""
    name, options = architecture.name, architecture.plain_options
    if architecture.library == "timm":
        if ":" in name:  # timm would take it for a repository or a folder to fetch from.
            raise AcclimateError(f"Unknown backbone {name!r}.")
        return _create_timm(name, architecture, shape, pretrained=False)
    if architecture.library == "transformers":
        library = _transformers(name)
        config = library.AutoConfig.for_model(**options)
        return TokenEncoder(library.AutoModel.from_config(config, trust_remote_code=False).float())
    if name == "small-cnn":
        return small.SmallCNN(shape[2], shape[0], **options)
    return small.mlp(shape[0], **options) if name == "mlp" else nn.Identity()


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


def load_pretrained(name: str, architecture: Architecture, shape: tuple[int, ...]) -> Backbone:
    try:
        if architecture.library == "transformers":
            network = _transformers(name).AutoModel.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False
            )
            settings = _hub_file(name, "preprocessor_config.json")
            statistics = tuple(settings["image_mean"]), tuple(settings["image_std"])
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
        raise _unavailable(name, error) from error
    expected: Any = encoder.pretrained_cfg
    return Backbone(architecture, encoder, (tuple(expected["mean"]), tuple(expected["std"])))
