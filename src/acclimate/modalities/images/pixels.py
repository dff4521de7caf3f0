"""Decoding many images once, in parallel: into memory, into a cache file, or on demand."""

import hashlib
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from acclimate.data.items import Items
from acclimate.data.pool import Rows, blocks
from acclimate.data.prepare import Failures
from acclimate.errors import AcclimateError
from acclimate.modalities.images import decoding as images
from acclimate.modalities.images.formats import ImageFormat
from acclimate.runs.files import atomic_path, read_json, write_json
from acclimate.runtime import cache
from acclimate.runtime.progress import track, warn
from acclimate.runtime.threads import one_core_workers

IN_MEMORY_BYTES = 600_000_000
WORTH_CACHING_BYTES = 5_000_000
BLOCK = 256


def decode_block(
    items: Items, index: np.ndarray, layout: ImageFormat
) -> tuple[np.ndarray, Failures]:
    """uint8 (len(index), S, S, C), black where an image is unreadable, and the reasons."""
    content, failures = items.content, {}
    block = np.zeros((len(index), *layout.shape), np.uint8)
    if isinstance(content, np.ndarray) and content.dtype != object:
        block[:] = layout.conform(content[index])
        return block, {}

    def decode_share(places: np.ndarray) -> None:
        for place in places:
            try:
                pixels = images.decode(content[index[place]], layout.whites)
                block[place] = layout.conform(pixels[None])[0]
            except images.UnreadableImage as error:
                failures[int(index[place])] = str(error)

    workers = torch.get_num_threads()
    with one_core_workers(workers) as threads:
        list(threads.map(decode_share, np.array_split(np.arange(len(index)), workers)))
    return block, dict(sorted(failures.items()))


class StreamedImages:
    def __init__(self, items: Items, layout: ImageFormat) -> None:
        self.items, self.layout = items, layout

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: np.ndarray, /) -> np.ndarray:
        block, failures = decode_block(self.items, index, self.layout)
        for position, reason in failures.items():
            name = self.items.ids[position]
            raise AcclimateError(f"{name} in {self.items.name} changed during the run: {reason}.")
        return block


class CachedImages:
    """Maps the cache file anew for each read, so that its pages never pile up in this process."""

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self.file, self.shape = path.open("rb"), shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: np.ndarray, /) -> np.ndarray:
        return np.asarray(np.memmap(self.file, np.uint8, "r", shape=self.shape)[index])

    def __del__(self) -> None:
        self.file.close()


def _decode_all(
    items: Items, layout: ImageFormat, keep: Callable[[np.ndarray, np.ndarray], object]
) -> Failures:
    failures: Failures = {}
    with track(f"Reading {items.name}", len(items)) as done:
        for index in blocks(len(items), BLOCK):
            block, failed = decode_block(items, index, layout)
            keep(index, block)
            failures |= failed
            done(int(index[-1]) + 1)
    return failures


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _through_cache(items: Items, layout: ImageFormat, size: int) -> tuple[Rows, Failures]:
    name = hashlib.sha256(items.keys.tobytes() + repr(layout).encode()).hexdigest()[:32]
    path = cache.cache_folder("images") / f"{name}.u8"
    notes, shape = path.with_suffix(".json"), (len(items), *layout.shape)
    if path.exists() and notes.exists():
        try:
            saved = read_json(notes)
            if saved["checksum"] == _checksum(path):
                path.touch()
                notes.touch()
                return CachedImages(path, shape), dict(saved["failures"])
        except AcclimateError:
            pass
        warn(f"The image cache {path} is damaged; decoding the images again.")
    cache.make_room(path.parent, size)
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        failures = _decode_all(items, layout, lambda _, block: file.write(block.tobytes()))
    write_json(notes, {"checksum": _checksum(path), "failures": list(failures.items())})
    return CachedImages(path, shape), failures


def load_pixels(items: Items, layout: ImageFormat) -> tuple[Rows, Failures]:
    size = len(items) * int(np.prod(layout.shape))
    fits = size <= IN_MEMORY_BYTES
    are_files = isinstance(items.content, list) or items.content.ndim == 1
    slow_to_decode = are_files and size >= WORTH_CACHING_BYTES
    if (slow_to_decode or not fits) and size <= cache.image_cache_limit():
        try:
            rows, failures = _through_cache(items, layout, size)
            return rows[np.arange(len(items))] if fits else rows, failures
        except (AcclimateError, OSError) as error:
            warn(f"Going on without the image cache. {error}")
    if fits:
        pixels = np.empty((len(items), *layout.shape), np.uint8)
        return pixels, _decode_all(items, layout, pixels.__setitem__)
    return StreamedImages(items, layout), _decode_all(items, layout, lambda *_: None)
