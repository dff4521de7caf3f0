"""The shift model from finite samples agrees with its closed forms."""

import numpy as np
import pytest

from acclimate.research.theory.stoc import Experiment, population_loss, sample_loss, spectrum
from acclimate.theory import ShiftModel, Training, sample_domains, target_accuracies

EXAMPLE = ShiftModel()


@pytest.mark.parametrize("model", [EXAMPLE, ShiftModel(sigma_sp=0.5, w_star=(3, -1, 0, 2, 1))])
def test_samples_follow_their_law(model):
    data = sample_domains(model, 30_000)
    for domain, inputs, labels in [("source", *data[:2]), ("target", *data[2:])]:
        signed = labels[:, None] * inputs
        assert set(labels) == {-1, 1}
        assert signed.mean(axis=0) == pytest.approx(model.law(domain).mean, abs=0.03)
        assert np.cov(signed.T) == pytest.approx(model.law(domain).covariance, abs=0.03)


def test_the_seed_decides_the_sample():
    first, again, other = (sample_domains(EXAMPLE, 5, seed).target for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.slow
def test_monte_carlo_matches_example_1():
    # A large step reaches the same heads in a fraction of the default's passes over the sample.
    sampled = Experiment(EXAMPLE, Training(k=2, unlabelled=200_000, step_size=1, steps=30))
    exact = Experiment(EXAMPLE, Training(k=2))
    assert np.array(sampled.moments) == pytest.approx(np.array(exact.moments), abs=0.01)
    assert spectrum(sampled.moments)[0][:2] == pytest.approx([0.972984, 0.792436], abs=0.005)
    assert sampled.accuracies() == pytest.approx(exact.accuracies(), abs=0.005)


def test_sample_loss_matches_the_closed_form():
    head = 0.8 * EXAMPLE.w_in + 0.6 * EXAMPLE.w_sp
    loss, gradient = sample_loss(head, sample_domains(EXAMPLE, 30_000).target)
    exact_loss, exact_gradient = population_loss(head, EXAMPLE.law("target"))
    assert loss == pytest.approx(exact_loss, abs=0.005)
    assert gradient == pytest.approx(exact_gradient, abs=0.015)


def test_both_heads_agree_on_a_source_sample():
    for head in ("mean", "descent"):
        result = target_accuracies(EXAMPLE, Training(labels=100, head=head, steps=0))
        assert (result["ERM"], result["CL"]) == pytest.approx((0.522290, 0.618120), abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "expected", "tolerance"),
    [(None, [0.9995, 1, 1, 1], 0.005), ("mean", [0.719, 0.5, 0.9999, 1], 0.03)],
)
def test_without_shift(head, expected, tolerance):
    training = Training(k=10, shift=False, labels=100, head=head, steps=200)
    runs = [list(target_accuracies(EXAMPLE, training, seed).values()) for seed in range(20)]
    assert np.mean(runs, axis=0) == pytest.approx(expected, abs=tolerance)


@pytest.mark.filterwarnings("error")
def test_the_descent_head_survives_large_inputs():
    training = Training(shift=False, labels=100, steps=0)
    assert target_accuracies(ShiftModel(gamma=50, sigma_sp=100), training)["ERM"] > 0.9
