"""Features and class probabilities for whole pools, shared out over the ranks."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from acclimate.data.pool import Pool
from acclimate.engine.feature_cache import FeatureCache
from acclimate.modalities.images.pixels import blocks
from acclimate.models.model import Model, evaluating, to_inputs
from acclimate.runtime import distributed
from acclimate.runtime.progress import track

BLOCK = 4096
CACHED_BLOCK = 256


def batch_size(model: Model) -> int:
    """On a CPU, small enough for the activations to stay in the processor's cache."""
    if not model.takes_images:
        return BLOCK
    pixels = 500_000 if model.device.type == "cpu" else 8_000_000
    return int(2 ** np.clip(np.log2(pixels / model.layout.shape[0] ** 2) // 1, 2, 9))


class Embedder:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.cache = FeatureCache(model) if model.encoder_is_pretrained else None

    def encode(self, rows: np.ndarray) -> np.ndarray:
        with torch.inference_mode(), evaluating(self.model):
            return self.model.embed(to_inputs(rows, self.model.device)).cpu().numpy()

    def block(self, keys: np.ndarray, take: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        features = np.empty((len(keys), self.model.width), np.float32)
        missing = self.cache.fill(keys, features) if self.cache else np.arange(len(keys))
        size = batch_size(self.model)
        for part in blocks(len(missing), size):
            # Kernels round differently at other batch sizes, and a cached row must not depend
            # on which other rows happened to be missing.
            index = np.resize(missing[part], size) if self.cache else missing[part]
            features[missing[part]] = self.encode(take(index))[: len(part)]
        if self.cache and len(missing):
            self.cache.add(keys[missing], features[missing])
        return features


def _over_pool(
    model: Model, pool: Pool, title: str, finish: Callable[[np.ndarray], np.ndarray], width: int
) -> np.ndarray:
    embedder = Embedder(model)
    own = np.array_split(np.arange(len(pool)), distributed.world_size())[distributed.rank()]
    # Results kept block by block would split the heap, which then grows with every block.
    results = np.empty((len(own), width), np.float32)
    with track(title, len(own)) as done:
        for index in blocks(len(own), CACHED_BLOCK if embedder.cache else BLOCK):
            part = pool.select(own[index])
            results[index] = finish(embedder.block(part.keys, part.take))
            done(int(index[-1]) + 1)
    return np.concatenate(distributed.gather_objects(results))


def embed(model: Model, pool: Pool, title: str = "Embedding") -> np.ndarray:
    """float32 (N, model.width)."""
    return _over_pool(model, pool, title, lambda features: features, model.width)


def classify(model: Model, features: np.ndarray) -> np.ndarray:
    """float32 (N, classes) probabilities."""
    with torch.inference_mode():
        logits = model.head(torch.from_numpy(features).to(model.device))
        return np.asarray(logits.softmax(1).cpu())


def probabilities(model: Model, pool: Pool, title: str = "Predicting") -> np.ndarray:
    return _over_pool(model, pool, title, partial(classify, model), len(model.classes))
