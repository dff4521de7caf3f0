"""A network's features, from the cache where it has them and in the fastest runtime."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import torch

from acclimate.data.items import value_keys
from acclimate.data.pool import blocks
from acclimate.deep.frozen import FrozenNetwork
from acclimate.deep.inference import runtime_choice
from acclimate.deep.inference.conversion import CHECKED_ITEMS, Conversion
from acclimate.deep.inference.feature_cache import FeatureCache
from acclimate.deep.network import Network, evaluating
from acclimate.deep.two_part import TwoPartEncoder
from acclimate.models.encoder import Block, Use
from acclimate.runtime.acceleration import EAGER, Runtime
from acclimate.runtime.cache import is_serving
from acclimate.runtime.threads import one_ahead, one_core_workers

CACHED_BLOCK = 256
TOKENS_IN_BATCH = 768
"""For a converted network: enough to repay reading its weights, and few enough for the cache."""


def _sample(block: Block) -> np.ndarray:
    return block.take(np.arange(min(CHECKED_ITEMS, len(block.positions))))


def _by_tokens(ordered: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
    """From the shortest to the longest, so each batch is as long as its last item."""
    start = 0
    for end, place in enumerate(ordered):
        if end > start and (end + 1 - start) * (lengths[place] + 2) > TOKENS_IN_BATCH:
            yield ordered[start:end]
            start = end
    yield ordered[start:]


class Embedder:
    """It keeps to the runtime that it picks for its first items."""

    def __init__(self, model: Network, network: FrozenNetwork | None = None) -> None:
        self.model, self.network = model, network or FrozenNetwork(model)
        self.runtime = EAGER
        self.cache: FeatureCache | None = None

    def _use(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.cache = None if is_serving.get() else FeatureCache(self.network.identity, runtime)

    def encode(self, rows: np.ndarray) -> np.ndarray:
        halved = self.runtime.precision == "bfloat16"
        with torch.inference_mode(), evaluating(self.model):
            inputs = self.network.inputs(rows)
            with torch.autocast(self.model.device.type, torch.bfloat16, enabled=halved):
                return np.asarray(self.network.module(inputs).float().cpu())

    def _eagerly(self, block: Block, places: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        size = self.model.layout.batch_size(self.model.device)
        for part in blocks(len(places), size):
            # Kernels round differently at other batch sizes, and a cached row must not depend
            # on which other rows happened to be missing.
            index = np.resize(places[part], size) if self.cache else places[part]
            yield places[part], self.encode(block.take(index))[: len(part)]

    def _encoded(self, block: Block, places: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of `places`, each with its features."""
        conversion = Conversion(self.network, self.runtime.precision)
        compiled = conversion.load(_sample(block)) if self.runtime.library == "openvino" else None
        if compiled is None:
            if self.runtime.library == "openvino":  # Its entry was lost, and could not be remade.
                self._use(Runtime(precision=self.runtime.precision))
            yield from self._eagerly(block, places)
            return

        def encode(batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            with torch.inference_mode():
                return batch, conversion.run(compiled, self.network.inputs(block.take(batch)))

        batches = (
            (places[part] for part in blocks(len(places), conversion.batch_size))
            if block.lengths is None
            else _by_tokens(places, block.lengths)
        )
        # The spare worker has the next batch ready when a stream comes free.
        workers = one_core_workers(compiled.streams + 1)
        with evaluating(self.model):
            try:
                yield from workers.map(encode, batches)
            finally:
                workers.shutdown(cancel_futures=True)

    def _batched(self, block: Block, advance: Callable[[int], None]) -> np.ndarray:
        count = len(block.positions)
        features = np.empty((count, self.network.width), np.float32)
        keys = block.keys() if self.cache else block.positions
        missing = self.cache.fill(keys, features) if self.cache else np.arange(count)
        if not len(missing):
            return features
        missing = self.model.layout.in_batch_order(missing, block.take)
        finished = saved = 0
        for batch, values in self._encoded(block, missing):
            features[batch] = values
            finished += len(batch)
            advance(count - len(missing) + finished)
            if self.cache and (finished - saved >= CACHED_BLOCK or finished == len(missing)):
                new, saved = missing[saved:finished], finished
                self.cache.add(keys[new], features[new])
        return features

    def _in_two_parts(
        self, encoder: TwoPartEncoder, block: Block, advance: Callable[[int], None]
    ) -> np.ndarray:
        """The costly part's output is filed under just what that part reads."""
        model, rows = self.model, block.take(np.arange(len(block.positions)))
        parts, finished = list(blocks(len(rows), CACHED_BLOCK)), []
        read = [
            np.trim_zeros(row, "b")
            for part in parts
            for row in self.network.inputs(rows[part]).cpu().numpy()
        ]
        lengths = np.array([len(row) for row in read])
        keyed = Block(block.positions, rows.__getitem__, lambda: value_keys(read), lengths)
        costly = self._batched(keyed, advance)
        with torch.inference_mode(), evaluating(model):
            for part in parts:
                inputs = model.normalised(model.to_inputs(rows[part]))
                embedded = torch.from_numpy(costly[part]).to(model.device)
                finished.append(encoder.finish(inputs, embedded).cpu().numpy())
        return np.concatenate(finished)

    def _features(self, block: Block, advance: Callable[[int], None]) -> np.ndarray:
        if self.network.within:
            return self._in_two_parts(self.network.within, block, advance)
        return self._batched(block, advance)

    def run(
        self, parts: Iterable[Block], count: int, use: Use, done: Callable[[int], None]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """As `Encoder.encode`."""
        is_frozen, before = self.model.encoder_is_pretrained, 0

        def advance(in_block: int) -> None:
            done(before + in_block)

        for block in one_ahead(parts) if is_frozen else parts:
            if is_frozen and not before:
                self._use(runtime_choice.for_use(self.network, count, use, partial(_sample, block)))
            yield block.positions, self._features(block, advance)
            before = int(block.positions[-1]) + 1
