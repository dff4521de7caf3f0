"""Vision models of the transformers library, as encoders."""

import inspect
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.deep.backbones import transformers_library
from acclimate.deep.transformer_weights import from_pretrained, rename_stored_weights
from acclimate.errors import AcclimateError
from acclimate.modalities.images.preprocessing import Size, as_size
from acclimate.models.architecture import Architecture, Pooling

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


def describe(name: str, saved: dict[str, Any]) -> tuple[Architecture, int, int]:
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


def build(architecture: Architecture) -> nn.Module:
    library = transformers_library(architecture.name)
    config = library.AutoConfig.for_model(**architecture.plain_options)
    network = library.AutoModel.from_config(config, trust_remote_code=False)
    return TokenEncoder(network, architecture)


def load(folder: Path, architecture: Architecture) -> nn.Module:
    library = transformers_library(architecture.name)
    config = library.AutoConfig.for_model(**architecture.plain_options)
    network = from_pretrained(architecture.name, library.AutoModel, folder, config=config)
    return TokenEncoder(network, architecture)
