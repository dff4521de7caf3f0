"""A number through audit, update and monitor."""

import json

import numpy as np
import pandas as pd
import pytest
from number_samples import coverage, error, houses, spectra

import acclimate

pytestmark = pytest.mark.slow
DEARER = houses(400, 1, inflation=1.6)


def answered(sheet, truth):
    ids = pd.read_csv(sheet)["id"]
    return pd.DataFrame({"id": ids, "label": truth["label"].to_numpy()[ids]})


@pytest.fixture(scope="module")
def audited():
    """Prices have risen, which no feature shows."""
    run = acclimate.adapt(houses(300), DEARER.drop(columns="label"), quiet=True)
    before = run.predict(DEARER)
    labels = answered(acclimate.audit(run, size=50)["sheet"], DEARER)
    return run, before, acclimate.audit(run, labels=labels)


def test_an_audit_measures_the_error_and_recalibrates_the_intervals(audited):
    run, before, result = audited
    assert result["error_interval"][0] < error(before, DEARER) < result["error_interval"][1]
    assert run.summary["estimated_error"] == result["error"] and "accuracy" not in result
    tables = [pd.read_csv(run.folder / "predictions.csv"), run.predict(DEARER)]
    for table in [*tables, acclimate.load(run.folder).predict(DEARER)]:
        np.testing.assert_allclose(table["label"], before["label"], rtol=1e-5)
        assert coverage(before, DEARER) < 0.3 and 0.8 < coverage(table, DEARER) < 0.98


def test_an_update_learns_the_slope_and_keeps_it_for_a_new_target(audited):
    run, before, _ = audited
    updated = acclimate.update(run, quiet=True)
    table, (low, high) = updated.predict(DEARER), updated.summary["estimated_interval"]
    assert error(table, DEARER) < error(before, DEARER) / 2 and coverage(table, DEARER) > 0.8
    assert updated.summary["verdict"] == "helped" and low < error(table, DEARER) < high
    later = houses(300, 2, larger=0.7, inflation=1.6)
    moved = acclimate.update(updated, target=later.drop(columns="label"), quiet=True)
    assert error(moved.predict(later), later) < error(run.predict(later), later) / 1.7
    refitted = acclimate.update(run, source=houses(300, 3, inflation=1.6), quiet=True)
    assert error(refitted.predict(DEARER), DEARER) < error(before, DEARER) / 2


def test_monitor_tells_another_instrument_and_labels_confirm_it(cli, number_run, tmp_path):
    same, other = spectra(100, 2, instrument=1.5, dose=0.3), spectra(100, 3, instrument=-1.5)
    found = acclimate.monitor(number_run, same.drop(columns="label"), quiet=True)
    assert found["status"] == "ok" and "estimated_accuracy" not in found
    other.drop(columns="label").to_csv(batch := tmp_path / "other.csv", index=False)
    moved = json.loads(cli("monitor", number_run, batch, "--json", ok=True).out)
    assert moved["status"] != "ok" and moved["estimated_error"] > 2 * found["estimated_error"]
    answered(moved["sheet"], other).to_csv(sheet := tmp_path / "sheet.csv", index=False)
    said = cli("monitor", number_run, batch, "--labels", sheet, ok=True).out
    assert "Harm: confirmed" in said and "Measured mean absolute error on this batch" in said
    assert acclimate.monitor(number_run, same, name="same", quiet=True)["harm"] != "confirmed"
    assert "Error, by batch" in (number_run / "report.html").read_text()


def test_a_label_that_is_no_number_is_named_and_label_studio_gives_numbers(number_run, tmp_path):
    drawn = acclimate.audit(number_run, size=12, format="label-studio")
    ids = pd.read_csv(drawn["sheet"])["id"]
    with pytest.raises(acclimate.AcclimateError, match=f"for id {ids[1]} "):
        acclimate.audit(number_run, labels=pd.DataFrame({"id": ids[:2], "label": ["1", "high"]}))
    assert "<Number" in (number_run / "audit-config.xml").read_text()
    done = {"annotations": [{"result": [{"value": {"number": 99.5}}]}]}
    tasks = [task | done for task in json.loads((number_run / "audit-tasks.json").read_text())]
    (export := tmp_path / "export.json").write_text(json.dumps(tasks))
    assert acclimate.audit(number_run, labels=export)["labelled"] == 12
