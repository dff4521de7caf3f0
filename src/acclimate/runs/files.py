"""Atomic writes and versioned JSON, used by everything that is stored."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
