"""Images as a model takes them: uint8 (S, S, C) rows, and (N, C, S, S) inputs in [0, 1].

Decoding is slow, so it is done once: into memory, into a cache file, or failing both on demand.
"""

import hashlib
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field
from torch import Tensor

from acclimate import files
from acclimate.console import warn
from acclimate.data.items import Failures, Items, Rows, blocks
from acclimate.errors import AcclimateError
from acclimate.modalities.base import Stream
from acclimate.modalities.files import BLOCK, IN_MEMORY_BYTES, LazyRows, decode_each, read_all
from acclimate.modalities.images.augment import FAMILIES, LARGE_SIDE, make_view
from acclimate.modalities.images.framing import Framing
from acclimate.modalities.images.reader import Picture, Whites, conform, decode
from acclimate.models.formats import SHRINK_MISUSED, Architecture, InputFormat, View, Views

WORTH_CACHING_BYTES = 5_000_000


class ImageFormat(InputFormat):
    row_type: ClassVar[type[np.generic]] = np.uint8
    attackable: ClassVar[bool] = True
    viewed_items: ClassVar[int] = 16  # More gain nothing here, as benchmarks/views.py shows.

    kind: Literal["images"] = "images"
    size: int
    channels: int
    shrink: int | None = None
    """Images pass through this smaller size on the way, as in Deng et al.'s transfer protocol."""
    whites: Whites = ()
    aspect: float = Field(1, ge=1 / 256, le=256)
    """The width over the height of what the network takes. Rows and views are always square."""
    framing: Framing | None = None
    """How the user's network resizes and crops. A row holds the result in its top left corner."""

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """Leave out the optional fields that are unused.

        The repr is hashed into the names of caches, and into the settings of a `transfer` run.
        """
        defaults = (("whites", ()), ("aspect", 1), ("framing", None))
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
        """Turn uint8 (N, H, W, C) images into rows."""
        if self.shrink:
            pixels = conform(pixels, self.shrink, self.channels)
        if not self.framing:
            return conform(pixels, self.size, self.channels)
        images = (Image.fromarray(one[..., 0] if one.shape[2] == 1 else one) for one in pixels)
        framed = np.stack([self.framing.apply(image) for image in images])
        framed = np.broadcast_to(framed, (*framed.shape[:3], self.channels))
        below, right = self.size - self.framing.height, self.size - self.framing.width
        return np.pad(framed, [(0, 0), (0, below), (0, right), (0, 0)], "edge")

    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        return make_view(inputs, view, views)

    @torch.inference_mode()
    def make_views(self, inputs: Tensor, names: Sequence[View], views: Views) -> list[Tensor]:
        """Make repeats of a view together, unless copying the inputs costs more than that saves."""
        if inputs.is_cpu and inputs.shape[-1] > LARGE_SIDE:
            return [make_view(inputs, name, views) for name in names]
        return super().make_views(inputs, names, views)

    @property
    def view_families(self) -> tuple[str, ...]:
        return tuple(FAMILIES)

    def vary(self, rows: np.ndarray, family: str) -> np.ndarray:
        images = FAMILIES[family](self.to_inputs(rows, torch.device("cpu")))
        return images.mul(255).round().permute(0, 2, 3, 1).byte().numpy()

    def to_inputs(self, rows: np.ndarray, device: torch.device) -> Tensor:
        """Return (N, C, S, S) levels in [0, 1]. The pixels cross to the device as bytes."""
        return super().to_inputs(rows, device).permute(0, 3, 1, 2).contiguous().float().div_(255)

    @property
    def scaling_shape(self) -> tuple[int, ...]:
        return (self.channels, 1, 1)

    def measure_scaling(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return torch.std_mean(inputs, (0, 2, 3), correction=0)

    def normalise(
        self, inputs: Tensor, mean: Tensor, deviation: Tensor, architecture: Architecture
    ) -> Tensor:
        height, width, _ = self.network_shape
        if self.framing:
            inputs = inputs[..., :height, :width]
        elif self.aspect != 1 or (architecture.fixed_size and inputs.shape[-1] != self.size):
            inputs = F.interpolate(inputs, (height, width), mode="bilinear")
        inputs = (inputs - mean) / deviation
        if mean.is_mps or architecture.library == "traced":
            return inputs.contiguous()
        return inputs.contiguous(memory_format=torch.channels_last)

    def batch_size(self, device: torch.device) -> int:
        """Return a power of two. On a CPU, the batch's activations fit in the processor's cache."""
        pixels = 500_000 if device.type == "cpu" else 8_000_000
        return int(2 ** np.clip(np.log2(pixels / self.size**2) // 1, 2, 9))

    @property
    def recipe_keys(self) -> dict[str, Any]:
        return {"image_size": self.size}

    def shrunk(self, size: int) -> Self:
        if not 2 <= size <= self.size:
            raise AcclimateError(SHRINK_MISUSED)
        return self.model_copy(update={"shrink": size})


def is_one_array(items: Items) -> bool:
    """Return whether the images are already pixels, in one (N, H, W, C) array."""
    return isinstance(items.content, np.ndarray) and items.content.dtype != object


def decode_rows(
    items: Items, index: np.ndarray, layout: ImageFormat
) -> tuple[np.ndarray, Failures]:
    """Return the rows at `index`, black where an image is unreadable, and the reasons."""
    if is_one_array(items):
        return layout.conform(np.asarray(items.content)[index]).copy(), {}

    def row_of(picture: Picture) -> np.ndarray:
        return layout.conform(decode(picture, layout.whites)[None])

    rows, failures = decode_each(items, index, row_of, np.zeros((1, *layout.shape), np.uint8))
    return np.ascontiguousarray(np.concatenate(rows)), failures


def stream_pixels(items: Items, layout: ImageFormat) -> Stream:
    for index in blocks(len(items), BLOCK):
        yield index, *decode_rows(items, index, layout)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _cache_file(items: Items, layout: ImageFormat, size: int) -> tuple[Path, Failures]:
    """Return a file of all the rows, which is written unless the cache holds it undamaged."""
    name = hashlib.sha256(items.keys.tobytes() + repr(layout).encode()).hexdigest()[:32]
    path = files.cache_folder("images") / f"{name}.u8"
    notes = path.with_suffix(".json")
    if path.exists() and notes.exists():
        with suppress(AcclimateError):
            saved = files.read_json(notes)
            if saved["checksum"] == _checksum(path):
                path.touch()  # The cache drops the files that were used longest ago.
                notes.touch()
                return path, dict(saved["failures"])
        warn(f"The image cache {path} is damaged; decoding the images again.")
    files.make_room(path.parent, size)
    with files.atomic_path(path) as scratch, scratch.open("wb") as file:
        stream = stream_pixels(items, layout)
        failures = read_all(items, stream, lambda _, rows: file.write(rows.tobytes()))
    files.write_json(notes, {"checksum": _checksum(path), "failures": list(failures.items())})
    return path, failures


def _mapped(path: Path, shape: tuple[int, ...]) -> Rows:
    """Map a cache file anew for each read, so that its pages never pile up in this process."""
    file = path.open("rb")  # It stays readable even if another run clears the cache.
    rows = LazyRows(shape[0], lambda at: np.asarray(np.memmap(file, np.uint8, "r", 0, shape)[at]))
    weakref.finalize(rows, file.close)
    return rows


def load_pixels(items: Items, layout: ImageFormat) -> tuple[Rows, Failures]:
    """Return a row for every image, kept wherever their size allows."""
    shape = (len(items), *layout.shape)
    size = int(np.prod(shape))
    fits = size <= IN_MEMORY_BYTES
    is_slow_to_decode = size >= WORTH_CACHING_BYTES and not is_one_array(items)
    if (is_slow_to_decode or not fits) and size <= files.image_cache_limit():
        try:
            path, failures = _cache_file(items, layout, size)
            rows = _mapped(path, shape)
            return rows[np.arange(len(items))] if fits else rows, failures
        except (AcclimateError, OSError) as error:
            warn(f"Continuing without the image cache. {error}")
    if fits:
        pixels = np.empty(shape, np.uint8)
        return pixels, read_all(items, stream_pixels(items, layout), pixels.__setitem__)

    def decode_again(index: np.ndarray) -> np.ndarray:
        rows, failures = decode_rows(items, index, layout)
        for position, reason in failures.items():
            name = items.ids[position]
            raise AcclimateError(f"{name} in {items.name} changed during the run: {reason}.")
        return rows

    failures = read_all(items, stream_pixels(items, layout), lambda *_: None)
    return LazyRows(len(items), decode_again), failures
