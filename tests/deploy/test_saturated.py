"""Operating points among probabilities that round to 0 or 1."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

import acclimate
from acclimate.deploy.operating_point import Triage


def clouds(seed, count=400):
    """Two classes that barely overlap, so that many items are far from the boundary."""
    labels = np.arange(count) % 2
    values = np.random.default_rng(seed).normal(size=(count, 5))
    values[:, 0] += 4 * labels - 2
    return pd.DataFrame(values, columns=list("xabcd")).assign(label=labels)


@pytest.fixture(scope="module")
def rows():
    return clouds(1).drop(columns="label")


@pytest.fixture(scope="module")
def sure(rows):
    classifier = acclimate.adapt(clouds(0), rows, quiet=True)
    assert np.mean(classifier.predict(rows)["confidence"] > 1 - 5e-7) > 0.05
    return classifier


@pytest.mark.parametrize("share", [0.01, 0.03, 0.97, 0.99])
def test_the_share_is_flagged_and_the_surest_come_first(share, sure, rows):
    table = sure.predict(rows, flag_share=share, positive=1)
    is_flagged, probabilities = table["label"] == "1", sure.predict_proba(rows).astype(float)
    assert share - 0.006 <= is_flagged.mean() <= share
    odds = probabilities[:, 1] / probabilities[:, 0]
    assert odds[is_flagged].min() > odds[~is_flagged].max()
    stated = sure.predict(rows, threshold=table.attrs["flagging"]["threshold"], positive=1)
    assert stated["label"].equals(table["label"])


def test_a_low_recall_does_not_take_every_saturated_item(sure, rows):
    is_flagged = sure.predict(rows, min_recall=0.03, positive=1)["label"] == "1"
    assert is_flagged[rows["x"] > 0].mean() == pytest.approx(0.03, abs=0.01)


@pytest.mark.slow
def test_an_onnx_file_flags_the_same_saturated_items(sure, rows, tmp_path):
    sure.export(path := tmp_path / "model.onnx", flag_share=0.02, positive=1)
    feeds = {"features": rows.to_numpy(np.float32)}
    (labels,) = onnxruntime.InferenceSession(path).run(["label"], feeds)
    assert list(labels) == list(sure.predict(rows, flag_share=0.02, positive=1)["label"])


def test_a_true_tie_at_the_top_is_flagged_whole_with_a_warning(rows, capsys):
    tree = acclimate.adapt(clouds(0), rows, estimator=DecisionTreeClassifier(), quiet=True)
    labels = acclimate.load(tree.folder, "baseline").predict(rows, flag_share=0.1, positive=1)
    assert (labels["label"] == "1").mean() == pytest.approx(0.5, abs=0.05)
    assert capsys.readouterr().err.count("more than the 10% that --flag-share") == 1


def test_only_the_group_that_was_bounded_is_accepted():
    confidence = np.array([1, 0.9999996, 0.9999993], np.float32)  # Saved as 1, 1 and 0.999999.
    actions = Triage(threshold=1, is_bound=True, note="").actions(np.array(["a"] * 3), confidence)
    assert list(actions) == ["accept", "accept", "review"]
