"""Pretrained models: their files, from a folder or the Hugging Face Hub, and their weights.

The network is used only for a file that is not in the hub's cache. Libraries are then given the
folder, never the name, so they make no requests of their own. The hub's `errors` load its HTTP
client, so they are imported only where they are needed.
"""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from errno import EDQUOT, ENOSPC
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import Tensor, nn

from acclimate.console import say, warn
from acclimate.errors import AcclimateError, explained
from acclimate.extras import require
from acclimate.files import section

WEIGHTS, SHARDS = "model.safetensors", "model.safetensors.index.json"
Wanted = str | tuple[str, ...]
"""A file's name, or several of which the first to exist will do."""


# Files


@dataclass(frozen=True)
class Snapshot:
    """A folder that holds a model's files."""

    folder: Path
    revision: str | None
    """The commit on the hub, or None for the user's own folder."""

    def read_optional_json(self, file: str) -> dict[str, Any]:
        return self.read_json(file) if (self.folder / file).exists() else {}

    def read_json(self, file: str) -> dict[str, Any]:
        with explained(f"Cannot load a backbone from {self.folder}, as its {file} is unreadable."):
            return dict(json.loads((self.folder / file).read_bytes()))


def _announce(repository: str, file: str, revision: str | None) -> None:
    """Say how large a file of weights is, before it is downloaded."""
    if file.endswith((".safetensors", ".bin")):
        with suppress(Exception):  # The download itself then fails, and says why.
            url = huggingface_hub.hf_hub_url(repository, file, revision=revision)
            size = huggingface_hub.get_hf_file_metadata(url).size or 0
            say(f"Downloading {repository} ({size / 1e6:,.0f} MB). This happens only once.")


def _fetch(repository: str, files: Sequence[str], revision: str | None) -> Path | None:
    """Return the snapshot's folder once it holds one of `files`, or None if the hub has none."""
    from huggingface_hub import errors

    for file in files:
        path = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)
        if isinstance(path, str):
            return Path(path).parents[file.count("/")]
    for file in files:
        # The cache also remembers that a file does not exist.
        if not huggingface_hub.try_to_load_from_cache(repository, file, revision=revision):
            try:
                _announce(repository, file, revision)
                path = huggingface_hub.hf_hub_download(repository, file, revision=revision)
                return Path(path).parents[file.count("/")]
            except errors.EntryNotFoundError as error:
                if isinstance(error, errors.LocalEntryNotFoundError):  # The hub is out of reach.
                    raise
    return None


def snapshot(name: str, files: Sequence[Wanted], optional: Sequence[str] = ()) -> Snapshot:
    """Fetch files of one commit. `name` is a folder, `owner/model` or `owner/model@revision`."""
    if os.path.isdir(name):
        return Snapshot(Path(name), None)
    if os.path.isfile(name):
        raise AcclimateError(f"The backbone {name!r} is a file. Give the folder that holds it.")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(@.+)?", name):
        raise AcclimateError(
            f"There is no folder {name!r}, and it is not a Hugging Face name like owner/model."
        )
    from huggingface_hub import constants, errors

    repository, _, revision = name.partition("@")
    for wanted in (*files, *optional):
        choices = (wanted,) if isinstance(wanted, str) else wanted
        try:
            found = _fetch(repository, choices, revision or None)
        except Exception as error:  # The hub client raises many unrelated types.
            if wanted not in optional or not isinstance(error, errors.LocalEntryNotFoundError):
                raise undownloadable(name, error) from error
            if not constants.HF_HUB_OFFLINE:
                warn(f"The hub cannot be reached, so {name} is used without its {wanted}, if any.")
            continue
        if found:
            folder, revision = found, found.name
        elif wanted not in optional:
            raise AcclimateError(
                f"The backbone {name!r} has no {choices[0]}. Choose another, or save it to a "
                "folder with that file and give that folder as --backbone."
            )
    return Snapshot(folder, revision)


def with_weights(
    name: str, files: Sequence[Wanted] = ("config.json",), optional: Sequence[str] = ()
) -> Snapshot:
    """Fetch files as `snapshot` does, along with safetensors weights, whole or in shards."""
    found = snapshot(name, [*files, (WEIGHTS, SHARDS)], optional)
    if found.revision and not (found.folder / WEIGHTS).exists():
        shards = sorted(set(found.read_json(SHARDS)["weight_map"].values()))
        snapshot(f"{name.partition('@')[0]}@{found.revision}", shards)
    return found


def require_weights(name: str) -> None:
    """Raise unless the weights are cached or can be downloaded, so that a plan can fall back."""
    if os.path.isdir(name):
        return
    if not isinstance(huggingface_hub.try_to_load_from_cache(name, WEIGHTS), str):
        try:
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, WEIGHTS))
        except Exception as error:  # The hub client raises many unrelated types.
            raise undownloadable(name, error) from error


# Errors that say what to do


def undownloadable(name: str, error: Exception) -> AcclimateError:
    """Return the error for a failed download. The name may also be a mistyped folder."""
    could_be_folder = Path(name).parent != Path() and Path(name).parent.is_dir()
    return AcclimateError(
        (f"There is no folder {name!r}. " if could_be_folder else "")
        + f"Cannot download the backbone {name!r} ({type(error).__name__}). "
        f"{_advice(error) or 'Check the name and the network connection.'} To work offline, give "
        "--backbone a folder with its config.json and model.safetensors, or use --from-scratch."
    )


def _advice(error: BaseException) -> str | None:
    """Return what to do about a failed download, or None if the hub was simply out of reach."""
    from huggingface_hub import constants, errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return (
            "It is gated: accept its terms on its page at huggingface.co, and set HF_TOKEN to a "
            "token of that account."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return "It has no such revision."
    # With a valid token, a model that is not there gives 404.
    if status == 401 and huggingface_hub.get_token():
        return (
            "The hub refused your token. Correct or unset HF_TOKEN, or run 'hf auth login' again. "
            "Public models need none."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return "Check the name. If the model is private, set HF_TOKEN to a token that can read it."
    if status == 403:
        return "Access was forbidden: check what the token in HF_TOKEN may read, and any proxy."
    if status == 429:
        return (
            "The hub is limiting requests from this address. Wait a few minutes, or set HF_TOKEN "
            "to get a higher limit."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "It is not in the hub's cache, and HF_HUB_OFFLINE forbids downloading it."
    if isinstance(error, OSError) and (error.filename or error.errno in (ENOSPC, EDQUOT)):
        return (
            f"The hub's cache, {constants.HF_HUB_CACHE}, cannot be written ({error.strerror}). "
            "Set HF_HUB_CACHE to a writable folder with free space."
        )
    return _advice(error.__cause__) if error.__cause__ else None


# Classification heads, which are not used


def head_classes(config: dict[str, Any]) -> int:
    """Return the number of classes in a config of timm or transformers, or 0 without a head."""
    if "architecture" in config:
        return int(config.get("num_classes") or 0)
    has_head = any("Classification" in name for name in config.get("architectures") or ())
    return len(config.get("id2label") or range(2)) if has_head else 0  # Two is left unstated.


def head_notes(name: str, config: dict[str, Any]) -> list[str]:
    """Return what the plan must say if the backbone has a classification head."""
    note = (
        f"The classification head in {name} is not used. acclimate fits a new head to the "
        "network's features, so even the source-only model can differ from the original. To adapt "
        "the classifier itself, give it as --network."
    )
    return [note] if head_classes(config) else []


# The weights of transformers' networks, whose names change between its releases


def transformers_library(name: str) -> Any:
    """Import transformers, quietly, for the backbone `name`."""
    require("dinov2", f"The backbone {name!r}")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


_UNUSED_OR_NEUTRAL = r"mask_token|norm|num_batches_tracked|pooler\.dense|relative_position_index"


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
    """Call `kind.from_pretrained`, and refuse a missing weight, which that would leave random."""
    network, report = kind.from_pretrained(
        folder,
        trust_remote_code=False,
        use_kernels=False,  # On a GPU, transformers would download them from the hub and run them.
        output_loading_info=True,
        **{"use_safetensors": True} | options,
    )
    if missing := [key for key in report["missing_keys"] if not re.search(_UNUSED_OR_NEUTRAL, key)]:
        unexpected = min(report["unexpected_keys"], default=None)
        raise AcclimateError(
            f"The weights of {name} lack {min(missing)!r}, which would be left random."
            + (f" They have other names, such as {unexpected!r}." if unexpected else "")
        )
    return network


def _as_published(weights: dict[str, Tensor], model_type: str) -> dict[str, Tensor]:
    """Return the weights under the names that every release of transformers can read."""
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
    """Rename the weights of `encoder.network` that another release of transformers has saved.

    It is a pre-hook of `load_state_dict`.
    """
    network: Any = encoder.network
    prefix += "network."
    stored = section(state, prefix)
    wanted, config = network.state_dict().keys(), network.config
    if stored.keys() == wanted:
        return
    published = _as_published(stored, config.model_type)
    name = "this run's encoder"
    try:
        loaded = from_pretrained(name, type(network), None, config=config, state_dict=published)
    except AcclimateError as error:
        raise AcclimateError(
            f"{error} If the run is not damaged, install the release of transformers that saved "
            "it, or a later one."
        ) from error
    for key in stored:
        del state[prefix + key]
    state |= {prefix + key: value for key, value in loaded.state_dict().items() if key in wanted}
