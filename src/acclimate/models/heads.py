"""What every head shares. Its formula is written once, and runs on NumPy arrays or on tensors."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import numpy as np

# What every head shares. Its formula is written once, and runs on NumPy arrays or on tensors.

Array: TypeAlias = Any
"""A NumPy array, or a tensor where `deep.head_module` has made the head into a module."""
BLOCK = 4096
LEAST_PROBABILITY = 1e-12


@dataclass(eq=False)
class Head(ABC):
    """Its fields are arrays, which are saved under their names. It is never changed once made."""

    kind: ClassVar[str]
    """Its name in model.json."""

    parts: "tuple[Head, ...]" = field(default=(), kw_only=True)
    """The heads that it builds on."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "parts" and not isinstance(value, str | None):
                is_real = np.asarray(value).dtype.kind == "f"
                setattr(self, name, np.asarray(value, np.float32 if is_real else None))

    @abstractmethod
    def scores(self, features: Array) -> Array:
        """float32 (N, features) to (N, outputs): for classes, their logits."""

    def for_tensors(self) -> "Head":
        """The same function, with a formula that tensors can follow."""
        return self

    def all_scores(self, features: np.ndarray) -> np.ndarray:
        """For any number of rows, a block at a time."""
        features = np.asarray(features, np.float32)
        blocks = np.split(features, range(BLOCK, len(features), BLOCK))
        return np.concatenate([self.scores(block) for block in blocks], dtype=np.float32)

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        return softmax(self.all_scores(features))


def library(array: Array) -> Any:
    """Return NumPy, ndonnx or torch. Formulas use only the functions that all three spell alike."""
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return sys.modules["torch"]


def softmax(logits: Array) -> Array:
    if not isinstance(logits, np.ndarray):
        return logits.softmax(1)
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def logarithm(probabilities: Array) -> Array:
    return library(probabilities).log(probabilities.clip(LEAST_PROBABILITY))


def padded(rows: Array, width: int, value: float = 0) -> Array:
    """With columns of `value` added, up to `width`."""
    xp = library(rows)
    column = xp.full_like(rows[:, :1], value)
    return xp.concatenate([rows, *[column] * (width - rows.shape[1])], 1)


def on_sphere(rows: Array, height: Array = 1) -> Array:
    """Onto a unit sphere, from a plane `height` above its centre.

    That keeps an item's distance from the centre, which a bare normalisation would lose. With few
    features the distance is most of the signal.
    """
    lifted = padded(rows / height, rows.shape[1] + 1, 1)
    return lifted / library(rows).sqrt((lifted * lifted).sum(1))[:, None]


def compressed(deviations: Array) -> Array:
    """Linear near zero and logarithmic beyond, so that one wild cell decides nothing."""
    return 2 * library(deviations).arcsinh(deviations / 2)


# Heads whose scores are added up, as a number's are.


@dataclass(eq=False)
class Blend(Head):
    """A weighted sum of its parts' scores, with the features in new units first."""

    kind = "blend"

    weights: Array = (1.0,)
    scales: Array | None = None
    """One for each feature, as `offsets`."""
    offsets: Array | None = None

    def scores(self, features: Array) -> Array:
        if self.scales is not None and self.offsets is not None:
            features = features * self.scales + self.offsets
        each = [self.weights[n] * part.scores(features) for n, part in enumerate(self.parts)]
        return library(features).stack(each).sum(0)


# A head for each group of the target, and a gate that tells an item's group from its features.


def gate_inputs(features: Array, centre: Array, scale: Array) -> Array:
    """Absolute values expose groups that differ in spread."""
    deviations = compressed((features - centre) * scale)
    return library(features).concatenate([deviations, abs(deviations)], 1)


@dataclass(eq=False)
class Gated(Head):
    """Its first part is the gate. Going by features, it needs no group's name to predict."""

    kind = "gated"

    centre: Array
    scale: Array

    def scores(self, features: Array) -> Array:
        gate, *heads = self.parts
        shares = softmax(gate.scores(gate_inputs(features, self.centre, self.scale)))
        each = [shares[:, n : n + 1] * head.scores(features) for n, head in enumerate(heads)]
        return library(features).stack(each).sum(0)


# The head that `update` fits: earlier heads, corrected near the items that the user labelled.

SPACES, WIDTHS = 3, 2
KERNELS = 1 + SPACES * (1 + WIDTHS)
SOFTNESS = 0.02
"""Scores below this share of an even split are bent towards zero instead of crossing it."""


def as_logits(scores: Array) -> Array:
    """Scores are probabilities that a correction may have pushed below zero. Order is kept."""
    xp, scaled = library(scores), scores * (scores.shape[1] / SOFTNESS)
    if hasattr(xp, "nn"):
        return logarithm(xp.nn.functional.softplus(scaled))
    return logarithm(xp.logaddexp(scaled, 0))


def votes(heads: Sequence[Head], features: Array, classes: int) -> Array:
    """(N, heads, classes) probabilities. Classes that a head lacks come last."""
    each = [padded(softmax(head.scores(features)), classes) for head in heads]
    return library(features).stack(each, 1)


@dataclass(eq=False)
class GaussianProcessHead(Head):
    """Its parts give the prior mean, and the anchors are the labelled items."""

    kind = "taught"

    centre: Array
    scale: Array
    axes: Array
    """(SPACES, features, components)."""
    anchors: Array
    sharpnesses: Array
    """(SPACES, WIDTHS), of the radial kernels."""
    usual_votes: Array
    anchor_votes: Array
    trust: Array = 0.0
    """(parts, 1)."""
    corrections: Array = 0.0
    """(KERNELS, anchors, classes)."""
    bias: Array = 0.0
    sharpness: Array = 1.0

    def kernels(self, features: Array, votes: Array) -> Iterator[Array]:
        """(N, anchors) likenesses: by the parts' votes, then linear and radial in each space."""
        yield (votes.reshape(-1, len(self.usual_votes)) - self.usual_votes) @ self.anchor_votes.T
        placed = compressed((features - self.centre) * self.scale)
        for space in range(SPACES):
            points, anchors = placed @ self.axes[space], self.anchors[space]
            products = points @ anchors.T
            yield products
            squares = (points**2).sum(1)[:, None] + (anchors**2).sum(1) - 2 * products
            for width in range(WIDTHS):
                yield library(features).exp(-self.sharpnesses[space, width] * squares.clip(0))

    def scores(self, features: Array) -> Array:
        prior = votes(self.parts, features, len(self.bias))
        scores = (prior * self.trust).sum(1) + self.bias
        for number, kernel in enumerate(self.kernels(features, prior)):
            scores = scores + kernel @ self.corrections[number]
        return self.sharpness * as_logits(scores)


# The head that the self-training ensemble is distilled into.


def signed_root(features: Array, rooted: Array) -> Array:
    """A square root where `rooted` is positive. Within that much of zero it stays linear."""
    xp = library(features)
    return features / xp.sqrt(xp.where(rooted > 0, abs(features) + rooted, 1))


def kernel_basis(points: Array, landmarks: Array, sharpness: Array) -> Array:
    xp = library(points)
    return xp.concatenate([points, xp.exp((points @ landmarks.T - 1) * sharpness)], 1)


@dataclass(eq=False)
class KernelHead(Head):
    """Project onto a unit sphere, then score linearly and by nearby landmarks.

    The landmarks let it follow class boundaries that a neighbour graph found, while still
    predicting each item on its own.
    """

    kind = "sphere"

    rooted: Array
    centre: Array
    projection: Array
    landmarks: Array
    sharpness: Array
    weight: Array
    bias: Array

    def scores(self, features: Array) -> Array:
        points = on_sphere((signed_root(features, self.rooted) - self.centre) @ self.projection)
        return kernel_basis(points, self.landmarks, self.sharpness) @ self.weight.T + self.bias


# Linear heads.


@dataclass(eq=False)
class Linear(Head):
    kind = "plain"

    weight: Array
    """(outputs, features)."""
    bias: Array

    def scores(self, features: Array) -> Array:
        return features @ self.weight.T + self.bias


@dataclass(eq=False)
class BoundedLinear(Linear):
    """It does not extrapolate without limit, so one wild cell has a bounded say."""

    kind = "linear"

    low: Array
    high: Array
    centre: Array

    def scores(self, features: Array) -> Array:
        xp = library(features)
        return super().scores(xp.minimum(xp.maximum(features, self.low), self.high) - self.centre)


# A head that reads quantities by their order of magnitude.


def on_log_scale(features: Array, units: Array) -> Array:
    """Linear within a unit of zero and logarithmic beyond. A unit of 0 leaves a feature alone."""
    xp = library(features)
    return xp.where(units > 0, xp.arcsinh(features / xp.where(units > 0, units, 1)), features)


@dataclass(eq=False)
class LogScale(Head):
    kind = "log scale"

    units: Array

    def scores(self, features: Array) -> Array:
        return self.parts[0].scores(on_log_scale(features, self.units))


# Heads combined, rescaled or recalibrated.


@dataclass(eq=False)
class Mixture(Head):
    """A weighted mean of its parts' probabilities, with new units before and new odds after."""

    kind = "mixture"

    weights: Array = (1.0,)
    scales: Array | None = None
    """(K, features), as `offsets`. The probabilities are averaged over the K changes of units."""
    offsets: Array | None = None
    sharpness: Array = 1.0
    log_odds: Array = 0.0

    def scores(self, features: Array) -> Array:
        xp, versions = library(features), [features]
        if self.scales is not None and self.offsets is not None:
            versions = [
                features * self.scales[n] + self.offsets[n] for n in range(len(self.scales))
            ]
        each = [
            self.weights[number] * softmax(part.scores(rows))
            for rows in versions
            for number, part in enumerate(self.parts)
        ]
        return self.sharpness * logarithm(xp.stack(each).sum(0) / len(versions)) + self.log_odds


# A head that can also answer "none of these".

NEIGHBOURS = 5


def _largest(rows: Array, count: int) -> tuple[Array, Array]:
    """Each row's `count` largest values, and their positions."""
    if not isinstance(rows, np.ndarray):
        return rows.topk(count)
    positions = np.argpartition(rows, -count, 1)[:, -count:]
    return np.take_along_axis(rows, positions, 1), positions


def gap(cosines: Array) -> Array:
    """The squared tangent of the mean angle, which grows both near 0 and near 90 degrees."""
    return (cosines.mean(1).clip(1e-3) ** -2 - 1).clip(1e-6)


@dataclass(eq=False)
class Novelty(Head):
    """Its N scores lie from 0 to 1. Past a half, an item is of no known class.

    An item inherits the two signs of a known class, closeness and claims, from the landmarks
    around it. Far from every landmark it has only its own closeness to the class means.
    """

    kind = "novelty"

    centre: Array
    scale: Array
    axes: Array
    height: Array
    means: Array
    landmarks: Array
    signs: Array
    usual_gap: Array
    inherited: Array
    most_closeness: Array
    weights: Array
    bias: Array

    def scores(self, features: Array) -> Array:
        xp = library(features)
        points = on_sphere(
            compressed((features - self.centre) * self.scale) @ self.axes, self.height
        )
        cosines, nearest = _largest(points @ self.landmarks.T, min(NEIGHBOURS, len(self.landmarks)))
        trust = (self.usual_gap / gap(cosines)).clip(max=1)
        around, share = self.signs[nearest].mean(1), self.inherited * trust
        closeness = share * around[:, 0] + (1 - share) * xp.amax(points @ self.means.T, 1)
        signs = xp.stack([xp.minimum(closeness, self.most_closeness), trust * around[:, 1]], 1)
        return (1 + xp.tanh(((signs * self.weights).sum(1) + self.bias) / 2)) / 2


@dataclass(eq=False)
class OpenSet(Head):
    """Its parts are a head and a `Novelty`, which takes its share of the probability."""

    kind = "open-set"

    marker: Array
    """1 for the class (other), and 0 for the rest."""

    def scores(self, features: Array) -> Array:
        known = padded(softmax(self.parts[0].scores(features)), len(self.marker))
        novelty = self.parts[1].scores(features)[:, None]
        return logarithm((1 - novelty) * known + novelty * self.marker)


# The head of the user's own estimator.


@dataclass(eq=False)
class OwnScores(Head):
    """`WithOwnScores` puts the estimator's scores last among the features, and this reads them."""

    kind = "own scores"

    outputs: Array

    def scores(self, features: Array) -> Array:
        return features[:, -int(self.outputs) :]


# The head that `update` fits for a number: earlier heads reweighted, and their residuals.

FURTHEST = 4
"""Deviations from the target's centre, beyond which a value counts no more."""


def placed(features: Array, centre: Array, scale: Array) -> Array:
    return ((features - centre) * scale).clip(-FURTHEST, FURTHEST)


def radial(points: Array, anchors: Array, sharpness: Array) -> Array:
    squares = (points**2).sum(1)[:, None] + (anchors**2).sum(1) - 2 * points @ anchors.T
    return library(points).exp(-sharpness * squares.clip(0))


@dataclass(eq=False)
class ResidualHead(Head):
    """The mean of a Gaussian process. The anchors are the labelled items."""

    kind = "residual"

    prior: Array
    """The parts' weights before any label, from which a later update starts again."""
    slopes: Array
    """Their weights now."""
    bias: Array
    centre: Array
    scale: Array
    linear: Array
    anchors: Array
    sharpness: Array
    corrections: Array
    """One for each anchor."""

    def scores(self, features: Array) -> Array:
        votes = library(features).concatenate([part.scores(features) for part in self.parts], 1)
        points = placed(features, self.centre, self.scale)
        nearby = radial(points, self.anchors, self.sharpness) @ self.corrections
        return (votes @ self.slopes + self.bias + points @ self.linear + nearby)[:, None]


# Boosted trees: as LightGBM's own text, and as the arrays that a torch module needs.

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


# Every kind of head, and the description and values from which one is rebuilt.

_HEADS: list[type[Head]] = [
    Linear,
    BoundedLinear,
    Trees,
    TreeArrays,
    KernelHead,
    LogScale,
    Gated,
    Mixture,
    GaussianProcessHead,
    Novelty,
    OpenSet,
    Blend,
    ResidualHead,
    OwnScores,
]
HEADS = {head.kind: head for head in _HEADS}


def description(head: Head) -> dict[str, Any]:
    return {"kind": head.kind, "parts": list(map(description, head.parts))}


def own_values(head: Head) -> dict[str, Any]:
    """Its arrays and texts, without its parts'."""
    named = {field.name: getattr(head, field.name) for field in fields(head)}
    return {name: value for name, value in named.items() if name != "parts" and value is not None}


def all_values(head: Head, prefix: str) -> dict[str, Any]:
    values = {prefix + name: value for name, value in own_values(head).items()}
    for number, part in enumerate(head.parts):
        values |= all_values(part, f"{prefix}parts.{number}.")
    return values


def rebuilt(described: Mapping[str, Any], values: Mapping[str, Any], prefix: str) -> Head:
    kind = HEADS[described["kind"]]
    parts = tuple(
        rebuilt(part, values, f"{prefix}parts.{number}.")
        for number, part in enumerate(described.get("parts", ()))
    )
    names = [field.name for field in fields(kind) if prefix + field.name in values]
    return kind(parts=parts, **{name: values[prefix + name] for name in names})
