"""The user's own estimator as an ONNX file, by skl2onnx, on the user's own columns."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from onnx import TensorProto, numpy_helper
from onnxscript import ir
from skl2onnx import convert_sklearn, update_registered_converter
from skl2onnx.common import shape_calculator
from skl2onnx.common._registration import get_converter
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import (
    OneHotEncoder,
    OrdinalEncoder,
    RobustScaler,
    StandardScaler,
    TargetEncoder,
)

from acclimate.data.items import Items
from acclimate.deploy.export.onnx_file import (
    NEW_CATEGORY,
    PROBABILITIES,
    REAL,
    Trial,
    add_output,
    altered_trials,
    put_in_front,
)
from acclimate.errors import AcclimateError
from acclimate.models.formats import FLOAT, OPSET, Fed, Front, Op, Term, op
from acclimate.models.heads import OwnScores
from acclimate.models.model import Model
from acclimate.models.user_estimator.columns import (
    InputForm,
    learnt_categories,
    library_of,
    parts_of,
)
from acclimate.models.user_estimator.estimator import OwnEstimator

# skl2onnx's conversion of an estimator, with converters for what it lacks or gets wrong.

GAP = ""
"""A missing text, since ONNX's strings have no NaN."""
OPSETS = {"": OPSET, "ai.onnx.ml": 3}
EXACT_DIGITS = 6
"""A decimal with up to this many digits can be told from its float32."""


def looked_up(cells: Fed | Op, is_text: bool, table: dict[Any, int], default: float) -> Op:
    """Return each cell's value in the table, or the default. A key of None or NaN is the gap."""
    gap = next((value for key, value in table.items() if pd.isna(key)), default)
    known = {key: float(value) for key, value in table.items() if not pd.isna(key)}
    if is_text:
        known = {GAP: float(gap)} | {str(key): value for key, value in known.items()}
    keys = {"keys_strings": list(known)} if is_text else {"keys_floats": list(map(float, known))}
    values = {"values_floats": list(known.values()), "default_float": default}
    found = op("ai.onnx.ml.LabelEncoder", cells, **keys, **values)
    return found if is_text else op("Where", op("IsNaN", cells), np.float32(gap), found)


def _write(scope: Any, container: Any, term: Term, name: str = "") -> str:
    """Add the term to skl2onnx's graph, and return the name of its value."""
    if isinstance(term, Fed):
        return term.name
    name = name or scope.get_unique_variable_name("value")
    if not isinstance(term, Op):
        term = op("Constant", value=numpy_helper.from_array(np.asarray(term)))
    given = [_write(scope, container, argument) for argument in term.arguments]
    domain, _, kind = term.kind.rpartition(".")
    node = scope.get_unique_operator_name(kind)
    container.add_node(kind, given, [name], domain, OPSETS[domain], node, **term.attributes)
    return name


def _inputs(operator: Any) -> list[Fed]:
    return [Fed(given.full_name, np.empty(0)) for given in operator.inputs]


def _as_written(values: Op) -> Op:
    """Return float32 values as float64, such that 0.3 is 0.3 again and not 0.30000001."""
    wide = op("Cast", values, to=TensorProto.DOUBLE)
    magnitude = op("Floor", op("Div", op("Log", op("Abs", wide)), np.log(10)))
    decimals = op("Sub", np.float64(EXACT_DIGITS - 1), magnitude)
    unit = op("Pow", np.float64(10), op("Min", op("Max", decimals, np.float64(0)), np.float64(20)))
    short = op("Div", op("Round", op("Mul", wide, unit)), unit)
    return op("Where", op("Equal", op("Cast", short, to=FLOAT), values), short, wide)


def _convert_scaler(scope: Any, operator: Any, container: Any) -> None:
    """Scale in float64. In float32, a value can land on the other side of a tree's threshold."""
    scaler = operator.raw_operator
    offset = scaler.center_ if isinstance(scaler, RobustScaler) else scaler.mean_
    values = _as_written(op("Concat", *_inputs(operator), axis=1))
    if offset is not None and getattr(scaler, "with_mean", True):
        values = op("Sub", values, offset.astype(float))
    if scaler.scale_ is not None:
        values = op("Div", values, scaler.scale_.astype(float))
    _write(scope, container, op("Cast", values, to=FLOAT), operator.outputs[0].full_name)


def _codes_of(encoder: Any, column: int, values: list[Any]) -> list[float]:
    """Ask the encoder for each value's number, or for the place of its 1. -1 is for no 1."""
    rows = np.tile(np.array([known[0] for known in encoder.categories_], object), (len(values), 1))
    rows[:, column] = values
    encoded = encoder.transform(rows)
    if not isinstance(encoder, OneHotEncoder):
        return list(np.asarray(encoded)[:, column])
    start, width = sum(encoder._n_features_outs[:column]), encoder._n_features_outs[column]
    return list(encoded[:, start : start + width] @ np.arange(1, width + 1) - 1)


def _encoded_column(encoder: Any, column: int, cells: Op, is_text: bool) -> Op:
    """A value that the encoder refuses points beyond the codes, so that the file refuses it too."""
    known = list(encoder.categories_[column])
    others = [] if pd.isna(known).any() else [np.nan]
    try:
        codes = _codes_of(encoder, column, [*known, *others, NEW_CATEGORY])
    except ValueError:
        codes = _codes_of(encoder, column, known)
    places = {value: place for place, value in enumerate([*known, *others])}
    place = op("Cast", looked_up(cells, is_text, places, float(len(places))), to=TensorProto.INT64)
    code = op("Gather", np.array(codes, np.float32), place)
    if not isinstance(encoder, OneHotEncoder):
        return code
    width = encoder._n_features_outs[column]
    return op("Cast", op("Equal", code, np.arange(width, dtype=np.float32)), to=FLOAT)


def _convert_encoder(scope: Any, operator: Any, container: Any) -> None:
    """Tabulate the encoder's own answers, which cover gaps and rare and new categories alike."""
    encoder = operator.raw_operator.set_output(transform="default")
    columns = [
        (op("Gather", fed, np.array([place]), axis=1), isinstance(given.type, StringTensorType))
        for fed, given in zip(_inputs(operator), operator.inputs, strict=True)
        for place in range(given.type.shape[1])
    ]
    blocks = [_encoded_column(encoder, number, *one) for number, one in enumerate(columns)]
    _write(scope, container, op("Concat", *blocks, axis=1), operator.outputs[0].full_name)


def _encoder_shape(operator: Any) -> None:
    width = len(operator.raw_operator.get_feature_names_out())
    operator.outputs[0].type = FloatTensorType([None, width])


def _trees_of(part: Any) -> list[Any]:
    """Return the trees that skl2onnx writes as one operator: a single tree's, or a forest's."""
    is_forest = type(part).__module__ == "sklearn.ensemble._forest" and hasattr(part, "predict")
    trees = getattr(part, "estimators_", []) if is_forest else [part]
    return [tree.tree_ for tree in trees if hasattr(tree, "tree_")]


def _convert_trees(scope: Any, operator: Any, container: Any) -> None:
    """Convert as skl2onnx does, which sends every gap to the right, and then set their ways."""
    first = len(container.nodes)
    get_converter(operator.type)(scope, operator, container)
    goes_left = [tree.missing_go_to_left for tree in _trees_of(operator.raw_operator)]
    for node in container.nodes[first:]:
        if node.op_type.startswith("TreeEnsemble"):
            lists = {attribute.name: attribute.ints for attribute in node.attribute}
            places = zip(lists["nodes_treeids"], lists["nodes_nodeids"], strict=True)
            ways = [int(goes_left[tree][split]) for tree, split in places]
            lists["nodes_missing_value_tracks_true"][:] = ways


def _convert_xgboost(scope: Any, operator: Any, container: Any) -> None:
    """Convert with onnxmltools, which wants features without names, and NaN for a gap."""
    from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost

    model, (given,) = operator.raw_operator, _inputs(operator)
    is_gap = op("Equal", given, np.float32(model.missing))
    marked = _write(scope, container, op("Where", is_gap, np.float32(np.nan), given))
    booster, first = model.get_booster(), len(container.nodes)
    model.missing, booster.feature_names = np.nan, None
    if booster.feature_types:  # A split on True and False is otherwise listed without a threshold.
        booster.feature_types = [kind if kind == "c" else "float" for kind in booster.feature_types]
    convert_xgboost(scope, operator, container)
    container.nodes[first].input[0] = marked


def _register_booster(model: Any) -> None:
    converter = _convert_xgboost
    if library_of(model) == "lightgbm":
        from onnxmltools.convert.lightgbm.operator_converters import LightGbm

        converter = LightGbm.convert_lightgbm
    shapes, options = shape_calculator.calculate_linear_regressor_output_shapes, None
    if is_classifier(model):
        shapes = shape_calculator.calculate_linear_classifier_output_shapes
        options = {"nocl": [True, False], "zipmap": [True, False, "columns"]}
    name = f"Acclimate{type(model).__name__}"
    update_registered_converter(type(model), name, shapes, converter, options=options)


def _refitted(estimator: Any) -> Any:
    """Return the estimator that a search has chosen."""
    return (
        _refitted(estimator.best_estimator_) if hasattr(estimator, "best_estimator_") else estimator
    )


def _make_convertible(part: Any) -> None:
    """Change a copy's part into one that skl2onnx knows, and that answers alike."""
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
            last.missing = 0.0  # It takes the cells that a sparse matrix leaves out for gaps.
    elif isinstance(part, SimpleImputer) and pd.isna(part.missing_values):
        if any(isinstance(value, str) for value in getattr(part, "statistics_", ())):
            part.missing_values = GAP
    elif library_of(part) in ("lightgbm", "xgboost") and hasattr(part, "fit"):
        _register_booster(part)
    elif hasattr(part, "_predictors") and part.is_categorical_ is not None:
        raise NotImplementedError("skl2onnx cannot convert its splits on categories")


def converted(estimator: Any, feeds: dict[str, np.ndarray]) -> Any:
    """Return the estimator as an ONNX model with those inputs. It is itself left unchanged."""
    estimator, options = copy.deepcopy(_refitted(estimator)), {}
    encoders = OneHotEncoder, OrdinalEncoder, TargetEncoder
    converters = dict.fromkeys(encoders, _convert_encoder)
    converters |= dict.fromkeys((StandardScaler, RobustScaler), _convert_scaler)
    for part in parts_of(estimator):
        _make_convertible(part)
        if _trees_of(part):
            converters[type(part)] = _convert_trees
    if is_classifier(estimator):
        options[id(estimator)] = {"zipmap": False}
    kinds = {True: StringTensorType, False: FloatTensorType}
    types = [(name, kinds[x.dtype == object]([None, *x.shape[1:]])) for name, x in feeds.items()]
    return convert_sklearn(
        estimator,
        type(estimator).__name__,
        types,
        options=options,
        target_opset=OPSETS,
        custom_conversion_functions=converters,
        custom_shape_calculators=dict.fromkeys(encoders, _encoder_shape),
    )


# The user's own estimator as an ONNX file, by skl2onnx, on the user's own columns.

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
