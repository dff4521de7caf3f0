"""Monitoring with labels: from a shift, by way of its label file, to whether it does harm."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import acclimate
from acclimate import files


def orders(count, seed, **moves):
    """Only the price and the weight decide the label."""
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(generator.normal(size=(count, 3)), columns=["price", "weight", "hour"])
    frame["rate"] = generator.choice([0.1, 0.2, 0.3, 0.7], count)
    label = np.where(frame["price"] + frame["weight"] > 0, "late", "fine")
    return frame.assign(**{name: frame[name] + move for name, move in moves.items()}, label=label)


def unlabelled(frame):
    return frame.drop(columns="label")


def answered(sheet, frame):
    ids = pd.read_csv(sheet)["id"]
    return pd.DataFrame({"id": ids, "label": frame["label"][ids].to_numpy()})


def history(run):
    return json.loads((run / "monitoring.json").read_text())["batches"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    towns = [f"town {n}" for n in range(150)]
    source = orders(600, 0).assign(town=towns[:100] * 5 + towns[100:] * 2)
    return acclimate.adapt(source, out=tmp_path_factory.mktemp("orders") / "run", quiet=True).folder


@pytest.fixture
def run(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


def batch(seed, count=300, **moves):
    towns = np.random.default_rng(seed).choice(150, count, p=[1 / 120] * 100 + [1 / 300] * 50)
    return orders(count, seed, **moves).assign(town=[f"town {n}" for n in towns])


@pytest.mark.slow
def test_a_harmful_shift_is_confirmed_by_its_sheet_and_its_labels_then_teach(cli, run, tmp_path):
    june, path = batch(1, price=2), tmp_path / "june.csv"
    unlabelled(june).to_csv(path, index=False)
    first = json.loads(cli("monitor", run, path, "--name", "June", "--json", ok=True).out)
    assert first["status"] != "ok" and first["harm"] == "unknown"
    answered(first["sheet"], june).to_csv(first["sheet"], index=False)
    out = cli("monitor", run, path, "--labels", first["sheet"], ok=True).out
    assert "Harm: confirmed" in out and "Measured accuracy on this batch, from 50 labels" in out
    (entry,) = history(run)
    assert (entry["name"], entry["status"], entry["sheet"]) == ("June", "update", None)
    later = acclimate.monitor(run, unlabelled(batch(2, price=2)))
    assert later["status"] == "update" and "looks like 'June'" in later["reasons"][-1]

    new = acclimate.update(run, target=path)
    assert new.summary["cross_validated"] == 50 and new.evaluate(june)["accuracy"] > 0.85


@pytest.mark.slow
def test_a_shift_that_was_ruled_harmless_raises_no_alarm_again(run):
    def selected(seed):
        rows = batch(seed, 600)
        return rows[rows["price"] > 0.3].reset_index(drop=True)

    may = selected(1)
    assert acclimate.monitor(run, unlabelled(may))["status"] != "ok"
    labels = may[["label"]].assign(id=may.index)
    assert acclimate.monitor(run, unlabelled(may), labels=labels)["harm"] == "ruled_out"
    later = acclimate.monitor(run, unlabelled(selected(2)))
    assert (later["status"], later["sheet"]) == ("ok", None)
    assert acclimate.monitor(run, unlabelled(batch(3, price=2)))["status"] != "ok"


def test_labels_that_come_with_a_batch_count_though_nothing_moved(run):
    flipped = batch(1).replace({"label": {"late": "fine", "fine": "late"}})
    flipped.loc[60:, "label"] = None
    result = acclimate.monitor(run, flipped)
    assert (result["status"], result["harm"], result["labelled"]) == ("update", "confirmed", 60)
    assert history(run)[0]["measured_accuracy"] < 0.1 and not result["shift"]
    assert acclimate.monitor(run, flipped, tolerance=0.99)["harm"] != "confirmed"


@pytest.mark.slow
def test_a_column_counts_by_how_much_the_model_leans_on_it(run):
    idle, used = (
        acclimate.monitor(run, unlabelled(batch(1, **{name: 1}))) for name in ("hour", "price")
    )
    assert idle["status"] == "ok" != used["status"]
    assert idle["shift"] > 0.3 and idle["moved_columns"][0]["name"] == "hour"


def test_columns_are_described_as_they_came(run, capsys):
    usual = unlabelled(batch(1))
    hair = acclimate.monitor(run, usual.assign(rate=usual["rate"] + 0.0001))
    assert (hair["status"], hair["shift"]) == ("ok", 0)
    assert "town" not in capsys.readouterr().err  # Rare in the source, but not new.
    gaps = acclimate.monitor(run, usual.assign(hour=usual["hour"].mask(usual.index % 10 < 3)))
    assert gaps["status"] != "ok" and "30% missing" in gaps["moved_columns"][0]["after"]
    empty = acclimate.monitor(run, usual.assign(hour=np.nan))
    assert empty["moved_columns"][0]["after"] == "missing"


@pytest.mark.slow
def test_faulty_labels_are_refused_and_earlier_ones_stay(run):
    rows = batch(1, 100, price=2)
    sheet = answered(acclimate.monitor(run, unlabelled(rows))["sheet"], rows)
    acclimate.monitor(run, unlabelled(rows), labels=sheet[:5])
    for faulty, phrase in [
        (sheet.assign(id=sheet["id"] + 90), "lacks"),
        (pd.concat([sheet, sheet.assign(label="(other)")]), "different labels"),
        (sheet.assign(label=""), "no labels"),
    ]:
        with pytest.raises(acclimate.AcclimateError, match=phrase):
            acclimate.monitor(run, unlabelled(rows), labels=faulty)
    with pytest.raises(acclimate.AcclimateError, match="between 0 and 1"):
        acclimate.monitor(run, rows, tolerance=5)
    assert acclimate.monitor(run, unlabelled(rows), labels=sheet[5:8])["labelled"] == 8


def test_one_batchs_label_file_is_refused_for_another(run):
    may, june = (batch(seed, 100, price=2) for seed in (1, 2))
    labels = answered(acclimate.monitor(run, unlabelled(may))["sheet"], may)
    with pytest.raises(acclimate.AcclimateError, match="drawn from other data"):
        acclimate.monitor(run, unlabelled(june), labels=labels)


@pytest.mark.slow
def test_monitors_started_together_all_reach_the_history_under_their_own_names(run, tmp_path):
    paths = [tmp_path / month / "export.csv" for month in ("june", "july", "august")]
    for seed, path in enumerate(paths):
        path.parent.mkdir()
        unlabelled(batch(seed + 1, 60, price=3)).to_csv(path, index=False)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda path: acclimate.monitor(run, path), paths))
    assert len({entry["name"] for entry in history(run)}) == 3
    assert (run / "report.html").read_text().count("shifted away from the run") >= 3


@pytest.mark.slow
def test_after_a_failed_write_it_says_what_was_saved(cli, run, tmp_path, monkeypatch):
    rows, path, real = batch(1, 60, price=2), tmp_path / "may.csv", files.Path.replace
    unlabelled(rows).to_csv(path, index=False)
    rows[["label"]].assign(id=rows.index).to_csv(tmp_path / "labels.csv", index=False)

    def replace(scratch, target):
        if target.name == "monitoring.json":
            raise OSError("the disk is full")
        return real(scratch, target)

    with monkeypatch.context() as patch:
        patch.setattr(files.Path, "replace", replace)
        result = cli("monitor", run, path, ok=True)
        assert "not added to the history" in result.err and "history is in" not in result.out
        failed = cli("monitor", run, path, "--labels", tmp_path / "labels.csv")
        failed.refused("labels are stored", "monitoring.json")
    assert acclimate.monitor(run, path)["labelled"] == 60
