"""Checks of the indices in a stored model, which compiled code uses without checking them.

scikit-learn, SciPy, LightGBM and XGBoost assume that a tree's children and features exist. With a
damaged file they crash the process or never return, so each check here raises `Damaged` first.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from acclimate.models.user_estimator.columns import parts_of

_LIGHTGBM_SPLITS = ("split_feature", "threshold", "decision_type", "left_child", "right_child")
_LIGHTGBM_STATISTICS = ("split_gain", "internal_value", "internal_weight", "internal_count")
_LIGHTGBM_FRACTIONS = ("threshold", "_gain", "_value", "_weight", "_const", "_coeff")
_UBJSON_NUMBERS = {"i": "i1", "I": ">i2", "l": ">i4", "L": ">i8", "d": ">f4", "D": ">f8"}
_UBJSON_NUMBERS |= {"U": "u1", "u": ">u2", "m": ">u4", "M": ">u8"}


class Damaged(Exception):
    """A stored model's arrays do not fit together."""


@contextmanager
def _as_damage() -> Iterator[None]:
    """Report an entry that is missing or unreadable, and what a library's own check finds."""
    try:
        yield
    except LookupError as error:
        raise Damaged(f"an entry is missing ({error})") from error
    except (ValueError, OverflowError) as error:
        raise Damaged(str(error).rstrip(".")) from error


def _require(holds: Any, what: str) -> None:
    if not (holds.all() if isinstance(holds, np.ndarray) else holds):
        raise Damaged(what)


def _within(positions: Any, count: Any, what: str) -> None:
    positions = np.asarray(positions)
    _require((positions >= 0) & (positions < count), f"{what} does not exist")


def _check_tree(left: Any, right: Any, nodes: int, features: Any, width: int) -> None:
    """Check the splits of a tree whose root is node 0. With one parent a node, there is no loop."""
    children = np.concatenate([[0], left, right])
    _within(children, nodes, "a tree leads to a node that")
    _require(len(np.unique(children)) == len(children), "a tree leads to one node twice")
    _within(features, width, "a tree tests a feature that")


def _check_decision_tree(tree: Any) -> None:
    _require(0 < tree.node_count == tree.capacity, "a tree has the wrong number of nodes")
    splits = tree.children_left != -1
    left, right = tree.children_left[splits], tree.children_right[splits]
    _check_tree(left, right, tree.node_count, tree.feature[splits], tree.n_features)


def _check_histogram_trees(model: Any) -> None:
    bins, width = model._bin_mapper, model.n_features_in_
    _require(len(bins.is_categorical_) == width, "the trees and their bins differ in features")
    if (encoder := model._preprocessor) is not None:
        made = sum(place.stop - place.start for place in encoder.output_indices_.values())
        _require(made == width, "the trees and their encoder differ in features")
    for tree in (tree for trees in model._predictors for tree in trees):
        splits, sets = tree.nodes[tree.nodes["is_leaf"] == 0], tree.raw_left_cat_bitsets
        _check_tree(splits["left"], splits["right"], len(tree.nodes), splits["feature_idx"], width)
        by_set = splits[splits["is_categorical"] != 0]
        _within(by_set["bitset_idx"], len(sets), "a tree tests a set of categories that")
        is_known = sets.shape[1] == 8 and bins.is_categorical_[by_set["feature_idx"]]
        _require(is_known, "a tree tests categories that do not exist")


def _check_neighbour_tree(tree: Any) -> None:
    data, order, nodes, bounds, _, _, count, *_, metric, _ = tree.__getstate__()
    sides = 2 if type(tree).__name__.startswith("KD") else 1
    shapes = len(order), len(nodes), bounds.shape
    _require(shapes == (len(data), count, (sides, count, data.shape[1])), "sizes do not match")
    _within(order, len(data), "a search tree lists a row that")
    _within([nodes["idx_start"], nodes["idx_end"]], len(data) + 1, "a search tree lists a row that")
    last_children = 2 * np.flatnonzero(nodes["is_leaf"] == 0) + 2
    _within([0, *last_children], count, "a search tree leads to a node that")
    metric._validate_data(data)
    matrix = metric.__getstate__()[2]
    _require(matrix.shape[0] == matrix.shape[1], "a distance's matrix is not square")


def _check_support_vectors(model: Any) -> None:
    counts, vectors = model._n_support, len(model.support_)
    classes = len(model.classes_) if hasattr(model, "classes_") else 2
    pairs = classes * (classes - 1) // 2
    found = model._dual_coef_.shape, len(model._intercept_), len(counts)
    fits = found == ((classes - 1, vectors), pairs, classes)
    fits &= len(model._probA) == len(model._probB) and len(model._probA) in (0, pairs)
    if hasattr(model, "classes_"):
        fits &= counts.min() >= 0 and counts.sum() == vectors
    if model.kernel == "precomputed" or callable(model.kernel):
        _within(model.support_, model.shape_fit_[0], "a support vector is a row that")
    else:
        fits &= model.support_vectors_.shape == (vectors, model.n_features_in_)
    _require(fits, "the support vectors and their weights do not match")


@_as_damage()
def check_parts(estimator: Any) -> None:
    """Check an estimator that has been built from a file, before it is first called."""
    from scipy.interpolate import BSpline
    from sklearn.ensemble._forest import BaseForest
    from sklearn.ensemble._gb import BaseGradientBoosting
    from sklearn.neighbors import BallTree, KDTree
    from sklearn.tree._tree import Tree

    for part in parts_of(estimator):
        held = getattr(part, "__dict__", {})
        if isinstance(part, Tree):
            _check_decision_tree(part)
        elif isinstance(part, KDTree.__bases__ + BallTree.__bases__):
            _check_neighbour_tree(part)
        elif isinstance(part, BSpline):
            BSpline(part.t, part.c, part.k)  # Only its constructor checks the knots.
        elif sparse.issparse(part) and hasattr(part, "check_format"):
            part.check_format(full_check=True)
        elif "_predictors" in held and "_bin_mapper" in held:
            _check_histogram_trees(part)
        elif "_dual_coef_" in held:
            _check_support_vectors(part)
        elif "_fit_X" in held and "_y" in held and "classes_" in held and not part.outputs_2d_:
            _require(len(part._y) == part._fit_X.shape[0], "some neighbours have no class")
            _within(part._y, len(part.classes_), "a neighbour has a class that")
        # Only the outermost of these compares the width of its input with its own.
        if "tree_" in held or isinstance(part, BaseForest | BaseGradientBoosting):
            for tree in (one for one in parts_of(part) if isinstance(one, Tree)):
                _require(tree.n_features <= part.n_features_in_, "a tree has too many features")
        if isinstance(part, BaseGradientBoosting) and "estimators_" in held:
            outputs = part._raw_predict_init(np.zeros((1, part.n_features_in_))).shape[1]
            _require(part.estimators_.shape[1] == outputs, "there are trees for too many classes")


def _entries(lines: str) -> dict[str, str]:
    pairs = [line.partition("=")[::2] for line in lines.split("\n") if line]
    _require(len(entries := dict(pairs)) == len(pairs), "a line appears twice")
    return entries


def _check_lightgbm_tree(lines: str, width: int) -> None:
    _require(re.fullmatch(r"Tree=\d+\n(\w+=.*\n)+\n+", lines), "a tree is cut or misplaced")
    tree = _entries(lines)
    float(tree.get("shrinkage", 1))

    def numbers(name: str, count: Any) -> np.ndarray:
        _require(len(words := tree[name].split()) == count, f"a tree has a wrong number of {name}")
        return np.array(words, float if name.endswith(_LIGHTGBM_FRACTIONS) else np.int64)

    leaves, sets = int(tree.get("num_leaves", 0)), int(tree.get("num_cat", 0))
    _require(leaves > 0 and sets >= 0, "a tree has no leaves")
    numbers("leaf_value", leaves)
    feature, threshold, kind, left, right = (numbers(name, leaves - 1) for name in _LIGHTGBM_SPLITS)
    if leaves > 1:
        for name in (*_LIGHTGBM_STATISTICS, "leaf_weight", "leaf_count"):
            numbers(name, leaves - (name in _LIGHTGBM_STATISTICS))
    # Leaves are numbered -1, -2 and so on. Here they follow the splits.
    _require(np.maximum(left, right) < leaves - 1, "a tree leads to a node that does not exist")
    left, right = (np.where(side < 0, leaves - 2 - side, side) for side in (left, right))
    _check_tree(left, right, 2 * leaves - 1, feature, width)
    _within(threshold[kind % 2 == 1], sets, "a tree tests a set of categories that")
    if sets:
        ends = numbers("cat_boundaries", sets + 1)
        _require(np.diff(ends, prepend=0) >= 0, "a tree's sets of categories overlap")
        _require(numbers("cat_threshold", ends[-1]) % 1 == 0, "a set of categories is malformed")
    if int(tree.get("is_linear", 0)):
        numbers("leaf_const", leaves)
        _within(counts := numbers("num_features", leaves), width + 1, "a leaf uses a feature that")
        numbers("leaf_coeff", counts.sum())
        _within(numbers("leaf_features", counts.sum()), width, "a leaf uses a feature that")


@lru_cache(maxsize=1)  # The models of a run often hold the same trees.
@_as_damage()
def check_lightgbm(text: str) -> None:
    """Check LightGBM's text of a model, before LightGBM parses it."""
    body, _, notes = text.partition("end of trees\n")
    first, *trees = re.split(r"(?m)^(?=Tree=)", body)
    header = _entries(first)
    sizes = list(map(int, header["tree_sizes"].split()))
    found = [len(tree.encode()) for tree in trees]
    _require(notes and sizes == found, "a tree is cut or misplaced")
    counts = [header["num_tree_per_iteration"], *re.findall(r"num_class[=:](\S*)", first)]
    fits = len(set(counts)) == 1 and int(counts[0]) > 0 and len(trees) % int(counts[0]) == 0
    _require(fits, "the trees do not match the number of classes")
    _require(header.get("objective", "none").strip(), "the objective is missing")
    settings = notes.partition("\nparameters:\n")[2].partition("end of parameters")[0]
    _require(re.fullmatch(r"(\[\w+: .*\]\n|\n)*", settings), "the parameters are cut off")
    for tree in trees:
        _check_lightgbm_tree(tree, int(header["max_feature_idx"]) + 1)


def _ubjson(stream: io.BytesIO, mark: str = "") -> Any:
    """Read the next value in the binary form of JSON that XGBoost writes."""

    def take(word: bytes) -> bool:
        is_next = stream.read(1) == word
        stream.seek(is_next - 1, io.SEEK_CUR)
        return is_next

    def numbers(mark: str, count: int) -> np.ndarray:
        kind = np.dtype(_UBJSON_NUMBERS[mark])
        return np.frombuffer(stream.read(count * kind.itemsize), kind, count)

    mark = mark or stream.read(1).decode()
    if mark == "{":
        entries = {}
        while not take(b"}"):
            name = _ubjson(stream, "S")
            entries[name] = _ubjson(stream)
        return entries
    if mark == "[":
        kind = stream.read(1).decode() if take(b"$") else ""
        _require(take(b"#"), "a list has no length")
        count = _ubjson(stream)
        return numbers(kind, count) if kind else [_ubjson(stream) for _ in range(count)]
    if mark == "S":
        return stream.read(_ubjson(stream)).decode()
    constants = {"Z": None, "T": True, "F": False}
    return constants[mark] if mark in constants else numbers(mark, 1).item()


def _check_xgboost_tree(tree: dict[str, Any], width: int, outputs: int) -> None:
    count, splits = int(tree["tree_param"]["num_nodes"]), tree["left_children"] != -1
    _require(len(splits) == count, "a tree has the wrong number of nodes")
    leaf_size = int(tree["tree_param"]["size_leaf_vector"])
    fits = leaf_size in (0, 1) or (leaf_size == outputs and len(tree["base_weights"]) > count)
    _require(fits, "a tree scores a class that does not exist")
    left, features = tree["left_children"][splits], tree["split_indices"][splits]
    # Its quickest code takes the right child for the node after the left one.
    for right in (tree["right_children"][splits], left + 1):
        _check_tree(left, right, count, features, width)
    _within(tree["parents"][1:] & 0x7FFFFFFF, count, "a node has a parent that")
    starts, sizes = tree["categories_segments"], tree["categories_sizes"]
    by_set = np.array_equal(tree["categories_nodes"], np.flatnonzero(tree["split_type"]))
    _require(by_set and len(starts) == len(tree["categories_nodes"]), "a split has no categories")
    _within([starts, sizes, starts + sizes], len(tree["categories"]) + 1, "a set of categories")
    _within(tree["categories"], 2**24, "a tree tests a category that")


@_as_damage()
def check_xgboost(content: bytes) -> None:
    """Check XGBoost's serialised model, before XGBoost parses it."""
    learner = _ubjson(io.BytesIO(content))["Model"]["learner"]
    sizes, booster = learner["learner_model_param"], learner["gradient_booster"]
    width = int(sizes["num_feature"])
    outputs = max(int(sizes["num_class"]), int(sizes["num_target"]))
    model = booster.get("gbtree", booster)["model"]  # DART wraps its trees.
    if "trees" not in model:
        _require(len(model["weights"]) == (width + 1) * outputs, "some weights are missing")
        return
    trees = model["trees"]
    _require([tree["id"] for tree in trees] == list(range(len(trees))), "a tree is misplaced")
    _within(model["tree_info"], outputs, "a tree scores a class that")
    _within(model.get("iteration_indptr", []), len(trees) + 1, "a round has a tree that")
    _require(len(booster.get("weight_drop", trees)) == len(trees), "some weights are missing")
    if (known := model.get("cats")) and known["enc"]:
        counts = [
            len(one["offsets"][1:] if "offsets" in one else one["values"]) for one in known["enc"]
        ]
        ends = np.array_equal(known["feature_segments"], np.cumsum([0, *counts]))
        _require(ends and len(counts) == width, "the categories do not match the features")
        _within(known["sorted_idx"], np.repeat(counts, counts), "a listed category")
        for one in known["enc"]:
            starts = [0, *one.get("offsets", ()), len(one["values"])]
            _require(np.diff(starts) >= 0, "the names of the categories overlap")
    for tree in trees:
        _check_xgboost_tree(tree, width, outputs)
