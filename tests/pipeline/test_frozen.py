import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import blob_tables, blobs

import acclimate
from acclimate import AdaptiveClassifier
from acclimate.adapters.average import SelfTraining
from acclimate.models.learners.base import FeatureSet
from acclimate.models.priors import balance, supported_priors
from acclimate.models.tasks.classification import Classification


def fitted(source, target_rows, **options):
    rows = np.concatenate([source[0], target_rows])
    return AdaptiveClassifier(**options).fit(
        rows, np.concatenate([source[1], [-1] * len(target_rows)])
    )


def test_adapting_undoes_a_shift_and_predicts_new_rows_one_at_a_time(table_run):
    adapted, baseline = acclimate.load(table_run), acclimate.load(table_run, "baseline")
    target = blob_tables()[1]
    assert adapted.evaluate(target)["accuracy"] > 0.97 > 0.8 > baseline.evaluate(target)["accuracy"]
    rows, labels = blobs([5] * 4, shift=1, seed=7)
    fresh = target.iloc[:20, :-1] * 0 + rows * 10.0 ** (np.arange(12) % 4)
    alone = [adapted.predict(fresh.iloc[[row]])["label"][0] for row in range(20)]
    assert alone == adapted.predict(fresh)["label"].tolist() == [adapted.classes[n] for n in labels]


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0, 0.5])
@pytest.mark.parametrize(
    ("source_counts", "target_counts"),
    [([60] * 4, [170, 20, 8, 2]), ([60] * 4, [100, 0, 100, 0]), ([200, 20, 10, 10], [50] * 4)],
)
def test_label_shift_is_not_balanced_away(source_counts, target_counts, shift):
    rows, labels = blobs(target_counts, shift, seed=1)
    assert fitted(blobs(source_counts), rows).score(rows, labels) > 0.95


def test_unlearnt_features_that_say_nothing_of_the_class_do_not_form_the_clusters():
    generator = np.random.default_rng(0)
    labels, wearers = np.arange(300) % 3, generator.normal(size=(6, 150))

    def recordings():
        telling = 3 * np.eye(3)[labels] + generator.normal(size=(300, 3))
        idle = wearers[np.arange(300) // 50] + generator.normal(size=(300, 150))
        return np.hstack([telling, idle, np.ones((300, 1))]).astype(np.float32)

    arrays = recordings(), labels, 0 * labels, recordings()
    equal, weighed = (
        SelfTraining()
        .fit(FeatureSet(*arrays, Classification(tuple("abc")), unlearnt=unlearnt), None)
        .probabilities(arrays[-1])
        for unlearnt in (False, True)
    )
    assert np.mean(weighed.argmax(1) == labels) > np.mean(equal.argmax(1) == labels) + 0.03


def test_stated_shares_are_followed_where_the_model_is_in_doubt():
    generator, labels = np.random.default_rng(0), np.arange(400) % 2
    source = generator.normal(0.5 * labels)[:, None], labels
    rows = generator.normal(0.5 * labels)[:, None]
    shares = [
        fitted(source, rows, recipe="frozen", target_shares={0: s}).predict_proba(rows)[:, 1].mean()
        for s in (0.2, 0.8)
    ]
    assert shares == pytest.approx([0.8, 0.2], abs=0.1)


@pytest.mark.slow
def test_pooled_sources_and_labelled_target_items():
    far = blobs([40] * 4, shift=-2, seed=3)
    rows, labels = blobs([40] * 5, shift=1, seed=1)
    sources = [
        (r[n < 4], n[n < 4]) for r, n in (blobs([40] * 5), blobs([40] * 5, shift=-2, seed=3))
    ]
    classifier = acclimate.adapt(sources, rows, labelled_target=blobs([3] * 5, shift=1, seed=4))
    # Class 4 is known only from the labelled target items.
    assert classifier.evaluate((rows, labels))["per_class_accuracy"]["4"] > 0.9
    assert classifier.evaluate((rows, labels))["accuracy"] > 0.95
    assert classifier.summary["counts"]["source"] == 2 * len(far[1]) + 15


@given(st.integers(0, 999), st.integers(2, 6))
def test_full_balancing_reaches_the_shares_and_none_changes_nothing(seed, classes):
    generator = np.random.default_rng(seed)
    probabilities, shares = (
        generator.dirichlet([1] * classes, 50),
        generator.dirichlet([5] * classes),
    )
    np.testing.assert_allclose(balance(probabilities, shares, 1, 100).mean(0), shares, atol=1e-3)
    np.testing.assert_allclose(balance(probabilities, shares, 0), probabilities, atol=1e-6)


def test_shares_move_from_the_sources_only_on_evidence():
    def estimate(first_share, agreement):
        predictions = np.eye(2)[(np.arange(1000) >= 1000 * first_share).astype(int)]
        return supported_priors(predictions, np.array([0.5, 0.5]), agreement)[0]

    assert [estimate(0.6, 0.9), estimate(0.6, 1), estimate(0.95, 0.9)] == pytest.approx(
        [0.5, 0.6, 0.95]
    )
