import pickle

import numpy as np
import pandas as pd
import pytest
from number_samples import spectra
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import LogisticRegression
from sklearn.utils.estimator_checks import parametrize_with_checks

from acclimate import AcclimateError, AdaptiveRegressor


@pytest.mark.slow
@parametrize_with_checks([AdaptiveRegressor()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def both(target):
    frame = pd.concat([spectra(120), target.assign(label=np.nan)])
    return frame.drop(columns="label"), frame["label"]


def test_minus_one_is_a_number_and_target_labels_are_never_read():
    X, y = both(target := spectra(60, 1, instrument=0.5))
    y = np.append(y[:120].round() - 101, target["label"])
    domains = np.repeat([0, -1], [120, 60])
    model = AdaptiveRegressor().fit(X, y, sample_domain=domains)
    blind = AdaptiveRegressor().fit(X, np.where(domains, np.nan, y))
    assert (y == -1).any() and np.array_equal(model.predict(X), blind.predict(X))
    low, high = pickle.loads(pickle.dumps(model)).predict_interval(X).T
    assert (low < model.predict(X)).all() and (model.predict(X) < high).all() and low.min() < 0


@pytest.mark.slow
@pytest.mark.parametrize(("instrument", "delivered"), [(0, "baseline"), (0.5, "adapted")])
def test_the_users_regressor_is_kept_unless_the_instrument_changed(instrument, delivered):
    X, y = both(target := spectra(60, 1, instrument))
    model = pickle.loads(pickle.dumps(AdaptiveRegressor(estimator=PLSRegression(4)).fit(X, y)))
    ours, theirs = (one.predict(X[120:]) for one in (model, model.estimator_))
    assert model.delivered_ == delivered and np.array_equal(ours, theirs) == (not instrument)
    assert model.score(X[120:], target["label"]) > 0.9
    low, high = model.estimated_interval_
    assert low < model.estimated_error_ < high


def test_a_classifier_is_refused():
    with pytest.raises(AcclimateError, match="scikit-learn regressor"):
        AdaptiveRegressor(estimator=LogisticRegression()).fit(*both(spectra(30)))
