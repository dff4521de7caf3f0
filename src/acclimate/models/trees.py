"""Decision trees as flat lists of nodes, which both torch and ONNX can run.

LightGBM splits on sets of categories, and knows which way a missing value goes. Here each of those
becomes a chain of plain tests on the 0/1 features that flag a category or a gap.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Node(NamedTuple):
    """Goes `jump` nodes on if `(feature > threshold) == is_above`, and otherwise to the next one.

    With the defaults it always stays where it is, which makes it a leaf.
    """

    feature: int = 0
    threshold: float = np.inf
    is_above: bool = False
    jump: int = 0
    value: float = 0.0


Tree = list[Node]


def branch(flags: Sequence[int], passed: Tree, failed: Tree, *test: Node) -> Tree:
    """Return a tree that goes to `passed` if any 0/1 feature in `flags` is set, or `test` holds."""
    tests = [*(Node(flag, 0.5, True) for flag in flags), *test]
    chain = [node._replace(jump=len(tests) - n + len(failed)) for n, node in enumerate(tests)]
    return chain + failed + passed


def from_lightgbm(tree: dict[str, Any], starts: Sequence[int], flags: dict[int, int]) -> Tree:
    """Translate one tree of `Booster.dump_model`.

    `starts` has the first feature of each of LightGBM's columns. `flags` has, for each feature
    that may be missing, the feature that flags it.
    """
    if "leaf_value" in tree:
        return [Node(value=tree["leaf_value"])]
    left, right = (from_lightgbm(tree[f"{s}_child"], starts, flags) for s in ("left", "right"))
    feature, threshold = starts[tree["split_feature"]], tree["threshold"]
    if tree["decision_type"] == "==":
        return branch([feature + int(code) for code in threshold.split("||")], left, right)
    gap = [flags[feature]] if feature in flags else []
    # A column that had no gaps in training reads a gap as 0.
    if tree["default_left"] if tree["missing_type"] == "NaN" else threshold >= 0:
        return branch(gap, left, right, Node(feature, threshold))
    return branch(gap, right, left, Node(feature, threshold, is_above=True))


def as_arrays(trees: Sequence[Tree]) -> list[np.ndarray]:
    """Return an array for each field of `Node`, then the roots, then the longest path's steps."""
    nodes = (node for tree in trees for node in tree)
    feature, exact, is_above, jump, value = map(np.array, zip(*nodes, strict=True))
    depths = np.zeros_like(jump)
    for node in np.flatnonzero(jump)[::-1]:
        depths[node] = max(depths[node + 1], depths[node + jump[node]]) + 1
    # LightGBM compares in double precision, so a threshold must never be rounded upwards.
    with np.errstate(over="ignore"):
        single = exact.astype(np.float32)
        single = np.where(single > exact, np.nextafter(single, np.float32(-np.inf)), single)
    roots = np.cumsum([0, *map(len, trees[:-1])])
    return [feature, single, is_above, jump, value, roots, np.arange(depths.max() or 1)]
