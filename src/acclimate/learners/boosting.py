"""LightGBM on a table's native categories and missing values, and its trees as tensors."""

from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np
import torch

from acclimate.data.pool import blocks
from acclimate.heads.parts import Trees
from acclimate.learners.feature_set import FeatureSet
from acclimate.runtime.process import release_memory

MOST_ROUNDS, PATIENCE = 300, 10
MOST_TREES = 900
FEATURES_TRIED = 40
MANY_ROWS = 100_000
"""Leaves this full have little noise to average out, so fewer and longer steps do as well."""


@dataclass(frozen=True)
class Boosted:
    head: Trees
    rounds: int


def _native(problem: FeatureSet, rows: np.ndarray) -> np.ndarray:
    """The measured features, NaN where missing, then each one-hot block as a code."""
    assert problem.columns
    numbers, categories = np.flatnonzero(problem.measured), problem.columns.categories
    native = np.empty((len(rows), len(numbers) + len(categories)), np.float32)
    for part in blocks(len(rows), 10_000):
        some = rows[part]
        for value, flag in problem.columns.gaps:
            some[some[:, flag] > 0.5, value] = np.nan
        one_hots = [some[:, start:stop] for start, stop in categories]
        codes = [np.where(block.any(1), block.argmax(1), np.nan) for block in one_hots]
        native[part] = np.column_stack([some[:, numbers], *codes])
    return native


def boost(
    problem: FeatureSet, rounds: int | None = None, held_out: FeatureSet | None = None
) -> Boosted:
    """Train for `rounds`, or until the loss on `held_out` stops falling."""
    release_memory()
    rows, numbers = _native(problem, problem.source), int(problem.measured.sum())
    outputs = 1 if problem.classes == 2 else problem.classes
    rate = 0.1 if outputs == 1 else 0.15  # Each class needs trees of its own.
    settings = {
        "objective": "binary" if outputs == 1 else "multiclass",
        "num_class": outputs,
        "learning_rate": 0.2 if len(rows) >= MANY_ROWS else rate,
        "num_leaves": 15 if len(rows) < 10_000 else 31,
        "min_data_in_leaf": int(np.clip(len(rows) // (5 * problem.classes), 2, 20)),
        "min_data_per_group": int(np.clip(len(rows) // 50, 5, 100)),
        "min_data_in_bin": 1,
        "lambda_l2": 1,
        # Trees that cannot all lean on the same few columns survive a shift in one of them.
        "feature_fraction_bynode": 1 if rows.shape[1] < 3 else 0.7,
        "feature_fraction": min(1, FEATURES_TRIED / rows.shape[1]),
        "max_bin": 63 if len(rows) < 10_000 else 255,
        "seed": problem.seed % 2**31,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": torch.get_num_threads() if rows.size > 1e6 else 1,
        "verbosity": -1,
    }
    data = lightgbm.Dataset(
        rows, problem.labels, categorical_feature=list(range(numbers, rows.shape[1]))
    )
    checks = []
    if held_out:
        settings["early_stopping_round"] = PATIENCE
        settings["early_stopping_min_delta"] = 1e-3
        checks = [data.create_valid(_native(problem, held_out.source), held_out.labels)]
    most = min(MOST_ROUNDS, MOST_TREES // outputs)
    booster = lightgbm.train(settings, data, rounds or most, valid_sets=checks)
    trees = booster.dump_model()["tree_info"]
    return Boosted(_as_head(problem, trees), max(1, len(trees) // outputs))


def _as_head(problem: FeatureSet, trees: list[dict[str, Any]]) -> Trees:
    assert problem.columns
    numbers, flag_of = np.flatnonzero(problem.measured), dict(problem.columns.gaps)
    count, leaves = len(trees), max(2, *(tree["num_leaves"] for tree in trees))
    feature = np.zeros((count, leaves - 1), np.int64)
    threshold = np.zeros((count, leaves - 1, 1))
    paths = np.zeros((count, leaves, leaves - 1), np.int8)
    values = np.zeros((count, leaves, problem.classes), np.float32)
    routes: list[tuple[int, int, int, int]] = []

    def visit(tree: int, node: dict[str, Any], path: dict[int, int]) -> None:
        assert problem.columns
        if "leaf_value" in node:
            leaf, output = node.get("leaf_index", 0), tree % problem.classes
            paths[tree, leaf, list(path)] = list(path.values())
            values[tree, leaf, 1 if problem.classes == 2 else output] = node["leaf_value"]
            return
        split, column = node["split_index"], node["split_feature"]
        if column < len(numbers):
            feature[tree, split], threshold[tree, split] = numbers[column] + 1, node["threshold"]
            if node["missing_type"] == "NaN":
                way = -1 if node["default_left"] else 1
                routes.append((tree, split, flag_of[numbers[column]] + 1, way))
        else:
            first = problem.columns.categories[column - len(numbers)][0] + 1
            threshold[tree, split] = -1
            routes.extend((tree, split, first + int(c), -1) for c in node["threshold"].split("||"))
        visit(tree, node["left_child"], path | {split: 1})
        visit(tree, node["right_child"], path | {split: -1})

    for number, tree in enumerate(trees):
        visit(number, tree["tree_structure"], {})
    of_tree, of_split, indicator, way = np.array(routes, np.int64).reshape(-1, 4).T
    indicators, place = np.unique(indicator, return_inverse=True)
    head = Trees(count, leaves, len(indicators), problem.classes)
    head.routes.numpy()[of_tree, of_split, place] = way
    # LightGBM compares in double precision, so a threshold must never be rounded upwards. It
    # parts missing values from all others by a huge one, which their indicator has to outweigh.
    single = threshold.clip(-1e29, 1e29).astype(np.float32)
    single = np.where(single > threshold, np.nextafter(single, np.float32(-np.inf)), single)
    arrays = {"feature": feature, "indicators": indicators, "threshold": single, "paths": paths}
    arrays |= {"lefts": (paths > 0).sum(2, keepdims=True), "values": values}
    for name, array in arrays.items():
        head.get_buffer(name).copy_(torch.from_numpy(array))
    return head
