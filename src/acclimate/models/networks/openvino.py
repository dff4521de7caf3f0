"""A frozen network in OpenVINO: converted once, checked against torch, and kept on disk."""

import hashlib
import importlib
import importlib.metadata
import tempfile
import threading
import warnings
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.compute import Precision, cpu_has_bfloat16
from acclimate.console import say, warn
from acclimate.errors import AcclimateError
from acclimate.extras import silent_openvino
from acclimate.files import atomic_path, cache_folder, make_room
from acclimate.models.networks.network import FrozenNetwork, SequenceEncoder, evaluating

# A torch module as an OpenVINO graph: converting it, and running it on the CPU.

ANY_SIZE = -1
MOST_STREAMS = 8
"""Each holds one batch's activations. Further threads are shared out among them."""
_ARRAYS_CROSSING = threading.Lock()
"""Held while arrays pass to or from OpenVINO, never while it computes. Its bindings set NumPy up on
first use, and let go of the GIL to do so: two threads that meet there wait for each other for good.
"""


@dataclass(frozen=True)
class Graph:
    """In OpenVINO's own format, which holds no code."""

    layers: bytes
    weights: bytes


def convert(module: nn.Module, example: Sequence[Tensor], shapes: Sequence[list[int]]) -> Graph:
    """Through the frontend itself, since `openvino.convert_model` sends telemetry."""
    openvino = silent_openvino()
    decoders = importlib.import_module("openvino.frontend.pytorch.ts_decoder")
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        traced = decoders.TorchScriptPythonDecoder(
            module, example_input=tuple(example), trace_kwargs={"check_trace": False}
        )
    frontend = openvino.frontend.FrontEndManager().load_by_framework("pytorch")
    loaded = frontend.load(traced)
    for place, tensor, shape in zip(loaded.get_inputs(), example, shapes, strict=True):
        loaded.set_partial_shape(place, openvino.PartialShape(shape))
        loaded.set_element_type(place, openvino.Type(tensor.numpy().dtype))
    with tempfile.TemporaryDirectory() as folder:
        layers = Path(folder, "graph.xml")
        openvino.save_model(frontend.convert(loaded), layers, compress_to_fp16=False)
        return Graph(layers.read_bytes(), layers.with_suffix(".bin").read_bytes())


class Compiled:
    """Call it from `streams` threads at once: a batch for each core beats sharing every batch."""

    def __init__(self, graph: Graph, precision: Precision, threads: int) -> None:
        core = silent_openvino().Core()
        self.streams = next(n for n in range(MOST_STREAMS, 0, -1) if threads % n == 0)
        settings = {
            # Always stated: left open, it is bfloat16 or float16 wherever the CPU has them.
            "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[precision],
            "INFERENCE_NUM_THREADS": str(threads),
            "NUM_STREAMS": str(self.streams),
            "ENABLE_HYPER_THREADING": "YES",
            "ENABLE_CPU_PINNING": "NO",  # Or processes side by side would pick the same cores.
        }
        read = core.read_model(graph.layers, graph.weights)
        self.network = core.compile_model(read, "CPU", settings)
        self._each_thread = threading.local()

    def __call__(self, inputs: Sequence[Tensor]) -> np.ndarray:
        own, arrays = self._each_thread, [tensor.contiguous().numpy() for tensor in inputs]
        with _ARRAYS_CROSSING:
            if not hasattr(own, "request"):
                own.request = self.network.create_infer_request()
            own.request.start_async(arrays)
        own.request.wait()
        with _ARRAYS_CROSSING:
            return np.array(own.request.get_output_tensor(0).data, np.float32)


# A frozen network in OpenVINO: converted once, checked against torch, and kept on disk.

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
