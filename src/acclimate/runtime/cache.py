"""Where reusable results are kept between runs. Everything there is safe to delete."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from platformdirs import user_cache_path

from acclimate.errors import AcclimateError

CACHE_VERSION = 1
DEFAULT_IMAGE_CACHE_GB = 20
is_serving = ContextVar("is_serving", default=False)


@contextmanager
def serving() -> Iterator[None]:
    """Requests never end and seldom repeat, so their features are not cached."""
    token = is_serving.set(True)
    try:
        yield
    finally:
        is_serving.reset(token)


def cache_folder(kind: str) -> Path:
    root = Path(os.environ.get("ACCLIMATE_CACHE") or user_cache_path("acclimate"))
    return root / f"v{CACHE_VERSION}" / kind


def image_cache_limit() -> int:
    """In bytes."""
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
