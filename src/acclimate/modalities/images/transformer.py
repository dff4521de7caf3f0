"""Vision models of the transformers library, as encoders."""

import inspect
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.deep.backbones import transformers_library
from acclimate.deep.transformer_weights import from_pretrained, rename_stored_weights
from acclimate.errors import AcclimateError
from acclimate.models.architecture import Architecture


class TokenEncoder(nn.Module):
    """(N, 3, S, S) -> (N, D), for any S."""

    def __init__(self, network: Any, architecture: Architecture) -> None:
        super().__init__()
        self.network = network.float()
        nn.Module.register_load_state_dict_pre_hook(self, rename_stored_weights)
        self.keywords: dict[str, bool] = {}
        self.only_size: int | None = None
        self.takes_class_token = False
        if architecture.pooling == "pooler":
            return
        # ViT's and DeiT's dense pooler is left random by their checkpoints.
        if hasattr(getattr(network, "pooler", None), "dense"):
            network.pooler = None
        names = [name for name, _ in network.named_parameters()]
        self.takes_class_token = any("cls_token" in name for name in names)
        if hasattr(network.config, "window_size"):
            self.only_size = _side(network.config.image_size)
        elif any("position_embedding" in name or "position_bias" in name for name in names):
            if "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
                self.keywords = {"interpolate_pos_encoding": True}
            else:
                self.only_size = _side(network.config.image_size)

    def forward(self, images: Tensor) -> Tensor:
        if self.only_size and images.shape[-1] != self.only_size:
            images = F.interpolate(images, (self.only_size, self.only_size), mode="bilinear")
        output = self.network(pixel_values=images, **self.keywords)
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
    if saved["model_type"].startswith("dino"):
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
    changes = {"options": saved, "fixed_size": fixed, "pooling": "trained"}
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
