"""One ONNX file that goes from raw inputs to class probabilities, or to a number."""

import contextlib
import copy
import importlib.util
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from acclimate.deep.network_encoder import as_network
from acclimate.errors import AcclimateError
from acclimate.modalities.registry import modality_of
from acclimate.models.model import Model
from acclimate.models.operators import OPSET
from acclimate.runs.array_files import load_arrays
from acclimate.runs.files import FORMAT_VERSION, atomic_path, write_bytes
from acclimate.runs.own_files import refuse_own_file
from acclimate.runs.run import Run
from acclimate.runtime.progress import warn
from acclimate.runtime.telemetry import silent_onnxruntime
from acclimate.tasks.base import Task

TOLERANCE = 1e-4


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


@contextlib.contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A scratch path with the final name, because a model refers to its weights' file by name.

    ONNX cannot hold more than 2 GB, so from about 1.5 GB the exporter writes that second file.
    """
    with (
        atomic_path(out) as scratch,
        tempfile.TemporaryDirectory(prefix=".", dir=out.parent) as folder,
    ):
        yield Path(folder, out.name)
        Path(folder, out.name).replace(scratch)
        for weights in Path(folder).iterdir():
            weights.replace(out.with_name(weights.name))
            warn(f"The model is too large for one file. Keep {weights.name} beside {out.name}.")


class _Answering(torch.nn.Module):
    """A module that gives scores, followed by what the task makes of them."""

    def __init__(self, scoring: torch.nn.Module, task: Task) -> None:
        super().__init__()
        self.scoring, self.task = scoring, task

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.task.exported(self.scoring(*inputs)).values())


def _checked_difference(exported: list[np.ndarray], expected: list[np.ndarray], out: Path) -> float:
    """Of probabilities as they are, and of numbers relative to the largest."""
    ours, theirs = np.stack(expected), np.stack(exported)
    is_numbers = ours.ndim == 2
    difference = float(np.abs(theirs - ours).max() / (np.abs(ours).max() if is_numbers else 1))
    if difference <= TOLERANCE and (is_numbers or (theirs.argmax(2) == ours.argmax(2)).all()):
        return difference
    raise AcclimateError(
        f"In onnxruntime the outputs differ by {difference:.1e}, so {out} was not written."
    )


def export_onnx(model: Model, run: Run, out: Path) -> float:
    """The file is kept only if onnxruntime agrees with the model on the run's own inputs."""
    refuse_own_file(out)
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise AcclimateError("Exporting needs acclimate's 'onnx' extra. Install it.")
    if out.suffix.lower() != ".onnx":
        raise AcclimateError(f"--out must end in .onnx, and {out} does not.")
    onnxruntime = silent_onnxruntime()
    from acclimate.exporting.onnx_edits import add_label, put_in_front

    network = copy.deepcopy(as_network(model)).cpu()
    examples, _ = load_arrays(run / "examples.safetensors")
    form = modality_of(model.layout.kind).export(network, model.layout, examples["inputs"])
    notes = {"format_version": str(FORMAT_VERSION), **model.task.notes()}
    free = {axis: torch.export.Dim(name) for axis, name in {0: "batch", **form.free_axes}.items()}
    front = form.front
    computed = front and front.argument
    feeds = {name: x.numpy() for name, x in form.inputs.items() if name != computed}
    feeds |= {fed.name: fed.example for fed in front.inputs} if front else {}

    with torch.no_grad():
        features = network.embed(network.to_inputs(form.rows)).numpy()
    expected = model.task.exported(model.head.all_scores(features))
    shapes = tuple({0: free[0]} if name == computed else free for name in form.inputs)
    with _staged(out) as scratch, _hushed():
        try:
            program = torch.onnx.export(
                _Answering(form.module, model.task).eval(),
                form.traced,
                dynamo=True,
                input_names=list(form.inputs),
                output_names=list(expected),
                dynamic_shapes=(shapes,),
                opset_version=OPSET if front else None,
            )
        except torch.onnx.OnnxExporterError as error:
            raise AcclimateError(
                f"PyTorch cannot export {network.architecture.name} to ONNX."
            ) from error
        assert program is not None
        program.model.metadata_props.update({**notes, **form.notes})
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with this machine's paths.
        # Programs unpack a single output, so the label is added only where argmax would be wrong.
        if model.classes and (model.decision.threshold is not None or model.decision.weights):
            add_label(program.model.graph, model.decision, model.classes)
        if front:
            put_in_front(program.model.graph, front)
        program.save(scratch, external_data=False)
        session = onnxruntime.InferenceSession(scratch, providers=["CPUExecutionProvider"])
        exported = session.run(list(expected), feeds)
        del session  # It keeps external weights mapped, and Windows then cannot move them.
        difference = _checked_difference(exported, list(expected.values()), out)
    for suffix, content in form.beside.items():
        write_bytes(out.with_suffix(suffix), content)
    return difference
