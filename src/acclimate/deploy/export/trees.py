"""Boosted trees as ONNX's own operator. As matrix products they take tens of kilobytes a row."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from onnxscript import ir

from acclimate.models.heads import Array, Head, TreeArrays

DOMAIN, OPERATOR, VERSION = "ai.onnx.ml", "TreeEnsembleRegressor", 3
"""The version that runtimes most widely have."""
Attributes = dict[str, list[Any]]


def _add_tree(attributes: Attributes, trees: TreeArrays, tree: int) -> None:
    """A split on indicators becomes a chain of nodes, one for each.

    Those lead to one subtree, which onnxruntime allows only by way of their true branches.
    """
    first, paths = len(attributes["nodes_nodeids"]), trees.paths[tree]

    def add_node(mode: str, feature: int = 0, value: float = 0) -> int:
        node = len(attributes["nodes_nodeids"]) - first
        fields = {"treeids": tree, "nodeids": node, "modes": mode, "featureids": int(feature)}
        fields |= {"values": float(value), "truenodeids": 0, "falsenodeids": 0}
        for name, field in fields.items():
            attributes[f"nodes_{name}"].append(field)
        return node

    def add_leaf(leaf: int) -> int:
        node, values = add_node("LEAF"), trees.values[tree, leaf]
        for output in np.flatnonzero(values) if values.any() else [0]:
            fields = {"treeids": tree, "nodeids": node, "ids": int(output)}
            for name, field in (fields | {"weights": float(values[output])}).items():
                attributes[f"target_{name}"].append(field)
        return node

    def add_subtree(leaves: np.ndarray) -> int:
        if len(leaves) == 1:
            return add_leaf(leaves[0])
        own = paths[leaves]
        split = np.flatnonzero((own != 0).all(0) & (own != own[0]).any(0))[0]
        routes = trees.routes[tree, split]
        goes_left = not (routes > 0).any()
        chain = [add_node("BRANCH_GT", flag - 1, 0.5) for flag in trees.indicators[routes != 0]]
        if feature := trees.feature[tree, split]:
            mode = "BRANCH_LEQ" if goes_left else "BRANCH_GT"
            chain.append(add_node(mode, feature - 1, trees.threshold[tree, split, 0]))
        is_taken = (own[:, split] > 0) == goes_left
        otherwise, taken = add_subtree(leaves[~is_taken]), add_subtree(leaves[is_taken])
        for node, following in zip(chain, [*chain[1:], otherwise], strict=True):
            attributes["nodes_truenodeids"][first + node] = taken
            attributes["nodes_falsenodeids"][first + node] = following
        return chain[0]

    real = np.flatnonzero(paths.any(1))  # The others pad the tree to the size of the largest.
    add_subtree(real if len(real) else np.array([0]))


def _attributes(trees: TreeArrays) -> Attributes:
    attributes: Attributes = defaultdict(list)
    for tree in range(len(trees.values)):
        _add_tree(attributes, trees, tree)
    return attributes


@dataclass(eq=False)
class _Placeholder(Head):
    """The operator without its nodes, which would take torch long to trace."""

    def __init__(self, number: int, outputs: int) -> None:
        super().__init__()
        self._facts = {"number": number, "n_targets": outputs}

    def scores(self, features: Array) -> Array:
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::{OPERATOR}",
            (features,),
            dict(self._facts),
            dtype=torch.float32,
            shape=(features.shape[0], self._facts["n_targets"]),
            version=VERSION,
        )


class TreeOperators:
    def __init__(self) -> None:
        self._trees: list[TreeArrays] = []

    def in_place_of_trees(self, head: Head) -> Head:
        """For tracing only."""
        if not isinstance(trees := head.for_tensors(), TreeArrays):
            return replace(head, parts=tuple(map(self.in_place_of_trees, head.parts)))
        self._trees.append(trees)
        return _Placeholder(len(self._trees) - 1, trees.values.shape[2])

    def fill_in(self, model: ir.Model) -> None:
        for node in model.graph:
            if node.op_type == OPERATOR:
                trees = self._trees[node.attributes.pop("number").as_int()]
                for attribute in ir.convenience.convert_attributes(_attributes(trees)):
                    node.attributes[attribute.name] = attribute
                model.opset_imports[DOMAIN] = VERSION
