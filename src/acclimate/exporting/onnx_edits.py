"""Adding to the graph that torch exported: raw columns before it, and the decisions after it."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from onnxscript import ir

from acclimate.data.sheets import OTHER
from acclimate.errors import AcclimateError
from acclimate.models.operators import Fed, Front, Op, Term, op
from acclimate.predicting.triage import ACCEPT, REVIEW, Triage
from acclimate.tasks.classification.decision import Decision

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
