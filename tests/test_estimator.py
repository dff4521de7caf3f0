import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from samples import blob_tables, blobs, shape_images
from scipy import sparse
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from acclimate import AdaptiveClassifier

pytestmark = pytest.mark.slow


@parametrize_with_checks([AdaptiveClassifier()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_in_a_pipeline_and_blind_to_target_labels():
    (source, labels), (target, truth) = blobs([40] * 4), blobs([40] * 4, shift=1, seed=1)
    rows, domains = np.concatenate([source, target]), np.repeat([1, -2], 160)
    results = []
    for target_labels in (truth, truth[::-1], np.full(160, -1)):
        pipeline = Pipeline([("scale", StandardScaler()), ("adapt", AdaptiveClassifier())])
        pipeline.fit(rows, np.concatenate([labels, target_labels]), adapt__sample_domain=domains)
        results.append(pipeline.predict_proba(target))
    assert np.array_equal(results[0], results[1]) and np.array_equal(results[0], results[2])
    assert pipeline.score(target, truth) > 0.95 and pipeline[-1].chance_helped_ > 0.8


def test_string_labels_categories_and_gaps():
    source, target = blob_tables()
    frame = pd.concat([source, target.assign(label=-1)]).assign(site=["north", "south"] * 200)
    frame.iloc[::9, 2] = np.nan
    model = AdaptiveClassifier().fit(frame.drop(columns="label"), frame["label"])
    assert model.classes_.tolist() == ["cat", "dog", "eel", "fox"]
    assert model.score(frame.drop(columns="label")[200:], target["label"]) > 0.9


def test_other_containers_give_the_arrays_probabilities():
    rows, labels = blobs([20, 20])
    rows = torch.tensor(rows).bfloat16()
    plain = rows.float().numpy()
    model = AdaptiveClassifier().fit(sparse.csr_matrix(plain), labels)
    for given in (rows.requires_grad_(), plain.tolist(), plain.astype(object)):
        np.testing.assert_allclose(model.predict_proba(given), model.predict_proba(plain))
    table = pa.table({"t": plain[:, 0], "T": np.where(labels, "yes", "no")})
    for given in (table, table.to_pandas().to_numpy()):
        assert AdaptiveClassifier().fit(given, labels).score(given, labels) == 1


@pytest.mark.parametrize("mark", [-1, None, np.nan])
def test_unlabelled_rows_are_no_class_and_are_not_scored(mark):
    rows, labels = blobs([20, 20, 20])
    masked = np.array([mark if n % 2 else label for n, label in enumerate(labels)])
    model = AdaptiveClassifier().fit(rows, masked, sample_weight=np.ones(60))
    assert model.classes_.tolist() == [0, 1, 2]
    assert model.score(rows, masked, sample_domain=np.zeros(60)) == 1


def test_minus_one_as_a_class(capsys):
    rows, labels = blobs([20, 20, 20])
    domains = np.resize([0, -1], 60)
    signs = np.where(labels == 0, -1, 1)
    model = AdaptiveClassifier().fit(rows, signs, sample_domain=domains)
    assert model.classes_.tolist() == [-1, 1] and model.score(rows, np.full(60, -1)) < 0.5
    assert not capsys.readouterr().err
    AdaptiveClassifier().fit(rows, labels - 1, sample_domain=domains)
    assert "If -1 is a class" in capsys.readouterr().err


def test_probabilities_add_up_to_one_in_their_own_precision():
    rows, labels = blobs([20, 20, 20])
    assert abs(AdaptiveClassifier().fit(rows, labels).predict_proba(rows).sum(1) - 1).max() < 1e-12


@pytest.mark.parametrize(
    ("dtype", "kind"), [("Int64", "i"), ("int8[pyarrow]", "i"), ("category", "i"), ("boolean", "b")]
)
def test_nullable_labels_keep_their_type(dtype, kind):
    rows, labels = blobs([20, 20])
    y = pd.Series(labels).astype(dtype).mask(np.arange(40) % 4 == 0)
    model = AdaptiveClassifier().fit(rows, y)
    assert model.predict(rows).dtype.kind == kind and model.score(rows, y) == 1


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
def test_cross_val_predict_takes_the_marks_of_the_target(capsys):
    rows, labels = blobs([20, 20])
    domains = np.resize([0, 0, 0, -1], 40)
    given = AdaptiveClassifier(), rows, np.where(domains < 0, -1, labels)
    cross_val_predict(*given, cv=2)
    marked = cross_val_predict(
        *given, cv=2, method="predict_proba", params={"sample_domain": domains}
    )
    assert not marked[:, 0].any() and not capsys.readouterr().err


@pytest.mark.parametrize("mark", [-1, np.nan])
def test_cross_val_predict_is_told_to_mark_the_target(mark, capsys):
    rows, labels = blobs([20, 20])
    marked = np.where(np.resize([False, False, False, True], 40), mark, labels)
    folds = KFold(2, shuffle=True, random_state=0)
    cross_val_predict(AdaptiveClassifier(), rows, marked, cv=folds, method="predict_proba")
    assert "params={'sample_domain'" in capsys.readouterr().err


def test_labels_that_cannot_hide_a_mark_cause_no_warning(capsys):
    rows, labels = blobs([15, 15, 15])
    AdaptiveClassifier().fit(rows, labels, sample_domain=np.zeros(45))
    AdaptiveClassifier().fit(rows, labels.astype(str))
    AdaptiveClassifier().fit(rows[labels < 2], labels[labels < 2])
    assert not capsys.readouterr().err


class OnGpu(torch.Tensor):
    def __deepcopy__(self, memo):
        return self

    def __reduce_ex__(self, protocol):
        return pytest.fail, ("This needs a GPU to load.",)

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_an_estimator_pickled_on_a_gpu_loads_without_one(timm_folder):
    images, labels = shape_images(12)
    keys = {"backbone": str(timm_folder), "image_size": 32}
    model = AdaptiveClassifier("reference", overrides=keys).fit(images, labels)
    expected, network = model.predict_proba(images), model._model.encoder.network
    network.mean = network.mean.as_subclass(OnGpu)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).predict_proba(images), expected)
    assert isinstance(network.mean, OnGpu)
