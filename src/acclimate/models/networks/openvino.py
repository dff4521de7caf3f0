"""A frozen encoder in OpenVINO: converted once, checked against torch, and kept on disk."""

import hashlib
import importlib.metadata
import tempfile
import threading
import warnings
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.console import say, warn
from acclimate.errors import AcclimateError, first_line
from acclimate.extras import silent_openvino
from acclimate.files import atomic_path, cache_folder, make_room
from acclimate.models.networks.hardware import Precision, has_bfloat16
from acclimate.models.networks.network import SequenceEncoder

LEAST_COSINE = {"float32": 0.99999, "bfloat16": 0.998}
"""The lowest cosine allowed between a conversion's features and torch's."""
CHECKED_ITEMS, TRACED_ITEMS = 4, 2
MOST_STREAMS = 8
"""Each stream holds one batch's activations. Further threads are shared out among them."""
_ARRAYS_CROSSING = threading.Lock()
"""Held while arrays pass to or from OpenVINO, never while it computes. Its bindings set NumPy up on
first use, and let go of the GIL to do so: two threads that meet there wait for each other for good.
"""

Graph = dict[str, bytes]
"""The files graph.xml and graph.bin, in OpenVINO's own format, which holds no code."""


def exported(
    module: nn.Module, example: Sequence[Tensor], free_axes: Sequence[int]
) -> torch.export.ExportedProgram:
    """Trace a module, for inputs shaped like `example` except along `free_axes`."""
    free = torch.export.ShapesCollection()
    for tensor in example:
        free[tensor] = dict.fromkeys(free_axes, torch.export.Dim.DYNAMIC)
    return torch.export.export(module, tuple(example), dynamic_shapes=free)


def convert(module: nn.Module, example: Sequence[Tensor], free_axes: Sequence[int] = ()) -> Graph:
    """Convert through the frontend itself, since `openvino.convert_model` sends telemetry."""
    openvino = silent_openvino()
    decoders = importlib.import_module("openvino.frontend.pytorch.fx_decoder")
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = exported(module, example, free_axes)
        traced = decoders.TorchFXPythonDecoder.from_exported_program(program, dynamic_shapes=False)
    frontend = openvino.frontend.FrontEndManager().load_by_framework("pytorch")
    converted = frontend.convert(frontend.load(traced))
    with tempfile.TemporaryDirectory() as folder:
        openvino.save_model(converted, Path(folder, "graph.xml"), compress_to_fp16=False)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


class Compiled:
    """A graph to call from `streams` threads at once. One batch per core is the fastest."""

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
        read = core.read_model(graph["graph.xml"], graph["graph.bin"])
        self.network = core.compile_model(read, "CPU", settings)
        self._each_thread = threading.local()

    def __call__(self, inputs: Sequence[Tensor]) -> np.ndarray:
        local, arrays = self._each_thread, [tensor.contiguous().numpy() for tensor in inputs]
        with _ARRAYS_CROSSING:
            if not hasattr(local, "request"):
                local.request = self.network.create_infer_request()
            local.request.start_async(arrays)
        local.request.wait()
        with _ARRAYS_CROSSING:
            return np.array(local.request.get_output_tensor(0).data, np.float32)


class FromTokens(nn.Module):
    """The part of a `SequenceEncoder` that is converted."""

    def __init__(self, encoder: SequenceEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, *tokens: Tensor) -> Tensor:
        return self.encoder.from_tokens(*tokens)


def _ragged(inputs: Tensor, length: int) -> Tensor:
    """Cut inputs to `length`, and pad the first, since a trace might leave out unseen padding."""
    cut = inputs[..., : max(1, length)].clone()
    cut[0, ..., (length + 1) // 2 :] = 0
    return cut


class Conversion:
    """An encoder's conversion to one precision, whether or not it has been made yet.

    It is filed under `identity`, which must cover the module's weights and structure.
    """

    _loaded: ClassVar[dict[tuple[Path, int], Compiled]] = {}
    """Only the latest one is kept, since it holds a copy of the weights."""

    def __init__(
        self, module: nn.Module, name: str, identity: str, batch_size: int, precision: Precision
    ) -> None:
        self.module, self.name, self.precision = module, name, precision
        self.batch_size = batch_size
        if not isinstance(module, SequenceEncoder):  # Each core has a batch to keep in its cache.
            self.batch_size = max(CHECKED_ITEMS, batch_size // 2)
        versions = importlib.metadata.version("openvino"), torch.__version__
        facts = identity, batch_size, precision, has_bfloat16(torch.device("cpu")), versions
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()
        self.path = cache_folder("encoders") / f"{digest[:32]}.zip"
        self._refusal = self.path.with_suffix(".refused")
        self._key = self.path, torch.get_num_threads()

    @property
    def is_loaded(self) -> bool:
        return self._key in self._loaded

    def load(self, sample: Callable[[], Tensor]) -> Compiled | None:
        """Return it, or None if it cannot be trusted. A new one is checked on `sample()`."""
        if not self.is_loaded and not self._refusal.exists():
            self._loaded.clear()
            if compiled := self._read() or self._make(sample):
                self._loaded[self._key] = compiled
        return self._loaded.get(self._key)

    def run(self, compiled: Compiled, inputs: Tensor) -> np.ndarray:
        """Return the features of a batch. Unless they are sequences, the graph needs a full one."""
        if isinstance(self.module, SequenceEncoder):
            return compiled(self.module.to_tokens(inputs))
        return compiled([self._filled(inputs)])[: len(inputs)]

    def _filled(self, inputs: Tensor) -> Tensor:
        """Repeat the items until they are a full batch."""
        if len(inputs) == self.batch_size:
            return inputs
        return inputs[torch.arange(self.batch_size) % len(inputs)]

    def _read(self) -> Compiled | None:
        if not self.path.exists():
            return None
        try:
            with zipfile.ZipFile(self.path) as entry:  # It verifies each file's checksum.
                graph = {name: entry.read(name) for name in entry.namelist()}
            compiled = Compiled(graph, self.precision, torch.get_num_threads())
        except Exception:  # Damage shows as many unrelated types.
            warn(f"The converted encoder {self.path} is damaged; converting it again.")
            return None
        with suppress(OSError):
            self.path.touch()  # The files used longest ago are the first to be deleted.
        return compiled

    def _checked(self, inputs: Tensor) -> tuple[Graph, Compiled]:
        """Convert the module, and raise unless the result gives torch's features for `inputs`."""
        if isinstance(self.module, SequenceEncoder):
            inputs = _ragged(inputs, inputs.shape[-1])
            # Traced at another length than it is checked on, to catch one taken as fixed.
            tokens = self.module.to_tokens(_ragged(inputs[:TRACED_ITEMS], inputs.shape[-1] // 2))
            graph = convert(FromTokens(self.module), tokens, free_axes=(0, 1))
        else:
            graph = convert(self.module, [self._filled(inputs)])
        compiled = Compiled(graph, self.precision, torch.get_num_threads())
        expected, found = self.module(inputs).numpy(), self.run(compiled, inputs)
        # The distance at that cosine, which unlike the cosine also notices a change of scale.
        allowed = np.sqrt(2 - 2 * LEAST_COSINE[self.precision]) * np.linalg.norm(expected, axis=1)
        if not (np.linalg.norm(found - expected, axis=1) <= allowed).all():
            raise ArithmeticError("its features differ from PyTorch's")
        return graph, compiled

    def _make(self, sample: Callable[[], Tensor]) -> Compiled | None:
        say(f"Converting {self.name} to OpenVINO in {self.precision}, to run faster on this CPU.")
        with torch.inference_mode(False), torch.no_grad():
            inputs = sample()
            try:
                graph, compiled = self._checked(inputs)
            except Exception as error:  # Tracing runs the network's own code, so it may be any.
                reason = first_line(error)
                say(f"Not running {self.name} with OpenVINO in {self.precision}: {reason}")
                # These errors may be temporary, so they are not remembered.
                if not isinstance(error, MemoryError | OSError | ImportError):
                    _store(self._refusal, {"reason.txt": str(error).encode(errors="replace")})
                return None
        _store(self.path, graph)
        return compiled


def _store(path: Path, files: dict[str, bytes]) -> None:
    try:
        make_room(path.parent, sum(map(len, files.values())))
        with atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w") as entry:
            for name, content in files.items():
                entry.writestr(name, content)
    except (AcclimateError, OSError) as error:
        warn(f"The converted encoder cannot be saved for later runs. {error}")
