"""Intervals and tests that hold however often one looks, on arrays."""

import numpy as np
import pytest

from acclimate.labels.intervals import Interval, mean_difference, mean_interval
from acclimate.labels.sampling import random_order, with_disputes
from acclimate.monitoring.harm import judge_harm

STATED = Interval(0.15, 0.13, 0.17)


def mistakes(share, count, seed):
    return (np.random.default_rng(seed).random(count) < share).astype(float)


def test_the_intervals_seldom_miss_at_any_look_even_with_misleading_guesses():
    disputed = np.arange(1000) < 150
    right = np.where(disputed, mistakes(0.4, 1000, 0), mistakes(0.9, 1000, 1))
    differences, weights = disputed * (2 * right - 1), with_disputes(disputed, np.ones(1000))
    missed, shares = [], []
    for seed in range(2, 22):
        order = random_order(weights, np.arange(1000) // 50, np.random.default_rng(seed))
        looks = [order[:count] for count in (10, 30, 100, 300)]
        found = [mean_interval(weights, one, right[one], 1 - right) for one in looks]
        gains = [mean_difference(weights, disputed, one, differences[one]) for one in looks]
        missed.append(any(not one.low <= right.mean() <= one.high for one in found))
        missed.append(any(not one.low <= differences.mean() <= one.high for one in gains))
        shares.append(disputed[order[:50]].mean())
    assert sum(missed) <= 1 and found[-1].margin < 0.1 and gains[-1].margin < 0.03
    assert np.mean(shares) > 0.5


def test_typical_items_and_untold_labels_cannot_bias_an_interval():
    right, weights = mistakes(0.5, 300, 0), np.ones(300)
    weights[easiest := np.flatnonzero(right)[:30]] = np.inf
    assert mean_interval(weights, easiest, right[easiest]).range == pytest.approx(
        (0.1, 1), abs=0.01
    )
    for seed in range(10):
        drawn = np.append(
            easiest, np.random.default_rng(seed).permutation(np.flatnonzero(weights == 1))
        )[:130]
        found = mean_interval(weights, drawn, right[drawn])
        assert found.low <= right.mean() <= found.high and found.margin < 0.15
        never_wrong = np.where(right, 1, np.nan)[drawn]  # The hard items are passed over.
        assert mean_interval(weights, drawn, never_wrong).low <= right.mean()


def test_untold_labels_neither_confirm_harm_nor_rule_it_out():
    for told in (0.0, 1.0):
        losses = np.resize([told, *[np.nan] * 9], 1000)
        assert judge_harm([losses], 1000, [0], STATED, 0.05).harm == "unknown"


def test_good_guesses_narrow_the_interval_and_none_has_zero_width():
    right, even = mistakes(0.7, 2000, 0), np.ones(2000)
    drawn = np.arange(200)
    plain, helped = (mean_interval(even, drawn, right[drawn], one) for one in (None, right))
    assert helped.margin < 0.7 * plain.margin
    assert 0 < mean_interval(even, np.arange(2000), right).margin < 0.001
    assert mean_difference(even, even == 0, drawn, np.zeros(200)).margin > 0


@pytest.mark.slow
def test_a_loss_just_at_the_tolerance_is_seldom_confirmed_in_a_history():
    def is_ever_confirmed(seed):
        batches = mistakes(0.2, (12, 100), seed)
        return any(
            judge_harm([batch[:count]], 1000, [number], STATED, 0.05).harm == "confirmed"
            for number, batch in enumerate(batches)
            for count in (20, 100)
        )

    assert sum(map(is_ever_confirmed, range(20))) <= 1


def test_a_loss_of_20_points_is_confirmed_by_100_labels():
    found = [judge_harm([mistakes(0.35, 100, n)], 1000, [0], STATED, 0.05).harm for n in range(100)]
    assert found.count("confirmed") >= 80 and "ruled_out" not in found


def test_batches_of_one_shift_settle_together_what_none_can_alone():
    for errors, word in (([1, 0, 0], "confirmed"), ([1, *[0] * 9], "ruled_out")):
        batches = [np.resize(errors, 30).astype(float)] * 8
        assert judge_harm(batches[-1:], 1000, [7], STATED, 0.05).harm == "unknown"
        assert judge_harm(batches, 1000, range(8), STATED, 0.05).harm == word


@pytest.mark.parametrize(("high", "word"), [(0.17, "confirmed"), (0.45, "unknown")])
def test_a_vague_claim_of_the_run_cannot_be_shown_to_have_fallen(high, word):
    losses = np.resize([1.0, 0, 1, 0, 0], 400)
    assert judge_harm([losses], 1000, [0], Interval(0.15, 0.1, high), 0.05).harm == word


def test_a_gain_that_lies_just_on_its_certain_bound_is_covered():
    differ, gains = np.arange(442) < 5, np.zeros(442, int)
    gains[:5] = -1, -1, -1, -1, 1
    found = mean_difference(np.ones(442), differ, np.arange(4), gains[:4])
    assert found.low <= gains.mean() <= found.high
