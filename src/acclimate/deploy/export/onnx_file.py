"""One ONNX file that goes from raw inputs to class probabilities, or to a number.

torch.onnx converts a network's encoder, if the model has one, and `graph` builds all the rest. So
exporting a table's model needs no torch.
"""

import copy
import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from itertools import chain, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import pandas as pd

from acclimate.console import silenced, warn
from acclimate.deploy.endpoint import Endpoint
from acclimate.deploy.export import graph
from acclimate.deploy.export.model_card import CARD_TITLE, as_text, json_text, listed, model_card
from acclimate.deploy.export.trials import REAL, Converted, Trial, altered_trials, verify
from acclimate.errors import AcclimateError
from acclimate.extras import silent_onnxruntime
from acclimate.files import FORMAT_VERSION, atomic_path, load_arrays, write_bytes, write_text
from acclimate.modalities.base import Export
from acclimate.modalities.reading import modality_of
from acclimate.modalities.tables.cells import TableFormat
from acclimate.modalities.tables.encoding import decode, encode
from acclimate.models.model import Model
from acclimate.store.outputs import refuse_other_file
from acclimate.store.run import Run, Which

CARD, SAMPLE, WEIGHTS = ".card.md", ".sample.json", ".onnx.data"
SAMPLE_VALUES = 256
MOST_BYTES = 1536 * 2**20
"""The most bytes of weights to keep inside the file, which ONNX limits to 2 GB in all."""


def export_onnx(endpoint: Endpoint, run: Run, which: Which, out: Path) -> float:
    """Write the file, its card and its sample, and return its largest difference from the model.

    The file is run in onnxruntime first. Nothing is written unless it agrees with the model.
    """
    refuse_other_file(out, "an ONNX model", _is_export)
    if out.suffix.lower() != ".onnx":
        raise AcclimateError(
            f"--out must end in .onnx, but {out} does not. For a folder, add --format mlflow."
        )
    _check_float32_suffices(run)
    with _silent_exporters():
        made = _converted(endpoint, run)
    # If the card is from an earlier export, so are the files beside it, and they may be replaced.
    card = out.with_suffix(CARD)
    is_repeated = card.is_file() and card.read_bytes().startswith(CARD_TITLE.encode())
    for suffix in (CARD, SAMPLE, WEIGHTS, *made.beside):
        refuse_other_file(out.with_suffix(suffix), "part of an export", lambda _: is_repeated)

    notes = {name: rule.model_dump_json() for name, rule in endpoint.point if rule}
    notes |= {"format_version": str(FORMAT_VERSION), **endpoint.model.task.notes(), **made.notes}
    onnx.helper.set_model_props(made.graph, notes)
    for output in made.graph.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "batch"
    made.graph.doc_string = model_card(endpoint, run, which, _use(made, out))
    # The file is tested under its final name, since a large model names the file of its weights.
    with atomic_path(out) as scratch, TemporaryDirectory(prefix=".", dir=out.parent) as folder:
        _save(made.graph, path := Path(folder, out.name))
        try:
            difference, sample = _test(made, path)
        except Exception as error:  # onnxruntime's have no common class.
            if estimator := endpoint.model.encoder.user_estimator:
                from acclimate.deploy.export.user_estimator import refusal

                raise refusal(estimator, error) from error
            raise AcclimateError(f"{out} was not written, because {error}.") from error
        path.replace(scratch)
        for weights in Path(folder).iterdir():
            weights.replace(out.with_name(weights.name))
            warn(f"The model is too large for one file. Keep {weights.name} beside {out.name}.")
    write_text(card, made.graph.doc_string)
    write_text(out.with_suffix(SAMPLE), json_text({"format_version": FORMAT_VERSION, **sample}))
    for suffix, content in made.beside.items():
        write_bytes(out.with_suffix(suffix), content)
    return difference


def _is_export(path: Path) -> bool:
    """Return whether acclimate wrote this ONNX file, whose metadata then has a format version."""
    try:
        model = onnx.load(path, load_external_data=False)
    except Exception:  # protobuf's errors have no public class.
        return False
    return "format_version" in {entry.key for entry in model.metadata_props}


def _check_float32_suffices(run: Run) -> None:
    """Refuse labels that float32 would round badly, such as times in seconds.

    The trials would not notice this, because they compare numbers relative to their size.
    """
    labels = list((run.summary().source_labels or {}).values())
    if labels and (step := np.spacing(np.float32(np.abs(labels).max()))) > np.ptp(labels) / 100:
        raise AcclimateError(
            f"ONNX files compute in float32, which rounds labels of this size to steps of "
            f"{step:g}. Subtract a constant from the labels, or use --format mlflow."
        )


@contextmanager
def _silent_exporters() -> Iterator[None]:
    """Silence the exporters, which report on their internals, and warnings about made-up rows."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), silenced():
            yield
    finally:
        logging.disable(before)


def _save(model: onnx.ModelProto, path: Path) -> None:
    # Small tensors stay inside, where the inference of shapes can read them.
    weights = [tensor for tensor in model.graph.initializer if len(tensor.raw_data) > 1024]
    if sum(len(tensor.raw_data) for tensor in weights) > MOST_BYTES:
        for tensor in weights:
            onnx.external_data_helper.set_external_data(tensor, path.with_suffix(WEIGHTS).name)
    onnx.save(model, path)


def _test(made: Converted, path: Path) -> tuple[float, dict[str, Any]]:
    """Run the file. Return its largest difference in the trials, and the sample with its answer."""
    session = silent_onnxruntime().InferenceSession(path, providers=["CPUExecutionProvider"])
    with _silent_exporters():
        difference = verify(session, made.trials)
    feeds = {name: np.nan_to_num(values) for name, values in made.sample.items()}
    answer = zip(session.get_outputs(), session.run(None, feeds), strict=True)
    inputs = {name: values.tolist() for name, values in feeds.items()}
    return difference, {"inputs": inputs, "outputs": {one.name: x.tolist() for one, x in answer}}


def _use(made: Converted, out: Path) -> str:
    """Return the card's Markdown about the inputs and outputs."""

    def described(value: onnx.ValueInfoProto) -> str:
        tensor = value.type.tensor_type
        shape = ", ".join(axis.dim_param or str(axis.dim_value) for axis in tensor.shape.dim)
        return f"{value.name}: {onnx.TensorProto.DataType.Name(tensor.elem_type).lower()} ({shape})"

    sides = {"Inputs": made.graph.graph.input, "Outputs": made.graph.graph.output}
    lines = [f"- {side}: {listed(map(described, values))}" for side, values in sides.items()]
    if "columns" in made.notes:
        lines.append(
            f"- The table's columns, in order: {listed(json.loads(made.notes['columns']))}"
        )
    lines += [f"- Keep {as_text(out.with_suffix(one).name)} next to it." for one in made.beside]
    if framing := made.notes.get("framing"):
        lines.append(f"- Each image must first be {framing}, as your network expects.")
    return "\n".join(lines) + (
        f"\n\nTo test your setup, use {as_text(out.with_suffix(SAMPLE).name)}. It has the `inputs` "
        "of one made-up item, and the `outputs` that onnxruntime gives for them."
    )


# Converting a model


def _converted(endpoint: Endpoint, run: Run) -> Converted:
    model, made_up = endpoint.model, endpoint.items(endpoint.accepted(endpoint.example))
    if model.encoder.user_estimator:
        from acclimate.deploy.export.user_estimator import convert

        return convert(endpoint, run, made_up)
    _, sample, _ = next(modality_of(model.layout.kind).stream(made_up, model.layout))
    rows = load_arrays(run / "examples.safetensors")[0]["inputs"]
    if isinstance(model.layout, TableFormat):
        return _of_table(endpoint, model.layout, rows, sample)
    return _of_network(endpoint, rows, sample[:1])


def _of_table(
    endpoint: Endpoint, layout: TableFormat, rows: np.ndarray, sample: np.ndarray
) -> Converted:
    """Convert a table's model. With numbers alone, its columns come as one matrix."""
    as_matrix = all(column.categories is None and not column.dates for column in layout.columns)
    network = _headless(endpoint.model) if endpoint.has_network else None

    def trial(description: str, cells: pd.DataFrame) -> Trial:
        expected = _expected(endpoint.model, network, encode(cells, layout, description))
        return Trial(description, graph.feeds_of(cells, layout, as_matrix), expected)

    made_up, cells = graph.feeds_of(decode(sample, layout), layout, as_matrix), decode(rows, layout)
    inputs = graph.inputs_like(made_up, {})
    encoded = (graph.from_matrix if as_matrix else graph.from_columns)(inputs, layout)
    if network:
        form = Export(network, {}, rows, (network.blank_inputs(2),))
        model = _around(endpoint, network, form, inputs, [encoded])
    else:
        model = graph.built(inputs, _outputs(endpoint, encoded), "model/")
    # This model accepts any cell, unlike a user's estimator, so many columns can change at once.
    trials = chain([trial(REAL, cells)], altered_trials(cells, trial, {}, groups=5))
    return Converted(model, trials, made_up, {"columns": json.dumps(list(layout.groups))})


def _of_network(endpoint: Endpoint, rows: np.ndarray, sample: np.ndarray) -> Converted:
    """Convert a model of any other kind. Columns beside a text have an input each."""
    model, network = endpoint.model, _headless(endpoint.model)
    export = modality_of(model.layout.kind).encoders.export
    form, made_up = export(network, model.layout, rows), export(network, model.layout, sample)
    names = list(form.inputs)[:-1] if form.table else list(form.inputs)
    feeds, short = ({name: one.inputs[name].numpy() for name in names} for one in (form, made_up))
    for name, axis in product(names, form.free_axes):
        length = min(short[name].shape[axis], round(SAMPLE_VALUES ** (1 / len(form.free_axes))))
        short[name] = short[name].take(range(length), axis)
    inputs, rows, notes = graph.inputs_like(feeds, form.free_axes), form.rows, dict(form.notes)
    arguments = list(inputs.values())
    if table := form.table:
        graph.check_names(table.groups, names)
        (width,), notes["columns"] = table.shape, json.dumps(list(table.groups))
        cells = decode(rows[:, -width:], table)
        rows = np.hstack([rows[:, :-width], encode(cells, table, REAL)])
        feeds |= (fed := graph.feeds_of(cells, table))
        short |= graph.feeds_of(decode(sample[:, -width:], table), table)
        inputs |= graph.inputs_like(fed, {})
        arguments.append(graph.from_columns(inputs, table))
    trial = Trial(REAL, feeds, _expected(model, network, rows))
    converted = _around(endpoint, network, form, inputs, arguments)
    return Converted(converted, [trial], short, notes, form.beside)


def _headless(model: Model) -> Any:
    """Return a copy of the model's network, on the CPU, whose output is its features."""
    import torch

    from acclimate.models.networks.embedder import as_network

    network = copy.deepcopy(as_network(Model.unfitted(model.encoder, model.task))).cpu()
    network.head = torch.nn.Identity()
    return network.requires_grad_(False)


def _expected(model: Model, network: Any, rows: np.ndarray) -> dict[str, np.ndarray]:
    features = network(network.to_inputs(rows)).numpy() if network else rows
    return model.task.exported(model.head.all_scores(features))


def _outputs(endpoint: Endpoint, features: Any) -> graph.Symbols:
    scores = graph.with_tree_operators(endpoint.model.head).scores(features)
    return graph.with_decisions(endpoint.model.task.exported(scores), endpoint)


def _around(
    endpoint: Endpoint, network: Any, form: Export, inputs: graph.Symbols, arguments: list[Any]
) -> onnx.ModelProto:
    """Convert the network with torch, and put the inputs before it and the head after it."""
    import torch

    free = {axis: torch.export.Dim(name) for axis, name in {0: "batch", **form.free_axes}.items()}
    shapes = [free] * (len(arguments) - 1) + [{0: free[0]} if form.table else free]
    try:
        program = torch.onnx.export(
            form.module.eval(), form.traced, dynamic_shapes=shapes, opset_version=graph.OPSETS[""]
        )
    except torch.onnx.OnnxExporterError as error:
        name = network.architecture.name
        raise AcclimateError(
            f"PyTorch cannot export {name} to ONNX. Use --format mlflow."
        ) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, which reveal the user's paths.
    finish = partial(_outputs, endpoint)
    return graph.around(program.model_proto, inputs, arguments, network.width, finish)
