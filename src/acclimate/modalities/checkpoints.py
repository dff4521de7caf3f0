"""A classifier of the user's, opened from a folder, the hub, a file of weights or memory.

Nothing here runs code from a file: architectures come from their libraries, and a pickle is read
with `weights_only`.
"""

import copy
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from acclimate.data.tables import listing
from acclimate.errors import AcclimateError, explained
from acclimate.files import section
from acclimate.modalities import pretrained
from acclimate.modalities.images.backbones import describe_timm
from acclimate.modalities.images.framing import Framing, Statistics
from acclimate.models.formats import Architecture, Checkpoint
from acclimate.models.networks import hardware, hub
from acclimate.models.networks.tracing import Traced

CONFIG, TIMM_WEIGHTS = "config.json", (hub.WEIGHTS, "pytorch_model.bin")
PREPROCESSING_FILES = (
    *(pretrained.PROCESSOR, "tokenizer.json", "tokenizer_config.json"),
    *("vocab.txt", "vocab.json", "merges.txt"),
)
NESTINGS = ("state_dict", "model_state_dict", "model", "net")
"""The keys under which training scripts usually put the weights."""
TORCHVISION = "torchvision/"


@dataclass(frozen=True)
class Opened:
    """A classifier with its weights, and whatever its config says about it."""

    module: nn.Module
    architecture: Architecture
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    classes: list[str] | None = None
    transform: Any = None
    """An image transform or processor, or a tokenizer."""
    files: dict[str, bytes] = field(default_factory=dict)
    """Its config and preprocessing, which go back to the user with the weights."""


def reads_text(config: Mapping[str, Any]) -> bool:
    """Return whether a config of transformers is that of a text model."""
    return "vocab_size" in config


def _auto_class(name: str, options: Mapping[str, Any]) -> Any:
    task = "Sequence" if reads_text(options) else "Image"
    return getattr(hub.transformers_library(name), f"AutoModelFor{task}Classification")


def build(architecture: Architecture) -> nn.Module:
    """Return the whole classifier, with random weights."""
    name, options = architecture.name, architecture.plain_options
    if architecture.library == "traced":
        return Traced(options)
    if architecture.library == "transformers":
        config = pretrained.transformers_config(architecture)
        return _auto_class(name, options).from_config(config, trust_remote_code=False).float()
    if architecture.library == "torchvision":
        import torchvision

        return torchvision.models.get_model(name, num_classes=options["num_classes"])
    import timm

    if not timm.is_model(name):  # It would take another name for a place to fetch from.
        raise AcclimateError(f"Unknown backbone {name!r}.")
    return timm.create_model(name, **options)


def open_classifier(given: Any, backbone: str | None, outputs: int, size: int | None) -> Opened:
    """Open what --network names. `outputs` and `size` are for an architecture without a config."""
    if not isinstance(given, nn.Module) and os.path.isfile(given):
        if not backbone:
            raise AcclimateError(
                f"{given} holds only weights. Name their architecture, as in --backbone resnet18, "
                "or give --network the folder that has their config.json."
            )
        with pretrained.loading(backbone):
            return _with_weights(_named_architecture(backbone, outputs, size), Path(given))
    if backbone:
        raise AcclimateError(
            "With --network, --backbone is needed only for a file of weights, to name their "
            "architecture. This network is not such a file, so leave --backbone out."
        )
    if isinstance(given, nn.Module):
        return _in_memory(given)
    if Path(given).suffix in (".pt", ".pth", ".ckpt", ".bin", ".safetensors"):
        raise AcclimateError(f"{given} does not exist.")
    with pretrained.loading(given):
        return _from_folder(os.fspath(given))


def _in_memory(given: nn.Module) -> Opened:
    """Open a module that was given in Python. It is copied, so the user's own never changes."""
    is_wrapped = isinstance(given, nn.DataParallel | nn.parallel.DistributedDataParallel)
    wrapper = "module" if is_wrapped else "_orig_mod" if hasattr(given, "_orig_mod") else ""
    with explained(f"{type(given).__name__} cannot be copied, and acclimate works only on a copy."):
        module: Any = copy.deepcopy(given.get_submodule(wrapper)).float().cpu()
    name = type(module).__name__
    if type(module).__module__.startswith("transformers."):
        options = module.config.to_dict()
        architecture = Architecture(library="transformers", name=name, options=options)
        return Opened(module, architecture, classes=_label_names(options))
    for part in module.modules():  # A tensor that is a plain attribute would stay on the CPU.
        for key, value in list(vars(part).items()):
            if isinstance(value, Tensor):
                delattr(part, key)
                part.register_buffer(key, value.cpu(), persistent=False)
    checkpoint = Checkpoint(file="model.pt", prefix=f"{wrapper}." if wrapper else "")
    return Opened(module, Architecture(library="traced", name=name), checkpoint)


def _label_names(config: Mapping[str, Any]) -> list[str] | None:
    if "architecture" in config:
        names = config.get("label_names")
        return list(names.values()) if isinstance(names, dict) else names
    by_place = {int(place): name for place, name in (config.get("id2label") or {}).items()}
    return [by_place[place] for place in sorted(by_place)] or None


def _timm_architecture(name: str, config: dict[str, Any], size: Any) -> Architecture:
    architecture = describe_timm(name, config).architecture
    options = {"num_classes": config["num_classes"]} if "num_classes" in config else {}
    options |= {"img_size": size} if architecture.fixed_size and size else {}
    return architecture.model_copy(update={"options": options | architecture.options})


def _from_config(name: str) -> tuple[Opened, Path]:
    """Read the config of a folder or a hub name. The module is empty until weights are loaded."""
    config = (found := hub.snapshot(name, [CONFIG])).read_json(CONFIG)
    if "architecture" in config:
        import timm

        settings = config.get("pretrained_cfg", config)
        channels, *size = settings["input_size"]
        config = config | {"model_args": {"in_chans": channels} | (config.get("model_args") or {})}
        architecture = _timm_architecture(config["architecture"], config, size)
        transform = timm.data.create_transform(**timm.data.resolve_data_config(None, settings))
        files = {CONFIG: (found.folder / CONFIG).read_bytes()}
    else:
        found = hub.snapshot(name, [CONFIG], PREPROCESSING_FILES)
        library = hub.transformers_library(name)
        config = library.AutoConfig.from_pretrained(found.folder, trust_remote_code=False).to_dict()
        architecture = Architecture(library="transformers", name=Path(name).name, options=config)
        kind = library.AutoTokenizer if reads_text(config) else library.AutoImageProcessor
        transform, files = None, {}
        if any((found.folder / file).exists() for file in PREPROCESSING_FILES):
            transform = kind.from_pretrained(found.folder, trust_remote_code=False)
    opened = Opened(nn.Module(), architecture, Checkpoint(), _label_names(config), transform, files)
    return opened, found.folder


def _from_folder(name: str) -> Opened:
    if not hub.head_classes(pretrained.config_of(name)):
        raise AcclimateError(
            f"{name} has no classification head, so it cannot be the --network to adapt. To use "
            "it as an encoder, give it as --backbone, with a labelled source."
        )
    opened, folder = _from_config(name)
    if opened.architecture.library == "timm":
        hub.snapshot(name, [CONFIG, TIMM_WEIGHTS])
        present = (file for file in TIMM_WEIGHTS if (folder / file).exists())
        return _with_weights(opened, folder / next(present, hub.WEIGHTS))
    hub.with_weights(name)
    kind = _auto_class(name, opened.architecture.options)
    module = hub.from_pretrained(name, kind, folder, use_safetensors=None, weights_only=True)
    return replace(opened, module=module.float())


def _named_architecture(backbone: str, outputs: int, size: int | None) -> Opened:
    """Describe the architecture that --backbone names for a file of weights."""
    options = {"num_classes": outputs}
    if backbone.startswith(TORCHVISION):
        name = backbone.removeprefix(TORCHVISION)
        return Opened(nn.Module(), Architecture(library="torchvision", name=name, options=options))
    if "/" in backbone.removeprefix("timm/") or os.path.isdir(backbone):
        return _from_config(backbone)[0]
    return Opened(nn.Module(), _timm_architecture(backbone.removeprefix("timm/"), options, size))


# Files of weights


def read_weights(path: Path) -> tuple[dict[str, Tensor], str | None]:
    """Return a file's state dict, and the key that it is under, if any."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load(path.read_bytes()), None
        content = torch.load(path, "cpu", weights_only=True)
        nesting = next((key for key in NESTINGS if isinstance(content.get(key), dict)), None)
        weights = content[nesting] if nesting else content
        return {name: one for name, one in weights.items() if isinstance(one, Tensor)}, nesting
    except Exception as error:  # Damage shows as many unrelated types.
        raise AcclimateError(
            f"Cannot read {path} as weights. It is missing or damaged, or it holds Python objects, "
            "which are never loaded. Save it with torch.save(model.state_dict(), PATH)."
        ) from error


def _with_outputs(architecture: Architecture, count: int) -> Architecture:
    changes: dict[str, Any] = {"num_classes": count}
    if architecture.library == "transformers":
        changes = {"id2label": {str(n): str(n) for n in range(count)}, "label2id": None}
    return architecture.model_copy(update={"options": architecture.options | changes})


def _with_weights(opened: Opened, path: Path) -> Opened:
    """Build the architecture, with as many outputs as the file has, and load every weight."""
    (weights, nesting), architecture = read_weights(path), opened.architecture
    wanted = (module := build(architecture)).state_dict()
    # Wrappers such as DataParallel and Lightning's put their own name before every weight's.
    first = next(iter(wanted))
    prefixes = [name.removesuffix(first) for name in weights if name.endswith(first)]
    weights = section(weights, prefix := min(prefixes, key=len, default=""))
    last = next(reversed(wanted))
    if last in weights and weights[last].shape[:1] != wanted[last].shape[:1]:
        architecture = _with_outputs(architecture, len(weights[last]))
        wanted, opened = (module := build(architecture)).state_dict(), replace(opened, classes=None)
    problems = {
        "it lacks": [n for n in wanted if n not in weights and "num_batches_tracked" not in n],
        "it has the unknown weights": [name for name in weights if name not in wanted],
        "it has the wrong shapes for": [
            name for name in wanted if weights.get(name, wanted[name]).shape != wanted[name].shape
        ],
    }
    for problem, names in problems.items():
        if names:
            raise AcclimateError(
                f"{path} does not fit the architecture {architecture.name}: {problem} "
                f"{listing(names, 3)}. Check --backbone and --image-size, or give the module "
                "itself to acclimate.adapt in Python."
            )
    module.load_state_dict(weights, strict=False)
    checkpoint = Checkpoint(file=path.name, nesting=nesting, prefix=prefix)
    return replace(opened, module=module, architecture=architecture, checkpoint=checkpoint)


def write_weights(
    weights: dict[str, Tensor], architecture: Architecture, folder: Path
) -> dict[str, Tensor]:
    """Write a classifier's weights in the form that they came in, and return what reads back."""
    form = architecture.checkpoint
    assert form
    if form.file is None:
        with hardware.seeded():
            module: Any = build(architecture)
        module.load_state_dict(weights)
        module.save_pretrained(folder)
        return dict(hub.from_pretrained(architecture.name, type(module), folder).state_dict())
    path, named = folder / Path(form.file).name, {form.prefix + n: weights[n] for n in weights}
    if path.suffix == ".safetensors":
        path.write_bytes(safetensors.torch.save(named, {"format": "pt"}))
    else:
        torch.save({form.nesting: named} if form.nesting else named, path)
    return section(read_weights(path)[0], form.prefix)


def changed_files(
    opened: Opened, classes: Sequence[str], preparing: tuple[Framing, Statistics] | None
) -> dict[str, bytes]:
    """Return an image classifier's config files, with the classes and preprocessing of this run.

    `preparing` is given if the user's options, and not those files, say how images are prepared.
    """
    if opened.architecture.library == "transformers" and preparing:
        framing, (mean, deviation) = preparing
        crop, side = {"height": framing.height, "width": framing.width}, framing.resized
        size = {"shortest_edge": side} if framing.keeps_aspect else {"height": side, "width": side}
        processor = hub.transformers_library(opened.architecture.name).CLIPImageProcessor(
            size=size if side else crop,
            crop_size=crop,
            resample=framing.resampling,
            image_mean=np.resize(mean, 3).tolist(),
            image_std=np.resize(deviation, 3).tolist(),
        )
        return saved_files(processor)
    if CONFIG not in opened.files:
        return {}
    config = json.loads(opened.files[CONFIG]) | {"label_names": list(classes)}
    if preparing:
        framing, (mean, deviation) = preparing
        settings, side = config.get("pretrained_cfg", config), framing.resized
        channels = settings["input_size"][0]
        settings |= {
            "input_size": [channels, framing.height, framing.width],
            "crop_pct": framing.height / (side + 0.5) if side else 1.0,  # timm rounds down.
            "crop_mode": "center" if side and framing.keeps_aspect else "squash",
            "interpolation": framing.resampling.name.lower(),
            "mean": np.resize(mean, channels).tolist(),
            "std": np.resize(deviation, channels).tolist(),
        }
    return {CONFIG: json.dumps(config, indent=2).encode()}


def saved_files(transform: Any) -> dict[str, bytes]:
    """Return the files that transformers writes for a tokenizer or an image processor."""
    if not hasattr(transform, "save_pretrained"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        transform.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
