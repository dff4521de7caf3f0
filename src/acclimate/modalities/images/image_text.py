"""The text half of an image-text encoder, such as SigLIP or CLIP."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

from acclimate.errors import AcclimateError
from acclimate.models.formats import Architecture
from acclimate.models.networks import hardware, hub
from acclimate.models.networks.backbones import from_pretrained, head_classes, transformers_library

MODEL_TYPES = ("siglip", "clip")
PROMPTS = ("{}", "an image of a {}")
"""Averaged. The first suits a sentence, and the second a bare name."""
BATCH = 32


def reads_text(architecture: Architecture) -> bool:
    """Its own options are those of the image half alone, so the whole's are looked up."""
    if architecture.options.get("model_type") not in [f"{k}_vision_model" for k in MODEL_TYPES]:
        return False
    config = hub.snapshot(architecture.name, ["config.json"]).read_json("config.json")
    return config["model_type"] in MODEL_TYPES and not head_classes(config)  # No text half is left.


def _tokenizer(found: hub.Snapshot, length: int) -> Tokenizer:
    """SigLIP was trained on padded texts with no mask, and reads the last place."""
    tokenizer = Tokenizer.from_file(str(found.folder / "tokenizer.json"))
    padding = found.read_json("tokenizer_config.json")["pad_token"]
    padding = padding if isinstance(padding, str) else padding["content"]
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id(padding), length=length)
    return tokenizer


def _unit_vectors(network: Any, ids: torch.Tensor) -> torch.Tensor:
    with hardware.mixed_precision(ids.device, wanted=True):
        vectors = network.text_model(input_ids=ids).pooler_output.float()
    if not hasattr(network, "text_projection"):
        return F.normalize(vectors)
    # CLIP projects both halves, and an image's features are taken before that.
    return F.normalize(network.text_projection(vectors)) @ network.visual_projection.weight


def embed_texts(architecture: Architecture, texts: Sequence[str]) -> np.ndarray:
    """(N, D) vectors, whose products with an image's features say how well each text fits it."""
    name, revision = architecture.name, architecture.revision
    files = ("config.json", "tokenizer.json", "tokenizer_config.json")
    found = hub.with_weights(f"{name.partition('@')[0]}@{revision}" if revision else name, files)
    prompts = [prompt.format(text.lower()) for text in texts for prompt in PROMPTS]
    try:
        network = from_pretrained(name, transformers_library(name).AutoModel, found.folder).float()
        tokenizer = _tokenizer(found, network.config.text_config.max_position_embeddings)
    except AcclimateError:
        raise
    except Exception as error:  # The libraries raise many unrelated types for a bad file.
        raise hub.unloadable(name, error) from error
    device = hardware.pick_device()
    ids = torch.tensor([encoded.ids for encoded in tokenizer.encode_batch(prompts)], device=device)
    network.vision_model = None
    with torch.no_grad():
        vectors = torch.cat([_unit_vectors(network.to(device), part) for part in ids.split(BATCH)])
    return vectors.view(len(texts), len(PROMPTS), -1).mean(1).cpu().numpy()
