"""Files of pretrained models, from a local folder or from one revision on the Hugging Face Hub.

The network is used only for a file that is not in the hub's cache. Libraries are then given the
folder, never the name, so they make no requests of their own.
"""

import errno
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acclimate.console import warn
from acclimate.errors import AcclimateError

WEIGHTS, SHARDS = "model.safetensors", "model.safetensors.index.json"
Wanted = str | tuple[str, ...]
"""A file's name, or several of which the first to exist will do."""
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@.+)?")
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    revision: str | None
    """The commit on the hub, or None for the user's own folder."""

    def read_optional_json(self, file: str) -> dict[str, Any]:
        return self.read_json(file) if (self.folder / file).exists() else {}

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / file).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise unloadable(self.folder, error) from error


def unloadable(folder: Path | str, error: Exception) -> AcclimateError:
    reason = next(iter(str(error).splitlines()), type(error).__name__)
    return AcclimateError(f"Cannot load a backbone from {folder}: {reason}")


def _advice(error: BaseException) -> str | None:
    """None if the hub was simply out of reach."""
    from huggingface_hub import constants, errors, get_token

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return (
            "It is gated: accept its terms on its page at huggingface.co, and set HF_TOKEN to a "
            "token of that account."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return "It has no such revision."
    if status == 401 and get_token():  # With a valid token, a model that is not there gives 404.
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
    if isinstance(error, OSError) and (error.filename or error.errno in _DISK_IS_FULL):
        return (
            f"The hub's cache, {constants.HF_HUB_CACHE}, cannot be written ({error.strerror}). "
            "Set HF_HUB_CACHE to a folder that can."
        )
    return _advice(error.__cause__) if error.__cause__ else None


def undownloadable(name: str, error: Exception) -> AcclimateError:
    beside = Path(name).parent
    could_be_folder = beside != Path() and beside.is_dir()
    return AcclimateError(
        (f"There is no folder {name!r}. " if could_be_folder else "")
        + f"Cannot download the backbone {name!r} ({type(error).__name__}). "
        f"{_advice(error) or 'Check the name and the network.'} Offline, pass --backbone a folder "
        "holding its config.json and model.safetensors, or train with --from-scratch."
    )


def _require_hub_name(name: str) -> None:
    if os.path.isfile(name):
        raise AcclimateError(f"The backbone {name!r} is a file. Give the folder that holds it.")
    if not _HUB_NAME.fullmatch(name):
        raise AcclimateError(
            f"There is no folder {name!r}, and that is not a name on the hub, like owner/model."
        )


def _fetch(repository: str, files: Sequence[str], revision: str | None) -> Path | None:
    """The snapshot's folder once it holds one of `files`; None if the repository has none."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    cached = {file: try_to_load_from_cache(repository, file, revision=revision) for file in files}
    for file, path in cached.items():
        if isinstance(path, str):
            return Path(path).parents[file.count("/")]
    for file in files:
        if cached[file] is not None:  # The cache also remembers that a file does not exist.
            continue
        try:
            path = hf_hub_download(repository, file, revision=revision)
        except errors.LocalEntryNotFoundError:
            raise
        except errors.EntryNotFoundError:
            continue
        return Path(path).parents[file.count("/")]
    return None


def snapshot(name: str, files: Sequence[Wanted], optional: Sequence[str] = ()) -> Snapshot:
    """`name` is a folder, `owner/model` or `owner/model@revision`. All files share one commit."""
    if os.path.isdir(name):
        return Snapshot(Path(name), None)
    _require_hub_name(name)
    from huggingface_hub import constants, errors

    repository, _, revision = name.partition("@")
    folder = None
    for wanted in (*files, *optional):
        choices = (wanted,) if isinstance(wanted, str) else wanted
        try:
            found = _fetch(repository, choices, folder.name if folder else revision or None)
        except Exception as error:  # The hub client raises many unrelated types.
            if wanted not in optional or not isinstance(error, errors.LocalEntryNotFoundError):
                raise undownloadable(name, error) from error
            if not constants.HF_HUB_OFFLINE:
                warn(f"The hub is out of reach, so {name} is used without any {wanted}.")
            continue
        if found is None and wanted not in optional:
            raise AcclimateError(
                f"The backbone {name!r} has no {choices[0]}. Choose another, or save it to a "
                "folder with that file and pass --backbone the folder."
            )
        folder = found or folder
    assert folder, "at least one file is required"
    return Snapshot(folder, folder.name)


def require_weights(name: str) -> None:
    """That they are at hand or can be downloaded, so that a plan can fall back without them."""
    if os.path.isdir(name):
        return
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    if not isinstance(try_to_load_from_cache(name, WEIGHTS), str):
        try:
            get_hf_file_metadata(hf_hub_url(name, WEIGHTS))
        except Exception as error:  # The hub client raises many unrelated types.
            raise undownloadable(name, error) from error


def with_weights(
    name: str, files: Sequence[Wanted] = ("config.json",), optional: Sequence[str] = ()
) -> Snapshot:
    """As `snapshot`, and with safetensors weights, whole or in shards."""
    found = snapshot(name, [*files, (WEIGHTS, SHARDS)], optional)
    if found.revision and not (found.folder / WEIGHTS).exists():
        shards = sorted(set(found.read_json(SHARDS)["weight_map"].values()))
        snapshot(f"{name.partition('@')[0]}@{found.revision}", shards)
    return found
