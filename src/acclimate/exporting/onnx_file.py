"""One ONNX file that goes from raw inputs to class probabilities, or to a number."""

import contextlib
import copy
import importlib.util
import io
import json
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from acclimate.deep.network import Network
from acclimate.deep.network_encoder import as_network
from acclimate.errors import AcclimateError
from acclimate.exporting.model_card import as_text, json_text, listed, model_card
from acclimate.exporting.trials import REAL, Trial, altered_trials
from acclimate.modalities.base import Export
from acclimate.modalities.registry import modality_of
from acclimate.models.model import Model
from acclimate.models.operators import OPSET
from acclimate.predicting.operating_point import OperatingPoint
from acclimate.predicting.predictor import Predictor
from acclimate.predicting.requests import Endpoint
from acclimate.runs.array_files import load_arrays
from acclimate.runs.files import FORMAT_VERSION, atomic_path, write_bytes, write_text
from acclimate.runs.own_files import refuse_other_file
from acclimate.runs.run import Run, Which
from acclimate.runtime.progress import silenced, warn, warning_only_if
from acclimate.runtime.telemetry import silent_onnxruntime
from acclimate.saved.inputs import read_target
from acclimate.tasks.base import Task

TOLERANCE = 1e-4
CARD, SAMPLE = ".card.md", ".sample.json"
SAMPLE_VALUES, CHECKED_ROWS = 256, 200


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """The exporters report at length on their internals, and made-up rows cause warnings."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            silenced(),
            warning_only_if(lambda _: False),
        ):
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


def _difference(exported: list[np.ndarray], trial: Trial, scale: float) -> float:
    """Of probabilities as they are, and of numbers relative to `scale` or, if larger, their own."""
    ours, theirs = np.stack(list(trial.expected.values())), np.stack(exported)
    is_numbers = ours.ndim == 2
    gaps = np.abs(theirs - ours) / (np.maximum(np.abs(ours), scale) if is_numbers else 1)
    return float(np.nan_to_num(gaps, nan=np.inf).max())


def _checked_difference(session: Any, trials: Iterable[Trial]) -> float:
    """Return the largest difference from the model, or raise the first that is too large."""
    largest, scale = 0.0, 0.0
    for trial in trials:
        scale = scale or max(float(np.abs(one).max()) for one in trial.expected.values()) or 1
        try:
            exported = session.run(list(trial.expected), trial.feeds)
        except Exception as error:  # onnxruntime's have no common class.
            raise AcclimateError(f"the file fails on {trial.description} ({error})") from error
        if (difference := _difference(exported, trial, scale)) > TOLERANCE:
            raise AcclimateError(
                f"the file's outputs differ by {difference:.2g} on {trial.description}"
            )
        largest = max(largest, difference)
    return largest


def _feeds(form: Export) -> dict[str, np.ndarray]:
    computed = form.front and form.front.argument
    feeds = {name: x.numpy() for name, x in form.inputs.items() if name != computed}
    return feeds | ({fed.name: fed.example for fed in form.front.inputs} if form.front else {})


def _model_rows(endpoint: Endpoint, table: pd.DataFrame) -> np.ndarray:
    """Return the table as the model's encoder takes it, read in the way that `predict` reads."""
    layout, items = endpoint.predictor.model.layout, endpoint.items(endpoint.accepted(table))
    return np.concatenate([rows for _, rows, _ in modality_of(layout.kind).stream(items, layout)])


def _expected(model: Model, network: Network, rows: np.ndarray) -> dict[str, np.ndarray]:
    with torch.no_grad():
        features = network.embed(network.to_inputs(rows)).numpy()
    return model.task.exported(model.head.all_scores(features))


def _table_trials(predictor: Predictor, network: Network, form: Export) -> Iterator[Trial]:
    """Yield trials of altered rows, if the file's inputs are a table's columns and nothing else."""
    if "columns" not in form.notes or len(form.inputs) > 1:
        return
    endpoint, feeds, names = Endpoint(predictor), _feeds(form), json.loads(form.notes["columns"])
    columns = feeds if form.front else dict(zip(names, next(iter(feeds.values())).T, strict=True))
    dates = [name for name in names if columns[name].dtype == np.float64]
    rows = pd.DataFrame(columns).assign(**{n: pd.to_datetime(columns[n], unit="s") for n in dates})
    unused = {name: cells[0] for name, cells in endpoint.example.items() if name not in columns}

    def trial(description: str, altered: pd.DataFrame) -> Trial:
        def fed(name: str) -> np.ndarray:
            if name in dates:
                return (altered[name] - pd.Timestamp(0)).dt.total_seconds().to_numpy()
            gap = "" if columns[name].dtype == object else np.nan
            return altered[name].astype(object).to_numpy(columns[name].dtype, na_value=gap)

        given = {name: fed(name) for name in names}
        if not form.front:
            given = dict.fromkeys(feeds, np.column_stack(list(given.values())))
        encoded = _model_rows(endpoint, altered.assign(**unused))
        return Trial(description, given, _expected(predictor.model, network, encoded))

    yield from altered_trials(rows, trial, {})


def _sample_inputs(predictor: Predictor, network: Network) -> dict[str, np.ndarray]:
    """Made up, since the run's own items may be private, and short along every free axis."""
    endpoint, layout = Endpoint(predictor), predictor.model.layout
    rows = _model_rows(endpoint, endpoint.example)
    form = modality_of(layout.kind).export(network, layout, rows[:1])
    feeds = _feeds(form)
    for name, axis in product(feeds.keys() & form.inputs.keys(), form.free_axes):
        length = min(feeds[name].shape[axis], round(SAMPLE_VALUES ** (1 / len(form.free_axes))))
        feeds[name] = feeds[name].take(range(length), axis)
    return {name: np.nan_to_num(values) for name, values in feeds.items()}


def _use(graph: Any, out: Path, beside: Iterable[str]) -> str:
    def described(values: Any) -> str:
        return listed(
            [
                f"{one.name}: {one.dtype.name.lower()} ({', '.join(map(str, one.shape))})"
                for one in values
            ]
        )

    lines = [f"- Inputs: {described(graph.inputs)}", f"- Outputs: {described(graph.outputs)}"]
    lines += [f"- It needs {as_text(out.with_suffix(suffix).name)} beside it." for suffix in beside]
    return "\n".join(lines) + (
        f"\n\n{as_text(out.with_suffix(SAMPLE).name)} has the `inputs` of one made-up item, and "
        "the `outputs` that onnxruntime gives for them."
    )


def _rule_notes(point: OperatingPoint) -> dict[str, str]:
    parts = {"flagging": point.flagging, "triage": point.triage}
    return {key: part.model_dump_json() for key, part in parts.items() if part}


@dataclass(frozen=True)
class _Graph:
    """A model in ONNX's terms, and what it is to be checked against."""

    model: Any
    save: Callable[[Path], None]
    trials: Iterable[Trial]
    sample: dict[str, np.ndarray]
    beside: Mapping[str, bytes] = field(default_factory=dict)


def _of_network(predictor: Predictor, run: Run) -> _Graph:
    from acclimate.exporting.onnx_edits import put_in_front
    from acclimate.exporting.tree_operator import TreeOperators

    model, trees = predictor.model, TreeOperators()
    traced = replace(model, head=trees.in_place_of_trees(model.head))
    network = copy.deepcopy(as_network(traced)).cpu()
    examples, _ = load_arrays(run / "examples.safetensors")
    form = modality_of(model.layout.kind).export(network, model.layout, examples["inputs"])
    free = {axis: torch.export.Dim(name) for axis, name in {0: "batch", **form.free_axes}.items()}
    computed = form.front and form.front.argument
    expected = _expected(model, network, form.rows)
    shapes = tuple({0: free[0]} if name == computed else free for name in form.inputs)
    try:
        program = torch.onnx.export(
            _Answering(form.module, model.task).eval(),
            form.traced,
            dynamo=True,
            input_names=list(form.inputs),
            output_names=list(expected),
            dynamic_shapes=(shapes,),
            opset_version=OPSET if form.front else None,
        )
    except torch.onnx.OnnxExporterError as error:
        raise AcclimateError(
            f"PyTorch cannot export {network.architecture.name} to ONNX."
        ) from error
    assert program is not None
    trees.fill_in(program.model)
    program.model.metadata_props.update(form.notes)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    if form.front:
        put_in_front(program.model.graph, form.front)
    save, sample = partial(program.save, external_data=False), _sample_inputs(predictor, network)
    trials = chain([Trial(REAL, _feeds(form), expected)], _table_trials(predictor, network, form))
    return _Graph(program.model, save, trials, sample, form.beside)


def _of_estimator(predictor: Predictor, run: Run) -> _Graph:
    from onnxscript import ir

    from acclimate.exporting.own_onnx import feeds_of, own_graph, own_trials

    model, endpoint = predictor.model, Endpoint(predictor)
    own = model.encoder.own
    assert own and own.usage.form
    form = own.usage.form
    items = made_up = endpoint.items(endpoint.accepted(endpoint.example))
    with contextlib.suppress(AcclimateError):  # It may have had no target, or lost it.
        items = read_target(run)
    items = items.select(np.arange(min(len(items), CHECKED_ROWS)))
    graph, sample = own_graph(model, own, form.of(items)), feeds_of(form.of(made_up), form)
    sample = {name: np.nan_to_num(values) for name, values in sample.items()}
    return _Graph(graph, partial(ir.save, graph), own_trials(model, own, items), sample)


def _is_export(path: Path) -> bool:
    """Return whether acclimate wrote this ONNX file, whose metadata then has a format version."""
    import onnx

    try:
        model = onnx.load(path, load_external_data=False)
    except Exception:  # protobuf's errors have no public class.
        return False
    return "format_version" in {entry.key for entry in model.metadata_props}


def _check_float32_suffices(run: Run) -> None:
    """The trials compare numbers relative to their size, and so would pass a time in seconds."""
    labels = np.array(list((run.summary().source_labels or {}).values()))
    if (
        len(labels)
        and (step := np.spacing(np.float32(np.abs(labels).max()))) > np.ptp(labels) / 100
    ):
        raise AcclimateError(
            f"ONNX files compute in float32, which rounds labels of this size to steps of "
            f"{step:g}. Subtract a constant from the labels, or use --format mlflow."
        )


def export_onnx(predictor: Predictor, run: Run, which: Which, out: Path) -> float:
    """The file is kept only if onnxruntime agrees with the model in every trial."""
    model, point, own = predictor.model, predictor.point, predictor.model.encoder.own
    needed = ["onnx", "onnxruntime", "onnxscript", *(["skl2onnx"] if own else [])]
    if not all(map(importlib.util.find_spec, needed)):
        raise AcclimateError("Exporting needs acclimate's 'onnx' extra. Install it.")
    refuse_other_file(out, "an ONNX model", _is_export)
    if out.suffix.lower() != ".onnx":
        raise AcclimateError(
            f"--out must end in .onnx, and {out} does not. For a folder, add --format mlflow."
        )
    # The files beside an earlier export are its own, also if the model itself has been moved.
    card = out.with_suffix(CARD)
    is_repeated = card.is_file() and card.read_bytes().startswith(b"# Model card:")
    _check_float32_suffices(run)
    onnxruntime = silent_onnxruntime()
    from acclimate.exporting.onnx_edits import add_decisions

    notes = {"format_version": str(FORMAT_VERSION), **model.task.notes(), **_rule_notes(point)}
    with _staged(out) as scratch:
        with _hushed():
            made = (_of_estimator if own else _of_network)(predictor, run)
        for suffix in (CARD, SAMPLE, *made.beside, ".onnx.data"):
            refuse_other_file(out.with_suffix(suffix), "part of an export", lambda _: is_repeated)
        made.model.metadata_props.update(notes)
        # Programs unpack a single output, so the label is added only where argmax would be wrong.
        if point.triage or (model.classes and not model.decision.is_likeliest):
            add_decisions(made.model.graph, model.decision, model.classes, point.triage)
        text = model_card(predictor, run, which, _use(made.model.graph, out, made.beside))
        made.model.doc_string = text
        made.save(scratch)
        try:
            session = onnxruntime.InferenceSession(scratch, providers=["CPUExecutionProvider"])
            with _hushed():
                difference = _checked_difference(session, made.trials)
            names = [output.name for output in session.get_outputs()]
            answer = dict(zip(names, session.run(None, made.sample), strict=True))
            del session  # It keeps external weights mapped, and Windows then cannot move them.
        except Exception as error:  # onnxruntime's have no common class.
            if own:
                from acclimate.exporting.own_onnx import refusal

                raise refusal(own, str(error).rstrip(".")[:300]) from error
            if isinstance(error, AcclimateError):
                raise AcclimateError(f"{out} was not written, because {error}.") from error
            raise
    shown = {
        part: {name: values.tolist() for name, values in arrays.items()}
        for part, arrays in (("inputs", made.sample), ("outputs", answer))
    }
    texts = {CARD: text, SAMPLE: json_text({"format_version": FORMAT_VERSION, **shown})}
    for suffix, written in texts.items():
        write_text(out.with_suffix(suffix), written)
    for suffix, content in made.beside.items():
        write_bytes(out.with_suffix(suffix), content)
    return difference
