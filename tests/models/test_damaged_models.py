"""A stored model with a bad index is refused, before compiled code can follow that index."""

import io
import json
import re
import shutil
import zipfile

import numpy as np
import pytest
import skops.io
from estimator_samples import NUMBERS, fitted, lightgbm, xgboost
from lightgbm import Dataset
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.svm import SVC
from sklearn.tree._splitter import BestSplitter

from acclimate import AcclimateError
from acclimate.models.user_estimator.storage import loaded
from acclimate.store.model_files import TREES_FILE, _written

FAR = 99_999_999
FOREST = RandomForestClassifier(2, random_state=0)
HISTOGRAM = HistGradientBoostingClassifier(max_iter=1, min_samples_leaf=3)


def rewritten(estimator, suffix, change):
    """Return the estimator's skops file, with `change` made to the members with that suffix."""
    content = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(skops.io.dumps(estimator))) as whole,
        zipfile.ZipFile(content, "w") as damaged,
    ):
        for name in whole.namelist():
            damaged.writestr(name, (change if name.endswith(suffix) else bytes)(whole.read(name)))
    return content.getvalue()


def assert_refused(content):
    with pytest.raises(AcclimateError, match=r"mine\.skops is damaged: "):
        loaded(content, "mine.skops", "")


@pytest.mark.parametrize(
    ("estimator", "field", "value"),
    [
        (FOREST, "left_child", FAR),
        (FOREST, "right_child", 0),
        (FOREST, "feature", FAR),
        (HISTOGRAM, "right", FAR),
        (HISTOGRAM, "feature_idx", -FAR),
        (HISTOGRAM, "is_categorical", 1),
        (KNeighborsClassifier(), "idx_end", FAR),
    ],
)
def test_a_tree_with_a_bad_index(estimator, field, value):
    def change(content):
        if field in ((array := np.load(io.BytesIO(content))).dtype.names or ()):
            array[field][0] = value
        np.save(changed := io.BytesIO(), array)
        return changed.getvalue()

    assert_refused(rewritten(fitted(estimator, NUMBERS), ".npy", change))


@pytest.mark.parametrize(
    ("estimator", "damage"),
    [
        (FOREST, lambda forest: setattr(forest, "n_features_in_", 1)),
        (SVC(), lambda machine: machine._n_support.fill(FAR)),
        (KNeighborsClassifier(), lambda neighbours: neighbours._y.fill(FAR)),
        (
            make_pipeline(OneHotEncoder(), KNeighborsClassifier()),
            lambda pipeline: pipeline[-1]._fit_X.indices.fill(FAR),
        ),
    ],
)
def test_arrays_that_do_not_fit_together(estimator, damage):
    damage(mine := fitted(estimator, NUMBERS))
    assert_refused(skops.io.dumps(mine))


@pytest.mark.parametrize("key", ["left_child", "split_feature"])
def test_lightgbm_with_a_bad_index(key):
    def change(schema):
        return re.sub(rf"(?<={key}=)\d".encode(), b"9", schema)

    assert_refused(rewritten(fitted(lightgbm(), NUMBERS), ".json", change))


@pytest.mark.parametrize("key", [b"left_children", b"split_indices", b"parents"])
def test_xgboost_with_a_bad_index(key):
    def change(content):
        return re.sub(rb"(?s)(%b\[\$l#L.{8}).{8}" % key, rb"\1" + b"\x7f" * 8, content)

    assert_refused(rewritten(fitted(xgboost(), NUMBERS), ".bin", change))


@pytest.mark.parametrize("kind", [BestSplitter, Dataset])
def test_a_compiled_type_that_is_not_checked_is_not_trusted(kind):
    with pytest.raises(AcclimateError, match=kind.__name__):
        loaded(skops.io.dumps(FunctionTransformer(kind)), "mine.skops", "")


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: re.sub(r"(?<=left_child=)\d", "9", text),
        lambda text: text[: len(text) // 4],
        lambda text: text.replace("num_class=1", "num_class=9"),
    ],
)
def test_a_runs_own_trees_with_a_matching_checksum(damage, table_run, tables, cli, tmp_path):
    folder = shutil.copytree(table_run, tmp_path / "run") / "models/baseline"
    text = damage(fitted(lightgbm(), NUMBERS).booster_.model_to_string())
    name = _written(folder, text.encode(), TREES_FILE)
    saved = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(saved | {"texts": {"head.text": name}}))
    arguments = tmp_path / "run", tables[1], "--model", "baseline", "--out", tmp_path / "new.csv"
    cli("predict", *arguments).refused(f"{name} is damaged")
