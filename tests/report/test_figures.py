"""The maps of the features."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

from acclimate.report.figures import _map_points

DIGITS = load_digits().data[:240]


def test_a_cluster_is_not_drawn_as_one_dot():
    places = _map_points(DIGITS)
    markers = (60 * (places - places.min(0)) / np.ptp(places, axis=0)).round()
    assert len(np.unique(markers, axis=0)) > 180


@pytest.mark.parametrize("value", [0, 0.1])
def test_items_that_are_all_alike_share_one_place(value):
    assert not np.ptp(_map_points(np.full((240, 20), value)), axis=0).any()


@pytest.mark.parametrize(
    "points", [DIGITS[:2], DIGITS[:13], DIGITS[:, 2:3], DIGITS[:, 1:4], DIGITS[:2].repeat(80, 0)]
)
def test_few_narrow_or_repeated_items_are_placed(points):
    places = _map_points(points)
    assert places.shape == (len(points), 2) and np.isfinite(places).all()
