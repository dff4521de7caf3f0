"""Image encoders by name or from a local folder: the built-in one, timm's and transformers'."""

import inspect
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from acclimate.errors import AcclimateError
from acclimate.models.formats import VECTOR_ENCODERS, Architecture, Pooling
from acclimate.models.networks import hub
from acclimate.models.networks.backbones import (
    Backbone,
    count_flops,
    from_pretrained,
    head_classes,
    head_notes,
    rename_stored_weights,
    transformers_library,
)
from acclimate.settings import suggestion

# What the config files of timm and transformers say about the pictures that a network takes.

USUAL_MEAN, USUAL_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Size = tuple[int, int]
"""The height and the width."""


def as_size(stated: Any) -> Size | None:
    """Read a size in any of its spellings: a number, a pair, or a dict with named edges."""
    if isinstance(stated, dict):
        stated = stated.get("shortest_edge") or [stated.get("height"), stated.get("width")]
    height, width = stated if isinstance(stated, list | tuple) else (stated, stated)
    return (int(height), int(width)) if height and width else None


def timm_input(config: dict[str, Any]) -> tuple[int, Size | None]:
    """Return the channels and size in a config.json. The model's own arguments come first."""
    arguments = config.get("model_args") or {}
    channels, *size = config.get("pretrained_cfg", config).get("input_size") or (3, None, None)
    return arguments.get("in_chans") or channels, as_size(arguments.get("img_size") or size)


def processor_size(settings: dict[str, Any]) -> Size | None:
    """Return the size of the pictures that come out of a transformers image processor."""
    cropped = settings.get("do_center_crop", True) and as_size(settings.get("crop_size"))
    return cropped or (as_size(settings.get("size")) if settings.get("do_resize", True) else None)


def processor_statistics(settings: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and deviation that scale levels in [0, 1] as the image processor would."""
    mean = np.array(settings.get("image_mean") or USUAL_MEAN)
    deviation = np.array(settings.get("image_std") or USUAL_DEVIATION)
    if settings.get("do_normalize") is False:
        mean, deviation = np.zeros(1), np.ones(1)
    white = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", 1) else 255
    # EfficientNet's processor can also subtract 1, and divide by the deviation a second time.
    mean = mean + bool(settings.get("rescale_offset"))
    if settings.get("include_top"):
        deviation = deviation * settings["image_std"]
    return mean / white, deviation / white


# An image encoder that trains from scratch in seconds to minutes.

WIDEST_GRID = 4


class _PixelGradient(torch.autograd.Function):
    """Passes a convolution's output on, and gives its input the gradient by a quicker route.

    A CPU's kernels fill their vector lanes with output channels, and pixels have three at most.
    Solving for each 2 x 2 block of pixels at once makes that twelve.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(maps: Tensor, images: Tensor, weight: Tensor) -> Tensor:
        return maps.view_as(maps)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        context.save_for_backward(inputs[2])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        kernel = context.saved_tensors[0].flip(2, 3).transpose(0, 1).to(gradient.dtype)
        corners = [F.pad(kernel, (x, 1 - x, y, 1 - y)) for y in (0, 1) for x in (0, 1)]
        kernels = torch.stack(corners, 1).flatten(0, 1)
        blocks = F.conv2d(gradient, kernels, stride=2, padding=kernel.shape[-1] // 2)
        return gradient, F.pixel_shuffle(blocks, 2), None


class _OnPixels(nn.Conv2d):
    def forward(self, images: Tensor) -> Tensor:
        if not (images.requires_grad and images.is_cpu) or any(n % 2 for n in images.shape[-2:]):
            return super().forward(images)
        return _PixelGradient.apply(super().forward(images.detach()), images, self.weight)


def _halving(convolution: nn.Conv2d) -> nn.Sequential:
    # Pooling first leaves a quarter of the values to normalise, which is most of a CPU's work.
    return nn.Sequential(
        convolution,
        nn.MaxPool2d(2),
        nn.BatchNorm2d(convolution.out_channels),
        nn.ReLU(inplace=True),
    )


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + F.relu(self.norm(self.convolution(maps)))


class SmallCNN(nn.Module):
    """Halves the picture down to a grid of 4 x 4 or less, then mixes the grid in one layer.

    Each level after the first has `depth` convolutions. With `even_contrast`, each image's
    overall colour and contrast are removed first, so that faint marks count in full. With
    `grid_features` the grid itself is the output: the mixing layer keeps little but the classes
    that it was trained on, so it transfers badly.
    """

    def __init__(
        self,
        channels: int,
        size: int,
        width: int,
        depth: int,
        even_contrast: bool,
        grid_features: bool = False,
    ) -> None:
        super().__init__()
        self.even_contrast = even_contrast
        layers: list[nn.Module] = [_halving(_OnPixels(channels, width, 5, padding=2, bias=False))]
        self.grid, features = size // 2, 8 * width
        while self.grid > WIDEST_GRID:
            wider = min(2 * width, features)
            layers.append(_halving(nn.Conv2d(width, wider, 3, padding=1, bias=False)))
            layers += [_Residual(wider) for _ in range(depth - 1)]
            self.grid, width = self.grid // 2, wider
        self.levels = nn.Sequential(*layers)
        self.grid_features = grid_features
        if not grid_features:
            self.mix = nn.Linear(width * self.grid**2, features, bias=False)
            self.norm = nn.BatchNorm1d(features)

    def forward(self, images: Tensor) -> Tensor:
        if self.even_contrast:
            images = images - images.mean((2, 3), keepdim=True)
            images = images * (images.square().mean((1, 2, 3), keepdim=True) + 0.01).rsqrt()
        maps = self.levels(images)
        if maps.shape[-1] != self.grid:  # Multi-crop's small views.
            maps = F.interpolate(maps, (self.grid, self.grid))
        cells = maps.permute(0, 2, 3, 1).flatten(1)
        return cells if self.grid_features else F.relu(self.norm(self.mix(cells)))


# Vision models of the transformers library, as encoders.

CLASSIFIER_POOLINGS: dict[str, Pooling] = {
    "CLIPForImageClassification": "patches",
    "SiglipForImageClassification": "patches",
    "Dinov2ForImageClassification": "class-and-patches",
}
"""These classifiers bypass their encoder's pooler, so fine-tuning shapes other features."""


class TokenEncoder(nn.Module):
    """(N, C, H, W) -> (N, D), for any size."""

    def __init__(self, network: Any, architecture: Architecture) -> None:
        super().__init__()
        self.network = network.float()
        nn.Module.register_load_state_dict_pre_hook(self, rename_stored_weights)
        self.keywords: dict[str, bool] = {}
        self.only_size: Size | None = None
        self.pooling, self.takes_class_token = architecture.pooling, False
        if architecture.pooling in ("pooler", "class-and-patches"):  # DINOv2 takes any size.
            return
        # ViT's and DeiT's dense pooler is left random by their checkpoints.
        if hasattr(getattr(network, "pooler", None), "dense"):
            network.pooler = None
        names = [name for name, _ in network.named_parameters()]
        self.takes_class_token = any("cls_token" in name for name in names)
        size = as_size(getattr(network.config, "image_size", None))
        # The library can resample only a square grid of positions.
        if hasattr(network.config, "window_size") or (size and size[0] != size[1]):
            self.only_size = size
        elif any("position_embedding" in name or "position_bias" in name for name in names):
            if "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
                self.keywords = {"interpolate_pos_encoding": True}
            else:
                self.only_size = size

    def forward(self, images: Tensor) -> Tensor:
        if self.only_size and images.shape[-2:] != self.only_size:
            images = F.interpolate(images, self.only_size, mode="bilinear")
        output = self.network(pixel_values=images, **self.keywords)
        if self.pooling in CLASSIFIER_POOLINGS.values():
            has_class_token = self.network.config.model_type != "siglip_vision_model"
            patches: Tensor = output.last_hidden_state[:, int(has_class_token) :].mean(1)
            if self.pooling == "patches":
                return patches
            return torch.cat([output.last_hidden_state[:, 0], patches], 1)
        if (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        states: Tensor = output.last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        return states[:, 0] if self.takes_class_token else states.mean(1)


def _side(size: int | list[int]) -> int:
    return size if isinstance(size, int) else size[0]


def transformer_describe(name: str, saved: dict[str, Any]) -> tuple[Architecture, int, int]:
    """From a config.json: the architecture, its native image size and the step between sizes."""
    library = transformers_library(name)
    if saved.get("model_type") not in library.CONFIG_MAPPING:
        raise AcclimateError(f"The config.json of {name} is neither timm's nor transformers'.")
    architecture = Architecture(library="transformers", name=name, options=saved)
    pooling = CLASSIFIER_POOLINGS.get(next(iter(saved.get("architectures") or ()), ""))
    if saved["model_type"].startswith("dino"):
        architecture = architecture.model_copy(update={"pooling": pooling or "pooler"})
        return architecture, 224, saved.get("patch_size", 32)
    config = library.AutoConfig.for_model(**architecture.plain_options)
    if hasattr(config, "vision_config"):  # CLIP and SigLIP have a text model too.
        config = config.vision_config
        saved = config.to_dict()
    if not hasattr(config, "num_channels"):
        raise AcclimateError(f"The backbone {name!r} is not a vision model.")
    if "mask_ratio" in saved:  # A masked autoencoder would hide most of each image.
        saved = saved | {"mask_ratio": 0.0}
    fixed = hasattr(config, "patch_size") and hasattr(config, "image_size")
    changes = {"options": saved, "fixed_size": fixed, "pooling": pooling or "trained"}
    step = getattr(config, "patch_size", 32)
    native = _side(config.image_size) if fixed else 224
    return architecture.model_copy(update=changes), native, _side(step)


def transformer_build(architecture: Architecture) -> nn.Module:
    library = transformers_library(architecture.name)
    config = library.AutoConfig.for_model(**architecture.plain_options)
    network = library.AutoModel.from_config(config, trust_remote_code=False)
    return TokenEncoder(network, architecture)


def load(folder: Path, architecture: Architecture) -> nn.Module:
    library = transformers_library(architecture.name)
    config = library.AutoConfig.for_model(**architecture.plain_options)
    network = from_pretrained(architecture.name, library.AutoModel, folder, config=config)
    return TokenEncoder(network, architecture)


# Image encoders by name or from a local folder: the built-in one, timm's and transformers'.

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
    required_size: Size | None = None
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
        channels, size = timm_input(config)
    else:
        described = Description(*transformer_describe(name, config), has_weights=True)
        options, size = described.architecture.options, None
        channels = options.get("num_channels", 3)
        if may_be_fine_tuned:
            found = hub.snapshot(name, ["config.json"], [PROCESSOR])
            size = processor_size(found.read_optional_json(PROCESSOR))
        if size is None and described.architecture.fixed_size:
            size = as_size(options.get("image_size"))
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
        return transformer_build(architecture)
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
        mean, deviation = processor_statistics(found.read_json(PROCESSOR))
        statistics = _statistics(mean, deviation, shape)
        architecture = transformer_describe(architecture.name, found.read_json("config.json"))[0]
        encoder = load(found.folder, architecture)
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
