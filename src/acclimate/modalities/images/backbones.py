"""Image encoders by name or from a folder: the built-in one, timm's and transformers'.

A backbone is first described from its small config files, so that a run can be planned before any
weights are downloaded.
"""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from acclimate.errors import AcclimateError, explained
from acclimate.modalities import pretrained
from acclimate.modalities.base import FLOPS_PER_VALUE, Encoders, Export
from acclimate.modalities.files import BLOCK
from acclimate.modalities.images.formats import ImageFormat
from acclimate.modalities.images.joined import JoinedEncoder, Part, part_names, parts_of, resampling
from acclimate.modalities.images.reader import to_levels
from acclimate.modalities.images.small_cnn import SmallCNN
from acclimate.models.formats import VECTOR_ENCODERS, Architecture, Pooling
from acclimate.models.model import Encoder
from acclimate.models.networks import hardware, hub
from acclimate.models.networks.network import Backbone, Network
from acclimate.settings import suggestion

SMALL_CNN = "small-cnn"
IMAGE_TEXT_BACKBONE, IMAGE_TEXT_SIZE = "google/siglip-base-patch16-224", 160
"""By default, and when joined to another, it runs at this size. That halves the cost of 224 px."""

# What the config files of timm and transformers say about the images that a network takes

Size = tuple[int, int]
"""The height and the width."""


def _as_size(stated: Any) -> Size | None:
    """Read a size in any of its spellings: a number, a pair, or a dict with named edges."""
    if isinstance(stated, dict):
        stated = stated.get("shortest_edge") or [stated.get("height"), stated.get("width")]
    height, width = stated if isinstance(stated, list | tuple) else (stated, stated)
    return (int(height), int(width)) if height and width else None


def _timm_input(config: dict[str, Any]) -> tuple[int, Size | None]:
    """Return the channels and size in a config.json. The model's own arguments come first."""
    arguments = config.get("model_args") or {}
    channels, *size = config.get("pretrained_cfg", config).get("input_size") or (3, None, None)
    return arguments.get("in_chans") or channels, _as_size(arguments.get("img_size") or size)


def _processor_size(settings: dict[str, Any]) -> Size | None:
    """Return the size of the images that come out of a transformers image processor."""
    cropped = settings.get("do_center_crop", True) and _as_size(settings.get("crop_size"))
    return cropped or (_as_size(settings.get("size")) if settings.get("do_resize", True) else None)


def _processor_statistics(settings: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and deviation that scale levels in [0, 1] as the image processor would."""
    from transformers.utils import constants

    mean = np.array(settings.get("image_mean") or constants.IMAGENET_DEFAULT_MEAN)
    deviation = np.array(settings.get("image_std") or constants.IMAGENET_DEFAULT_STD)
    if settings.get("do_normalize") is False:
        mean, deviation = np.zeros(1), np.ones(1)
    white = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", 1) else 255
    # EfficientNet's processor can also subtract 1, and divide by the deviation a second time.
    mean = mean + bool(settings.get("rescale_offset"))
    if settings.get("include_top"):
        deviation = deviation * settings["image_std"]
    return mean / white, deviation / white


# Describing a backbone

IMAGENET_CLASSES = 1000
CLASSIFIER_POOLINGS: dict[str, Pooling] = {
    "CLIPForImageClassification": "patches",
    "SiglipForImageClassification": "patches",
    "Dinov2ForImageClassification": "class-and-patches",
}
"""These classifiers bypass their encoder's pooler, so fine-tuning shapes other features."""


@dataclass(frozen=True)
class Description:
    """What can be known about a backbone before loading its weights."""

    architecture: Architecture
    native_size: int = 224
    size_step: int = 32
    has_weights: bool = True
    channels: int = 3
    required_size: Size | None = None
    """Set for a network that may have been fine-tuned, and so may work at no other size."""
    notes: tuple[str, ...] = ()


def describe(name: str) -> Description:
    """Describe the built-in backbone, one that timm knows by name, a folder or a hub model."""
    if name in VECTOR_ENCODERS:
        raise AcclimateError(f"The backbone {name!r} takes tables, not images.")
    if name == SMALL_CNN:
        return Description(Architecture(library="acclimate", name=name), has_weights=False)
    if len(names := part_names(name)) > 1:
        return _describe_joined(name, list(map(describe, names)))
    if _is_timm_name(name):
        return describe_timm(name.removeprefix("timm/"), {})
    with pretrained.loading(name):
        return _describe_saved(name, pretrained.config_of(name))


def _describe_joined(name: str, parts: list[Description]) -> Description:
    if not all(one.has_weights and one.channels == 3 for one in parts):
        raise AcclimateError(f"Every encoder in {name!r} must be pretrained and take RGB images.")
    joined = [one.architecture for one in parts]
    largest = [IMAGE_TEXT_SIZE if one.name == IMAGE_TEXT_BACKBONE else None for one in joined]
    options = {"parts": [one.model_dump() for one in joined], "largest": largest}
    architecture = Architecture(library="acclimate", name=name, options=options, fixed_size=True)
    notes = tuple(note for one in parts for note in one.notes)
    return Description(architecture, parts[-1].native_size, parts[-1].size_step, notes=notes)


def _is_timm_name(name: str) -> bool:
    return "/" not in name.removeprefix("timm/") and not Path(name).is_dir()


def _describe_saved(name: str, config: dict[str, Any]) -> Description:
    """Describe a folder or a hub model from its config.json, in either library's format."""
    may_be_fine_tuned = Path(name).is_dir() or 0 < hub.head_classes(config) < IMAGENET_CLASSES
    if "architecture" in config:
        described = describe_timm(config["architecture"], config)
        channels, size = _timm_input(config)
    else:
        described = _describe_transformer(name, config)
        options, size = described.architecture.options, None
        channels = options.get("num_channels", 3)
        if may_be_fine_tuned:
            found = hub.snapshot(name, ["config.json"], [pretrained.PROCESSOR])
            size = _processor_size(found.read_optional_json(pretrained.PROCESSOR))
        if size is None and described.architecture.fixed_size:
            size = _as_size(options.get("image_size"))
    if channels not in (1, 3):
        raise AcclimateError(
            f"The backbone {name!r} takes images with {channels} channels. acclimate reads only "
            "grey and RGB images, so choose a backbone for 1 or 3 channels."
        )
    if size and not 8 <= min(size) <= max(size) <= 2048:
        raise ValueError(f"its input size, {size[1]} x {size[0]}, is not from 8 to 2048 px a side.")
    required, notes = size if may_be_fine_tuned else None, tuple(hub.head_notes(name, config))
    return replace(described, channels=channels, required_size=required, notes=notes)


def describe_timm(name: str, config: dict[str, Any]) -> Description:
    import timm

    if not timm.is_model(name):
        hint = suggestion(name, [*timm.list_models(), SMALL_CNN]).partition("Choose from")[0]
        raise AcclimateError(
            f"Unknown backbone {name!r}. {hint or 'Give a timm model name or an existing folder.'}"
        )
    with explained(f"Unknown backbone {name!r}."):
        weights = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    # Older releases of timm save the pooling only beside the model's arguments.
    pooling = {"global_pool": config["global_pool"]} if config.get("global_pool") else {}
    options, fixed = pooling | (config.get("model_args") or {}), weights.fixed_input_size
    architecture = Architecture(library="timm", name=name, options=options, fixed_size=fixed)
    has_weights = bool(config or weights.has_weights)
    return Description(architecture, weights.input_size[-1], has_weights=has_weights)


def _describe_transformer(name: str, options: dict[str, Any]) -> Description:
    if options.get("model_type") not in hub.transformers_library(name).CONFIG_MAPPING:
        raise AcclimateError(f"The config.json of {name} was not written by timm or transformers.")
    architecture = Architecture(library="transformers", name=name, options=options)
    pooling = CLASSIFIER_POOLINGS.get(next(iter(options.get("architectures") or ()), ""))
    if options["model_type"].startswith("dino"):
        architecture = architecture.model_copy(update={"pooling": pooling or "pooler"})
        return Description(architecture, size_step=options.get("patch_size", 32))
    config = pretrained.transformers_config(architecture)
    if hasattr(config, "vision_config"):  # CLIP and SigLIP have a text model too.
        config = config.vision_config
        options = config.to_dict()
    if not hasattr(config, "num_channels"):
        raise AcclimateError(f"The backbone {name!r} is not a vision model.")
    if "mask_ratio" in options:  # A masked autoencoder would hide most of each image.
        options = options | {"mask_ratio": 0.0}
    fixed = hasattr(config, "patch_size") and hasattr(config, "image_size")
    changes = {"options": options, "fixed_size": fixed, "pooling": pooling or "trained"}
    sizes = (config.image_size if fixed else 224, getattr(config, "patch_size", 32))
    native, step = (size if isinstance(size, int) else size[0] for size in sizes)
    return Description(architecture.model_copy(update=changes), native, step)


# Building and loading


class TokenEncoder(nn.Module):
    """A vision model of transformers, from (N, C, H, W) of any size to (N, D)."""

    def __init__(self, network: Any, architecture: Architecture) -> None:
        super().__init__()
        self.network = network
        nn.Module.register_load_state_dict_pre_hook(self, hub.rename_stored_weights)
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
        size = _as_size(getattr(network.config, "image_size", None))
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


def _create_timm(
    location: str, architecture: Architecture, layout: ImageFormat, **weights: Any
) -> nn.Module:
    import timm

    height, width, channels = layout.network_shape
    options = architecture.plain_options | {"num_classes": 0, "in_chans": channels}
    if architecture.fixed_size:
        options["img_size"] = height if height == width else (height, width)
    encoder: nn.Module = timm.create_model(location, **weights, **options)
    if architecture.small_stem:
        stem = getattr(encoder, "conv1", None)
        if not isinstance(stem, nn.Conv2d) or not hasattr(encoder, "maxpool"):
            raise AcclimateError(f"small_stem needs a plain ResNet, and {location!r} is not one.")
        encoder.conv1 = nn.Conv2d(channels, stem.out_channels, 3, padding=1, bias=False)
        encoder.maxpool = nn.Identity()
    return encoder


def _load_timm(
    name: str, architecture: Architecture, layout: ImageFormat
) -> tuple[Any, str | None]:
    """Return a pretrained model of timm, and the revision of its weights."""
    import timm

    create = partial(_create_timm, architecture=architecture, layout=layout, pretrained=True)
    if not _is_timm_name(name):
        found = hub.snapshot(name, ["config.json", (hub.WEIGHTS, "pytorch_model.bin")])
        return create(f"local-dir:{found.folder}"), found.revision
    known = timm.models.get_pretrained_cfg(architecture.name)
    if not known.hf_hub_id:  # timm itself downloads these, from elsewhere.
        try:
            return create(architecture.name), None
        except OSError as error:
            raise hub.undownloadable(name, error) from error
    stated = known.hf_hub_filename or "pytorch_model.bin"
    safe = stated.replace("pytorch_model", "model").removesuffix(".bin") + ".safetensors"
    _, at, revision = name.partition("@")
    found = hub.snapshot(known.hf_hub_id + at + revision, [(safe, stated)])
    file = found.folder / (safe if (found.folder / safe).exists() else stated)
    overlay = {"file": str(file), "custom_load": False}
    return create(architecture.name, pretrained_cfg_overlay=overlay), found.revision


# The text half of an image-text encoder, such as SigLIP or CLIP

IMAGE_TEXT_TYPES = ("siglip", "clip")
PROMPTS = ("{}", "an image of a {}")
"""Their vectors are averaged. The first suits a sentence, and the second a bare name."""


def reads_text(architecture: Architecture) -> bool:
    """Return whether the backbone was published with a text half, which fine-tuning drops."""
    kind = architecture.options.get("model_type")
    if kind not in [f"{whole}_vision_model" for whole in IMAGE_TEXT_TYPES]:
        return False
    # The options are those of the image half alone, so the whole config is looked up.
    config = pretrained.config_of(architecture.name)
    return config["model_type"] in IMAGE_TEXT_TYPES and not hub.head_classes(config)


def _text_vectors(network: Any, ids: Tensor) -> Tensor:
    with hardware.mixed_precision(ids.device, wanted=True):
        vectors = network.text_model(input_ids=ids).pooler_output.float()
    if not hasattr(network, "text_projection"):
        return F.normalize(vectors)
    # CLIP projects both halves, and an image's features are taken before that.
    return F.normalize(network.text_projection(vectors)) @ network.visual_projection.weight


@torch.no_grad()
def embed_prompts(architecture: Architecture, texts: Sequence[str]) -> np.ndarray:
    """Return (N, D) vectors whose products with an image's features say how well each text fits."""
    name, revision, device = architecture.name, architecture.revision, hardware.pick_device()
    files = ("config.json", "tokenizer.json", "tokenizer_config.json")
    found = hub.with_weights(f"{name.partition('@')[0]}@{revision}" if revision else name, files)
    with pretrained.loading(name):
        network = pretrained.load_network(name, found)
        # SigLIP was trained on padded texts with no mask, and reads the last place.
        length = network.config.text_config.max_position_embeddings
        tokenizer = Tokenizer.from_file(str(found.folder / "tokenizer.json"))
        padding = found.read_json("tokenizer_config.json")["pad_token"]
        padding = padding if isinstance(padding, str) else padding["content"]
        tokenizer.enable_truncation(length)
        tokenizer.enable_padding(pad_id=tokenizer.token_to_id(padding), length=length)
    network.vision_model = None
    network.to(device)
    prompts = [prompt.format(text.lower()) for text in texts for prompt in PROMPTS]
    ids = torch.tensor([encoded.ids for encoded in tokenizer.encode_batch(prompts)], device=device)
    vectors = torch.cat([_text_vectors(network, part) for part in ids.split(BLOCK)])
    return vectors.view(len(texts), len(PROMPTS), -1).mean(1).cpu().numpy()


# Export, with the resizing inside the file


class _FromPixels(nn.Module):
    """Takes uint8 (N, H, W, C) of any height and width, or as the user's network frames them."""

    def __init__(self, model: Network, layout: ImageFormat) -> None:
        super().__init__()
        sizes = () if layout.framing else (layout.shrink, layout.size)
        self.model, self.sizes = model, [size for size in sizes if size]

    def forward(self, inputs: Tensor) -> Tensor:
        planes = inputs.permute(0, 3, 1, 2).float()
        for size in self.sizes:
            down, across = (resampling(length, size) for length in planes.shape[2:])
            planes = to_levels(down @ (planes @ across.T))
        return self.model.forward(planes / 255)


REVISIONS: Any = {"revision": True, "options": {"parts": {"__all__": {"revision"}}}}
"""Where an `Architecture` names its weights' commits, which do not change what it costs."""


@cache
def _flops(architecture_json: str, size: int, channels: int, aspect: float) -> float:
    """Count the FLOPs for one image, without allocating any weights.

    This takes about a second, and a run asks several times. The arguments are therefore only what
    the count depends on.
    """
    from torch.utils.flop_counter import FlopCounterMode

    architecture = Architecture.model_validate_json(architecture_json)
    layout = ImageFormat(size=size, channels=channels, aspect=aspect)
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        batch = torch.empty(1, channels, *layout.network_shape[:2])
        try:
            ImageEncoders().build(architecture, layout).eval()(batch)
        except (RuntimeError, AssertionError, NotImplementedError):
            return 1e5 * batch.numel()  # Some networks need real values; guess a ResNet-50's.
    return float(counter.get_total_flops())


def _parts(whole: Architecture, layout: ImageFormat) -> Iterator[tuple[Architecture, ImageFormat]]:
    """Yield each of the joined encoders, and the format in which it takes images."""
    for part, largest in zip(parts_of(whole), whole.options["largest"], strict=True):
        yield part, layout.model_copy(update={"size": min(layout.size, largest or layout.size)})


class ImageEncoders(Encoders[ImageFormat]):
    def build(self, architecture: Architecture, layout: ImageFormat) -> nn.Module:
        if architecture.checkpoint:
            return self.build_classifier(architecture, layout)
        if len(parts_of(architecture)) > 1:
            return JoinedEncoder(
                Part(self.build(part, sized), layout.size, sized.size)
                for part, sized in _parts(architecture, layout)
            )
        if architecture.library == "transformers":
            config = pretrained.transformers_config(architecture)
            return TokenEncoder(pretrained.random_network(config), architecture)
        if architecture.library == "acclimate":
            return SmallCNN(layout.channels, layout.size, **architecture.plain_options)
        if ":" in architecture.name:  # timm would take it for a repository or a folder to fetch.
            raise AcclimateError(f"Unknown backbone {architecture.name!r}.")
        return _create_timm(architecture.name, architecture, layout, pretrained=False)

    def _load_joined(self, name: str, whole: Architecture, layout: ImageFormat) -> Backbone:
        """Load each part. `name` may end in "@" and their revisions, also joined by "+"."""
        encoder, loaded = JoinedEncoder(), []
        pins = name.removeprefix(whole.name).removeprefix("@").split("+")
        parts = zip_longest(part_names(whole.name), _parts(whole, layout), pins)
        for own, (architecture, sized), pin in parts:
            found = self.load(f"{own.partition('@')[0]}@{pin}" if pin else own, architecture, sized)
            encoder.append(part := Part(found.encoder, layout.size, sized.size))
            assert found.statistics
            part.mean[:], part.deviation[:] = found.statistics
            loaded.append(found.architecture.model_copy(update={"revision": found.revision}))
        options = whole.options | {"parts": [one.model_dump() for one in loaded]}
        revision = "+".join(one.revision or "" for one in loaded).rstrip("+") or None
        unscaled = torch.zeros(3, 1, 1), torch.ones(3, 1, 1)
        return Backbone(whole.model_copy(update={"options": options}), encoder, unscaled, revision)

    def load(self, name: str, architecture: Architecture, layout: ImageFormat) -> Backbone:
        if len(parts_of(architecture)) > 1:
            return self._load_joined(name, architecture, layout)
        with pretrained.loading(name):
            if architecture.library == "timm":
                encoder, revision = _load_timm(name, architecture, layout)
                expected = encoder.pretrained_cfg["mean"], encoder.pretrained_cfg["std"]
            else:
                found = hub.with_weights(name, ["config.json", pretrained.PROCESSOR])
                options = found.read_json("config.json")  # A pinned revision has its own.
                architecture = _describe_transformer(architecture.name, options).architecture
                config = pretrained.transformers_config(architecture)
                network = pretrained.load_network(name, found, config=config)
                encoder, revision = TokenEncoder(network, architecture), found.revision
                expected = _processor_statistics(found.read_json(pretrained.PROCESSOR))
            mean, deviation = (torch.tensor(values).float().view(-1, 1, 1) for values in expected)
        statistics = (mean.mean(), deviation.mean()) if layout.channels == 1 else (mean, deviation)
        return Backbone(architecture, encoder, statistics, revision)

    def cost(self, architecture: Architecture, layout: ImageFormat) -> hardware.ItemCost:
        structure = architecture.model_dump_json(exclude=REVISIONS)
        flops = _flops(structure, layout.size, layout.channels, layout.aspect)
        return hardware.ItemCost(flops, FLOPS_PER_VALUE * layout.size**2)

    def embed_texts(self, encoder: Encoder, texts: Sequence[str]) -> np.ndarray | None:
        if not reads_text(first := parts_of(encoder.architecture)[0]):
            return None
        vectors = embed_prompts(first, texts)
        return np.pad(vectors, ((0, 0), (0, encoder.width - vectors.shape[1])))

    def export(self, model: Network, layout: ImageFormat, rows: np.ndarray) -> Export:
        module = _FromPixels(model, layout)
        if layout.framing:  # ONNX cannot resize as Pillow does, so the caller must.
            height, width, _ = layout.network_shape
            framed = torch.from_numpy(rows[:, :height, :width].copy())
            traced, notes = torch.cat([framed[:1]] * 2), {"framing": layout.framing.describe()}
            return Export(module, {"images": framed}, rows, (traced,), notes=notes)
        # Sizes unlike any other, so that the tracer ties none of them to a constant.
        traced = torch.zeros(2, layout.size + 3, layout.size + 5, layout.channels).byte()
        inputs, free_axes = {"images": torch.from_numpy(rows)}, {1: "height", 2: "width"}
        return Export(module, inputs, layout.conform(rows).copy(), (traced,), free_axes)
