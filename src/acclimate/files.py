"""How things are kept on disk: atomic writes, versioned JSON, checksummed arrays and caches."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from platformdirs import user_cache_path

from acclimate.console import set_to
from acclimate.errors import AcclimateError

FORMAT_VERSION = 1
PARTIAL_PREFIX = ".partial-"


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block finishes."""
    scratch = path.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise AcclimateError(
            f"Cannot write {path}: {error.strerror or error}. That file is left as it was."
        ) from error


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, content: dict[str, Any]) -> None:
    versioned = {"format_version": FORMAT_VERSION, **content}
    write_text(path, json.dumps(versioned, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path, newest: int = FORMAT_VERSION) -> dict[str, Any]:
    """Read what `write_json` wrote, in any format version up to `newest`."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = content["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise AcclimateError(f"{path} is missing or damaged ({error}).") from error
    check_version(version, path, newest)
    return content


def check_version(version: object, path: Path | str, newest: int = FORMAT_VERSION) -> None:
    if version not in range(1, newest + 1):
        raise AcclimateError(
            f"{path} has format version {version}, and this acclimate reads version "
            f"{newest}. Upgrade acclimate to open it."
        )


# Arrays and JSON notes in one checksummed safetensors file. Nothing is ever unpickled.

RESTORE = "Restore it from a copy of the run."
T = TypeVar("T")


def digest(arrays: Mapping[str, np.ndarray], notes: str = "") -> str:
    """Return a hash of named arrays and notes."""
    hashed = hashlib.sha256(notes.encode())
    for name in sorted(arrays):
        hashed.update(name.encode())
        hashed.update(np.ascontiguousarray(arrays[name]).reshape(-1).data)
    return hashed.hexdigest()


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray], notes: dict[str, Any]) -> None:
    plain = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    text = json.dumps(notes)
    header = {"format_version": str(FORMAT_VERSION), "notes": text, "sha256": digest(plain, text)}
    write_bytes(path, safetensors.numpy.save(plain, header))


def load_arrays(path: Path, remedy: str = RESTORE) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Read the arrays and notes that `save_arrays` wrote. The error for damage gives `remedy`."""
    try:
        with safetensors.safe_open(path, "np") as file:
            header = file.metadata()
            # Copies: the originals may keep the file mapped, and Windows then cannot replace it.
            arrays = {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
        version = int(header["format_version"])
        intact = version != FORMAT_VERSION or header["sha256"] == digest(arrays, header["notes"])
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError):
        intact = False
    if not intact:
        raise AcclimateError(f"{path} is missing or damaged. {remedy}")
    check_version(version, path)
    return arrays, json.loads(header["notes"])


def section(arrays: Mapping[str, T], prefix: str) -> dict[str, T]:
    """Return the entries whose names start with `prefix`, without it."""
    return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}


# Where reusable results are kept between runs. Everything there is safe to delete.

CACHE_VERSION = 1
"""Raise it when an encoder, a family of views or the layout of a cached file changes."""
DEFAULT_IMAGE_CACHE_GB = 20
is_serving = ContextVar("is_serving", default=False)


def serving() -> AbstractContextManager[None]:
    """Cache no features for a block, since requests never end and seldom repeat."""
    return set_to(is_serving, True)


def cache_folder(kind: str) -> Path:
    root = Path(os.environ.get("ACCLIMATE_CACHE") or user_cache_path("acclimate"))
    return root / f"v{CACHE_VERSION}" / kind


def image_cache_limit() -> int:
    """Return the most bytes that a cache of images or of converted encoders may hold."""
    setting = os.environ.get("ACCLIMATE_CACHE_GB", DEFAULT_IMAGE_CACHE_GB)
    try:
        return int(float(setting) * 1e9)
    except ValueError as error:
        raise AcclimateError(f"ACCLIMATE_CACHE_GB must be a number, not {setting!r}.") from error


def make_room(folder: Path, needed: int) -> None:
    """Delete the files used longest ago until `needed` more bytes fit under the limit."""
    files = sorted(folder.glob("[!.]*"), key=lambda file: file.stat().st_mtime)
    used = sum(file.stat().st_size for file in files)
    while files and used + needed > image_cache_limit():
        used -= files[0].stat().st_size
        files.pop(0).unlink(missing_ok=True)
