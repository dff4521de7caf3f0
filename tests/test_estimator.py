import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from samples import blob_tables, blobs
from scipy import sparse
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from acclimate import AcclimateError, AdaptiveClassifier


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
    assert pipeline.score(target, truth) > 0.95 and pipeline[-1].verdict_ == "helped"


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


def test_unequal_weights_are_refused():
    with pytest.raises(AcclimateError, match="sample_weight"):
        AdaptiveClassifier().fit(*blobs([2, 2]), sample_weight=[1, 2, 3, 4])
