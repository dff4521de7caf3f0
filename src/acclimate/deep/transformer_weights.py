"""Loading the weights of transformers' networks, whose names change between its releases."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.errors import AcclimateError

_UNUSED_OR_NEUTRAL = re.compile(
    r"mask_token|norm|num_batches_tracked|pooler\.dense|relative_position_index"
)


def _attention(inner: str) -> dict[str, str]:
    roles = {"q": f"{inner}.query", "k": f"{inner}.key", "v": f"{inner}.value", "o": "output.dense"}
    return {rf"attention\.{letter}_proj": f"attention.{role}" for letter, role in roles.items()}


_MLP = {r"mlp\.fc1": "intermediate.dense", r"mlp\.fc2": "output.dense"}
_VIT = {r"^layers\.": "encoder.layer.", **_attention("attention"), **_MLP}
_PUBLISHED_NAMES = {
    "vit|vit_mae|vit_msn|deit|ijepa": _VIT,
    "beit": {
        **_VIT,
        r"(?<=\d\.)relative_position_bias\.": "attention.attention.relative_position_bias.",
        "^shared_position_bias": "encoder.relative_position_bias",
    },
    "dinov2.*": {**_attention("attention"), r"mlp\.down_proj": "mlp.weights_out"},
    "dinov3.*": {r"^model\.": ""},
    "swin": {**_attention("self"), **_MLP, r"relative_position_bias\.": "self."},
    "(clip|siglip2?)_vision_model|mlcd": {r"^(?!vision_model\.)": "vision_model."},
}
"""By model type, from the names of transformers 5 back to those of version 4. Published files keep
the latter, so every release can read them."""


def from_pretrained(name: str, kind: Any, folder: Path | None, **options: Any) -> Any:
    """`kind.from_pretrained` leaves any weight that it does not find random, and only logs that."""
    network, report = kind.from_pretrained(
        folder,
        use_safetensors=True,
        trust_remote_code=False,
        use_kernels=False,  # On a GPU, transformers would download them from the hub and run them.
        output_loading_info=True,
        **options,
    )
    if missing := [key for key in report["missing_keys"] if not _UNUSED_OR_NEUTRAL.search(key)]:
        unexpected = min(report["unexpected_keys"], default=None)
        raise AcclimateError(
            f"The weights of {name} lack {min(missing)!r}, which would be left random."
            + (f" They have other names, such as {unexpected!r}." if unexpected else "")
        )
    return network


def _as_published(weights: dict[str, Tensor], model_type: str) -> dict[str, Tensor]:
    for types, renamings in _PUBLISHED_NAMES.items():
        if re.fullmatch(types, model_type):
            for pattern, published in renamings.items():
                weights = {re.sub(pattern, published, key): value for key, value in weights.items()}
    if model_type.startswith("dinov2"):  # The largest has two layers that were published as one.
        for gate in [key for key in weights if ".gate_proj." in key]:
            halves = weights.pop(gate), weights.pop(gate.replace("gate_proj", "up_proj"))
            weights[gate.replace("gate_proj", "weights_in")] = torch.cat(halves)
    return weights


def rename_stored_weights(
    encoder: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """A `load_state_dict` pre-hook, for an encoder whose `network` another release has saved."""
    network: Any = encoder.network
    prefix += "network."
    stored = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    wanted, config = network.state_dict().keys(), network.config
    if stored.keys() == wanted:
        return
    published = _as_published(stored, config.model_type)
    name = "this run's encoder"
    try:
        loaded = from_pretrained(name, type(network), None, config=config, state_dict=published)
    except AcclimateError as error:
        raise AcclimateError(
            f"{error} If the run is whole, install the release of transformers that saved it, or "
            "a later one."
        ) from error
    for key in stored:
        del state[prefix + key]
    state.update(
        {prefix + key: value for key, value in loaded.state_dict().items() if key in wanted}
    )
