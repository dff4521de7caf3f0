"""Between a `Model`, which needs no torch, and the `Network` that is trained and exported."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from acclimate.data.pool import Pool
from acclimate.deep import hardware
from acclimate.deep.frozen import FrozenNetwork
from acclimate.deep.head_module import as_head, as_module
from acclimate.deep.inference.embedder import Embedder
from acclimate.deep.network import Network, UnlearntFeatures
from acclimate.deep.tensor_files import as_arrays
from acclimate.errors import AcclimateError
from acclimate.models.encoder import Block, Encoder, Finish, Identity, Use
from acclimate.models.model import Model
from acclimate.runtime.cache import is_serving
from acclimate.runtime.torch_seeding import seeded
from acclimate.tasks.base import Task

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
