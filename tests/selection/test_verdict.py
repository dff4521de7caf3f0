import json
from dataclasses import replace

import numpy as np
import pytest
from samples import blob_tables, blobs

import acclimate
from acclimate.models.learners.base import HeldOut
from acclimate.selection.verdict import Comparison, ModelOutputs, grouping_check

pytestmark = pytest.mark.slow


def test_a_real_gain_is_called_helped_and_the_estimates_reflect_it(table_run):
    summary, target = acclimate.load(table_run).summary, blob_tables()[1]
    assert (summary["verdict"], summary["delivered"]) == ("helped", "adapted")
    estimates = summary["estimates"]
    assert estimates["baseline"]["accuracy"] < estimates["adapted"]["accuracy"]
    for model, estimate in estimates.items():
        truth = acclimate.load(table_run, model).evaluate(target)["accuracy"]
        assert estimate["interval"][0] <= truth <= estimate["interval"][1]


def test_without_a_shift_it_is_unsure():
    summary = acclimate.adapt(blobs([50] * 4), blobs([50] * 4, seed=1)[0]).summary
    assert (summary["verdict"], summary["delivered"]) == ("unsure", "baseline")
    assert "no shift to repair" in summary["choice"]


@pytest.mark.parametrize(("recipe", "delivered"), [("auto", "baseline"), ("frozen", "adapted")])
def test_on_hurt_only_auto_delivers_the_source_only_model(recipe, delivered, tmp_path):
    target = blobs([50] * 4, shift=0.2, seed=1)
    acclimate.adapt(blobs([50] * 4), target[0], tmp_path, recipe=recipe, target_shares={0: 0.85})
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["verdict"], summary["delivered"]) == ("hurt", delivered)
    assert (tmp_path / "predictions.csv").read_text() == (
        tmp_path / f"{delivered}_predictions.csv"
    ).read_text()
    scores = {
        m: acclimate.load(tmp_path, m).evaluate(target)["accuracy"]
        for m in ("adapted", "baseline", "delivered")
    }
    assert scores["delivered"] == scores[delivered] and scores["adapted"] < scores["baseline"] - 0.2


def test_a_tiny_target_gets_no_confident_verdict():
    summary = acclimate.adapt(blobs([50] * 4), blobs([2] * 4, shift=1)[0]).summary
    assert summary["verdict"] == "unsure" and np.ptp(summary["estimated_interval"]) > 0.2


def test_a_trained_networks_own_features_do_not_judge_its_rival():
    untrained, truth = blobs([60] * 4)
    mistaken = np.where(np.arange(240) % 3, truth, (truth + 1) % 4)
    own = np.eye(4)[mistaken] + np.random.default_rng(0).normal(0, 0.1, (240, 4))
    outputs = ModelOutputs(own, own, np.eye(4)[mistaken])
    comparison = Comparison(outputs, outputs, truth, HeldOut(outputs.probabilities, truth))
    biased, fair = map(grouping_check, (comparison, replace(comparison, untrained=untrained)))
    assert biased(truth) < biased(mistaken) and fair(truth) > fair(mistaken) + 0.3
