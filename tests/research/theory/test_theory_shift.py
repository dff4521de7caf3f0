"""The shift model in the population: reference values, gradients and invariants."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import approx_fprime

from acclimate.errors import AcclimateError
from acclimate.research.theory import stoc
from acclimate.research.theory.shift_model import Gaussian
from acclimate.research.theory.stoc import Experiment, population_loss
from acclimate.theory import ShiftModel, Training, target_accuracies

EXAMPLE = ShiftModel()
PLANE = np.stack([EXAMPLE.w_in, EXAMPLE.w_sp])
MOMENTS = Experiment(EXAMPLE, Training()).moments

quick = settings(max_examples=20, deadline=None, derandomize=True, database=None)
models = st.builds(
    ShiftModel,
    gamma=st.floats(1e-3, 1e3),
    sigma_sp=st.floats(0, 1e3),
    sigma_in_sq=st.floats(0, 10),
    d_in=st.integers(1, 6),
    d_sp=st.integers(1, 12),
)


def test_example_1_moments():
    within = [[0.07, 0.279508], [0.279508, 2.708333]]
    across = [[0.0625, 0.279508], [0.279508, 2.625]]
    assert PLANE @ MOMENTS.within @ PLANE.T == pytest.approx(np.array(within), abs=1e-5)
    assert PLANE @ MOMENTS.across @ PLANE.T == pytest.approx(np.array(across), abs=1e-5)


def test_example_1_spectrum():
    eigenvalues, directions = stoc.spectrum(MOMENTS)
    assert eigenvalues == pytest.approx([0.972984, 0.792436] + [0.625] * 4 + [0.6] * 19, abs=1e-5)
    weights = directions[:2] @ PLANE.T
    weights *= np.sign(weights[:, :1])
    assert weights == pytest.approx(
        np.array([[0.710754, 0.527942], [4.877899, -0.591028]]), abs=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("k", "cl", "stoc"), [(1, 0.749570, 0.749570), *((k, 0.618120, 1) for k in (2, 5, 10, 25))]
)
def test_example_1_accuracies(k, cl, stoc):
    expected = {"ERM": 0.522290, "ST": 0.5, "CL": cl, "STOC": stoc}
    assert target_accuracies(EXAMPLE, Training(k=k)) == pytest.approx(expected, abs=1e-5)


def test_unit_length_features_would_change_cl():
    experiment = Experiment(EXAMPLE, Training(steps=0))
    features = experiment.contrastive_features()
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    assert experiment.before_and_after(features)[0] == pytest.approx(0.745, abs=1e-3)


@pytest.mark.parametrize(("step_size", "stoc", "st"), [(0.01, 63, 1508), (0.1, 8, 154), (1, 2, 18)])
def test_steps_until_self_training_settles(step_size, stoc, st):
    experiment = Experiment(EXAMPLE, Training(step_size=step_size, steps=st + 1))

    def course(features):
        weights = experiment.self_trained_weights(features)
        return np.array([experiment.target.accuracy(each) for each in weights])

    assert np.argmax(course(experiment.contrastive_features()) > 0.99) == stoc
    assert np.argmax(course(experiment.raw_features()) < 0.501) == st


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gamma", "sigma_sp", "expected"),
    [
        (0.2, 1, [0.5036, 0.5, 0.5820, 0]),
        (0.25, 1, [0.5056, 0.5, 0.5944, 1]),
        (0.9, 1, [0.5719, 0.5, 0.6253, 1]),
        (1, 1, [0.5885, 1, 0.6260, 1]),
        (2, 1, [0.8145, 1, 0.6281, 1]),
        (0.5, 0.25, [0.5885, 1, 0.6181, 1]),
        (0.5, 3, [0.5074, 0.5, 0.7708, 1]),
        (0.5, 10, [0.5022, 0.5, 0.9920, 1]),
    ],
)
def test_margin_and_noise(gamma, sigma_sp, expected):
    result = target_accuracies(ShiftModel(gamma=gamma, sigma_sp=sigma_sp))
    assert list(result.values()) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "parameter", "fails", "succeeds"),
    [
        ("ST", "gamma", 0.981, 0.991),
        ("STOC", "gamma", 0.21, 0.22),
        ("ST", "sigma_sp", 0.502, 0.492),
    ],
)
def test_transitions(method, parameter, fails, succeeds):
    assert target_accuracies(replace(EXAMPLE, **{parameter: fails}))[method] < 0.99
    assert target_accuracies(replace(EXAMPLE, **{parameter: succeeds}))[method] > 0.99


@pytest.mark.parametrize(
    ("gamma", "k", "expected"),
    [(0.32, 2, True), (0.325, 2, False), (0.32, 1, False), (0.32, 25, False)],
)
def test_saddle_is_recognised(gamma, k, expected):
    experiment = Experiment(ShiftModel(gamma=gamma), Training(k=k))
    assert experiment.starts_on_saddle(experiment.contrastive_features()) is expected


def test_self_training_loss():
    loss, _ = population_loss(np.ones(1), Gaussian(np.array([0.5]), np.eye(1)))
    assert loss == pytest.approx(0.490138, abs=1e-6)


def test_self_training_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    target = EXAMPLE.law("target").project(rng.normal(size=(4, 25)))
    head = rng.normal(size=4) / 5
    numeric = approx_fprime(head, lambda point: population_loss(point, target)[0])
    assert population_loss(head, target)[1] == pytest.approx(numeric, abs=1e-5)


def test_zero_variance_takes_the_limit():
    target = Gaussian(np.array([1.0, 0.0]), np.zeros((2, 2)))
    assert [target.accuracy(np.array([sign, 1.0])) for sign in (1, 0, -1)] == [1, 0.5, 0]
    assert population_loss(np.array([1.0, 0.0]), target)[0] == pytest.approx(np.exp(-1))


def test_regularised_optimum():
    features = stoc.optimal_features(MOMENTS, 10, kappa=0.5)
    loss, gradient = stoc.regularised_objective(features, MOMENTS, 0.5)
    assert loss == pytest.approx(4.176534, abs=1e-5)
    assert gradient == pytest.approx(0, abs=1e-10)


@pytest.mark.parametrize(
    ("kappa", "cl", "stoc"), [(0.5, 0.668486, 1), (0.2075, 0.749570, 0.749570)]
)
def test_regularised_accuracies(kappa, cl, stoc):
    result = target_accuracies(EXAMPLE, Training(k=10, kappa=kappa))
    assert (result["CL"], result["STOC"]) == pytest.approx((cl, stoc), abs=1e-5)


def test_a_tiny_penalty_leaves_no_features():
    with pytest.raises(AcclimateError, match=r"Raise it above 0\.027"):
        target_accuracies(EXAMPLE, Training(kappa=0.027))


def test_gradient_descent_reaches_the_regularised_accuracies():
    *_, features = stoc.pretrain(MOMENTS, 10, 0.5, np.random.default_rng(0))
    accuracies = Experiment(EXAMPLE, Training()).before_and_after(features)
    assert accuracies == pytest.approx((0.668486, 1), abs=1e-3)
    assert stoc.regularised_objective(features, MOMENTS, 0.5)[0] == pytest.approx(4.22, abs=0.01)


def test_without_shift_the_top_feature_is_invariant():
    experiment = Experiment(EXAMPLE, Training(shift=False))
    eigenvalues, directions = stoc.spectrum(experiment.moments)
    assert eigenvalues[0] == pytest.approx(0.892857, abs=1e-5)
    assert abs(directions[0] @ EXAMPLE.w_in) == pytest.approx(np.linalg.norm(directions[0]))


def test_w_star_changes_the_features_but_not_erm():
    result = target_accuracies(ShiftModel(w_star=(3, 1, 0, 0, 0)), Training(steps=0))
    assert result["ERM"] == pytest.approx(0.522290, abs=1e-5)
    assert abs(result["CL"] - 0.618120) > 0.01


@quick
@given(models)
def test_features_are_whitened(model):
    experiment = Experiment(model, Training())
    features = experiment.contrastive_features()
    whitened = features @ experiment.moments.within @ features.T
    assert whitened == pytest.approx(np.eye(model.dimension), abs=1e-6)


@quick
@given(models)
def test_accuracies_are_probabilities_and_erm_beats_chance(model):
    result = target_accuracies(model, Training(steps=20))
    assert all(0 <= accuracy <= 1 for accuracy in result.values())
    assert result["ERM"] >= 0.5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ShiftModel(d_in=2.5), "whole number"),
        (lambda: ShiftModel(gamma="1"), "gamma"),
        (lambda: ShiftModel(w_star=(1, 2)), "w_star"),
        (lambda: ShiftModel(w_star=(0,) * 5), "w_star"),
        (lambda: Training(head="svm"), "'mean' or 'descent'"),
        (lambda: Training(head="descent"), "Set labels"),
        (lambda: target_accuracies(ShiftModel(sigma_sp=0), Training(shift=False)), "never varies"),
        (
            lambda: target_accuracies(ShiftModel(gamma=0.01, d_in=2, d_sp=1), Training(k=1)),
            "Raise k",
        ),
    ],
)
def test_impossible_parameters(build, message):
    with pytest.raises(AcclimateError, match=message):
        build()
