"""The transfer model: reference values, failure cases and rates."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acclimate.errors import AcclimateError
from acclimate.research.theory import transfer as studies
from acclimate.research.theory.transfer import pseudo_labelled_sum, shared_subspace
from acclimate.theory import Estimator, TransferModel, transfer_errors

SEEDS = 20
# Each setting's methods run from the largest subspace error to the smallest.
REFERENCE = {
    "equal norms": {"standard": (0.529, 0.055)},
    "few strong": {"standard": (0.571, 0.058), "l2(3)": (0.258, 0.021)},
    "sparse": {"standard": (0.726, 0.097), "linf(0.15)": (0.356, 0.030)},
    "few labels": {"standard": (0.422, 0.038), "pseudo": (0.089, 0.010)},
    "half strong": {
        "standard": (0.412, 0.035),
        "l2(2)": (0.386, 0.033),
        "pseudo": (0.220, 0.016),
        "pseudo + l2(1.5)": (0.100, 0.011),
    },
}
WEAK = replace(studies.FEW_LABELS, norms=(1.0,) * 60)


@pytest.fixture(scope="module")
def table():
    return {(row["setting"], row["method"]): row for row in studies.reference_settings(SEEDS).rows}


@pytest.mark.slow
@pytest.mark.parametrize("setting", REFERENCE)
def test_reference_values(table, setting):
    errors = []
    for method, (sin_theta, risk) in REFERENCE[setting].items():
        row = table[setting, method]
        assert row["sin_theta"].mean == pytest.approx(sin_theta, rel=0.1)
        assert row["excess_risk"].mean == pytest.approx(risk, rel=0.4, abs=0.01)
        errors.append(row["sin_theta"].mean)
    assert errors == sorted(errors, reverse=True)


@pytest.mark.parametrize(("method", "risk"), [("no transfer", 0.293), ("oracle", 0.009)])
def test_baselines(table, method, risk):
    assert table["equal norms", method]["excess_risk"].mean == pytest.approx(
        risk, rel=0.4, abs=0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "estimator", "sin_theta"),
    [
        (studies.EQUAL, Estimator(attack="l2", epsilon=1.7), 0.648),
        (studies.SPARSE, Estimator(attack="linf", epsilon=0.5), 0.997),
        (replace(studies.SPARSE, sparsity=None), Estimator(attack="linf", epsilon=0.15), 1.040),
        (WEAK, Estimator(), 0.814),
        (WEAK, Estimator(unlabelled=1_000), 0.459),
        (WEAK, Estimator(unlabelled=10_000), 0.416),
        (studies.FEW_STRONG, Estimator(normalise=False), 0.250),
    ],
)
def test_failure_cases_and_errata(model, estimator, sin_theta):
    measured = studies.mean_errors(model, estimator, SEEDS)["sin_theta"].mean
    assert measured == pytest.approx(sin_theta, rel=0.1)


def test_l2_needs_epsilon_between_the_groups():
    model = studies.FEW_STRONG
    assert transfer_errors(model, Estimator(attack="l2", epsilon=1)) == transfer_errors(model)
    with pytest.raises(AcclimateError, match="Lower epsilon"):
        transfer_errors(model, Estimator(attack="l2", epsilon=7))


@pytest.mark.slow
def test_rates():
    rows = [row for row in studies.rates(SEEDS).rows if row["size"] == "log-log slope"]
    slopes = [row[metric] for row in rows for metric in ("sin_theta", "excess_risk")]
    assert slopes == pytest.approx([-0.495, -0.993, -0.485, -0.976], abs=0.05)


def test_the_pseudo_label_shortcut_has_the_law_of_labelling_each_point():
    rng = np.random.default_rng(0)
    mean, teacher, count, draws = np.array([1.0, 0, 0]), np.array([1.0, 2, 0]), 5, 10_000
    points = rng.choice([-1, 1], (draws, count, 1)) * mean + rng.normal(size=(draws, count, 3))
    direct = (np.sign(points @ teacher)[..., None] * points).sum(axis=1)
    shortcut = np.array([pseudo_labelled_sum(mean, teacher, count, rng) for _ in range(draws)])
    assert shortcut.mean(axis=0) == pytest.approx(direct.mean(axis=0), abs=0.15)
    assert np.cov(shortcut.T) == pytest.approx(np.cov(direct.T), abs=0.5)


def test_parallel_classifiers_do_not_span_a_plane():
    with pytest.raises(AcclimateError, match="span 1 of the r = 2"):
        shared_subspace(np.outer([1.0, 2, 3], [1.0, 1, 1]), 2)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 4), st.integers(0, 8), st.floats(0, 10), st.integers(0, 50), st.integers(0))
def test_errors_stay_in_range(r, spare, norm, unlabelled, seed):
    model = TransferModel(p=r + spare, r=r, norms=(norm,) * 6, n=5)
    sin_theta, risk = transfer_errors(model, Estimator(unlabelled=unlabelled), seed)
    assert 0 <= sin_theta <= np.sqrt(min(r, spare)) + 1e-9
    assert -1e-9 <= risk <= 2 + 1e-9


@pytest.mark.parametrize("options", [{"attack": "l1"}, {"epsilon": 1}])
def test_an_estimator_needs_a_known_attack(options):
    with pytest.raises(AcclimateError, match="'l2' or 'linf'"):
        Estimator(**options)
