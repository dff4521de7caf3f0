"""The report's charts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits

from acclimate.report.figures import Axis, _in_two_dimensions

DIGITS = load_digits().data[:240]


def test_a_cluster_is_not_drawn_as_one_dot():
    places = _in_two_dimensions(DIGITS)
    markers = (60 * (places - places.min(0)) / np.ptp(places, axis=0)).round()
    assert len(np.unique(markers, axis=0)) > 180


@pytest.mark.parametrize("value", [0, 0.1])
def test_items_that_are_all_alike_share_one_place(value):
    assert not np.ptp(_in_two_dimensions(np.full((240, 20), value)), axis=0).any()


@pytest.mark.parametrize(
    "points", [DIGITS[:2], DIGITS[:13], DIGITS[:, 2:3], DIGITS[:, 1:4], DIGITS[:2].repeat(80, 0)]
)
def test_few_narrow_or_repeated_items_are_placed(points):
    places = _in_two_dimensions(points)
    assert places.shape == (len(points), 2) and np.isfinite(places).all()


@given(st.lists(st.floats(-(2.0**40), 2.0**40, width=32) | st.just(np.nan), min_size=1))
def test_any_values_get_distinct_ticks_and_a_place_on_the_axis(values):
    axis = Axis.around("value", values)
    texts = [text for _, text in axis.ticks()]
    assert 1 <= len(set(texts)) == len(texts) <= 5
    assert ((axis.place(values) >= 0) & (axis.place(values) <= 1)).all()


def test_ticks_are_round_and_short():
    assert [text for _, text in Axis("share").ticks()] == ["0%", "50%", "100%"]
    prices = Axis.around("price", [120_000, 1_900_000])
    assert [text for _, text in prices.ticks()] == ["500k", "1M", "1.5M", "2M"]
