import json
import shutil

import numpy as np
import pandas as pd
import pytest
from samples import blobs

import acclimate
from acclimate.data.changes import beyond_chance, change
from acclimate.monitoring.drift import Seen, drift


def batch(counts, shift=1, seed=7):
    rows, _ = blobs(counts, shift, seed)
    return pd.DataFrame(rows * 10.0 ** (np.arange(12) % 4), columns=[f"x{n}" for n in range(12)])


@pytest.fixture
def run(table_run, tmp_path):
    return shutil.copytree(table_run, tmp_path / "run")


@pytest.mark.slow
def test_a_batch_like_the_target_is_ok_and_a_broken_column_is_named(cli, run, tmp_path):
    batch([30] * 4).to_csv(tmp_path / "may.csv", index=False)
    result = json.loads(cli("monitor", run, tmp_path / "may.csv", "--json", ok=True).out)
    low, high = result["estimated_interval"]
    assert result["status"] == "ok" and low <= result["estimated_accuracy"] <= high
    assert result["class_shares"]["cat"] == pytest.approx(0.25, abs=0.03)

    broken = batch([30] * 4, seed=8)
    broken.assign(x4=broken["x4"] + 1000).to_csv(tmp_path / "june.csv", index=False)
    for _ in range(2):  # Repeating it adds nothing.
        out = cli("monitor", run, tmp_path / "june.csv", "--name", "<b>June", ok=True).out
    assert "Status: update" in out and "1 column shifted" in out and "'x4'" in out
    assert f"--target {tmp_path / 'june.csv'}" in out
    history = json.loads((run / "monitoring.json").read_text())["batches"]
    assert [entry["name"] for entry in history] == ["may.csv", "<b>June"]
    assert history[1]["unknown_share"] > 0.9 > 0.1 > history[0]["unknown_share"]
    assert history[1]["estimated_accuracy"] < history[0]["estimated_accuracy"]
    truth = np.array(["cat", "dog", "eel", "fox"])[blobs([30] * 4, 1, 8)[1]]
    accuracy = np.mean(acclimate.load(run).predict(tmp_path / "june.csv")["label"] == truth)
    assert history[1]["estimated_interval"][0] < accuracy < history[1]["estimated_interval"][1]
    report = (run / "report.html").read_text()
    assert "&lt;b&gt;June" in report and "Accuracy, by batch" in report


@pytest.mark.slow
def test_a_change_in_class_shares_raises_an_alarm(run):
    result = acclimate.monitor(run, batch([120, 10, 10, 10]))
    assert result["status"] != "ok" and result["class_shares"]["cat"] > 0.75
    assert {"cat"} == {c["label"] for c in result["moved_clusters"] if c["after"] > c["before"]}
    assert acclimate.monitor(run, batch([1, 0, 0, 0]))["reasons"][-1].startswith("With so few")


@pytest.mark.slow
def test_an_audited_run_lends_its_measurement_to_a_like_batch(run, tables):
    acclimate.audit(run, size=60)
    sheet = pd.read_csv(run / "audit.csv")
    truth = pd.read_csv(tables[1])["label"].replace({"cat": "dog", "dog": "cat"})
    acclimate.audit(run, labels=sheet.assign(label=truth[sheet["id"]].to_numpy()))
    assert acclimate.monitor(run, batch([50] * 4))["estimated_accuracy"] < 0.7


def test_a_kill_keeps_the_history(run, monkeypatch):
    acclimate.monitor(run, batch([10] * 4), name="first")
    before = (run / "monitoring.json").read_bytes()

    def fsync(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(KeyboardInterrupt):
        acclimate.monitor(run, batch([10] * 4), name="second")
    assert (run / "monitoring.json").read_bytes() == before


def test_false_alarms_are_rare_and_a_faint_shift_in_many_features_is_found():
    generator = np.random.default_rng(0)

    def seen(count, shift=0.0):
        rows = generator.standard_t(3, (count, 30)) + shift
        columns = {str(n): pd.Series(rows[:, n].round()) for n in range(3)}
        columns["rare"] = pd.Series(generator.zipf(2, count).astype(str))
        return Seen(rows, generator.choice(3, count, p=[0.9, 0.08, 0.02]), columns)

    assert sum(drift(seen(120), seen(size)).distance > 0 for size in [10, 60, 200] * 10) <= 1
    assert [one.name for one in drift(seen(400), seen(400, 0.2)).overall] == ["centre"]


def test_gaps_and_new_categories_count_as_change():
    values = pd.Series(np.arange(100.0))
    gaps = change("gaps", values, values.where(values % 2 == 0))
    kinds = change("kinds", pd.Series(["a", "b"] * 50), pd.Series(["a", "c"] * 50))
    assert (gaps.distance, kinds.distance) == (0.5, 0.5) and "50% missing" in gaps.after
    assert beyond_chance([gaps, change("same", values, values), kinds], 0.05) == [gaps, kinds]
