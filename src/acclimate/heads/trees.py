"""Boosted trees: as LightGBM's own text, and as the arrays that a torch module needs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from acclimate.heads.base import Array, Head, library

ROWS_FOR_THREADS = 2000
TREES_AT_ONCE = 100


def native_rows(
    features: np.ndarray, numbers: np.ndarray, categories: np.ndarray, gaps: np.ndarray
) -> np.ndarray:
    """The numbers, NaN where missing, then each one-hot block as a code. See `Trees`."""
    native = np.empty((len(features), len(numbers) + len(categories)), np.float32)
    native[:, : len(numbers)] = features[:, numbers]
    for place, flag in zip(np.searchsorted(numbers, gaps[:, 0]), gaps[:, 1], strict=True):
        native[features[:, flag] > 0.5, place] = np.nan
    for place, (start, stop) in enumerate(categories, len(numbers)):
        block = features[:, start:stop]
        native[:, place] = np.where(block.any(1), block.argmax(1), np.nan)
    return native


@dataclass(eq=False)
class Trees(Head):
    """With two classes LightGBM scores only the second, and the first's logit is 0."""

    kind = "lightgbm"

    text: str
    outputs: Array
    numbers: Array
    """The positions of the features that are quantities."""
    categories: Array
    """(blocks, 2): the start and stop of each one-hot block."""
    gaps: Array
    """(numbers that may be missing, 2): each one's position, and that of its flag."""

    @cached_property
    def booster(self) -> Any:
        import lightgbm  # Only a model with trees loads it.

        return lightgbm.Booster(model_str=self.text)

    def scores(self, features: Array) -> Array:
        # An adapted head often holds the source-only head's trees, and asks about the same rows.
        asked, answer = getattr(self, "_last", (None, None))
        if asked is features:
            return answer
        answer = np.zeros((len(features), int(self.outputs)), np.float32)
        if len(features):
            rows = native_rows(features, self.numbers, self.categories, self.gaps)
            threads = 1 if len(rows) < ROWS_FOR_THREADS else 0
            raw = self.booster.predict(rows, raw_score=True, num_threads=threads)
            answer[:, -raw.size // len(rows) :] = raw.reshape(len(rows), -1)
        self._last = features, answer
        return answer

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def for_tensors(self) -> "TreeArrays":
        model, flag_of = self.booster.dump_model(), dict(self.gaps.tolist())
        trees, scored, outputs = (
            model["tree_info"],
            model["num_tree_per_iteration"],
            int(self.outputs),
        )
        count, leaves = len(trees), max(2, *(tree["num_leaves"] for tree in trees))
        feature = np.zeros((count, leaves - 1), np.int64)
        threshold = np.zeros((count, leaves - 1, 1))
        paths = np.zeros((count, leaves, leaves - 1), np.int8)
        values = np.zeros((count, leaves, outputs), np.float32)
        routed: list[tuple[int, int, int, int]] = []

        def visit(tree: int, node: dict[str, Any], path: dict[int, int]) -> None:
            if "leaf_value" in node:
                leaf = node.get("leaf_index", 0)
                paths[tree, leaf, list(path)] = list(path.values())
                values[tree, leaf, outputs - scored + tree % scored] = node["leaf_value"]
                return
            split, column = node["split_index"], node["split_feature"]
            if column < len(self.numbers):
                feature[tree, split] = self.numbers[column] + 1
                threshold[tree, split] = node["threshold"]
                if node["missing_type"] == "NaN":
                    way = -1 if node["default_left"] else 1
                    routed.append((tree, split, flag_of[self.numbers[column]] + 1, way))
            else:
                first = self.categories[column - len(self.numbers), 0] + 1
                threshold[tree, split] = -1
                codes = map(int, node["threshold"].split("||"))
                routed.extend((tree, split, first + code, -1) for code in codes)
            visit(tree, node["left_child"], path | {split: 1})
            visit(tree, node["right_child"], path | {split: -1})

        for number, tree in enumerate(trees):
            visit(number, tree["tree_structure"], {})
        of_tree, of_split, indicator, way = np.array(routed, np.int64).reshape(-1, 4).T
        indicators, place = np.unique(indicator, return_inverse=True)
        routes = np.zeros((count, leaves - 1, len(indicators)), np.int8)
        routes[of_tree, of_split, place] = way
        # LightGBM compares in double precision, so a threshold must never be rounded upwards. It
        # parts missing values from all others by a huge one, which their indicator has to outweigh.
        single = threshold.clip(-1e29, 1e29).astype(np.float32)
        single = np.where(single > threshold, np.nextafter(single, np.float32(-np.inf)), single)
        lefts = (paths > 0).sum(2, keepdims=True, dtype=np.float32)
        return TreeArrays(feature, indicators, routes, single, paths, lefts, values)


@dataclass(eq=False)
class TreeArrays(Head):
    """Trees as matrix products, which is also how format 1 stores them.

    A split tests one feature plus a weighted sum of 0/1 indicator features, which expresses sets
    of categories and the way that missing values go. A leaf is reached when every split on its
    path went its way, which is when `paths` (+1 for left, -1 for right) sums to `lefts`.
    """

    kind = "trees"

    feature: Array
    """(trees, splits), counted from 1. Feature 0 is a constant, for splits on indicators alone."""
    indicators: Array
    routes: Array
    threshold: Array
    paths: Array
    lefts: Array
    values: Array

    def scores(self, features: Array) -> Array:
        xp = library(features)
        columns = xp.concatenate([xp.zeros_like(features[:, :1]), features], 1).T
        one, flags, each = xp.ones_like(self.lefts[0, 0]), columns[self.indicators] * 1e30, []
        for start in range(0, len(self.values), TREES_AT_ONCE):
            some = slice(start, start + TREES_AT_ONCE)
            tested = columns[self.feature[some]]
            if len(self.indicators):
                tested = tested + (self.routes[some] * one) @ flags
            left = (tested <= self.threshold[some]) * one
            reached = ((self.paths[some] * one) @ left + 1 - self.lefts[some]).clip(0)
            each.append((xp.swapaxes(reached, 1, 2) @ self.values[some]).sum(0))
        return xp.stack(each).sum(0)
