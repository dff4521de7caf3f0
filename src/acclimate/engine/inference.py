"""Features and class probabilities for whole pools, shared out over the ranks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch

from acclimate.data.items import value_keys
from acclimate.data.pool import Pool, blocks
from acclimate.engine.feature_cache import FeatureCache
from acclimate.models.model import Model, evaluating
from acclimate.models.two_part import TwoPartEncoder
from acclimate.runtime import distributed
from acclimate.runtime.progress import track

BLOCK = 4096
CACHED_BLOCK = 256


@dataclass(frozen=True)
class Block:
    positions: np.ndarray
    """Where its results belong."""
    take: Callable[[np.ndarray], np.ndarray]
    """Its rows, by their place in the block."""
    keys: Callable[[], np.ndarray]
    """Called only if there is a cache, since it may have to read files."""


class Embedder:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.cache = FeatureCache(model) if model.encoder_is_pretrained else None

    def encode(self, rows: np.ndarray) -> np.ndarray:
        with torch.inference_mode(), evaluating(self.model):
            return self.model.embed(self.model.to_inputs(rows)).cpu().numpy()

    def _features(self, block: Block) -> np.ndarray:
        if self.cache and isinstance(self.model.encoder, TwoPartEncoder):
            return self._in_two_parts(self.model.encoder, block)
        return self._batched(block, self.encode, self.model.width)

    def _in_two_parts(self, encoder: TwoPartEncoder, block: Block) -> np.ndarray:
        """The costly part's output is filed under just what that part reads."""
        model, rows = self.model, block.take(np.arange(len(block.positions)))

        def encode(batch: np.ndarray) -> np.ndarray:
            assert encoder.costly
            inputs = encoder.costly_inputs(model.normalised(model.to_inputs(batch)))
            return encoder.costly(inputs).cpu().numpy()

        with torch.inference_mode(), evaluating(model):
            inputs = model.normalised(model.to_inputs(rows))
            read = [np.trim_zeros(row, "b") for row in encoder.costly_inputs(inputs).cpu().numpy()]
            keyed = Block(block.positions, rows.__getitem__, lambda: value_keys(read))
            costly = torch.from_numpy(self._batched(keyed, encode, encoder.costly_width))
            return encoder.finish(inputs, costly.to(model.device)).cpu().numpy()

    def _batched(
        self, block: Block, encode: Callable[[np.ndarray], np.ndarray], width: int
    ) -> np.ndarray:
        layout, count = self.model.layout, len(block.positions)
        features = np.empty((count, width), np.float32)
        keys = block.keys() if self.cache else block.positions
        missing = self.cache.fill(keys, features) if self.cache else np.arange(count)
        missing = layout.in_batch_order(missing, block.take)
        size = layout.batch_size(self.model.device)
        for part in blocks(len(missing), size):
            # Kernels round differently at other batch sizes, and a cached row must not depend
            # on which other rows happened to be missing.
            index = np.resize(missing[part], size) if self.cache else missing[part]
            features[missing[part]] = encode(block.take(index))[: len(part)]
        if self.cache and len(missing):
            self.cache.add(keys[missing], features[missing])
        return features

    def run(
        self, parts: Iterable[Block], count: int, title: str, classified: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """`count` rows of features, or of probabilities, and a mask of those that `parts` had."""
        width = len(self.model.classes) if classified else self.model.width
        # Results kept block by block would split the heap, which then grows with every block.
        results, filled = np.empty((count, width), np.float32), np.zeros(count, bool)
        with track(title, count) as done:
            for block in parts:
                values = self._features(block)
                results[block.positions] = classify(self.model, values) if classified else values
                filled[block.positions] = True
                done(int(block.positions[-1]) + 1)
        return results, filled


def _on_all_ranks(model: Model, pool: Pool, title: str, classified: bool) -> np.ndarray:
    embedder = Embedder(model)
    own = np.array_split(np.arange(len(pool)), distributed.world_size())[distributed.rank()]

    def block(index: np.ndarray) -> Block:
        part = pool.select(own[index])
        return Block(index, part.take, lambda: part.keys)

    parts = map(block, blocks(len(own), CACHED_BLOCK if embedder.cache else BLOCK))
    results, _ = embedder.run(parts, len(own), title, classified)
    return np.concatenate(distributed.gather_objects(results))


def embed(model: Model, pool: Pool, title: str = "Embedding") -> np.ndarray:
    """float32 (N, model.width)."""
    return _on_all_ranks(model, pool, title, classified=False)


def classify(model: Model, features: np.ndarray) -> np.ndarray:
    """float32 (N, classes) probabilities."""
    with torch.inference_mode():
        logits = model.head(torch.from_numpy(features).to(model.device))
        return np.asarray(logits.softmax(1).cpu())


def probabilities(model: Model, pool: Pool, title: str = "Predicting") -> np.ndarray:
    return _on_all_ranks(model, pool, title, classified=True)
