"""The theorems' formulas, and the margin bound."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acclimate.errors import AcclimateError
from acclimate.research.theory.stoc import Experiment
from acclimate.research.theory.theorems import SignalPlane, margin_bound
from acclimate.theory import ShiftModel, Training, target_accuracies

EXAMPLE = SignalPlane.of(ShiftModel())


def test_formulas_on_example_1():
    assert EXAMPLE.ratios()[1] == pytest.approx(8.25, abs=0.005)
    assert EXAMPLE.limiting_ratios()[1] == pytest.approx(9.39, abs=0.005)
    assert EXAMPLE.cl_lower_bound() == pytest.approx(0.919, abs=5e-4)
    assert EXAMPLE.stoc_lower_bound() == pytest.approx(0.99998, abs=5e-6)
    assert EXAMPLE.theorem_7_largest_d_sp() == pytest.approx(1.84, abs=0.005)
    assert EXAMPLE.meets_theorem_9()
    assert not EXAMPLE.meets_theorem_2()


def test_the_asymptotic_formulas_hold_in_the_limit():
    far = EXAMPLE.towards_limit(1e5)
    assert far.ratios() == pytest.approx(far.limiting_ratios(), rel=1e-3)
    assert far.cl_ratio() > far.amplification


@pytest.mark.slow
@pytest.mark.parametrize("sigma_sp", [1, 2, 4, 9])
def test_self_training_fails_on_the_edge_of_theorem_9(sigma_sp):
    model = ShiftModel(gamma=1 / (2 * np.sqrt(sigma_sp)), sigma_sp=sigma_sp)
    assert SignalPlane.of(model).meets_theorem_9()
    assert target_accuracies(model)["ST"] == pytest.approx(0.5, abs=1e-3)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    st.builds(
        ShiftModel,
        gamma=st.floats(0.05, 3),
        sigma_sp=st.floats(0.1, 10),
        sigma_in_sq=st.floats(0.01, 1),
        d_in=st.integers(2, 6),
        d_sp=st.integers(1, 30),
    )
)
def test_the_plane_agrees_with_the_full_model(model):
    plane, result = SignalPlane.of(model), Experiment(model, Training(steps=0)).accuracies()
    assert plane.erm_accuracy() == pytest.approx(result["ERM"])
    assert plane.accuracy(plane.cl_ratio()) == pytest.approx(result["CL"])


def test_the_theorems_refuse_another_w_star():
    with pytest.raises(AcclimateError, match="w_star"):
        SignalPlane.of(ShiftModel(w_star=(1, 0, 0, 0, 0)))


def test_margin_bound_when_every_margin_is_the_radius():
    n = 10_000
    expected = (4 + np.sqrt(np.log(2)) + np.sqrt(np.log(20) / 2)) / np.sqrt(n)
    signed = np.ones((n, 1))
    assert margin_bound(np.ones(1), signed) == pytest.approx(expected)
    signed[: n // 10] = -1
    assert margin_bound(np.ones(1), signed) == pytest.approx(expected + 0.1)
    assert margin_bound(np.ones(1), -np.ones((n, 1))) == 1
