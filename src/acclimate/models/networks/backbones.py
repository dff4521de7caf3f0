"""What encoder networks of every kind share: building them, and counting their cost."""

import importlib.util
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.compute import numpy_generator
from acclimate.data.domains import Domains
from acclimate.errors import AcclimateError
from acclimate.models.formats import Architecture, InputFormat
from acclimate.models.networks.hardware import seeded
from acclimate.models.networks.network import Network, TwoPartEncoder

# What encoder networks of every kind share: building them, and counting their cost.


@dataclass(frozen=True)
class Backbone:
    architecture: Architecture
    encoder: nn.Module
    statistics: tuple[Tensor, Tensor] | None = None
    """The input mean and deviation that pretrained weights expect."""
    revision: str | None = None
    """The commit on the hub that the weights came from."""


def has_transformers() -> bool:
    return importlib.util.find_spec("transformers") is not None


def transformers_library(name: str) -> Any:
    if not has_transformers():
        raise AcclimateError(
            f"The backbone {name!r} needs transformers: install acclimate's 'dinov2' extra."
        )
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def head_classes(config: dict[str, Any]) -> int:
    """Return the classes of the head in a config.json of timm or transformers, or 0 without one."""
    if "architecture" in config:
        return int(config.get("num_classes") or 0)
    has_head = any("Classification" in name for name in config.get("architectures") or ())
    return len(config.get("id2label") or range(2)) if has_head else 0  # Two is left unstated.


def head_notes(name: str, config: dict[str, Any]) -> list[str]:
    """Return what the plan must say if the backbone has a classification head."""
    note = (
        f"The classification head in {name} is not used. acclimate fits a new head to the "
        "network's features, so even the source-only model can differ from the original."
    )
    return [note] if head_classes(config) else []


def vector_encoder(architecture: Architecture, features: int) -> nn.Module:
    """One of VECTOR_ENCODERS, for (N, features) inputs."""
    if architecture.name == "none":
        return nn.Identity()
    return _mlp(features, **architecture.plain_options)


def _mlp(features: int, width: int, depth: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs in (features, *[width] * (depth - 1)):
        layers += [nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU()]
    return nn.Sequential(*layers)


def count_flops(build: Callable[[], nn.Module], shape: tuple[int, ...]) -> float:
    """For one float input of `shape`, counted without allocating any weights."""
    from torch.utils.flop_counter import FlopCounterMode

    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        batch = torch.empty(1, *shape)
        try:
            build().eval()(batch)
        except (RuntimeError, AssertionError, NotImplementedError):
            return 1e5 * batch.numel()  # Some networks need real values; guess a ResNet-50's.
    return float(counter.get_total_flops())


# The network that a run starts from.

STATISTICS_SAMPLE_VALUES = 5_000_000


def _source_statistics(model: Network, domains: Domains, seed: int) -> tuple[Tensor, Tensor] | None:
    count = max(64, STATISTICS_SAMPLE_VALUES // int(np.prod(model.layout.shape)))
    index = numpy_generator(seed, "statistics").permutation(len(domains.source))[:count]
    measured = model.layout.measure_scaling(model.to_inputs(domains.source.pool.take(index)))
    if measured is None:
        return None
    deviation, mean = measured
    deviation = torch.where(deviation > 1e-6 * mean.abs(), deviation, mean.abs().clamp_min(1))
    return mean.view_as(model.mean), deviation.view_as(model.mean)


def new_network(
    make_backbone: Callable[[], Backbone],
    pretrained: bool,
    layout: InputFormat,
    domains: Domains,
    seed: int,
) -> Network:
    """Input scaling comes from the backbone if it states any, and otherwise from the source."""
    with seeded(seed, "model"):
        backbone = make_backbone()
        if isinstance(backbone.encoder, TwoPartEncoder):
            backbone.encoder.fit(domains)
        model = Network(layout, backbone.architecture, backbone.encoder, domains.classes)
    model.encoder_is_pretrained = pretrained
    if statistics := backbone.statistics or _source_statistics(model, domains, seed):
        model.mean.copy_(statistics[0])
        model.deviation.copy_(statistics[1])
    return model.eval()


# Loading the weights of transformers' networks, whose names change between its releases.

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
