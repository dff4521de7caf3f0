"""A torch module as an OpenVINO graph: converting it, and running it on the CPU."""

import importlib
import tempfile
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.runtime.acceleration import Precision
from acclimate.runtime.telemetry import silent_openvino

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
