"""A frozen network in OpenVINO: converted once, checked against torch, and kept on disk."""

import hashlib
import importlib.metadata
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.deep.frozen import FrozenNetwork, SequenceEncoder
from acclimate.deep.inference.openvino_graph import ANY_SIZE, Compiled, Graph, convert
from acclimate.deep.network import evaluating
from acclimate.errors import AcclimateError
from acclimate.runs.files import atomic_path
from acclimate.runtime.acceleration import Precision, cpu_has_bfloat16
from acclimate.runtime.cache import cache_folder, make_room
from acclimate.runtime.progress import say, warn

VERSION = 1
"""Raise it when an encoder's code or an entry's layout changes."""
LEAST_COSINE = {"float32": 0.99999, "bfloat16": 0.998}
CHECKED_ITEMS, TRACED_ITEMS = 4, 2
LAYERS, WEIGHTS, REFUSAL = "graph.xml", "graph.bin", "refusal.txt"


class FromTokens(nn.Module):
    def __init__(self, encoder: SequenceEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, *tokens: Tensor) -> Tensor:
        return self.encoder.from_tokens(*tokens)


def _ragged(inputs: Tensor, length: int) -> Tensor:
    """Cut to `length`, and surely with padding, which a trace might otherwise leave out."""
    cut = inputs[..., : max(1, length)].clone()
    cut[0, ..., (length + 1) // 2 :] = 0
    return cut


class Conversion:
    _loaded: ClassVar[dict[tuple[Path, int], Compiled]] = {}
    """Only the latest, as it holds a copy of the weights."""

    def __init__(self, network: FrozenNetwork, precision: Precision) -> None:
        self.network, self.precision, model = network, precision, network.model
        self.sequences = network.module if isinstance(network.module, SequenceEncoder) else None
        self.batch_size = model.layout.batch_size(model.device)
        if not self.sequences:  # Each core has a batch of its own to keep in its cache.
            self.batch_size = max(CHECKED_ITEMS, self.batch_size // 2)

    @cached_property
    def path(self) -> Path:
        network = self.network
        facts = (
            VERSION,
            network.identity,
            # A two-part encoder's options describe its other part.
            None if network.within else network.model.architecture.model_dump_json(),
            self.batch_size,
            self.precision,
            cpu_has_bfloat16(),
            importlib.metadata.version("openvino"),
            torch.__version__,
        )
        name = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
        return cache_folder("encoders") / f"{name}.zip"

    @property
    def _key(self) -> tuple[Path, int]:
        return self.path, torch.get_num_threads()

    @property
    def is_loaded(self) -> bool:
        return self._key in self._loaded

    def verdict(self) -> bool | None:
        """Whether it passed its check, or None if that has yet to be made."""
        if self.is_loaded:
            return True
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(self.path) as entry:
            return REFUSAL not in entry.namelist()
        return None

    def works(self, sample: Callable[[], np.ndarray]) -> bool:
        """A known conversion is not loaded for this: its features may all be in the cache."""
        known = self.verdict()
        return self.load(sample()) is not None if known is None else known

    def load(self, rows: np.ndarray) -> Compiled | None:
        """None if it cannot be trusted. A new conversion is checked on some of `rows`."""
        if not self.is_loaded and self.verdict() is not False:
            self._loaded.clear()
            if compiled := self._read() or self._make(rows):
                self._loaded[self._key] = compiled
        return self._loaded.get(self._key)

    def run(self, compiled: Compiled, inputs: Tensor) -> np.ndarray:
        if self.sequences:
            return compiled(self.sequences.to_tokens(inputs))
        count = len(inputs)
        if count < self.batch_size:
            inputs = inputs[torch.arange(self.batch_size) % count]
        return compiled([inputs])[:count]

    def _compile(self, graph: Graph) -> Compiled:
        return Compiled(graph, self.precision, torch.get_num_threads())

    def _read(self) -> Compiled | None:
        if not self.path.exists():
            return None
        try:
            with zipfile.ZipFile(self.path) as entry:  # It verifies each file's checksum.
                compiled = self._compile(Graph(entry.read(LAYERS), entry.read(WEIGHTS)))
        except Exception:  # Damage shows as many unrelated types.
            warn(f"The converted encoder {self.path} is damaged; converting it again.")
            return None
        with suppress(OSError):
            self.path.touch()
        return compiled

    def _convert(self, inputs: Tensor) -> Graph:
        few = inputs[:TRACED_ITEMS]
        if not self.sequences:
            return convert(self.network.module, [few], [[self.batch_size, *few.shape[1:]]])
        # At another length than it is checked on, to catch one that the trace took as fixed.
        tokens = self.sequences.to_tokens(_ragged(few, few.shape[-1] // 2))
        shapes = [[ANY_SIZE, ANY_SIZE, *part.shape[2:]] for part in tokens]
        return convert(FromTokens(self.sequences), tokens, shapes)

    def _checked(self, rows: np.ndarray) -> tuple[Graph, Compiled]:
        inputs = self.network.inputs(rows[np.arange(CHECKED_ITEMS) % len(rows)])
        if self.sequences:
            inputs = _ragged(inputs, inputs.shape[-1])
        graph = self._convert(inputs)
        compiled = self._compile(graph)
        expected, found = self.network.module(inputs).numpy(), self.run(compiled, inputs)
        # The distance at that cosine, which unlike the cosine also notices a change of scale.
        allowed = np.sqrt(2 - 2 * LEAST_COSINE[self.precision]) * np.linalg.norm(expected, axis=1)
        if not (np.linalg.norm(found - expected, axis=1) <= allowed).all():
            raise ArithmeticError("its features differ from PyTorch's")
        return graph, compiled

    def _make(self, rows: np.ndarray) -> Compiled | None:
        name = self.network.model.architecture.name
        say(f"Converting {name} for this CPU, in {self.precision}.")
        try:
            with torch.inference_mode(False), torch.no_grad(), evaluating(self.network.model):
                graph, compiled = self._checked(rows)
        except Exception as error:  # Tracing runs the network's own code, which may raise anything.
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
            say(f"Not running {name} with OpenVINO in {self.precision}: {reason}")
            if not isinstance(error, MemoryError | OSError | ImportError):  # Those may pass.
                self._store({REFUSAL: str(error).encode(errors="replace")})
            return None
        self._store({LAYERS: graph.layers, WEIGHTS: graph.weights})
        return compiled

    def _store(self, files: dict[str, bytes]) -> None:
        try:
            make_room(self.path.parent, sum(map(len, files.values())))
            with atomic_path(self.path) as scratch, zipfile.ZipFile(scratch, "w") as entry:
                for name, content in files.items():
                    entry.writestr(name, content)
        except (AcclimateError, OSError) as error:
            warn(f"Not keeping the converted encoder. {error}")
