from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch

import acclimate
from acclimate.models.formats import Columns
from acclimate.models.learners import boosting
from acclimate.models.learners.base import FeatureSet
from acclimate.models.learners.linear import labelled_features, linear_path
from acclimate.models.learners.source_only import fit_source_only
from acclimate.models.networks.network import as_module
from acclimate.models.tasks.classification import Classification


def features_of(rows, labels, target=None, columns=None):
    rows = np.asarray(rows, np.float32)
    target = rows[:0] if target is None else np.asarray(target, np.float32)
    return FeatureSet(
        rows,
        labels,
        0 * labels,
        target,
        Classification(tuple(range(labels.max() + 1))),
        columns or Columns(),
    )


def crossed(count, seed=0):
    """Classes in opposite quadrants, which no linear model separates."""
    rows = np.random.default_rng(seed).uniform(-1, 1, (count, 2))
    return rows, (rows[:, 0] * rows[:, 1] > 0) * 1


@pytest.mark.parametrize("classes", [2, 3])
def test_trees_in_every_form_agree_with_lightgbm_on_categories_and_gaps(classes):
    generator = np.random.default_rng(0)
    numbers, codes = generator.normal(size=(600, 2)), generator.integers(-1, 8, 600)
    missing = generator.random(600) < 0.3
    labels = ((numbers[:, 0] > 0) * ~missing + 2 * missing + codes % 3) % classes
    rows = np.c_[numbers[:, 0] * ~missing, missing, codes[:, None] == np.arange(8), numbers[:, 1]]
    data = features_of(rows, labels, columns=Columns([(2, 10)], [(0, 1)]))
    head = boosting.fit_trees(data, data.folds()).head.parts[0]
    ours = head.probabilities(data.source)
    native = np.c_[np.where(missing, np.nan, numbers[:, 0]), numbers[:, 1], codes].astype("f4")
    theirs = lightgbm.Booster(model_str=head.text).predict(native)
    np.testing.assert_allclose(ours[:, 1] if classes == 2 else ours, theirs, atol=1e-5)
    np.testing.assert_allclose(head.for_tensors().probabilities(data.source), ours, atol=1e-5)
    as_tensors = as_module(head)(torch.from_numpy(data.source)).softmax(1)
    np.testing.assert_allclose(as_tensors, ours, atol=1e-5)
    assert np.mean(ours.argmax(1) == labels) > 0.9


@pytest.mark.slow
def test_delivered_trees_survive_saving_and_work_as_a_module(tmp_path):
    rows, labels = crossed(200, seed=1)
    acclimate.adapt(crossed(400), rows, tmp_path, quiet=True)
    classifier = acclimate.load(tmp_path)
    assert "boosted trees" in classifier.summary["choice"]
    assert classifier.evaluate((rows, labels))["accuracy"] > 0.93
    features = torch.from_numpy(classifier.embed(rows))
    logits = classifier.module(features).detach()
    np.testing.assert_allclose(logits.softmax(1), classifier.predict_proba(rows), atol=1e-5)
    saved = pd.read_csv(tmp_path / "predictions.csv")["confidence"]
    np.testing.assert_allclose(saved, logits.softmax(1).amax(1), atol=1e-5)


def test_trees_count_for_less_where_the_target_lies_elsewhere():
    rows, labels = crossed(300)
    near, far = (fit_source_only(features_of(rows, labels, crossed(300, 1)[0] + n)) for n in (0, 5))
    assert (near.description, far.description) == (
        "boosted trees",
        "a blend of a linear model and boosted trees (which count for 33%)",
    )


def test_the_units_of_a_column_change_nothing():
    rows = np.random.default_rng(0).normal(size=(200, 3))
    data = features_of(rows, (rows[:, 0] > 0) * 1)
    other = replace(data, source=data.source * np.float32([1e-4, 1, 1e5]))
    found = [fit_source_only(each).head.probabilities(each.source) for each in (data, other)]
    np.testing.assert_allclose(*found, atol=0.02)


def test_held_out_probabilities_are_calibrated():
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(900, 20))
    fit = fit_source_only(features_of(rows, (rows[:, 0] + generator.logistic(size=900) > 1) * 1))
    right = fit.held_out.argmax(1) == fit.held_out_labels
    assert fit.held_out.max(1).mean() == pytest.approx(right.mean(), abs=0.03)


def test_copies_of_a_row_stay_in_one_fold():
    rows, labels = crossed(90)
    copied = np.r_[np.arange(90), np.arange(60)]
    folds = [
        set(copied[held]) for held in labelled_features(rows[copied], labels[copied], 2).folds()
    ]
    assert sum(map(len, folds)) == 90 == len(set().union(*folds))


@pytest.mark.slow
@pytest.mark.parametrize("validation", [{}, {"validation": 0}])
def test_a_network_is_not_scored_on_labels_that_it_learnt(validation):
    generator = np.random.default_rng(1)
    source = generator.normal(size=(80, 30)), generator.permutation(80) % 2
    keys = {"steps": 120} | validation
    summary = acclimate.adapt(source, recipe="erm", overrides=keys, quiet=True).summary
    assert summary["source_accuracy"] < 0.75


def test_two_identical_rows_of_different_classes_give_even_odds():
    fit = fit_source_only(features_of(np.ones((2, 3)), np.arange(2)))
    np.testing.assert_allclose(fit.head.probabilities(np.ones((1, 3))), 0.5, atol=0.01)


@pytest.mark.filterwarnings("error")
def test_classes_with_one_or_two_items_raise_no_warning_from_scikit_learn():
    rows = np.random.default_rng(0).normal(size=(30, 3))
    (head,) = linear_path(features_of(rows, np.arange(30) % 20), [1])
    assert head.probabilities(rows).shape == (30, 20)
