"""One ONNX file that goes from raw pixels or columns to class probabilities."""

import contextlib
import copy
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.modalities.images.decoding import to_levels
from acclimate.modalities.images.pixels import ImageFormat
from acclimate.modalities.tables.columns import TableFormat
from acclimate.models.model import Model, to_inputs
from acclimate.storage.files import FORMAT_VERSION, atomic_path
from acclimate.storage.run import Run
from acclimate.storage.tensor_files import load_tensors

TOLERANCE = 1e-4


def _resampling(length: int, size: int) -> Tensor:
    """(size, length) weights of anti-aliased resizing, spelt out since runtimes differ in it."""
    positions = torch.arange(length).float() + 0.5
    scale = (positions[-1] + 0.5) / size
    centres = (torch.arange(size).float() + 0.5) * scale
    weights = (1 - (positions - centres[:, None]).abs() / scale.clamp(min=1)).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)


class _FromPixels(nn.Module):
    """uint8 (N, H, W, C) of any height and width."""

    def __init__(self, model: Model, layout: ImageFormat) -> None:
        super().__init__()
        self.model, self.sizes = model, [size for size in (layout.shrink, layout.size) if size]

    def forward(self, inputs: Tensor) -> Tensor:
        planes = inputs.permute(0, 3, 1, 2).float()
        for size in self.sizes:
            down, across = (_resampling(length, size) for length in planes.shape[2:])
            planes = to_levels(down @ (planes @ across.T))
        return self.model.forward(planes / 255).softmax(1)


class _FromColumns(nn.Module):
    """float32 (N, columns) in the source's order and units, NaN where missing."""

    medians: Tensor
    order: Tensor

    def __init__(self, model: Model, layout: TableFormat) -> None:
        super().__init__()
        if categorical := [
            column.name for column in layout.columns if column.categories is not None
        ]:
            raise AcclimateError(
                "ONNX export takes numeric columns only, and these are text: "
                f"{listing(categorical)}. "
                "Encode them as numbers, or ship the run's folder and use acclimate.load."
            )
        self.model, count = model, len(layout.columns)
        order = [
            n + flag * count
            for n, column in enumerate(layout.columns)
            for flag in range(column.width)
        ]
        self.register_buffer("medians", torch.tensor([column.median for column in layout.columns]))
        self.register_buffer("order", torch.tensor(order))

    def raw(self, rows: Tensor) -> Tensor:
        """The columns that encoded `rows` came from."""
        both = rows.new_zeros(len(rows), 2 * len(self.medians)).index_copy(1, self.order, rows)
        values, missing = both.chunk(2, 1)
        return values.masked_fill(missing > 0, torch.nan)

    def forward(self, inputs: Tensor) -> Tensor:
        missing = inputs.isnan()
        both = torch.cat([torch.where(missing, self.medians, inputs), missing.float()], 1)
        return self.model.forward(both.index_select(1, self.order)).softmax(1)


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """The exporter reports at length on its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def export_onnx(model: Model, run: Run, out: Path) -> float:
    """The file is kept only if onnxruntime agrees with the model on the run's own inputs."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise AcclimateError("Exporting needs acclimate's 'onnx' extra. Install it.")
    if out.suffix.lower() != ".onnx":
        raise AcclimateError(f"--out must end in .onnx, and {out} does not.")
    import onnxruntime

    model = copy.deepcopy(model).cpu().eval()
    examples, _ = load_tensors(run / "examples.safetensors", "Restore it from a copy of the run.")
    rows = examples["inputs"]
    notes = {"format_version": str(FORMAT_VERSION), "classes": json.dumps(model.classes)}
    free = {0: torch.export.Dim("batch")}
    wrapper: nn.Module
    if isinstance(model.layout, TableFormat):
        wrapper = _FromColumns(model, model.layout)
        name, inputs = "features", wrapper.raw(rows)
        traced = torch.cat([inputs, inputs])
        notes["columns"] = json.dumps([column.name for column in model.layout.columns])
    else:
        wrapper, name, inputs = _FromPixels(model, model.layout), "images", rows
        rows = torch.from_numpy(model.layout.conform(rows.numpy()).copy())
        # Sizes unlike any other, so that the tracer ties none of them to a constant.
        traced = rows.new_zeros(
            2, model.layout.size + 3, model.layout.size + 5, model.layout.channels
        )
        free |= {1: torch.export.Dim("height"), 2: torch.export.Dim("width")}

    with torch.no_grad():
        expected = model(to_inputs(rows.numpy(), model.device)).softmax(1).numpy()
    with atomic_path(out) as scratch, _hushed():
        try:
            program = torch.onnx.export(
                wrapper.eval(),
                (traced,),
                dynamo=True,
                input_names=[name],
                output_names=["probabilities"],
                dynamic_shapes=(free,),
            )
        except torch.onnx.OnnxExporterError as error:
            raise AcclimateError(
                f"PyTorch cannot export {model.architecture.name} to ONNX."
            ) from error
        assert program is not None
        program.model.metadata_props.update(notes)
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with this machine's paths.
        program.save(scratch, external_data=False)
        session = onnxruntime.InferenceSession(scratch, providers=["CPUExecutionProvider"])
        (exported,) = session.run(None, {name: inputs.numpy()})
        difference = float(np.abs(exported - expected).max())
        if not difference <= TOLERANCE or (exported.argmax(1) != expected.argmax(1)).any():
            raise AcclimateError(
                f"In onnxruntime the probabilities differ by {difference:.1e}, so {out} was not "
                "written."
            )
    return difference
