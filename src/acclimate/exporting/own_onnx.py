"""The user's own estimator as an ONNX file, by skl2onnx, on the user's own columns."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from onnxscript import ir
from sklearn.compose import ColumnTransformer

from acclimate.data.items import Items
from acclimate.errors import AcclimateError
from acclimate.exporting.converters import GAP, OPSETS, converted, looked_up
from acclimate.exporting.onnx_edits import PROBABILITIES, add_output, put_in_front
from acclimate.exporting.trials import REAL, Trial, altered_trials
from acclimate.heads.own_scores import OwnScores
from acclimate.learners.own.columns import InputForm
from acclimate.learners.own.estimator import OwnEstimator
from acclimate.learners.own.learnt import learnt_categories
from acclimate.learners.own.parts import parts_of
from acclimate.models.model import Model
from acclimate.models.operators import Fed, Front, Op, Term, op

WAY_OUT = (
    "Use --format mlflow or acclimate serve, which run it as it is, or export acclimate's model "
    "with --model adapted."
)
MATRIX = "features"
TIE = 1e-5
"""Probabilities that are closer than this are equal but for float32's rounding."""


def refusal(own: OwnEstimator, why: str) -> AcclimateError:
    return AcclimateError(f"ONNX cannot hold your {own.name}: {why}. {WAY_OUT}")


def feeds_of(given: Any, form: InputForm) -> dict[str, np.ndarray]:
    """An (N, 1) input for each column, or one for all of an array. A gap in text is ""."""

    def typed(cells: pd.Series, name: str) -> np.ndarray:
        if form.columns[name] in ("number", "truth"):
            return cells.astype(object).to_numpy(np.float32, na_value=np.nan)[:, None]
        return cells.astype(object).fillna(GAP).astype(str).to_numpy(object)[:, None]

    if isinstance(given, pd.DataFrame):
        return {name: typed(given[name], name) for name in given}
    values = np.asarray(given)
    is_text = values.dtype.kind in "OU" and any(isinstance(cell, str) for cell in values.flat)
    return {MATRIX: values.astype(object if is_text else np.float32)}


def own_trials(model: Model, own: OwnEstimator, items: Items) -> Iterator[Trial]:
    """Yield the trial of the items as they are and then, for a table, those of altered copies."""
    form, output = own.usage.form, PROBABILITIES if model.classes else "label"
    assert form

    def trial(description: str, given: Any) -> Trial:
        expected = model.task.exported(own.scores(given))[output]
        return Trial(description, feeds_of(given, form), {output: expected})

    yield trial(REAL, form.of(items))
    if form.shape != "items":
        rows = form.typed(items)
        known = learnt_categories(own.fitted, dict(rows.items()))
        yield from altered_trials(
            rows,
            lambda what, altered: trial(what, form.of(Items(what, altered.index, altered))),
            {name: learnt.known for name, learnt in known.items()},
        )


def _as_matrix(own: OwnEstimator, given: Any, feeds: dict[str, np.ndarray]) -> Front | None:
    """Return the joining of the columns, for an estimator that takes them all as numbers."""
    selects = any(isinstance(part, ColumnTransformer) for part in parts_of(own.fitted))
    if selects or not isinstance(given, pd.DataFrame):
        return None
    learnt = learnt_categories(own.fitted, dict(given.items()))
    inputs = [Fed(name, cells) for name, cells in feeds.items()]
    if any(fed.example.dtype == object and not learnt[fed.name].is_categorical for fed in inputs):
        return None

    def as_number(cells: Fed) -> Term:
        """A booster reads a category as its position in the list, and any other value as a gap."""
        if not learnt[cells.name].is_categorical:
            return cells
        places = {value: place for place, value in enumerate(learnt[cells.name].known)}
        return looked_up(cells, cells.example.dtype == object, places, np.nan)

    return Front("all columns", tuple(inputs), op("Concat", *map(as_number, inputs), axis=1))


def _converted(own: OwnEstimator, given: Any) -> ir.Model:
    assert own.usage.form
    feeds = feeds_of(given, own.usage.form)
    if front := _as_matrix(own, given, feeds):
        feeds = {front.argument: np.empty((0, len(feeds)), np.float32)}
    try:
        model = ir.from_proto(converted(own.fitted, feeds))
    except Exception as error:  # Each converter has errors of its own.
        raise refusal(own, str(error).strip().split("\n")[0].rstrip(".")[:300]) from error
    model.opset_imports.update(OPSETS)  # It states the least that its own operators need.
    for value in (*model.graph.initializers.values(), *(v for n in model.graph for v in n.outputs)):
        value.name = f"estimator/{value.name}"  # A column may be called "label" or "variable".
    for value, name in zip(model.graph.inputs, feeds, strict=True):
        value.name = name  # skl2onnx respells those that are no identifiers.
    if front:
        put_in_front(model.graph, front)
    return model


def _answers(model: Model, own: OwnEstimator, raw: Fed) -> dict[str, Op]:
    if not model.classes:
        return {"label": op("Reshape", raw, np.array([-1], np.int64))}
    order = pd.Index(own.fitted.classes_, dtype=object).get_indexer(own.usage.labels)
    top = op("ReduceMax", raw, np.array([1], np.int64))
    # A forest's votes are often tied, and rounding must not then decide between the classes.
    levelled = op("Where", op("Less", op("Sub", top, raw), np.float32(TIE)), top, raw)
    # A class that the estimator lacks takes the column of zeros that is added last.
    padded = op("Pad", levelled, np.array([0, 0, 0, 1], np.int64))
    return {PROBABILITIES: op("Gather", padded, order.astype(np.int64), axis=1)}


def own_graph(model: Model, own: OwnEstimator, given: Any) -> ir.Model:
    """Its output is the run's classes' probabilities, or for a number its label."""
    if not isinstance(model.head, OwnScores):
        raise refusal(own, "this model is built on it, and adds acclimate's own parts")
    if model.classes and (own.usage.overrules or not hasattr(own.fitted, "predict_proba")):
        raise refusal(own, "its labels do not come from probabilities")
    converted = _converted(own, given)
    graph, raw = converted.graph, Fed("raw", np.empty(0, np.float32))
    last = graph.outputs[-1]
    graph.outputs.clear()
    shape = ["batch", len(model.classes)] if model.classes else ["batch"]
    for name, term in _answers(model, own, raw).items():
        add_output(graph, name, term, {raw: last}, ir.DataType.FLOAT, shape)
    return converted
