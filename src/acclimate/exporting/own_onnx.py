"""The user's own estimator as an ONNX file, by skl2onnx, on the user's own columns."""

from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
from onnxscript import ir

from acclimate.errors import AcclimateError
from acclimate.exporting.onnx_edits import PROBABILITIES, add_output
from acclimate.heads.own_scores import OwnScores
from acclimate.learners.own.estimator import OwnEstimator
from acclimate.models.model import Model
from acclimate.models.operators import OPSET, Fed, Op, op

WAY_OUT = (
    "Use --format mlflow or acclimate serve, which run it as it is, or export acclimate's model "
    "with --model adapted."
)


def refusal(own: OwnEstimator, why: str) -> AcclimateError:
    return AcclimateError(f"ONNX cannot hold your {own.name}: {why}. {WAY_OUT}")


def feeds_of(given: Any) -> dict[str, np.ndarray]:
    """An (N, 1) input for each column, or one for all of an array. A gap in text is ""."""

    def typed(cells: pd.Series) -> np.ndarray:
        if cells.dtype.kind in "iufb":
            return cells.to_numpy(np.float32, na_value=np.nan)[:, None]
        return cells.astype(object).fillna("").astype(str).to_numpy(object)[:, None]

    if isinstance(given, pd.DataFrame):
        return {str(name): typed(cells) for name, cells in given.items()}
    values = np.asarray(given)
    return {"features": values.astype(object if values.dtype.kind in "OU" else np.float32)}


def _converted(own: OwnEstimator, feeds: dict[str, np.ndarray]) -> ir.Model:
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType

    kinds = {
        name: StringTensorType if x.dtype == object else FloatTensorType
        for name, x in feeds.items()
    }
    types = [(name, kinds[name]([None, *x.shape[1:]])) for name, x in feeds.items()]
    options = {"zipmap": False} if own.usage.labels else None
    try:
        graph = convert_sklearn(own.fitted, own.name, types, options=options, target_opset=OPSET)
    except Exception as error:  # Each converter has errors of its own.
        raise refusal(own, str(error).strip().split("\n")[0].rstrip(".")[:300]) from error
    converted = ir.from_proto(graph)
    converted.opset_imports[""] = OPSET  # It states the least that its own operators need.
    return converted


def _answers(model: Model, own: OwnEstimator, raw: Fed) -> dict[str, Op]:
    if not model.classes:
        return {"label": op("Reshape", raw, np.array([-1], np.int64))}
    order = pd.Index(own.fitted.classes_, dtype=object).get_indexer(own.usage.labels)
    # A class that the estimator lacks takes the column of zeros that is added last.
    padded = op("Pad", raw, np.array([0, 0, 0, 1], np.int64))
    return {PROBABILITIES: op("Gather", padded, order.astype(np.int64), axis=1)}


def own_graph(model: Model, own: OwnEstimator, feeds: dict[str, np.ndarray]) -> ir.Model:
    """Its output is the run's classes' probabilities, or for a number its label."""
    if not find_spec("skl2onnx"):
        raise AcclimateError("Exporting your estimator needs acclimate's 'onnx' extra. Install it.")
    if not isinstance(model.head, OwnScores):
        raise refusal(own, "this model is built on it, and adds acclimate's own parts")
    if model.classes and (own.usage.overrules or not hasattr(own.fitted, "predict_proba")):
        raise refusal(own, "its labels do not come from probabilities")
    converted = _converted(own, feeds)
    graph, raw = converted.graph, Fed("raw", np.empty(0, np.float32))
    given = graph.outputs[-1]
    for value in list(graph.outputs):
        value.name = f"estimator/{value.name}"
    graph.outputs.clear()
    for value, name in zip(graph.inputs, feeds, strict=True):
        value.name = name  # skl2onnx respells those that are no identifiers.
    shape = ["batch", len(model.classes)] if model.classes else ["batch"]
    for name, term in _answers(model, own, raw).items():
        add_output(graph, name, term, {raw: given}, ir.DataType.FLOAT, shape)
    return converted
