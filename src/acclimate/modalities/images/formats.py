"""Images as a model takes them: uint8 (S, S, C) rows, and (N, C, S, S) inputs in [0, 1]."""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from acclimate import files as cache
from acclimate.compute import one_core_workers
from acclimate.console import track, warn
from acclimate.data.items import Failures, Items, Rows, blocks
from acclimate.errors import AcclimateError
from acclimate.files import atomic_path, read_json, write_json
from acclimate.modalities.base import Export
from acclimate.modalities.images import reader as decoding
from acclimate.modalities.images import reader as images
from acclimate.modalities.images.reader import to_levels
from acclimate.modalities.images.views import FAMILIES, make_view, make_views
from acclimate.models.formats import SHRINK_MISUSED, Architecture, InputFormat, View, Views
from acclimate.models.networks.network import Network

# Images as a model takes them: uint8 (S, S, C) rows, and (N, C, S, S) inputs in [0, 1].


class ImageFormat(InputFormat):
    row_type: ClassVar[type[np.generic]] = np.uint8
    attackable: ClassVar[bool] = True

    kind: Literal["images"] = "images"
    size: int
    channels: int
    shrink: int | None = None
    """Images pass through this smaller size on the way, as in Deng et al.'s transfer protocol."""
    whites: decoding.Whites = ()
    aspect: float = Field(1, ge=1 / 256, le=256)
    """The width over the height of what the network takes. Rows and views are always square."""

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """Leave out these defaults, so that a model saved without them keeps its repr and runs."""
        defaults = (("whites", ()), ("aspect", 1))
        return (pair for pair in super().__repr_args__() if pair not in defaults)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size, self.size, self.channels)

    @property
    def network_shape(self) -> tuple[int, ...]:
        """The (H, W, C) that the network takes. Its longer side is `size`."""
        height, width = self.size / max(1, self.aspect), self.size * min(1, self.aspect)
        return (round(height), round(width), self.channels)

    def conform(self, pixels: np.ndarray) -> np.ndarray:
        if self.shrink:
            pixels = decoding.conform(pixels, self.shrink, self.channels)
        return decoding.conform(pixels, self.size, self.channels)

    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        return make_view(inputs, view, views)

    def make_views(self, inputs: Tensor, names: Sequence[View], views: Views) -> list[Tensor]:
        return make_views(inputs, names, views)

    @property
    def view_families(self) -> tuple[str, ...]:
        return tuple(FAMILIES)

    def vary(self, rows: np.ndarray, family: str) -> np.ndarray:
        images = FAMILIES[family](self.to_inputs(rows, torch.device("cpu")))
        return images.mul(255).round().permute(0, 2, 3, 1).byte().numpy()

    def to_inputs(self, rows: np.ndarray, device: torch.device) -> Tensor:
        """Pixels cross to the device as bytes."""
        return super().to_inputs(rows, device).permute(0, 3, 1, 2).contiguous().float().div_(255)

    @property
    def scaling_shape(self) -> tuple[int, ...]:
        return (self.channels, 1, 1)

    def measure_scaling(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return torch.std_mean(inputs, (0, 2, 3), correction=0)

    def normalise(
        self, inputs: Tensor, mean: Tensor, deviation: Tensor, architecture: Architecture
    ) -> Tensor:
        if self.aspect != 1 or (architecture.fixed_size and inputs.shape[-1] != self.size):
            inputs = F.interpolate(inputs, self.network_shape[:2], mode="bilinear")
        inputs = (inputs - mean) / deviation
        if mean.device.type == "mps":
            return inputs
        return inputs.contiguous(memory_format=torch.channels_last)

    def batch_size(self, device: torch.device) -> int:
        """On a CPU, small enough for the activations to stay in the processor's cache."""
        pixels = 500_000 if device.type == "cpu" else 8_000_000
        return int(2 ** np.clip(np.log2(pixels / self.size**2) // 1, 2, 9))

    @property
    def recipe_keys(self) -> dict[str, Any]:
        return {"image_size": self.size}

    def shrunk(self, size: int) -> Self:
        if not 2 <= size <= self.size:
            raise AcclimateError(SHRINK_MISUSED)
        return self.model_copy(update={"shrink": size})


# Decoding many images once, in parallel: into memory, into a cache file, or on demand.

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


# The exported form of an image model, with the resizing inside.


def _resampling(length: int, size: int) -> Tensor:
    """(size, length) weights of anti-aliased resizing, spelt out since runtimes differ in it."""
    positions = torch.arange(length).float() + 0.5
    scale = (positions[-1] + 0.5) / size
    centres = (torch.arange(size).float() + 0.5) * scale
    weights = (1 - (positions - centres[:, None]).abs() / scale.clamp(min=1)).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)


class _FromPixels(nn.Module):
    """uint8 (N, H, W, C) of any height and width."""

    def __init__(self, model: Network, layout: ImageFormat) -> None:
        super().__init__()
        self.model, self.sizes = model, [size for size in (layout.shrink, layout.size) if size]

    def forward(self, inputs: Tensor) -> Tensor:
        planes = inputs.permute(0, 3, 1, 2).float()
        for size in self.sizes:
            down, across = (_resampling(length, size) for length in planes.shape[2:])
            planes = to_levels(down @ (planes @ across.T))
        return self.model.forward(planes / 255)


def from_pixels(model: Network, layout: ImageFormat, rows: np.ndarray) -> Export:
    # Sizes unlike any other, so that the tracer ties none of them to a constant.
    traced = torch.zeros(2, layout.size + 3, layout.size + 5, layout.channels, dtype=torch.uint8)
    return Export(
        _FromPixels(model, layout),
        {"images": torch.from_numpy(rows)},
        layout.conform(rows).copy(),
        (traced,),
        free_axes={1: "height", 2: "width"},
    )
