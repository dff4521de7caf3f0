"""A few views of each item, as they reach the last blocks: rows that the one loop can train on."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from acclimate.data.pool import Pool, blocks
from acclimate.deep import hardware
from acclimate.deep.tuning.last_blocks import LastBlocks
from acclimate.models.architecture import Architecture
from acclimate.models.formats import InputFormat
from acclimate.models.view_embedding import viewed
from acclimate.models.views import View, Views
from acclimate.runtime.progress import track
from acclimate.runtime.seeding import derive

LARGEST = float(np.finfo(np.float16).max)


class Activations(InputFormat):
    """A row holds the item as it is, and then its views."""

    row_type: ClassVar[type[np.generic]] = np.float16

    kind: str = "activations"
    sizes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes

    def to_inputs(self, rows: np.ndarray, device: torch.device) -> Tensor:
        """Return float32, because autocast to bfloat16 refuses to join float16 tensors."""
        return super().to_inputs(rows, device).float()

    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        return self.make_views(inputs, [view], views)[0]

    def make_views(self, inputs: Tensor, names: Sequence[View], views: Views) -> list[Tensor]:
        """Weak is the item itself, and strong any other. Contrastive views all differ."""
        count, kept = inputs.shape[:2]
        drawn, made = torch.rand(count, kept).argsort(1), []
        for place, name in enumerate(names):
            chosen = torch.zeros(count, dtype=torch.long)
            if name == "contrastive":
                chosen = drawn[:, place % kept]
            elif name not in ("plain", "weak"):
                chosen = torch.randint(1, kept, (count,))
            made.append(inputs[torch.arange(count), chosen][:, None])
        return made

    @property
    def scaling_shape(self) -> tuple[int, ...]:
        return ()

    def normalise(
        self, inputs: Tensor, mean: Tensor, deviation: Tensor, architecture: Architecture
    ) -> Tensor:
        return inputs

    def batch_size(self, device: torch.device) -> int:
        return 32 if device.type == "cpu" else 256


def _twice_viewed(pool: Pool, layout: InputFormat, families: Sequence[str], turn: int) -> Pool:
    """Each item under two families, which differ from item to item and from turn to turn."""
    for step in range(2):
        keys = np.array([derive(turn, step, int(key)) for key in pool.keys], pool.keys.dtype)
        pool = Pool(pool.stores, pool.store_of, pool.row_of, keys)
        each = Pool.join([viewed(pool, layout, family) for family in families])
        drawn = (keys % len(families)).astype(np.int64)
        pool = each.select(drawn * len(pool) + np.arange(len(pool)))
    return pool


def cached(
    tail: LastBlocks, layout: Activations, pool: Pool, families: Sequence[str], bfloat16: bool
) -> Pool:
    whole, rows = tail.whole, np.empty((len(pool), *layout.shape), layout.row_type)
    size, kept = whole.layout.batch_size(whole.device), layout.shape[0]
    with track("Caching activations", kept * len(pool)) as done:
        for turn in range(kept):
            shown = _twice_viewed(pool, whole.layout, families, turn) if turn else pool
            for index in blocks(len(pool), size):
                inputs = whole.to_inputs(shown.take(index))
                with hardware.mixed_precision(whole.device, bfloat16):
                    found = tail.activations(inputs)
                rows[index, turn] = found.float().clamp(-LARGEST, LARGEST).half().cpu().numpy()
                done(turn * len(pool) + int(index[-1]) + 1)
    return Pool.of(rows, np.array([derive(*families, int(k)) for k in pool.keys], pool.keys.dtype))
