"""Adding to the graph that torch exported: raw columns before it, and the label after it."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from onnxscript import ir

from acclimate.errors import AcclimateError
from acclimate.models.operators import Fed, Front, Op, Term, op
from acclimate.tasks.classification.decision import Decision

PROBABILITIES, LABEL = "probabilities", "label"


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
                node = ir.node(term.kind, list(map(lower, term.arguments)), term.attributes)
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
            name=fed.name, shape=ir.Shape(["batch"]), type=ir.TensorType(_type_of(fed.example))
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


def add_label(graph: ir.Graph, decision: Decision, classes: Sequence[str]) -> None:
    probabilities = Fed(PROBABILITIES, np.empty(0, np.float32))
    names = op("Gather", np.array(classes, object), _chosen(probabilities, decision, len(classes)))
    graph.extend(nodes := _lowered(names, {probabilities: graph.outputs[0]}, "decision"))
    label = nodes[-1].outputs[0]
    label.name, label.shape = LABEL, ir.Shape(["batch"])
    label.type = ir.TensorType(ir.DataType.STRING)
    graph.outputs.append(label)
