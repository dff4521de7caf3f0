"""A user's estimator in ONNX and MLflow: right on unusual rows too, or refused with the cause."""

import importlib.metadata
import sys

import numpy as np
import onnxruntime
import pytest
from estimator_samples import NUMBERS, encoded, fitted, lightgbm, parcels, xgboost
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as with_sampler
from lightgbm import LGBMRegressor
from packaging.requirements import Requirement
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder, StandardScaler

import acclimate
from acclimate.extras import silent_mlflow
from acclimate.models.user_estimator.storage import TRUST

pytestmark = pytest.mark.slow

GAPS = [*NUMBERS, "weight"]
CATEGORIES = ["town", "signed", "shop", "rate"]


def forest():
    return RandomForestClassifier(4, random_state=0)


def kept(mine, columns, **options):
    """Without a target, so that the export has no real row with a gap to check itself on."""
    return acclimate.adapt(
        parcels(60, 0)[[*columns, "label"]], estimator=mine, quiet=True, **options
    )


def run_onnx(path, rows):
    session, feeds = onnxruntime.InferenceSession(path), {}
    for column in session.get_inputs():
        kind, gap = (object, "") if "string" in column.type else (np.float32, np.nan)
        feeds[column.name] = rows[column.name].astype(object).to_numpy(kind, na_value=gap)[:, None]
    return session.run(None, feeds)[0]


@pytest.mark.parametrize(
    ("estimator", "columns"),
    [
        (make_pipeline(StandardScaler(), forest()), GAPS),
        (encoded(CATEGORIES, forest(), OrdinalEncoder()), CATEGORIES),
        (encoded(CATEGORIES, xgboost()), CATEGORIES),
        (xgboost(), [*GAPS, "paid"]),
        (lightgbm(LGBMRegressor), [*GAPS, "shop", "level"]),
    ],
    ids=["forest", "ordinal", "sparse xgboost", "xgboost", "lightgbm"],
)
def test_the_file_answers_as_the_estimator_does(estimator, columns, tmp_path):
    if hasattr(estimator, "steps") and hasattr(estimator[0], "sparse_threshold"):
        estimator[0].set_params(sparse_threshold=1)
    mine, rows = fitted(estimator, columns), parcels(200, 1)[columns]
    is_classifier = hasattr(mine, "predict_proba")
    run = kept(mine, columns, task="classification" if is_classifier else "regression")
    run.export(tmp_path / "mine.onnx")
    found = run_onnx(tmp_path / "mine.onnx", rows)
    expected = mine.predict_proba(rows) if is_classifier else mine.predict(rows)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert not is_classifier or list(found.argmax(1)) == list(mine.predict(rows))


def test_a_conversion_that_is_wrong_on_gaps_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("acclimate.deploy.export.user_estimator._trees_of", lambda _: [])
    with pytest.raises(acclimate.AcclimateError, match=r"a missing value in '.*--format mlflow"):
        kept(fitted(forest(), GAPS), GAPS).export(tmp_path / "mine.onnx")
    assert not list(tmp_path.iterdir())


def test_acclimates_own_table_model_is_tried_on_new_categories(tmp_path, monkeypatch):
    def also_new_ones(categories, _):
        return [*categories[:-1], f"{categories[-1]}|a category.*"]

    monkeypatch.setattr("acclimate.deploy.export.graph.spellings", also_new_ones)
    table = parcels(60, 0)[["box size", "level"]].assign(label=lambda t: t["level"] == "mid")
    with pytest.raises(acclimate.AcclimateError, match=r"not written.*a new category in 'level'"):
        acclimate.adapt(table, quiet=True).export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_mlflows_requirements_are_complete_and_agree_with_each_other(tmp_path, monkeypatch):
    (tmp_path / "cleaning.py").write_text("import yaml\n\ndef halved(X):\n    return X / 2\n")
    monkeypatch.syspath_prepend(tmp_path)  # This also restores the path, which MLflow changes.
    monkeypatch.setenv(TRUST, "cleaning")
    monkeypatch.setitem(sys.modules, "transformers", sys)
    halved = FunctionTransformer(importlib.import_module("cleaning").halved)
    mine = fitted(with_sampler(halved, SMOTE(random_state=0), xgboost()), NUMBERS)
    kept(mine, NUMBERS).export(out := tmp_path / "model", format="mlflow")

    pins = dict(line.split("==") for line in (out / "requirements.txt").read_text().split())
    assert {"imbalanced-learn", "mlflow-skinny", "pyyaml"} <= set(pins)
    assert {"xgboost", "xgboost-cpu"} & set(pins)
    assert not {"acclimate", "cleaning", "mlflow", "torch", "transformers"} & set(pins)
    assert sorted(path.name for path in (out / "code").iterdir()) == ["acclimate", "cleaning.py"]
    for name, version in pins.items():
        assert importlib.metadata.version(name) == version
        for needed in map(Requirement, importlib.metadata.requires(name) or ()):
            if needed.name in pins and (not needed.marker or needed.marker.evaluate({"extra": ""})):
                assert needed.specifier.contains(pins[needed.name], True), (name, needed)

    mlflow = silent_mlflow()
    outputs = mlflow.models.Model.load(out).get_output_schema().input_types()
    assert all(isinstance(kind, mlflow.types.DataType) for kind in outputs), "Spark needs these"
