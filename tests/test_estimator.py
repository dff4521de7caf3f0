import numpy as np
import pandas as pd
from samples import blob_tables, blobs
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from acclimate import AdaptiveClassifier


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
