"""Hard data, on most of which the right answer is to leave the model alone."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import blobs

from acclimate import AdaptiveClassifier
from acclimate.models.priors import class_overlap, likeliest_priors, resampled
from acclimate.selection.verdict import chance_helped, estimate

CALM = {
    "source_accuracy": 0.9, "held_out_items": 2000, "target_items": 2000, "chance": 0.25,
    "shift": 0, "lost_confidence": 0, "changed": 0, "recall_spread": 0.1,
    "adapted_forward": 0.7, "adapted_skew": 0,
}  # fmt: skip


def clouds(count, share, gap=2.0, seed=0, features=6):
    """Two overlapping classes, `gap` deviations apart in the first column."""
    generator = np.random.default_rng(seed)
    labels = (generator.random(count) < share).astype(int)
    rows = generator.normal(size=(count, features))
    rows[:, 0] += gap * labels
    return rows, labels


def adapted(source, target, **options):
    """The fitted estimator, and its accuracy."""
    rows, labels = np.r_[source[0], target[0]], np.r_[source[1], [-1] * len(target[1])]
    model = AdaptiveClassifier(**options).fit(rows, labels)
    return model, model.score(*target)


def adapted_and_plain(source, target):
    """The same, and then the accuracy of an estimator that never saw the target."""
    return *adapted(source, target), AdaptiveClassifier().fit(*source).score(*target)


def covers(model, truth):
    return model.estimated_interval_[0] <= truth <= model.estimated_interval_[1]


@pytest.mark.slow
def test_a_rare_overlapping_class_is_not_inflated_by_a_shift_in_other_columns():
    rows, labels = clouds(600, 0.06, seed=1)
    rows[:, 1:] += 1.5
    model, after, before = adapted_and_plain(clouds(600, 0.06), (rows, labels))
    assert after > before - 0.01 and model.predict(rows).mean() < 0.08
    assert model.verdict_ == "unsure" and covers(model, after)


@pytest.mark.slow
@pytest.mark.parametrize("moved", [1, 2])
def test_a_population_at_higher_risk_is_not_taken_for_a_change_in_shares(moved):
    def population(centre, seed):
        rows = np.random.default_rng(seed).normal(size=(600, 4)) + np.array([centre, 0, 0, 0])
        return rows, (rows[:, 0] + np.random.default_rng(seed + 9).logistic(size=600) / 2 > 1) * 1

    model, after, before = adapted_and_plain(population(0, 0), population(moved, 1))
    assert after > before - 0.03 > 0.7 and model.verdict_ == "unsure"


@pytest.mark.slow
def test_a_change_in_shares_alone_is_corrected_in_part_or_in_full_if_stated():
    source, target = clouds(800, 0.5, 1.2), clouds(800, 0.08, 1.2, seed=1)
    model, after, before = adapted_and_plain(source, target)
    assert after > before + 0.05 and model.verdict_ == "unsure"
    model, informed = adapted(source, target, target_shares={1: 0.08})
    assert informed > after and model.verdict_ == "unsure"


@pytest.mark.slow
def test_true_stated_shares_do_not_spoil_the_estimate():
    target = blobs([170, 10, 10, 10], shift=0.5, seed=1)
    model, after = adapted(blobs([60] * 4), target, target_shares={0: 0.85})
    assert after > 0.95 and model.estimated_accuracy_ > 0.75


@pytest.mark.slow
def test_a_target_of_one_class_stays_one_class():
    _, after, before = adapted_and_plain(blobs([60] * 3), blobs([0, 80, 0], seed=1))
    assert after >= before > 0.95


@pytest.mark.slow
def test_labels_of_noise_give_no_claim_and_a_low_estimate():
    source, target = clouds(300, 0.5, gap=0), clouds(300, 0.5, gap=0, seed=1)
    model, after = adapted(source, (target[0] + 2, target[1]))
    assert model.verdict_ != "helped" and model.estimated_accuracy_ < 0.6 and covers(model, after)


def test_wild_cells_and_a_column_of_remarks_spoil_nothing():
    def table(seed):
        rows, labels = clouds(200, 0.5, gap=5, seed=seed)
        remarks = np.random.default_rng(seed).integers(60, size=200)
        return pd.DataFrame(rows).add_prefix("x").assign(post=[f"p{n}" for n in remarks]), labels

    (source, known), (target, truth) = table(0), table(1)
    source.loc[0, "x0"], target.loc[0, "x0"] = -9999, 9999
    model = AdaptiveClassifier().fit(pd.concat([source, target]), np.r_[known, [-1] * 200])
    assert model.score(target, truth) > 0.96


@given(st.integers(0, 999), st.floats(0.1, 0.9))
def test_em_finds_the_shares_from_calibrated_probabilities(seed, share):
    rows, labels = clouds(3000, share, seed=seed)
    second = 1 / (1 + np.exp(2 - 2 * rows[:, 0]))
    found = likeliest_priors(np.c_[1 - second, second], np.array([0.5, 0.5]))
    assert found[1] == pytest.approx(labels.mean(), abs=0.03)


@given(st.floats(0.02, 0.98))
def test_overlap_does_not_depend_on_how_rare_a_class_is(share):
    rows, labels = clouds(20_000, share)
    second = 1 / (1 + np.exp(2 - 2 * rows[:, 0]) * (1 - share) / share)
    overlap = class_overlap(np.c_[1 - second, second], labels, np.array([1 - share, share]))
    assert overlap == pytest.approx(0.159, abs=0.025)


def test_resampling_reaches_the_shares_without_repeats():
    labels = np.repeat([0, 1, 2], [300, 100, 100])
    chosen = resampled(labels, np.array([0.2, 0.8, 0]), np.random.default_rng(0))
    assert np.bincount(labels[chosen]).tolist() == [25, 100] and len(set(chosen)) == 125


@pytest.mark.parametrize("sign", [{"shift": 1}, {"adapted_skew": 0.5}, {"held_out_items": 20}])
def test_each_doubt_widens_the_interval(sign):
    calm, doubtful = estimate(CALM, "adapted"), estimate(CALM | sign, "adapted")
    assert calm.accuracy == 0.9 and np.ptp(calm.interval) < 0.05 < np.ptp(doubtful.interval)


def test_the_chance_rises_as_the_candidates_agree_and_falls_as_the_baseline_is_sure():
    def chance(adapted, baseline):
        return chance_helped({"adapted_lead": adapted, "baseline_lead": baseline})

    assert 0.5 == chance(0, 1) < chance(0.3, 0.6) < chance(0.3, 0.2) < chance(1, 0) == 0.95
