"""Between a `Model`, which needs no torch, and the `Network` that is trained and exported."""

import copy
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from acclimate import compute as acceleration
from acclimate import compute as distributed
from acclimate.compute import EAGER, Runtime, Speed, one_ahead, one_core_workers
from acclimate.console import say, warn
from acclimate.data.items import Pool, blocks, value_keys
from acclimate.errors import AcclimateError
from acclimate.files import cache_folder, is_serving
from acclimate.models.model import Block, Encoder, Finish, Identity, Model, Use
from acclimate.models.networks import hardware
from acclimate.models.networks.hardware import seeded
from acclimate.models.networks.network import (
    FrozenNetwork,
    Network,
    TwoPartEncoder,
    UnlearntFeatures,
    as_arrays,
    as_head,
    as_module,
    evaluating,
)
from acclimate.models.networks.openvino import CHECKED_ITEMS, Conversion
from acclimate.models.tasks.base import Task

# A pretrained encoder's features on disk, by its weights, its runtime and each item's content.


class FeatureCache:
    """A cache that fails only costs time: it warns once and then holds nothing."""

    def __init__(self, identity: str, runtime: Runtime) -> None:
        name = identity if runtime == EAGER else f"{identity}-{runtime}"
        self.path, self.usable = cache_folder("features") / f"{name}.sqlite", True

    def _run(self, statement: str, rows: list[tuple[object, ...]]) -> list[tuple[int, bytes, int]]:
        if not self.usable:
            return []
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                database.execute(
                    "CREATE TABLE IF NOT EXISTS features (key INTEGER PRIMARY KEY, vector, "
                    "checksum)"
                )
                return [found for row in rows for found in database.execute(statement, row)]
        except (sqlite3.Error, OSError) as error:
            self.usable = False
            warn(f"Not using the feature cache {self.path} ({error}). It is safe to delete.")
            return []

    def fill(self, keys: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Copy known rows into `features`, and return the positions still missing."""
        signed = keys.view(np.int64).tolist()
        found = self._run("SELECT * FROM features WHERE key = ?", [(key,) for key in signed])
        intact = {
            key: vector
            for key, vector, checksum in found
            if isinstance(vector, bytes) and zlib.crc32(vector) == checksum
        }
        missing = []
        for position, key in enumerate(signed):
            if key in intact:
                features[position] = np.frombuffer(intact[key], np.float32)
            else:
                missing.append(position)
        return np.array(missing, np.int64)

    def add(self, keys: np.ndarray, features: np.ndarray) -> None:
        rows: list[tuple[object, ...]] = [
            (key, vector.tobytes(), zlib.crc32(vector.tobytes()))
            for key, vector in zip(keys.view(np.int64).tolist(), features, strict=True)
        ]
        self._run("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", rows)


# Which runtime a frozen encoder gets: once for a new run, and then for each use of its model.

FEWEST_ITEMS = 8
"""Checking a conversion alone takes about this many."""
LOADING_SECONDS = 1


def _eager_seconds(model: Network, count: int) -> float:
    if count < FEWEST_ITEMS or model.item_cost is None:
        return 0
    return Speed.typical(model.device).inference_seconds(model.item_cost().flops, count)


def _paying(runtimes: list[Runtime], model: Network, count: int) -> list[Runtime]:
    if not runtimes or acceleration.wanted_library() == "openvino":
        return runtimes
    seconds = _eager_seconds(model, count)
    return [runtime for runtime in runtimes if acceleration.seconds_saved(runtime, seconds) > 0]


def _first_working(
    runtimes: Iterable[Runtime], network: FrozenNetwork, sample: Callable[[], np.ndarray]
) -> Runtime | None:
    working = (one for one in runtimes if Conversion(network, one.precision).works(sample))
    return next(working, None)


def for_new_run(model: Network, pool: Pool, count: int) -> Runtime:
    """For `count` items like those of `pool`. It does not depend on what the caches hold."""
    if not model.encoder_is_pretrained:
        return EAGER
    if (acceleration.wanted_library(), acceleration.wanted_precision()) == ("torch", "bfloat16"):
        return Runtime(precision="bfloat16")

    def sample() -> np.ndarray:
        return pool.take(np.argsort(pool.keys)[:CHECKED_ITEMS])

    def choose() -> Runtime:
        runtimes = _paying(acceleration.conversions(model.device), model, count)
        return _first_working(runtimes, FrozenNetwork(model), sample) or EAGER

    return distributed.on_writer(choose)


def _is_too_brief(own: Conversion, count: int, use: Use) -> bool:
    """For the run's own conversion to be worth loading, or making again."""
    if use is Use.IN_RUN or own.is_loaded or acceleration.wanted_library() == "openvino":
        return False
    if own.precision == "bfloat16" and (use is Use.FEATURES or own.verdict()):
        return False  # An item's result should not depend on how many others come with it.
    least = LOADING_SECONDS if own.verdict() else acceleration.CONVERSION_SECONDS
    return _eager_seconds(own.network.model, count) < least


def for_use(
    network: FrozenNetwork, count: int, use: Use, sample: Callable[[], np.ndarray]
) -> Runtime:
    """The run's own runtime where possible, and its precision unless the features are dropped."""
    model, own = network.model, network.model.runtime
    allowed, fallback = acceleration.conversions(model.device), EAGER
    if use is not Use.PREDICTIONS or own.library == "torch":
        fallback = Runtime(precision=own.precision)
    if use is not Use.PREDICTIONS:
        allowed = [runtime for runtime in allowed if runtime.precision == own.precision]
    if own in allowed and not _is_too_brief(Conversion(network, own.precision), count, use):
        runtimes = [own, *_paying([one for one in allowed if one != own], model, count)]
    else:
        runtimes = _paying(allowed, model, count)
    chosen = _first_working(runtimes, network, sample) or fallback
    if chosen == Runtime(precision="bfloat16") != own:
        say("This run's features are in bfloat16, so new ones are too, which may be slow here.")
    return chosen


# A network's features, from the cache where it has them and in the fastest runtime.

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
                self._use(for_use(self.network, count, use, partial(_sample, block)))
            yield block.positions, self._features(block, advance)
            before = int(block.positions[-1]) + 1


# Between a `Model`, which needs no torch, and the `Network` that is trained and exported.

MOST_KNOWN = 40_000


class NetworkEncoder(Encoder):
    """The network's own head is not used."""

    def __init__(self, network: Network) -> None:
        super().__init__(
            network.layout,
            network.architecture,
            network.width,
            is_pretrained=network.encoder_is_pretrained,
            is_cheap=network.encoder_is_pretrained or not list(network.encoder.parameters()),
            is_unlearnt=isinstance(network.encoder, UnlearntFeatures),
            runtime=network.runtime,
        )
        self.network = network.eval()
        self._known: dict[int, np.ndarray] = {}

    @cached_property
    def _served(self) -> FrozenNetwork:
        """A served network never changes, so its weights are hashed once."""
        return FrozenNetwork(self.network)

    def __getstate__(self) -> dict[str, Any]:
        """A tensor pickled on a GPU can only be loaded where there is one."""
        state = vars(self) | {"network": copy.deepcopy(self.network).cpu(), "_known": {}}
        state.pop("_served", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        hardware.place(self.network, hardware.pick_device())

    def encode(
        self, parts: Iterable[Block], count: int, use: Use, done: Callable[[int], None]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        frozen = self._served if is_serving.get() else None
        return Embedder(self.network, frozen).run(parts, count, use, done)

    def embed(
        self, pool: Pool, title: str = "Embedding", finish: Finish = np.asarray
    ) -> np.ndarray:
        """Unlearnt features have no cache on disk, and a run asks for them several times."""
        if not (self.is_unlearnt and 0 < len(pool) <= MOST_KNOWN - len(self._known)):
            return super().embed(pool, title, finish)
        keys = pool.keys.tolist()
        if missing := [place for place, key in enumerate(keys) if key not in self._known]:
            features = super().embed(some := pool.select(np.array(missing)), title)
            self._known.update(zip(some.keys.tolist(), features, strict=True))
        return np.asarray(finish(np.stack([self._known[key] for key in keys])), np.float32)

    def weights(self) -> dict[str, np.ndarray]:
        state = self.network.state_dict()
        return as_arrays({name: state[name] for name in state if not name.startswith("head.")})


def as_model(network: Network, task: Task) -> Model:
    is_plain = isinstance(network.encoder, nn.Identity)
    encoder = Identity(network.layout) if is_plain else NetworkEncoder(network)
    return Model(encoder, as_head(network.head), task)


def as_network(model: Model) -> Network:
    """It shares the model's encoder, so copy it before training or moving it."""
    if own := model.encoder.own:
        raise AcclimateError(
            f"This needs a network, and the model is your own {own.name}. acclimate's is "
            'load(run, "adapted"), or --model adapted.'
        )
    if isinstance(model.encoder, NetworkEncoder):
        first = model.encoder.network
        network = copy.deepcopy(first, {id(first.encoder): first.encoder})
    else:
        with seeded():
            network = Network(
                model.layout, model.encoder.architecture, nn.Identity(), model.classes
            )
        hardware.place(network, hardware.pick_device())
    network.layout, network.classes = model.layout, model.classes
    network.head = as_module(model.head).to(network.device)
    return network.eval()
