"""The contract that every adapter in the table keeps, and that validation can fail one."""

import pickle

import numpy as np
import pytest
import torch
from samples import blobs

from acclimate.adapters.base import Adapter
from acclimate.adapters.registry import ADAPTERS
from acclimate.models.formats import Columns
from acclimate.models.heads import Mixture, all_values, description, rebuilt
from acclimate.models.learners.base import FeatureSet
from acclimate.models.learners.source_only import fit_source_only
from acclimate.models.networks.network import as_head, as_module
from acclimate.models.tasks.classification import Classification
from acclimate.selection.delivery import failure
from acclimate.selection.validation import assess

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


class Meddler(Adapter):
    description = "favouring the first class"

    def obstacle(self, diagnosis):
        return None

    def fit(self, data, source_only):
        return Mixture(parts=(source_only,), log_odds=[20.0, 0, 0, 0])


def test_validation_fails_an_adapter_that_does_harm_and_passes_one_that_repairs(fit):
    meddler, scaling = assess(fit, {"meddler": Meddler(), "scaling": ADAPTERS["scaling"]})
    assert meddler.validation.gains["plain"] < -0.5 and "lost" in failure(meddler)
    assert scaling.validation.gains["moved"] > 0.1 and not failure(scaling)
