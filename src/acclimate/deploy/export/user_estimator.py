"""The user's estimator as an ONNX graph, on the user's own columns.

skl2onnx converts it. This module adds converters for what skl2onnx lacks or gets wrong.
"""

import copy
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import skl2onnx
from skl2onnx.common import shape_calculator
from skl2onnx.common._registration import get_converter
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import preprocessing
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, RobustScaler, StandardScaler
from spox.opset.ai.onnx.ml.v3 import label_encoder

from acclimate.data.items import Items
from acclimate.deploy.endpoint import Endpoint, target_sample
from acclimate.deploy.export import graph
from acclimate.deploy.export import symbolic as xp
from acclimate.deploy.export.symbolic import Symbol
from acclimate.deploy.export.trials import NEW_CATEGORY, REAL, Converted, Trial, altered_trials
from acclimate.errors import AcclimateError
from acclimate.models.heads import EstimatorScores, padded
from acclimate.models.user_estimator.columns import (
    InputForm,
    learnt_categories,
    library_of,
    parts_of,
)
from acclimate.models.user_estimator.estimator import FittedEstimator
from acclimate.store.run import Run

GAP = ""
"""A missing text, since ONNX's strings have no NaN."""
TIE = 1e-5
"""Probabilities that are closer than this are equal but for float32's rounding."""
EXACT_DIGITS = 6
"""A decimal number with up to this many digits can be recovered from its float32."""


def refusal(estimator: FittedEstimator, cause: object) -> AcclimateError:
    """Return the error that says why the estimator is not exported, and what to do instead."""
    why = str(cause).strip().split("\n")[0].rstrip(".")[:300]
    return AcclimateError(
        f"ONNX cannot hold your {estimator.name}: {why}. Use --format mlflow or acclimate serve, "
        "which both run it unchanged. Or export acclimate's own model with --model adapted."
    )


def convert(endpoint: Endpoint, run: Run, made_up: Items) -> Converted:
    """Convert a model that is the user's estimator alone, to be tried on the run's target."""
    model, estimator = endpoint.model, endpoint.model.encoder.user_estimator
    assert estimator and estimator.usage.form
    fitted, form, items = estimator.fitted, estimator.usage.form, target_sample(run) or made_up
    if not isinstance(model.head, EstimatorScores):
        raise refusal(estimator, "this model combines it with parts that acclimate trained")
    if model.classes and (estimator.usage.overrules or not hasattr(fitted, "predict_proba")):
        raise refusal(estimator, "it does not simply predict the most probable class")
    output = "probabilities" if model.classes else "label"

    def trial(description: str, some: Items | pd.DataFrame) -> Trial:
        given = form.of(some if isinstance(some, Items) else Items(description, some.index, some))
        expected = model.task.exported(estimator.scores(given))[output]
        return Trial(description, _feeds(given, form), {output: expected})

    def finish(raw: Symbol) -> graph.Symbols:
        answer = _probabilities(raw, estimator) if model.classes else raw[:, 0]
        return graph.with_decisions({output: answer}, endpoint)

    rows = pd.DataFrame() if form.shape == "items" else form.typed(items)
    learnt = learnt_categories(fitted, dict(rows.items()))
    inputs = graph.inputs_like(_feeds(form.of(items), form), {})
    arguments = _arguments(fitted, inputs, learnt) if form.shape == "frame" else inputs
    try:
        core = _converted(fitted, arguments)
    except Exception as error:  # Each converter has errors of its own.
        raise refusal(estimator, error) from error
    width = len(fitted.classes_) if model.classes else 1
    converted = graph.around(core, inputs, list(arguments.values()), width, finish)
    known = {name: column.known for name, column in learnt.items()}
    trials = chain([trial(REAL, items)], altered_trials(rows, trial, known))
    return Converted(converted, trials, _feeds(form.of(made_up), form))


def _feeds(given: Any, form: InputForm) -> dict[str, np.ndarray]:
    """Return an (N, 1) input for each column of a DataFrame, or one for all of an array."""

    def typed(cells: pd.Series, name: str) -> np.ndarray:
        if form.columns[name] in ("number", "truth"):
            return cells.astype(object).to_numpy(np.float32, na_value=np.nan)[:, None]
        return cells.astype(object).fillna(GAP).astype(str).to_numpy(object)[:, None]

    if isinstance(given, pd.DataFrame):
        return {name: typed(given[name], name) for name in given}
    values = np.asarray(given)
    is_text = values.dtype.kind in "OU" and any(isinstance(cell, str) for cell in values.flat)
    return {"features": values.astype(object if is_text else np.float32)}


def _arguments(estimator: Any, inputs: graph.Symbols, learnt: dict[str, Any]) -> graph.Symbols:
    """Join the columns into one matrix if the estimator takes them all as numbers."""
    selects = any(isinstance(part, ColumnTransformer) for part in parts_of(estimator))
    if selects or any(x.dtype == str and not learnt[n].is_categorical for n, x in inputs.items()):
        return inputs
    # A booster reads a category as its position in the list, and any other value as a gap.
    numbers = [
        _position(cells, learnt[name].known, np.nan) if learnt[name].is_categorical else cells
        for name, cells in inputs.items()
    ]
    return {"features": xp.concat(numbers, axis=1)}


def _position(cells: Symbol, values: list[Any], default: float) -> Symbol:
    """Return each cell's float32 position among the values, where None or NaN is the gap."""
    gap = next((float(place) for place, value in enumerate(values) if pd.isna(value)), default)
    known = {value: float(place) for place, value in enumerate(values) if not pd.isna(value)}
    if is_text := cells.dtype == str:
        known = {GAP: gap} | {str(value): place for value, place in known.items()}
    keys = {"keys_strings": list(known)} if is_text else {"keys_floats": list(map(float, known))}
    places = list(known.values())
    found = xp.lifted(label_encoder)(cells, **keys, values_floats=places, default_float=default)
    return found if is_text else xp.where(xp.isnan(cells), gap, found)


def _probabilities(raw: Symbol, estimator: FittedEstimator) -> Symbol:
    """Put the estimator's probabilities in the order of the run's classes."""
    order = pd.Index(estimator.fitted.classes_, dtype=object).get_indexer(estimator.usage.labels)
    # A forest's votes are often tied, and rounding must not then decide between the classes.
    top = raw.topk(1)[0]
    levelled = xp.where(top - raw >= TIE, raw, top)
    # A class that the estimator lacks takes the column of zeros that is added last.
    return padded(levelled, len(estimator.fitted.classes_) + 1)[:, order]


# Preparing the estimator for skl2onnx


def _converted(estimator: Any, inputs: graph.Symbols) -> Any:
    """Return the estimator as an ONNX model with those inputs. It is itself left unchanged."""
    estimator = copy.deepcopy(_refitted(estimator))
    encoders = OneHotEncoder, preprocessing.OrdinalEncoder, preprocessing.TargetEncoder
    converters: dict[type, Any] = dict.fromkeys(encoders, partial(_add, _encoded))
    converters |= dict.fromkeys((StandardScaler, RobustScaler), partial(_add, _scaled))
    for part in parts_of(estimator):
        _make_convertible(part)
        if _trees_of(part):
            converters[type(part)] = _convert_trees
    types = [
        (name, (StringTensorType if x.dtype == str else FloatTensorType)([None, *x.shape[1:]]))
        for name, x in inputs.items()
    ]
    return skl2onnx.convert_sklearn(
        estimator,
        type(estimator).__name__,
        types,
        options={id(estimator): {"zipmap": False}} if is_classifier(estimator) else {},
        target_opset=graph.OPSETS,
        custom_conversion_functions=converters,
        custom_shape_calculators=dict.fromkeys(encoders, _encoder_shape),
    )


def _refitted(estimator: Any) -> Any:
    """Return the estimator that a search has chosen."""
    best = getattr(estimator, "best_estimator_", None)
    return estimator if best is None else _refitted(best)


def _make_convertible(part: Any) -> None:
    """Change a part of the copied estimator so that skl2onnx can convert it, with equal results."""
    if library_of(part) == "imblearn" and hasattr(part, "predict"):
        part.__class__ = next(c for c in type(part).__mro__ if c.__module__.startswith("sklearn"))
    if isinstance(part, Pipeline):
        *before, (_, last) = part.steps = [
            (name, _refitted(step))
            for name, step in part.steps
            if hasattr(step, "fit") and not hasattr(step, "fit_resample")  # Samplers only train.
        ]
        is_sparse = any(
            getattr(step, "sparse_output_", getattr(step, "sparse_output", 0)) for _, step in before
        )
        if library_of(last) == "xgboost" and is_sparse:
            last.missing = 0.0  # XGBoost treats the zeros of a sparse matrix as missing.
    elif isinstance(part, SimpleImputer) and pd.isna(part.missing_values):
        if any(isinstance(value, str) for value in getattr(part, "statistics_", ())):
            part.missing_values = GAP
    elif library_of(part) in ("lightgbm", "xgboost") and hasattr(part, "fit"):
        _register_booster(part)
    elif hasattr(part, "_predictors") and part.is_categorical_ is not None:
        raise NotImplementedError("skl2onnx cannot convert its splits on categories")


def _register_booster(model: Any) -> None:
    """Have onnxmltools convert a model of LightGBM or XGBoost."""
    converter = _convert_xgboost
    if library_of(model) == "lightgbm":
        from onnxmltools.convert.lightgbm.operator_converters import LightGbm

        converter = LightGbm.convert_lightgbm
    shapes, options = shape_calculator.calculate_linear_regressor_output_shapes, None
    if is_classifier(model):
        shapes = shape_calculator.calculate_linear_classifier_output_shapes
        options = {"nocl": [True, False], "zipmap": [True, False, "columns"]}
    name = f"Acclimate{type(model).__name__}"
    skl2onnx.update_registered_converter(type(model), name, shapes, converter, options=options)


# Converters


def _add(formula: Any, scope: Any, operator: Any, container: Any, output: str = "") -> None:
    """Convert a step of the estimator by `formula(step, inputs)`, which works on symbols."""
    inputs, output = {}, output or operator.outputs[0].full_name
    for given in operator.inputs:
        dtype = str if isinstance(given.type, StringTensorType) else np.float32
        inputs[given.full_name] = graph.argument(dtype, given.type.shape)
    result = formula(operator.raw_operator, [inputs[given.full_name] for given in operator.inputs])
    container.nodes.extend(graph.built(inputs, {output: result}, f"{output}/").graph.node)


def _scaled(scaler: Any, inputs: list[Symbol]) -> Symbol:
    """Scale in float64. In float32, a value can land on the other side of a tree's threshold."""
    offset = scaler.center_ if isinstance(scaler, RobustScaler) else scaler.mean_
    values = _as_written(xp.concat(inputs, axis=1))
    if offset is not None and getattr(scaler, "with_mean", True):
        values = values - offset
    return (values if scaler.scale_ is None else values / scaler.scale_).astype(np.float32)


def _as_written(values: Symbol) -> Symbol:
    """Return float32 values as float64, such that 0.3 is 0.3 again and not 0.30000001."""
    wide = values.astype(np.float64)
    decimals = EXACT_DIGITS - 1 - xp.floor(xp.log(abs(wide)) / np.log(10))
    unit = xp.full_like(wide, 10) ** xp.minimum(xp.maximum(decimals, 0), 20)
    short = xp.round(wide * unit) / unit
    return xp.where(short.astype(np.float32) == values, short, wide)


def _encoded(encoder: Any, inputs: list[Symbol]) -> Symbol:
    """Encode by a table of the encoder's own outputs, also for missing, rare and new categories."""
    encoder.set_output(transform="default")
    cells = [given[:, [place]] for given in inputs for place in range(given.shape[1])]
    return xp.concat([_encoded_column(encoder, *column) for column in enumerate(cells)], axis=1)


def _encoded_column(encoder: Any, column: int, cells: Symbol) -> Symbol:
    """Encode one column. A value that the encoder refuses has no code, so the file fails too."""
    known = list(encoder.categories_[column])
    values = known if pd.isna(known).any() else [*known, np.nan]
    try:
        codes = _codes_of(encoder, column, [*values, NEW_CATEGORY])
    except ValueError:
        codes = _codes_of(encoder, column, known)
    places = _position(cells, values, float(len(values))).astype(np.int64)
    code = xp.asarray(np.array(codes, np.float32))[places]
    if isinstance(encoder, OneHotEncoder):
        code = code == np.arange(encoder._n_features_outs[column])
    return code.astype(np.float32)


def _codes_of(encoder: Any, column: int, values: list[Any]) -> list[float]:
    """Return the encoder's code for each value. For one-hot, it is the place of the 1, or -1."""
    rows = np.tile(np.array([known[0] for known in encoder.categories_], object), (len(values), 1))
    rows[:, column] = values
    encoded = encoder.transform(rows)
    if not isinstance(encoder, OneHotEncoder):
        return list(np.asarray(encoded)[:, column])
    start, width = sum(encoder._n_features_outs[:column]), encoder._n_features_outs[column]
    return list(encoded[:, start : start + width] @ np.arange(1, width + 1) - 1)


def _encoder_shape(operator: Any) -> None:
    width = len(operator.raw_operator.get_feature_names_out())
    operator.outputs[0].type = FloatTensorType([None, width])


def _trees_of(part: Any) -> list[Any]:
    """Return the trees that skl2onnx writes as one operator: a single tree's, or a forest's."""
    is_forest = type(part).__module__ == "sklearn.ensemble._forest" and hasattr(part, "predict")
    trees = getattr(part, "estimators_", []) if is_forest else [part]
    return [tree.tree_ for tree in trees if hasattr(tree, "tree_")]


def _convert_trees(scope: Any, operator: Any, container: Any) -> None:
    """Convert trees with skl2onnx, and then correct the branch that missing values take.

    skl2onnx sends every missing value to the right.
    """
    first = len(container.nodes)
    get_converter(operator.type)(scope, operator, container)
    goes_left = [tree.missing_go_to_left for tree in _trees_of(operator.raw_operator)]
    for node in container.nodes[first:]:
        if node.op_type.startswith("TreeEnsemble"):
            lists = {attribute.name: attribute.ints for attribute in node.attribute}
            places = zip(lists["nodes_treeids"], lists["nodes_nodeids"], strict=True)
            ways = [int(goes_left[tree][split]) for tree, split in places]
            lists["nodes_missing_value_tracks_true"][:] = ways


def _with_nan_for_gaps(model: Any, inputs: list[Symbol]) -> Symbol:
    return xp.where(inputs[0] == model.missing, np.nan, inputs[0])


def _convert_xgboost(scope: Any, operator: Any, container: Any) -> None:
    """Convert with onnxmltools, which wants features without names, and NaN for a gap."""
    from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost

    model, marked = operator.raw_operator, scope.get_unique_variable_name("marked")
    _add(_with_nan_for_gaps, scope, operator, container, marked)
    booster, first = model.get_booster(), len(container.nodes)
    model.missing, booster.feature_names = np.nan, None
    if booster.feature_types:  # A split on True and False is otherwise listed without a threshold.
        booster.feature_types = [kind if kind == "c" else "float" for kind in booster.feature_types]
    convert_xgboost(scope, operator, container)
    container.nodes[first].input[0] = marked
