"""The encoder that runs a network, with a cache of its features and in the fastest runtime.

`as_model` and `as_network` convert between a `Model`, which needs no torch, and the `Network` that
is trained and exported.
"""

import contextvars
import copy
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.compute import on_writer, one_core_workers
from acclimate.console import say, warn
from acclimate.data.items import Pool, blocks, value_keys
from acclimate.errors import AcclimateError
from acclimate.files import cache_folder, is_serving
from acclimate.models.model import Block, Encoder, Finish, Identity, Model, Use
from acclimate.models.networks import hardware
from acclimate.models.networks.hardware import CONVERSION_SECONDS, EAGER, Runtime, Speed
from acclimate.models.networks.network import (
    Network,
    TwoPartEncoder,
    UnlearntFeatures,
    as_arrays,
    as_head,
    as_module,
    digest,
    evaluating,
)
from acclimate.models.networks.openvino import CHECKED_ITEMS, Compiled, Conversion
from acclimate.models.tasks.base import Task

CACHED_BLOCK = 256
"""New features are saved after about this many items, so an interrupted run keeps them."""
TOKENS_IN_BATCH = 768
"""For a converted network. Fewer waste time on reading weights, and more overflow the CPU cache."""
LOADING_SECONDS = 1
"""The time to load a conversion that has already been made."""
MOST_KNOWN = 40_000
"""How many items' features are kept in memory, for an encoder that has no cache on disk."""

Batches = Iterator[tuple[np.ndarray, np.ndarray]]
"""The positions of some items, and their features."""


class NetworkEncoder(Encoder):
    """A network's features. Its own head is not used."""

    def __init__(self, network: Network) -> None:
        super().__init__(network.layout, network.architecture, network.width)
        self.network, self.runtime = network.eval(), network.runtime
        self.is_pretrained = network.encoder_is_pretrained
        self.is_cheap = self.is_pretrained or not list(network.encoder.parameters())
        self.is_unlearnt = isinstance(network.encoder, UnlearntFeatures)
        self._known: dict[int, np.ndarray] = {}
        self._served = Embedder(self.network)
        """A served network never changes, so its weights are hashed only once."""

    def encode(
        self, parts: Iterable[Block], count: int, use: Use, done: Callable[[int], None]
    ) -> Batches:
        embedder = self._served if is_serving.get() else Embedder(self.network)
        for number, block in enumerate(_one_ahead(parts) if self.is_pretrained else parts):
            with torch.inference_mode(), evaluating(self.network):
                if self.is_pretrained and number == 0:
                    embedder.switch_to(embedder.runtime_for(block, count, use))
                features = embedder.features(block, done)
            yield block.positions, features

    def embed(
        self, pool: Pool, title: str = "Embedding", finish: Finish = np.asarray
    ) -> np.ndarray:
        """Return the features. Those of an unlearnt encoder or the user's network stay in memory.

        A run asks for them many times.
        """
        remembers = self.is_unlearnt or self.architecture.checkpoint
        if not (remembers and 0 < len(pool) <= MOST_KNOWN - len(self._known)):
            return super().embed(pool, title, finish)
        keys = pool.keys.tolist()
        if missing := [place for place, key in enumerate(keys) if key not in self._known]:
            new = pool.select(np.array(missing))
            self._known.update(zip(new.keys.tolist(), super().embed(new, title), strict=True))
        return np.asarray(finish(np.stack([self._known[key] for key in keys])), np.float32)

    def weights(self) -> dict[str, np.ndarray]:
        state = self.network.state_dict()
        return as_arrays({name: state[name] for name in state if not name.startswith("head.")})


def as_model(network: Network, task: Task) -> Model:
    """Return a network as a model, which shares its encoder."""
    is_plain = isinstance(network.encoder, nn.Identity)
    encoder = Identity(network.layout) if is_plain else NetworkEncoder(network)
    return Model(encoder, as_head(network.head), task)


def as_network(model: Model) -> Network:
    """Return a model as a network. It shares the encoder: copy it before training or moving it."""
    encoder = model.encoder
    if estimator := encoder.user_estimator:
        raise AcclimateError(
            f"This needs a network, but the model is your own {estimator.name}. To use acclimate's "
            'model instead, call load(run, "adapted") or pass --model adapted.'
        )
    if isinstance(encoder, NetworkEncoder):
        shared = encoder.network.encoder
        network = copy.deepcopy(encoder.network, {id(shared): shared})
    else:
        with hardware.seeded():
            network = Network(model.layout, encoder.architecture, nn.Identity(), model.classes)
        hardware.place(network, hardware.pick_device())
    network.layout, network.classes = model.layout, model.classes
    network.head = as_module(model.head).to(network.device)
    return network.eval()


def for_new_run(network: Network, pool: Pool, count: int) -> Runtime:
    """Choose a run's runtime, for `count` items like those of `pool`.

    The choice does not depend on what the caches hold, so a repeated command gives the same model.
    """
    if not network.encoder_is_pretrained:
        return EAGER
    if hardware.wanted_runtime() == ("torch", "bfloat16"):
        return Runtime(precision="bfloat16")
    first = pool.select(np.argsort(pool.keys)[:CHECKED_ITEMS])
    sample = Block(np.arange(len(first)), first.take, lambda: first.keys)
    return on_writer(lambda: Embedder(network).runtime_for(sample, count, Use.PREDICTIONS))


class Embedder:
    """Runs a network's encoder over blocks of items.

    `module` is the part that is cached and may be converted, if it is pretrained: the encoder, or
    the costly part of one that has two.
    """

    def __init__(self, network: Network) -> None:
        self.network, self.module, self.width = network, network.encoder, network.width
        self.runtime, self.batch_size = EAGER, network.layout.batch_size(network.device)
        self.cache: FeatureCache | None = None
        self.two_part: TwoPartEncoder | None = None
        if isinstance(whole := network.encoder, TwoPartEncoder) and whole.costly:
            self.two_part, self.module, self.width = whole, whole.costly, whole.costly_width

    @cached_property
    def identity(self) -> str:
        """A hash of all that the module's features depend on, besides the items and the runtime."""
        network, device = self.network, self.network.device.type
        if self.two_part:
            return f"{self.two_part.costly_digest[:32]}-{device}"
        weights = {**self.module.state_dict(), "mean": network.mean, "deviation": network.deviation}
        pooling = network.architecture.pooling, network.architecture.options.get("global_pool")
        return digest(weights, repr((network.layout, device, pooling)))[:32]

    def inputs(self, rows: np.ndarray) -> Tensor:
        """Return what the module is called with."""
        inputs = self.network.normalised(self.network.to_inputs(rows))
        return self.two_part.costly_inputs(inputs) if self.two_part else inputs

    # Runtimes

    def switch_to(self, runtime: Runtime) -> None:
        """Use a runtime and its cache. Until then it is eager torch, with no cache."""
        self.runtime = runtime
        self.cache = None if is_serving.get() else FeatureCache(self.identity, runtime)

    def runtime_for(self, block: Block, count: int, use: Use) -> Runtime:
        """Choose the runtime for `count` items, of which `block` holds the first.

        It is the run's own where possible. It has the run's precision, unless the features are
        dropped after predicting.
        """
        recorded, allowed = self.network.runtime, hardware.conversions(self.network.device)
        if use is not Use.PREDICTIONS:
            allowed = [runtime for runtime in allowed if runtime.precision == recorded.precision]
        for runtime in sorted(allowed, key=lambda runtime: runtime != recorded):
            if not self._is_worth_using(runtime, count, use):
                continue
            # A known conversion is not loaded yet: its features may all be in the cache.
            if self._conversion(runtime).path.exists() or self._compiled(runtime, block):
                return runtime
        if recorded.library == "openvino" and use is Use.PREDICTIONS:
            return EAGER
        if recorded == Runtime(library="openvino", precision="bfloat16"):
            say("Computing features in bfloat16, as the run did. That may be slow on this machine.")
        return Runtime(precision=recorded.precision)

    def _is_worth_using(self, runtime: Runtime, count: int, use: Use) -> bool:
        """Return whether a conversion is worth making, or loading, for `count` items."""
        if hardware.wanted_runtime()[0] == "openvino":
            return True
        if runtime != self.network.runtime:
            seconds = self._eager_seconds(count)
            return runtime.seconds(seconds) < seconds
        conversion = self._conversion(runtime)
        is_made = conversion.path.exists()
        # In bfloat16, an item's result would otherwise depend on how many others come with it.
        must_match = runtime.precision == "bfloat16" and (use is Use.FEATURES or is_made)
        if use is Use.IN_RUN or conversion.is_loaded or must_match:
            return True
        return self._eager_seconds(count) >= (LOADING_SECONDS if is_made else CONVERSION_SECONDS)

    def _eager_seconds(self, count: int) -> float:
        """Return torch's time for `count` items, or 0 if they are too few to be worth counting."""
        if count < 2 * CHECKED_ITEMS or self.network.item_cost is None:
            return 0
        flops = self.network.item_cost().flops
        return Speed.of(self.network.device).inference_seconds(flops, count)

    def _conversion(self, runtime: Runtime) -> Conversion:
        architecture, size = self.network.architecture, self.batch_size
        # A two-part encoder's options describe its other part.
        identity = self.identity + ("" if self.two_part else architecture.model_dump_json())
        return Conversion(self.module, architecture.name, identity, size, runtime.precision)

    def _compiled(self, runtime: Runtime, block: Block) -> Compiled | None:
        sample = np.arange(CHECKED_ITEMS) % len(block.positions)
        return self._conversion(runtime).load(lambda: self.inputs(block.take(sample)))

    # Features

    def features(self, block: Block, done: Callable[[int], None]) -> np.ndarray:
        """Return a block's features. A costly part's output is cached by that part's inputs."""
        if not self.two_part:
            return self._cached(block, done)
        network, rows = self.network, block.take(np.arange(len(block.positions)))
        parts, finished = list(blocks(len(rows), CACHED_BLOCK)), []
        padded = (row for part in parts for row in self.inputs(rows[part]).cpu().numpy())
        tokens = [np.trim_zeros(row, "b") for row in padded]
        keyed = Block(block.positions, rows.__getitem__, lambda: value_keys(tokens))
        costly = self._cached(keyed, done, [len(row) for row in tokens])
        for part in parts:
            inputs = network.normalised(network.to_inputs(rows[part]))
            embedded = torch.from_numpy(costly[part]).to(network.device)
            finished.append(self.two_part.finish(inputs, embedded).cpu().numpy())
        return np.concatenate(finished)

    def _cached(
        self, block: Block, done: Callable[[int], None], lengths: list[int] | None = None
    ) -> np.ndarray:
        """Return the module's output, computing only what the cache lacks."""
        features = np.empty((len(block.positions), self.width), np.float32)
        keys = block.keys().view(np.int64) if self.cache else block.positions
        missing = self.cache.fill(keys, features) if self.cache else np.arange(len(features))
        if not len(missing):
            return features
        missing = self.network.layout.in_batch_order(missing, block.take)
        if self.runtime.library == "torch":
            batches = self._in_torch(block, missing)
        elif compiled := self._compiled(self.runtime, block):
            batches = self._in_openvino(compiled, block, missing, lengths)
        else:  # The conversion was lost, and could not be made again.
            self.switch_to(Runtime(precision=self.runtime.precision))
            return self._cached(block, done)
        finished = saved = 0
        for batch, values in batches:
            features[batch] = values
            finished += len(batch)
            done(int(block.positions[-1]) + 1 - len(missing) + finished)
            if self.cache and (finished - saved >= CACHED_BLOCK or finished == len(missing)):
                new, saved = missing[saved:finished], finished
                self.cache.add(keys[new], features[new])
        return features

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """Return the module's output for one batch, computed by torch."""
        inputs, halved = self.inputs(rows), self.runtime.precision == "bfloat16"
        with torch.autocast(self.network.device.type, torch.bfloat16, enabled=halved):
            return np.asarray(self.module(inputs).float().cpu())

    def _in_torch(self, block: Block, places: np.ndarray) -> Batches:
        for batch in _in_batches(places, self.batch_size):
            # Kernels round differently at other batch sizes, and a cached row must not depend
            # on which other rows happened to be missing.
            padded = np.resize(batch, self.batch_size) if self.cache else batch
            yield batch, self.encode(block.take(padded))[: len(batch)]

    def _in_openvino(
        self, compiled: Compiled, block: Block, places: np.ndarray, lengths: list[int] | None
    ) -> Batches:
        conversion = self._conversion(self.runtime)

        @torch.inference_mode()
        def encode(batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return batch, conversion.run(compiled, self.inputs(block.take(batch)))

        size = conversion.batch_size
        batches = _by_tokens(places, lengths) if lengths else _in_batches(places, size)
        # The spare worker has the next batch ready when a stream comes free.
        with one_core_workers(compiled.streams + 1) as workers:
            yield from workers.map(encode, batches)


def _in_batches(places: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(places, range(size, len(places), size))


def _by_tokens(places: np.ndarray, lengths: list[int]) -> Iterator[np.ndarray]:
    """Fill batches by tokens. `places` go from short to long, so a batch's last is its longest."""
    start = 0
    for end, place in enumerate(places):
        if end > start and (end + 1 - start) * (lengths[place] + 2) > TOKENS_IN_BATCH:
            yield places[start:end]
            start = end
    yield places[start:]


def _one_ahead(parts: Iterable[Block]) -> Iterator[Block]:
    """Yield the same blocks, each read in another thread while the one before is encoded."""
    read = partial(contextvars.copy_context().run, partial(next, iter(parts), None))
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(read)
        while block := coming.result():
            coming = thread.submit(read)
            yield block


class FeatureCache:
    """The features of one encoder and runtime on disk, by an int64 hash of each item.

    A cache that fails only costs time: it warns once and then holds nothing.
    """

    def __init__(self, identity: str, runtime: Runtime) -> None:
        suffix = "" if runtime == EAGER else f"-{runtime.library}-{runtime.precision}"
        self.path, self.usable = cache_folder("features") / f"{identity}{suffix}.sqlite", True

    def fill(self, keys: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Copy the known and intact rows into `features`, and return the places of the others."""
        found = self._run("SELECT * FROM features WHERE key = ?", zip(keys.tolist()))
        known = {
            key: np.frombuffer(vector, np.float32)
            for key, vector, checksum in found
            if isinstance(vector, bytes) and zlib.crc32(vector) == checksum
        }
        for place, key in enumerate(keys.tolist()):
            features[place] = known.get(key, 0)
        return np.flatnonzero(~np.isin(keys, list(known)))

    def add(self, keys: np.ndarray, features: np.ndarray) -> None:
        vectors = [row.tobytes() for row in features]
        rows = zip(keys.tolist(), vectors, map(zlib.crc32, vectors), strict=True)
        self._run("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", rows)

    def _run(self, statement: str, rows: Iterable[Any]) -> list[tuple[int, bytes, int]]:
        if not self.usable:
            return []
        table = "features (key INTEGER PRIMARY KEY, vector, checksum)"
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
                return [found for row in rows for found in database.execute(statement, row)]
        except (sqlite3.Error, OSError) as error:
            self.usable = False
            warn(f"Not using the feature cache {self.path} ({error}). It is safe to delete.")
            return []
