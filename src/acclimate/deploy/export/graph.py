"""Building ONNX graphs.

An exported file has up to three parts: its inputs and their encoding; a core that another library
converts, which is a network's encoder or the user's estimator; and the head with the decisions.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
import pandas as pd
import spox
from onnx.compose import add_prefix
from spox.opset.ai.onnx import v20 as op
from spox.opset.ai.onnx.ml.v3 import tree_ensemble_regressor

from acclimate.data.label_files import OTHER
from acclimate.data.numbers import MISSING
from acclimate.deploy.endpoint import Endpoint
from acclimate.deploy.export import symbolic as xp
from acclimate.deploy.export.symbolic import Symbol
from acclimate.deploy.operating_point import ACCEPT, REVIEW
from acclimate.errors import AcclimateError
from acclimate.modalities.tables import cells as table_cells
from acclimate.modalities.tables.cells import SECONDS_A_DAY, YES_AND_NO, Column, TableFormat
from acclimate.models.heads import Head, TreeNodes, stored_values

OPSETS = {"": 20, "ai.onnx.ml": 3}
"""Opset 20 is the first with regular expressions. ML opset 3 has the best supported trees."""
MOST_ALTERNATIVES = 50
"""RE2 refuses an expression with several hundred long phrases."""
_SPACE = r"[\s\pZ]"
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
            f"The exported file needs the name {taken[0]!r} itself, so no column can have it. "
            "Rename that column, and run adapt again."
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


# A table's encoding. Numbers and dates go through `Column.features`, as in Python. Categories are
# found by regular expressions, since ONNX cannot fold the spelling of a string.


def feeds_of(cells: pd.DataFrame, layout: TableFormat, as_matrix: bool = False) -> dict[str, Any]:
    """Return the columns as a file takes them: strings, float32, or float64 seconds since 1970."""

    def fed(column: Column) -> np.ndarray:
        if column.dates:
            return (cells[column.name] - pd.Timestamp(0)).dt.total_seconds().to_numpy()
        kind, gap = (np.float32, np.nan) if column.categories is None else (object, "")
        return cells[column.name].astype(object).to_numpy(kind, na_value=gap)

    if as_matrix:
        return {"features": cells.to_numpy(np.float32)}
    return {column.name: fed(column) for column in layout.columns}


def from_matrix(inputs: Symbols, layout: TableFormat) -> Symbol:
    """Encode (N, columns) numbers all at once, since such a table may be thousands wide."""
    numbers, medians = inputs["features"], np.array([column.median for column in layout.columns])
    is_missing = xp.isnan(numbers)
    filled = xp.where(is_missing, medians, numbers)
    both = xp.concat([filled, is_missing.astype(np.float32)], axis=1)
    order = [
        place + flag * len(medians)
        for place, column in enumerate(layout.columns)
        for flag in range(column.width)
    ]
    return both[:, order]


def from_columns(inputs: Symbols, layout: TableFormat) -> Symbol:
    """Encode an (N,) input for each column, of the types that `feeds_of` gives."""
    blocks = []
    for column in layout.columns:
        cells = inputs[column.name]
        if column.categories is not None:
            blocks.append(_one_hot(cells, column.categories, layout.matches_spellings))
        else:
            values = xp.floor(cells) / SECONDS_A_DAY if column.dates else cells
            blocks += [feature[:, None] for feature in column.features(values)]
    return xp.concat([block.astype(np.float32) for block in blocks], axis=1)


def _one_hot(cells: Symbol, categories: tuple[str, ...], loosely: bool) -> Symbol:
    """Return (N, categories) flags that say which category each cell has.

    Each bit of the category's number is found by one regular expression. That takes far fewer
    expressions than one for each category.
    """
    patterns, bits = spellings(categories, loosely), []
    for bit in range(len(categories).bit_length()):
        some = [pattern for number, pattern in enumerate(patterns, 1) if number >> bit & 1]
        for start in range(0, len(some), MOST_ALTERNATIVES):
            pattern = any_of(some[start : start + MOST_ALTERNATIVES])
            is_match = Symbol(op.regex_full_match(cells.variable, pattern=pattern))
            bits.append(is_match.astype(np.float32) * 2**bit)
    return sum(bits[1:], bits[0])[:, None] == np.arange(1, len(categories) + 1)


# The spellings that count as each category, in RE2's syntax


def spellings(categories: tuple[str, ...], loosely: bool) -> list[str]:
    """Return an expression for each category that matches what `positions_among` does.

    No cell matches two of them. A cell may omit a category's accents, but may not add any.
    """
    places, answers = table_cells.loose_places(categories) if loosely else ({}, False)
    loose = {place: _loose_spellings(key, answers) for key, place in places.items()}
    patterns = []
    for place, category in enumerate(categories):
        forms = dict.fromkeys(unicodedata.normalize(form, category) for form in ("NFC", "NFD"))
        patterns.append("|".join([*map(_literal, forms), *loose.get(place, ())]))
    return patterns


def any_of(patterns: Iterable[str]) -> str:
    """Join expressions into one that ignores case and the spaces around a cell."""
    return rf"(?i){_SPACE}*(?:{'|'.join(patterns)}){_SPACE}*"


def _literal(text: str) -> str:
    escaped = "".join(
        c if c.isalnum() else _SPACE if c == " " else rf"\x{{{ord(c):x}}}" for c in text
    )
    return escaped.replace("ss", "(?:ss|ß)")  # Python folds it to two letters, and RE2 does not.


def _with_any_separators(key: str) -> str:
    """Allow spaces, hyphens and underscores between two letters, or a letter and a digit."""
    pattern = ""
    for character, following in pairwise(f"{key} "):
        pair = character + following
        pattern += _literal(character) + r"[\s_-]*" * (pair.isalnum() and not pair.isdigit())
    return pattern + r"\.?"


def _loose_spellings(key: str, answers: bool) -> list[str]:
    if not key:
        return list(map(_literal, MISSING))
    if re.fullmatch("[0-9]+", key):
        words = [word for word, value in YES_AND_NO.items() if answers and str(value) == key]
        return [rf"0*{key}(?:\.0*)?", *words]
    return [_with_any_separators(key)] if table_cells.loose_key(key, answers) == key else []
