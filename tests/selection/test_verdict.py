import shutil

import numpy as np
import pytest
from samples import blob_tables, blobs

import acclimate

pytestmark = pytest.mark.slow


def test_even_a_real_gain_is_only_likely_until_labels_show_it(table_run, tmp_path):
    summary, target = acclimate.load(table_run).summary, blob_tables()[1]
    assert (summary["verdict"], summary["delivered"]) == ("unsure", "adapted")
    assert summary["chance_helped"] > 0.8 and "chance" in summary["reasons"][-1]
    estimates = summary["estimates"]
    assert estimates["baseline"]["accuracy"] < estimates["adapted"]["accuracy"]
    for model, estimate in estimates.items():
        truth = acclimate.load(table_run, model).evaluate(target)["accuracy"]
        assert estimate["interval"][0] <= truth <= estimate["interval"][1]

    run = shutil.copytree(table_run, tmp_path / "run")
    acclimate.audit(run, size=len(target))
    acclimate.audit(run, labels=target[["label"]].rename_axis("id").reset_index())
    measured = acclimate.load(run).summary
    assert measured["verdict"] == "helped" and measured["chance_helped"] > 0.975
    assert measured["before_audit"]["chance_helped"] == summary["chance_helped"]


def test_without_a_shift_it_is_unsure():
    summary = acclimate.adapt(blobs([50] * 4), blobs([50] * 4, seed=1)[0]).summary
    assert (summary["verdict"], summary["delivered"]) == ("unsure", "baseline")
    assert "no shift to adapt to" in summary["choice"] and summary["chance_helped"] is None


@pytest.mark.parametrize("recipe", ["auto", "frozen"])
def test_shares_that_the_target_contradicts_are_not_used(recipe, capsys):
    target = blobs([50] * 4, shift=0.2, seed=1)
    run = acclimate.adapt(blobs([50] * 4), target[0], recipe=recipe, target_shares={0: 0.85})
    assert run.evaluate(target)["accuracy"] > 0.95
    assert "class shares that you stated" in capsys.readouterr().err


def test_a_tiny_target_gets_no_confident_verdict():
    summary = acclimate.adapt(blobs([50] * 4), blobs([2] * 4, shift=1)[0]).summary
    assert summary["verdict"] == "unsure" and np.ptp(summary["estimated_interval"]) > 0.2


def test_with_auto_a_trained_network_joins_the_average_and_otherwise_stands_alone():
    source, target = blobs([40] * 4), blobs([40] * 4, shift=1, seed=1)
    options = {"backbone": "mlp", "overrides": {"steps": 30}, "quiet": True}
    heads = [
        acclimate.load(run.folder, "adapted")._model.head
        for run in (acclimate.adapt(source, target[0], recipe=r, **options) for r in ("auto", "st"))
    ]
    assert [head.kind for head in heads] == ["mixture", "plain"]
    assert heads[0].parts[0].kind == "plain" and heads[0].weights[0] == 0.5
