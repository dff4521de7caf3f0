"""The contract that every adapter in the table keeps, and what centring by density is for."""

import pickle

import numpy as np
import pytest
import torch
from samples import blobs

from acclimate.adapters.registry import ADAPTERS
from acclimate.adapters.reweighting import stated_odds
from acclimate.adapters.space import density_offset
from acclimate.models.formats import Columns
from acclimate.models.heads import all_values, description, rebuilt
from acclimate.models.learners.base import FeatureSet
from acclimate.models.learners.source_only import fit_source_only
from acclimate.models.networks.network import as_head, as_module
from acclimate.models.tasks.classification import Classification

TARGET, TRUTH = blobs([60, 50, 40, 30], shift=1, seed=1)


@pytest.fixture(scope="module")
def fit():
    source, labels = blobs([45] * 4)
    rows = source.astype(np.float32), TARGET.astype(np.float32)
    task = Classification(tuple("abcd"))
    return fit_source_only(FeatureSet(rows[0], labels, 0 * labels, rows[1], task, Columns()))


@pytest.fixture(scope="module", params=ADAPTERS)
def adapter(request):
    return ADAPTERS[request.param]


@pytest.fixture(scope="module")
def head(adapter, fit):
    return adapter.fit(fit.data, fit.head)


@pytest.mark.slow
def test_it_does_no_harm_under_a_plain_displacement_and_its_preview_agrees(adapter, head, fit):
    before, after = (one.probabilities(TARGET).argmax(1) for one in (fit.head, head))
    assert np.mean(after == TRUTH) >= np.mean(before == TRUTH) - 0.01
    assert np.mean(adapter.preview(fit.data, fit.head).argmax(1) == after) > 0.95


@pytest.mark.slow
def test_it_is_repeatable_and_leaves_its_inputs_alone(adapter, head, fit):
    before = pickle.dumps((fit.data.source, fit.data.target, fit.data.labels, fit.head))
    again = adapter.fit(fit.data, fit.head)
    assert np.array_equal(again.probabilities(TARGET), head.probabilities(TARGET))
    assert pickle.dumps((fit.data.source, fit.data.target, fit.data.labels, fit.head)) == before


def test_its_head_answers_for_each_item_by_itself(head):
    alone = np.concatenate([head.probabilities(row[None]) for row in TARGET[:5]])
    np.testing.assert_allclose(alone, head.probabilities(TARGET)[:5], atol=1e-5)
    assert head.probabilities(TARGET[:0]).shape == (0, 4)


def test_its_head_is_the_same_saved_as_a_module_and_back(head):
    expected, module = head.probabilities(TARGET), as_module(head)
    with torch.no_grad():
        np.testing.assert_allclose(module(torch.tensor(TARGET)).softmax(1), expected, atol=1e-5)
    for same in (rebuilt(description(head), all_values(head, ""), ""), as_head(module)):
        np.testing.assert_allclose(same.probabilities(TARGET), expected, atol=1e-5)


@pytest.mark.parametrize("counts", [[150, 150], [270, 30], [30, 270]])
def test_centring_by_density_finds_the_displacement_whatever_the_class_shares(counts):
    generator, displacement = np.random.default_rng(0), np.array([3.0, -2.0])

    def items(labels):
        return generator.normal(size=(len(labels), 2)) + np.outer(labels, [8, 0])

    labels, target = np.arange(300) % 2, items(np.repeat([0, 1], counts)) + displacement
    source, even = items(labels), np.full(2, 0.5)
    offset = density_offset(source, labels, target, even, np.array([[1.0], [0.0]]))
    assert np.abs(offset + displacement).max() < 1
    if counts[0] != counts[1]:  # Plain centring takes the new shares for a displacement.
        assert abs(source.mean(0) - target.mean(0) + displacement)[0] > 3


def test_stated_priors_are_trusted_less_the_more_sure_labels_they_overturn(capsys):
    sure = np.repeat([[0.99, 0.01], [0.01, 0.99]], 50, 0) + np.linspace(-0.005, 0.005, 100)[
        :, None
    ] * [1, -1]
    assert stated_odds(sure, np.array([0.55, 0.45]))[1] == 1 and not capsys.readouterr().err
    assert 0 < stated_odds(sure, np.array([0.75, 0.25]))[1] < 1
    assert "followed only in part" in capsys.readouterr().err
    assert stated_odds(sure, np.array([0.97, 0.03]))[1] == 0
    assert "not used" in capsys.readouterr().err
