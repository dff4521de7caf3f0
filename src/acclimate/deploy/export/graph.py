"""Building ONNX graphs.

An exported file has up to three parts: its inputs and their encoding; a core that another library
converts, which is a network's encoder or the user's estimator; and the head with the decisions.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import spox
from onnx.compose import add_prefix
from spox.opset.ai.onnx import v20 as op
from spox.opset.ai.onnx.ml.v3 import tree_ensemble_regressor

from acclimate.data.label_files import OTHER
from acclimate.deploy.endpoint import Endpoint
from acclimate.deploy.export import symbolic as xp
from acclimate.deploy.export.symbolic import Symbol
from acclimate.deploy.operating_point import ACCEPT, REVIEW
from acclimate.errors import AcclimateError
from acclimate.models.heads import Head, TreeNodes, stored_values

OPSETS = {"": 20, "ai.onnx.ml": 3}
"""The first with regular expressions, and the trees that runtimes most widely have."""
Symbols = dict[str, Symbol]
Feeds = Mapping[str, np.ndarray]
"""Values for a file's inputs. Strings are objects."""


def inputs_like(feeds: Feeds, free_axes: Mapping[int, str]) -> Symbols:
    """Declare inputs that take these values, with any length along the batch and the free axes."""
    axes, inputs = {0: "batch", **free_axes}, {}
    for name, values in feeds.items():
        shape = tuple(axes.get(axis, length) for axis, length in enumerate(values.shape))
        inputs[name] = argument(str if values.dtype == object else values.dtype, shape)
    return inputs


def argument(dtype: Any, shape: Sequence[int | str | None]) -> Symbol:
    return Symbol(spox.argument(spox.Tensor(dtype, tuple(shape))))


def check_names(inputs: Iterable[str], reserved: Collection[str]) -> None:
    """Refuse a column whose name the file needs for another input or for an output."""
    if taken := [name for name in inputs if name in reserved]:
        raise AcclimateError(
            f"The exported file needs the name {taken[0]!r} itself. Rename that column, and "
            "adapt again."
        )


def built(inputs: Symbols, outputs: Symbols, prefix: str) -> onnx.ModelProto:
    """Return the graph from the inputs to the outputs, with `prefix` on the names in between."""
    check_names(inputs, outputs)
    sides = [{name: x.variable for name, x in side.items()} for side in (inputs, outputs)]
    return add_prefix(spox.build(*sides), prefix, rename_inputs=False, rename_outputs=False)


def around(
    core: onnx.ModelProto,
    inputs: Symbols,
    arguments: Sequence[Symbol],
    width: int,
    finish: Callable[[Symbol], Symbols],
) -> onnx.ModelProto:
    """Put the `arguments`, computed from `inputs`, before the core, and `finish` after it.

    `finish` is given the core's last output, which is (N, width). The core is changed in place,
    since its weights may be too large to copy.
    """
    graph = add_prefix(core, "model/", inplace=True).graph
    named = {value.name: array for value, array in zip(graph.input, arguments, strict=True)}
    result = argument(np.float32, ("batch", width))
    check_names(inputs, outputs := finish(result))
    front = built(inputs, named, "inputs/").graph
    back = built({graph.output[-1].name: result}, outputs, "head/").graph
    nodes = [*front.node, *graph.node, *back.node]
    opsets = {opset.domain: opset.version for opset in core.opset_import} | OPSETS
    del graph.node[:], graph.input[:], graph.output[:], core.opset_import[:]
    graph.MergeFrom(onnx.GraphProto(node=nodes, input=front.input, output=back.output))
    core.opset_import.extend(onnx.helper.make_opsetid(*opset) for opset in opsets.items())
    return core


class _TreeOperator(TreeNodes):
    """Trees as ONNX's own operator, which is far quicker than their formula."""

    def scores(self, features: Symbol) -> Symbol:
        places, is_leaf = np.arange(len(self.jump)), self.jump == 0
        trees = np.searchsorted(self.roots, places, "right") - 1
        nodes = places - self.roots[trees]
        tests = np.where(self.is_above, "BRANCH_GT", "BRANCH_LEQ")
        lists: dict[str, Any] = {
            "nodes_treeids": trees,
            "nodes_nodeids": nodes,
            "nodes_modes": np.where(is_leaf, "LEAF", tests),
            "nodes_featureids": self.feature,
            "nodes_values": np.where(is_leaf, 0, self.threshold),
            "nodes_truenodeids": np.where(is_leaf, 0, nodes + self.jump),
            "nodes_falsenodeids": np.where(is_leaf, 0, nodes + 1),
            "target_treeids": trees[is_leaf],
            "target_nodeids": nodes[is_leaf],
            "target_ids": self.outputs.argmax(1)[trees[is_leaf]],
            "target_weights": self.value[is_leaf],
        }
        lists, count = {name: one.tolist() for name, one in lists.items()}, self.outputs.shape[1]
        return Symbol(tree_ensemble_regressor(features.variable, n_targets=count, **lists))


def with_tree_operators(head: Head) -> Head:
    """Return the head in a form that takes symbols."""
    if isinstance(trees := head.for_tensors(), TreeNodes):
        return _TreeOperator(**stored_values(trees))
    return replace(head, parts=tuple(map(with_tree_operators, head.parts)))


def with_decisions(outputs: Symbols, endpoint: Endpoint) -> Symbols:
    """Add the `label` of `Decision.choose`, and the `action` of `Triage.actions`.

    Programs unpack a single output, so the label is added only where argmax would be wrong.
    """
    model, triage = endpoint.model, endpoint.point.triage
    if not triage and (not model.classes or model.decision.is_likeliest):
        return outputs
    probabilities, decision = outputs["probabilities"], model.decision
    classes, scores = np.array(model.classes), probabilities * (decision.weights or 1)
    places = np.arange(len(classes))
    if decision.threshold is not None:
        decided = xp.where(probabilities >= decision.threshold, 2, xp.full_like(probabilities, -1))
        scores = xp.where(places == decision.positive, decided, probabilities)
    chosen = Symbol(op.arg_max(scores.variable, axis=1, keepdims=0))
    outputs = outputs | {"label": xp.asarray(classes)[chosen]}
    if triage:
        confidence = xp.sum(xp.where(chosen[:, None] == places, probabilities, 0), axis=1)
        is_accepted = (confidence >= triage.least) & xp.asarray(classes != OTHER)[chosen]
        outputs["action"] = xp.asarray(np.array([REVIEW, ACCEPT]))[is_accepted.astype(np.int64)]
    return outputs
