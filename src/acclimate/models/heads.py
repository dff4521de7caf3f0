"""Heads: the fitted functions from features to scores, and how they are saved.

Each head's formula is written once, against the array API. It runs on NumPy arrays to predict, on
torch tensors inside `Classifier.module`, and on `deploy.export.symbolic` to build an ONNX graph.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import cycle, starmap
from operator import mul
from typing import Any, ClassVar, TypeAlias, dataclass_transform

import numpy as np

from acclimate.models.trees import as_arrays, from_lightgbm

Array: TypeAlias = Any
"""An array, a tensor or a symbol. Only operators and the functions of `library` suit all three."""
BLOCK = 4096
"""How many rows are worked on at once."""
LEAST_PROBABILITY = 1e-12
HEADS: "dict[str, type[Head]]" = {}
"""Every kind of head, by its name in model.json."""


@dataclass_transform(eq_default=False, field_specifiers=(field,))
@dataclass(eq=False)
class Head(ABC):
    """Each subclass is a dataclass of arrays, which are saved under the names of its fields.

    A head is never changed once made.
    """

    kind: ClassVar[str]
    """Its name in model.json."""
    parts: "tuple[Head, ...]" = field(default=(), kw_only=True)
    """The heads that it builds on."""

    def __init_subclass__(cls, kind: str = "") -> None:
        dataclass(cls, eq=False)
        if kind:
            cls.kind, HEADS[kind] = kind, cls

    def __post_init__(self) -> None:
        for name, value in stored_values(self).items():
            if not isinstance(value, str):
                is_real = np.asarray(value).dtype.kind == "f"
                setattr(self, name, np.asarray(value, np.float32 if is_real else None))

    @abstractmethod
    def scores(self, features: Array) -> Array:
        """Map float32 (N, features) to (N, outputs). For classes, those are logits."""

    def for_tensors(self) -> "Head":
        """Return the same function as a head whose formula needs no other library."""
        return self

    def all_scores(self, features: np.ndarray) -> np.ndarray:
        """Score any number of rows, a block at a time."""
        features = np.asarray(features, np.float32)
        blocks = [features[at : at + BLOCK] for at in range(0, len(features) or 1, BLOCK)]
        return np.concatenate([self.scores(block) for block in blocks], dtype=np.float32)

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        return softmax(self.all_scores(features))


def description(head: Head) -> dict[str, Any]:
    """Return the tree of kinds that model.json holds."""
    return {"kind": head.kind, "parts": list(map(description, head.parts))}


def stored_values(head: Head) -> dict[str, Any]:
    """Return the head's arrays and texts by name, without those of its parts."""
    named = {field.name: getattr(head, field.name) for field in fields(head)}
    return {name: value for name, value in named.items() if name != "parts" and value is not None}


def all_values(head: Head, prefix: str) -> dict[str, Any]:
    """Return the arrays and texts of the head and its parts, under their stored names."""
    values = {prefix + name: value for name, value in stored_values(head).items()}
    for number, part in enumerate(head.parts):
        values |= all_values(part, f"{prefix}parts.{number}.")
    return values


def rebuilt(described: Mapping[str, Any], values: Mapping[str, Any], prefix: str) -> Head:
    """Return the head that has this `description` and these `all_values`."""
    kind = HEADS[described["kind"]]
    parts = tuple(
        rebuilt(part, values, f"{prefix}parts.{number}.")
        for number, part in enumerate(described.get("parts", ()))
    )
    names = [field.name for field in fields(kind) if prefix + field.name in values]
    return kind(parts=parts, **{name: values[prefix + name] for name in names})


# Pieces of formulas


def library(array: Array) -> Any:
    """Return the module whose functions take this array, tensor or symbol."""
    if isinstance(array, (np.ndarray, np.generic)):
        return np
    return getattr(array, "library", None) or sys.modules["torch"]


def softmax(logits: Array) -> Array:
    if not isinstance(logits, np.ndarray):
        return logits.softmax(1)
    odds = np.exp(logits - np.maximum.reduce(logits, 1, keepdims=True))
    return odds / np.add.reduce(odds, 1, keepdims=True)


def logarithm(probabilities: Array) -> Array:
    if (xp := library(probabilities)) is np:  # np.clip is several times slower on one row.
        return np.log(np.maximum(probabilities, LEAST_PROBABILITY))
    return xp.log(xp.clip(probabilities, LEAST_PROBABILITY, None))


def padded(rows: Array, width: int, value: float = 0) -> Array:
    """Return the rows with columns of `value` added, up to `width`."""
    xp = library(rows)
    column = xp.full_like(rows[:, :1], value)
    return xp.concat([rows, *[column] * (width - rows.shape[1])], axis=1)


def _squared_norms(rows: Array) -> Array:
    return library(rows).sum(rows * rows, axis=1)


def on_sphere(rows: Array, height: Array = 1) -> Array:
    """Project the rows onto a unit sphere, from a plane `height` above its centre.

    That keeps an item's distance from the centre, which a bare normalisation would lose. With few
    features the distance is most of the signal.
    """
    lifted = padded(rows / height, rows.shape[1] + 1, 1)
    return lifted / library(rows).sqrt(_squared_norms(lifted))[:, None]


def compressed(deviations: Array) -> Array:
    """Keep small values and shrink large ones logarithmically, so that no outlier dominates."""
    return 2 * library(deviations).asinh(deviations / 2)


# Linear heads


class Linear(Head, kind="plain"):
    weight: Array
    """(outputs, features)."""
    bias: Array

    def scores(self, features: Array) -> Array:
        return features @ self.weight.T + self.bias


class BoundedLinear(Linear, kind="linear"):
    """Clips each feature first, so that one outlier has a limited effect."""

    low: Array
    high: Array
    centre: Array

    def scores(self, features: Array) -> Array:
        xp = library(features)
        return super().scores(xp.minimum(xp.maximum(features, self.low), self.high) - self.centre)


# Heads that transform or combine other heads


def on_log_scale(features: Array, units: Array) -> Array:
    """Make features logarithmic beyond a unit from zero. A unit of 0 leaves a feature alone."""
    xp = library(features)
    return xp.where(units > 0, xp.asinh(features / (units + (units == 0))), features)


class LogScale(Head, kind="log scale"):
    """Puts the numeric features on a logarithmic scale before its part scores them."""

    units: Array

    def scores(self, features: Array) -> Array:
        return self.parts[0].scores(on_log_scale(features, self.units))


class Blend(Head, kind="blend"):
    """For numbers: a weighted sum of its parts' scores, with the features in new units first."""

    weights: Array = (1.0,)
    scales: Array | None = None
    """One for each feature, as `offsets`."""
    offsets: Array | None = None

    def scores(self, features: Array) -> Array:
        if self.scales is not None:
            features = features * self.scales + self.offsets
        return sum(part.scores(features) * self.weights[n] for n, part in enumerate(self.parts))


class Mixture(Head, kind="mixture"):
    """For classes: a weighted mean of its parts' probabilities, which is then recalibrated."""

    weights: Array = (1.0,)
    scales: Array | None = None
    """(K, features), as `offsets`. The mean is also over these K changes of units."""
    offsets: Array | None = None
    sharpness: Array = 1.0
    log_odds: Array = 0.0

    def scores(self, features: Array) -> Array:
        versions = [features]
        if self.scales is not None and self.offsets is not None:
            versions = [features * a + b for a, b in zip(self.scales, self.offsets, strict=True)]
        each = [softmax(part.scores(rows)) for rows in versions for part in self.parts]
        if len(each) > 1 or self.weights[0] != 1:  # Most have one part, and only recalibrate it.
            each = [sum(map(mul, each, cycle(self.weights))) / len(versions)]
        return logarithm(each[0]) * self.sharpness + self.log_odds


def gate_inputs(features: Array, centre: Array, scale: Array) -> Array:
    """Return the deviations and their absolute values, which show groups that differ in spread."""
    deviations = compressed((features - centre) * scale)
    return library(features).concat([deviations, abs(deviations)], axis=1)


class Gated(Head, kind="gated"):
    """A head for each group, mixed by the first part, which predicts an item's group."""

    centre: Array
    scale: Array

    def scores(self, features: Array) -> Array:
        gate, *heads = self.parts
        shares = softmax(gate.scores(gate_inputs(features, self.centre, self.scale)))
        return sum(shares[:, n : n + 1] * head.scores(features) for n, head in enumerate(heads))


class EstimatorScores(Head, kind="own scores"):
    """Reads the scores of the user's estimator, which its encoder puts last among the features."""

    outputs: Array

    def scores(self, features: Array) -> Array:
        return features[:, -int(self.outputs) :]


# The head that the self-training ensemble is distilled into


def signed_root(features: Array, rooted: Array) -> Array:
    """Take a square root where `rooted` is positive. Within that much of zero it stays linear."""
    xp = library(features)
    return features / xp.sqrt(xp.where(rooted > 0, abs(features) + rooted, 1))


def kernel_basis(points: Array, landmarks: Array, sharpness: Array) -> Array:
    """Return the points on the sphere, followed by their closeness to each landmark."""
    xp = library(points)
    return xp.concat([points, xp.exp((points @ landmarks.T - 1) * sharpness)], axis=1)


class KernelHead(Head, kind="sphere"):
    """Projects onto a unit sphere, then scores linearly and by nearby landmarks.

    The landmarks let it follow class boundaries that a neighbour graph found, while still
    predicting each item on its own.
    """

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


# The heads that `update` fits: earlier heads, corrected near the items that the user labelled

KERNELS = 10
"""The kernels of a `GaussianProcessHead`: one on the votes, then three in each of three spaces."""
SOFTNESS = 0.02
"""Scores below this share of a uniform probability approach zero smoothly and never cross it."""
FURTHEST = 4
"""Features are clipped at this many standard deviations from the target's centre."""


def as_logits(scores: Array) -> Array:
    """Return logits, in the same order, for probabilities that a correction may take below zero."""
    xp, scaled = library(scores), scores * (scores.shape[1] / SOFTNESS)
    return logarithm(xp.logaddexp(scaled, xp.full_like(scaled, 0)))


def votes(heads: Sequence[Head], features: Array, classes: int) -> Array:
    """Return (N, heads, classes) probabilities. Classes that a head lacks come last."""
    each = [padded(softmax(head.scores(features)), classes) for head in heads]
    return library(features).stack(each, axis=1)


def _squared_distances(points: Array, anchors: Array, products: Array) -> Array:
    squares = _squared_norms(points)[:, None] + _squared_norms(anchors) - 2 * products
    return library(points).clip(squares, 0, None)


class GaussianProcessHead(Head, kind="taught"):
    """For classes. Its parts give the prior mean, and the anchors are the labelled items."""

    centre: Array
    scale: Array
    axes: Array
    """(spaces, features, components)."""
    anchors: Array
    sharpnesses: Array
    """(spaces, widths), of the radial kernels."""
    usual_votes: Array
    anchor_votes: Array
    trust: Array = 0.0
    """(parts, 1)."""
    corrections: Array = 0.0
    """(KERNELS, anchors, classes)."""
    bias: Array = 0.0
    sharpness: Array = 1.0

    def kernels(self, features: Array, votes: Array) -> Iterator[Array]:
        """Yield (N, anchors) similarities: of the votes, then linear and radial in each space."""
        xp = library(features)
        deviations = xp.reshape(votes, (-1, len(self.usual_votes))) - self.usual_votes
        yield deviations @ self.anchor_votes.T
        standardised = compressed((features - self.centre) * self.scale)
        spaces = zip(self.axes, self.anchors, self.sharpnesses, strict=True)
        for axes, anchors, sharpnesses in spaces:
            points = standardised @ axes
            yield (products := points @ anchors.T)
            squares = _squared_distances(points, anchors, products)
            yield from (xp.exp(squares * -sharpness) for sharpness in sharpnesses)

    def scores(self, features: Array) -> Array:
        prior = votes(self.parts, features, len(self.bias))
        scores = library(features).sum(prior * self.trust, axis=1) + self.bias
        for number, kernel in enumerate(self.kernels(features, prior)):
            scores = scores + kernel @ self.corrections[number]
        return as_logits(scores) * self.sharpness


def placed(features: Array, centre: Array, scale: Array) -> Array:
    """Return the features as bounded deviations from the centre."""
    return library(features).clip((features - centre) * scale, -FURTHEST, FURTHEST)


def radial(points: Array, anchors: Array, sharpness: Array) -> Array:
    """Return the (N, anchors) radial basis kernel."""
    return library(points).exp(_squared_distances(points, anchors, points @ anchors.T) * -sharpness)


class ResidualHead(Head, kind="residual"):
    """For numbers: the mean of a Gaussian process. The anchors are the labelled items."""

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
        votes = library(features).concat([part.scores(features) for part in self.parts], axis=1)
        points = placed(features, self.centre, self.scale)
        nearby = radial(points, self.anchors, self.sharpness) @ self.corrections
        return (votes @ self.slopes + self.bias + points @ self.linear + nearby)[:, None]


# Heads that can also answer "none of these"

NEIGHBOURS = 5


def _largest(rows: Array, count: int) -> tuple[Array, Array]:
    """Return each row's `count` largest values, and their positions."""
    if not isinstance(rows, np.ndarray):
        return rows.topk(count)
    positions = np.argpartition(rows, -count, 1)[:, -count:]
    return np.take_along_axis(rows, positions, 1), positions


def gap(cosines: Array) -> Array:
    """Return the squared tangent of the mean angle, which grows both near 0 and near 90 degrees."""
    xp = library(cosines)
    return xp.clip(xp.clip(xp.mean(cosines, axis=1), 1e-3, None) ** -2 - 1, 1e-6, None)


class Novelty(Head, kind="novelty"):
    """Gives N scores from 0 to 1. An item that scores above 0.5 belongs to no known class.

    An item takes two signals, closeness and claims, from the landmarks around it: see
    `learners.novelty`. Far from every landmark, only its own closeness to the class means counts.
    """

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
        xp, deviations = library(features), compressed((features - self.centre) * self.scale)
        points = on_sphere(deviations @ self.axes, self.height)
        cosines, nearest = _largest(points @ self.landmarks.T, min(NEIGHBOURS, len(self.landmarks)))
        trust = xp.clip(self.usual_gap / gap(cosines), None, 1)
        around, claims = (xp.mean(xp.asarray(sign)[nearest], axis=1) for sign in self.signs.T)
        share, alone = trust * self.inherited, _largest(points @ self.means.T, 1)[0][:, 0]
        closeness = xp.minimum(share * around + (1 - share) * alone, self.most_closeness)
        logits = closeness * self.weights[0] + trust * claims * self.weights[1] + self.bias
        return (1 + xp.tanh(logits / 2)) / 2


class OpenSet(Head, kind="open-set"):
    """Its parts are a head and a `Novelty`, which takes its share of the probability."""

    marker: Array
    """1 for the class (other), and 0 for the rest."""

    def scores(self, features: Array) -> Array:
        known = padded(softmax(self.parts[0].scores(features)), len(self.marker))
        novelty = self.parts[1].scores(features)[:, None]
        return logarithm((1 - novelty) * known + novelty * self.marker)


# Boosted trees

ROWS_FOR_THREADS = 2000


class NativeRows:
    """Makes rows for LightGBM: the numbers, NaN where missing, then a code for each category."""

    def __init__(self, numbers: np.ndarray, categories: np.ndarray, gaps: np.ndarray) -> None:
        self._numbers, self._flags = numbers, gaps[:, 1]
        self._flagged = np.searchsorted(numbers, gaps[:, 0])
        self._one_hot = np.concatenate([np.arange(0), *starmap(np.arange, categories)])
        self._widths = np.diff(categories)[:, 0]
        self._starts = self._widths.cumsum() - self._widths
        # They fall to 1 along each block, so the largest belongs to its first feature that is set.
        self._ranks = (np.repeat(categories[:, 1], self._widths) - self._one_hot).astype(np.int16)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        parts = [numbers := features[:, self._numbers]]
        if len(self._flags):
            is_gap = features[:, self._flags] > 0.5
            numbers[:, self._flagged] = np.where(is_gap, np.nan, numbers[:, self._flagged])
        if len(self._starts):
            ranks = (features != 0)[:, self._one_hot] * self._ranks
            first = np.maximum.reduceat(ranks, self._starts, 1)
            parts.append(np.where(first, self._widths - first, np.nan))
        return np.concatenate(parts, 1, dtype=np.float32)


class Trees(Head, kind="lightgbm"):
    """A LightGBM model. With two classes it scores only the second, and the first's logit is 0."""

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

    @cached_property
    def native_rows(self) -> NativeRows:
        return NativeRows(self.numbers, self.categories, self.gaps)

    def scores(self, features: Array) -> Array:
        # An adapted head often holds the source-only head's trees, and asks about the same rows.
        asked, answer = getattr(self, "_last", (None, None))
        if asked is features:
            return answer
        answer = np.zeros((len(features), int(self.outputs)), np.float32)
        if len(features):
            rows = self.native_rows(features)
            threads = 1 if len(rows) < ROWS_FOR_THREADS else 0
            raw = self.booster.predict(rows, raw_score=True, num_threads=threads)
            answer[:, -raw.size // len(rows) :] = raw.reshape(len(rows), -1)
        self._last = features, answer
        return answer

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the last rows asked about, which are the user's data."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def for_tensors(self) -> "TreeNodes":
        model, flags = self.booster.dump_model(), dict(self.gaps.tolist())
        starts = [*self.numbers, *self.categories[:, 0]]
        trees = [from_lightgbm(one["tree_structure"], starts, flags) for one in model["tree_info"]]
        scored = np.eye(int(self.outputs))[-model["num_tree_per_iteration"] :]
        return TreeNodes(scored[np.arange(len(trees)) % len(scored)], *as_arrays(trees))


class TreeNodes(Head, kind="nodes"):
    """Trees as arrays with an entry for each `Node`, for torch and for ONNX."""

    outputs: Array
    """(trees, outputs), with a 1 for the output that each tree adds to."""
    feature: Array
    threshold: Array
    is_above: Array
    jump: Array
    value: Array
    roots: Array
    steps: Array
    """One entry for each step of the longest path. A tracer can loop over a length, not a value."""

    def scores(self, features: Array) -> Array:
        xp, node = library(features), self.roots
        rows = xp.arange(features.shape[0], device=features.device)[:, None]
        for _ in range(len(self.steps)):
            is_above = features[rows, self.feature[node]] > self.threshold[node]
            node = node + xp.where(is_above == self.is_above[node], self.jump[node], 1)
        return self.value[node] @ self.outputs
