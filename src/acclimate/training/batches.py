"""The batch for any step, as a pure function of the seed and the step number."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from acclimate import compute as distributed
from acclimate.compute import numpy_generator
from acclimate.data.domains import FROM_TARGET, Domains
from acclimate.data.items import Pool
from acclimate.errors import AcclimateError
from acclimate.models.formats import Views
from acclimate.models.networks.network import Network
from acclimate.training.method import Batch, PoolName, Stream

LABELLED_TARGET_SHARE = 0.2

Loaded = tuple[dict[str, Tensor], Tensor]
Delivery = Callable[[], Loaded]


def pool_named(name: PoolName, domains: Domains) -> Pool:
    if name == "pooled":
        return Pool.join([domains.source.pool, domains.target])
    return domains.source.pool if name == "source" else domains.target


def _labelled_epoch(domains: Domains) -> np.ndarray:
    """Source positions for one epoch. The few items labelled in the target domain recur."""
    from_target = domains.source.sample_domain == FROM_TARGET
    wanted = LABELLED_TARGET_SHARE * len(from_target) / max(1, from_target.sum())
    return np.repeat(np.arange(len(from_target)), np.where(from_target, max(1, int(wanted)), 1))


class Batches:
    def __init__(
        self,
        streams: dict[str, Stream],
        domains: Domains,
        views: Views,
        model: Network,
        seed: tuple[object, ...],
    ) -> None:
        device, self.model = model.device, model
        self.streams, self.views, self.device, self.seed = streams, views, device, seed
        self.labels, self.weights = domains.source.labels, domains.source.weights
        self.pools = {name: pool_named(stream.pool, domains) for name, stream in streams.items()}
        self.epochs = {
            name: _labelled_epoch(domains) if name == "labelled" else np.arange(len(pool))
            for name, pool in self.pools.items()
        }
        ranks = distributed.world_size()
        for stream in streams.values():
            if stream.size % ranks or stream.size < 2 * ranks:
                raise AcclimateError(
                    f"A batch of {stream.size} cannot be split over {ranks} devices. Set "
                    f"batch_size to a multiple of {ranks}, at least {2 * ranks}."
                )
        self._order = lru_cache(2 * len(streams))(self._shuffle)
        # On a CPU with the data in memory there is nothing for loading to overlap with.
        in_memory = all(isinstance(s, np.ndarray) for p in self.pools.values() for s in p.stores)
        self._loader = None if device.type == "cpu" and in_memory else ThreadPoolExecutor(1)
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._ahead: dict[int, Future[Delivery]] = {}

    def _shuffle(self, name: str, epoch: int) -> np.ndarray:
        generator, items = numpy_generator(*self.seed, name, epoch), self.epochs[name]
        if name != "labelled" or self.weights is None:
            return generator.permutation(items)
        return generator.choice(
            items, len(items), p=self.weights[items] / self.weights[items].sum()
        )

    def positions(self, name: str, step: int) -> np.ndarray:
        """This rank's share of the step's items. Epochs run on into each other."""
        size, length = self.streams[name].size, len(self.epochs[name])
        places = np.arange(step * size, (step + 1) * size)
        epochs, offsets = np.divmod(
            np.split(places, distributed.world_size())[distributed.rank()], length
        )
        return np.concatenate(
            [self._order(name, int(epoch))[offsets[epochs == epoch]] for epoch in np.unique(epochs)]
        )

    def _on_device(self, rows: dict[str, np.ndarray], labels: Tensor) -> Loaded:
        inputs = {name: self.model.to_inputs(part) for name, part in rows.items()}
        return inputs, labels.to(self.device)

    def _load(self, step: int) -> Delivery:
        """Read a step's items, and return a function that gives them on the device.

        Only CUDA is copied to from the loading thread. MPS crashes if two threads use it at once.
        """
        positions = {name: self.positions(name, step) for name in self.streams}
        rows = {name: self.pools[name].take(index) for name, index in positions.items()}
        labels = torch.from_numpy(self.labels[positions.get("labelled", np.arange(0))])
        if self._copies is None:
            return partial(self._on_device, rows, labels)
        with torch.cuda.stream(self._copies):
            loaded = self._on_device(rows, labels)
        self._copies.synchronize()  # Only this loading thread waits.
        for tensor in (*loaded[0].values(), loaded[1]):
            tensor.record_stream(torch.cuda.default_stream(self.device))
        return lambda: loaded

    def at(self, step: int, progress: float) -> Batch:
        """Views draw from torch's global generator, which the caller seeds for the step."""
        pending = self._ahead.pop(step, None)
        deliver = pending.result() if pending else self._load(step)
        inputs, labels = deliver()
        if self._loader:
            self._ahead = {step + 1: self._loader.submit(self._load, step + 1)}
        views = {
            name: self.model.layout.make_views(inputs[name], stream.views, self.views)
            for name, stream in self.streams.items()
        }
        return Batch(views, labels, progress)
