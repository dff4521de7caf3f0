"""One ONNX file that goes from raw inputs to class probabilities, or to a number."""

import contextlib
import copy
import importlib.util
import io
import json
import logging
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from onnxscript import ir

from acclimate.console import silenced, warn, warning_only_if
from acclimate.data.label_files import OTHER
from acclimate.data.tables import listing
from acclimate.deploy.export.model_card import as_text, json_text, listed, model_card
from acclimate.deploy.operating_point import ACCEPT, REVIEW, OperatingPoint, Triage
from acclimate.deploy.predictor import Predictor
from acclimate.deploy.requests import Endpoint
from acclimate.errors import AcclimateError
from acclimate.extras import silent_onnxruntime
from acclimate.files import FORMAT_VERSION, atomic_path, load_arrays, write_bytes, write_text
from acclimate.modalities.base import Export
from acclimate.modalities.reading import modality_of
from acclimate.models.formats import OPSET, Fed, Front, Op, Term, op
from acclimate.models.model import Model
from acclimate.models.networks.embedder import as_network
from acclimate.models.networks.network import Network
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.metrics import Decision
from acclimate.store.run import Run, Which, refuse_other_file
from acclimate.store.target import read_target

# The inputs on which an export is compared with its model: real rows, and altered copies.
#
# A converted model goes wrong on what the run's own rows seldom hold: gaps, new categories and
# extreme numbers.

REAL = "the run's own items"
NEW_CATEGORY = "a category that is new"
MOST_GROUPS, MOST_CELLS = 40, 20_000
"""A wider table has several columns altered at once, and a trial of it has fewer rows."""
RANGES_BEYOND = 5


@dataclass(frozen=True)
class Trial:
    description: str
    feeds: Mapping[str, np.ndarray]
    expected: Mapping[str, np.ndarray]


def _changes(cells: pd.Series, known: Sequence[Any]) -> dict[str, Any]:
    """Return the values to put in a column's place, by what they are."""
    changes: dict[str, Any] = {"a missing value": np.nan}
    if known:
        changes["each of its categories"] = np.resize(np.array(known, object), len(cells))
    if cells.dtype.kind == "M":
        far = pd.Timedelta(days=3653)
        return {"a missing value": pd.NaT, "an early date": cells - far, "a late date": cells + far}
    if (kind := pd.api.types.infer_dtype(cells.dropna().tolist())) in ("string", "empty"):
        return changes | {"a new category": NEW_CATEGORY}
    if kind in ("integer", "floating", "mixed-integer-float"):
        numbers = cells.astype(float)
        reach = RANGES_BEYOND * (numbers.max() - numbers.min() or abs(numbers.max()) or 1)
        low, high = np.floor(numbers.min() - reach), np.ceil(numbers.max() + reach)
        changes |= {"0": 0, "a very low value": int(low), "a very high value": int(high)}
    return changes


def _altered(
    rows: pd.DataFrame, known: Mapping[str, Sequence[Any]]
) -> Iterator[tuple[str, pd.DataFrame]]:
    for first in range(min(rows.shape[1], MOST_GROUPS)):
        names = list(rows.columns[first::MOST_GROUPS])
        count = max(len(rows), *(len(known.get(name, ())) for name in names))
        count = min(count, MOST_CELLS // rows.shape[1] + 1)
        some = rows.iloc[np.arange(count) % len(rows)].reset_index(drop=True)
        changes = {name: _changes(some[name], known.get(name, ())) for name in names}
        for what in dict.fromkeys(what for own in changes.values() for what in own):
            values = {name: own[what] for name, own in changes.items() if what in own}
            yield f"rows with {what} in {listing(values, 3)}", some.assign(**values)


def altered_trials(
    rows: pd.DataFrame,
    trial_of: Callable[[str, pd.DataFrame], Trial],
    known: Mapping[str, Sequence[Any]],
) -> Iterator[Trial]:
    """Yield a trial for each change of each column, unless the model itself has no answer."""
    for description, altered in _altered(rows, known):
        try:
            with np.errstate(all="ignore"):
                trial = trial_of(description, altered)
        except Exception:  # The user's estimator may raise anything.
            continue
        if all(np.isfinite(values.astype(np.float32)).all() for values in trial.expected.values()):
            yield trial


# One ONNX file that goes from raw inputs to class probabilities, or to a number.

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
    from acclimate.deploy.export.trees import TreeOperators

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

    from acclimate.deploy.export.user_estimator import feeds_of, own_graph, own_trials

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
                from acclimate.deploy.export.user_estimator import refusal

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


# Adding to the graph that torch exported: raw columns before it, and the decisions after it.

PROBABILITIES, LABEL, ACTION = "probabilities", "label", "action"
INT64 = ir.DataType.INT64.value


def _type_of(values: np.ndarray | np.generic) -> ir.DataType:
    is_text = values.dtype == object
    return ir.DataType.STRING if is_text else ir.DataType.from_numpy(values.dtype)


def _constant(values: np.ndarray | np.generic) -> ir.TensorProtocol:
    if values.dtype == object:
        encoded = [text.encode() for text in np.ravel(values)]
        return ir.StringTensor(encoded, shape=ir.Shape(values.shape))
    return ir.tensor(np.asarray(values))


def _lowered(root: Op, given: Mapping[Fed, ir.Value], prefix: str) -> list[ir.Node]:
    """In order of execution. A term that is used twice is computed once."""
    nodes: list[ir.Node] = []
    done = {id(fed): value for fed, value in given.items()}

    def lower(term: Term) -> ir.Value:
        if id(term) not in done:
            assert not isinstance(term, Fed)
            if isinstance(term, Op):
                arguments = list(map(lower, term.arguments))
                domain, _, kind = term.kind.rpartition(".")
                node = ir.node(kind, arguments, term.attributes, domain=domain)
            else:
                node = ir.node("Constant", [], {"value": _constant(term)})
            node.name = node.outputs[0].name = f"{prefix}/{len(nodes)}"
            nodes.append(node)
            done[id(term)] = node.outputs[0]
        return done[id(term)]

    lower(root)
    return nodes


def _free_names(graph: ir.Graph, names: Collection[str]) -> None:
    """Torch names its values "mean" or "view", as a user may name a column."""
    if taken := [value.name for value in (*graph.inputs, *graph.outputs) if value.name in names]:
        raise AcclimateError(
            f"The exported file needs the name {taken[0]!r} itself. Rename that column, and "
            "adapt again."
        )
    for value in [*graph.initializers.values(), *(v for node in graph for v in node.outputs)]:
        if value.name in names:
            value.name = f"model/{value.name}"


def put_in_front(graph: ir.Graph, front: Front) -> None:
    (replaced,) = (value for value in graph.inputs if value.name == front.argument)
    graph.inputs.remove(replaced)
    _free_names(graph, {fed.name for fed in front.inputs})
    given = {
        fed: ir.Value(
            name=fed.name,
            shape=ir.Shape(["batch", *fed.example.shape[1:]]),
            type=ir.TensorType(_type_of(fed.example)),
        )
        for fed in front.inputs
    }
    graph.inputs.extend(given.values())
    nodes = _lowered(front.value, given, "columns")
    graph.insert_before(graph[0], nodes)
    ir.convenience.replace_all_uses_with(replaced, nodes[-1].outputs[0])


def _chosen(probabilities: Fed, decision: Decision, classes: int) -> Op:
    """As `Decision.choose`."""
    if decision.threshold is None:
        scores = op("Mul", probabilities, np.array(decision.weights, np.float32))
    else:
        reaches = op("GreaterOrEqual", probabilities, np.float32(decision.threshold))
        decided = op("Where", reaches, np.float32(2), np.float32(-1))
        scores = op("Where", np.arange(classes) == decision.positive, decided, probabilities)
    return op("ArgMax", scores, axis=1, keepdims=0)


def _actions(probabilities: Fed, chosen: Op, classes: Sequence[str], least: float) -> Op:
    """As `Triage.actions`."""
    axis = np.array([1], np.int64)
    own = op("GatherElements", probabilities, op("Unsqueeze", chosen, axis), axis=1)
    is_sure = op("GreaterOrEqual", op("Squeeze", own, axis), np.float32(min(least, 2)))
    is_known = op("Gather", np.array([name != OTHER for name in classes]), chosen)
    is_accepted = op("Cast", op("And", is_sure, is_known), to=INT64)
    return op("Gather", np.array([REVIEW, ACCEPT], object), is_accepted)


def add_output(
    graph: ir.Graph,
    name: str,
    term: Op,
    given: Mapping[Fed, ir.Value],
    kind: ir.DataType,
    shape: Sequence[object],
) -> None:
    graph.extend(nodes := _lowered(term, given, f"output/{name}"))
    output = nodes[-1].outputs[0]
    output.name, output.shape, output.type = name, ir.Shape(shape), ir.TensorType(kind)
    graph.outputs.append(output)


def add_decisions(
    graph: ir.Graph, decision: Decision, classes: Sequence[str], triage: Triage | None
) -> None:
    probabilities = Fed(PROBABILITIES, np.empty(0, np.float32))
    chosen = _chosen(probabilities, decision, len(classes))
    outputs = {LABEL: op("Gather", np.array(classes, object), chosen)}
    if triage:
        outputs[ACTION] = _actions(probabilities, chosen, classes, triage.least)
    given = {probabilities: graph.outputs[0]}
    for name, term in outputs.items():
        add_output(graph, name, term, given, ir.DataType.STRING, ["batch"])
