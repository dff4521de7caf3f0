"""A data fault is reported as one, and a shift is not."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import acclimate
from acclimate.data.faults import data_faults, described
from acclimate.modalities.reading import modality_of, read, read_dataset, sampled_columns

pytestmark = pytest.mark.slow


def patients(seed, count=300):
    draw = np.random.default_rng(seed)
    age = draw.normal(60, 12, count).round()
    return pd.DataFrame(
        {
            "age": age,
            "weight": draw.normal(80, 10, count).round(1),
            "fever": draw.normal(37.5, 0.6, count).round(1),
            "dose": draw.lognormal(0, 0.4, count),
            "smokes": draw.binomial(1, 0.3, count),
            "rare": draw.binomial(1, 0.02, count),
            "month": np.arange(count) * 12 // count,
            "ward": draw.choice(["code_18", "code_3", "code_7"], count, p=(0.6, 0.3, 0.1)),
            "sex": draw.choice(["Male", "Female"], count),
            "town": draw.choice([f"town {n}" for n in range(30)], count),
            "label": np.where(age + draw.normal(0, 4, count) > 60, "back", "well"),
        }
    )


def motion(seed):
    return np.random.default_rng(seed).normal([[9.8], [0], [3]], 1, (60, 3, 20)).astype("float32")


def found(source, batch, *also_known):
    dataset = read_dataset((source, np.resize(["a", "b"], len(source))), None)
    layout = modality_of(dataset.kind).named_columns.layout(dataset)
    columns = (
        sampled_columns([read(one, labelled=False, like=dataset.kind)], layout)
        for one in (batch, source, *also_known)
    )
    return {fault.column: fault.kind for fault in data_faults(*columns)}


SOURCE, BATCH = (patients(seed).drop(columns="label") for seed in (0, 1))
CODES = BATCH["ward"].str.removeprefix("code_").astype(int)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("emptied", {"weight": np.nan, "sex": None}),
        ("stuck", {"age": 0, "ward": "code_18"}),
        ("respelled", {"ward": CODES, "sex": BATCH["sex"].str[0], "smokes": BATCH["smokes"] + 1}),
        ("respelled", {"sex": BATCH["sex"].map({"Male": "1", "Female": "2"})}),
        ("rescaled", {"dose": BATCH["dose"] * 1000, "age": BATCH["age"] * 12}),
        ("rescaled", {"weight": BATCH["weight"] * 2.205, "fever": BATCH["fever"] * 1.8 + 32}),
        ("swapped", {"age": BATCH["weight"], "weight": BATCH["age"]}),
        ("swapped", {"sex": BATCH["ward"], "ward": BATCH["sex"]}),
    ],
)
def test_a_fault_in_a_table_is_named(kind, changes):
    assert found(SOURCE, BATCH.assign(**changes)) == dict.fromkeys(changes, kind)


@pytest.mark.parametrize(
    "batch",
    [
        BATCH.assign(age=BATCH["age"] + 15, weight=BATCH["weight"] * 1.3, rare=0, month=3),
        BATCH.assign(town=np.resize(["Oslo", "Bergen", "Bodø"], 300), sex=BATCH["sex"].str.upper()),
        BATCH.assign(dose=BATCH["dose"] * 8, weight=BATCH["weight"] * 4),
        BATCH.head(5).assign(sex="Male", age=np.nan),
    ],
    ids=["other patients", "other towns", "all is larger", "too few rows"],
)
def test_a_shift_is_no_fault(batch):
    assert found(SOURCE, batch) == {}


def test_a_column_may_be_as_it_is_in_either_domain_that_the_run_knows():
    target = patients(2).drop(columns="label").assign(weight=np.nan, dose=lambda t: t.dose * 1000)
    assert found(SOURCE, BATCH, target) == {}
    assert found(SOURCE, BATCH.assign(weight=np.nan), target) == {}
    assert found(SOURCE, target.assign(age=0), target) == {"age": "stuck"}


def test_faults_of_channels():
    source, batch = motion(0), motion(1)
    assert found(source, batch + 1) == {}
    assert found(source, batch / 9.81) == {f"channel {n}": "rescaled" for n in range(3)}
    assert found(source, batch[:, [2, 1, 0]]) == {"channel 0": "swapped", "channel 2": "swapped"}
    batch[:, 0], batch[:, 1] = np.nan, batch[:, 1, :1]
    assert found(source, batch) == {"channel 0": "emptied", "channel 1": "stuck"}
    assert described([]) == []


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("patients") / "run"
    model = acclimate.adapt(patients(0), patients(2).drop(columns="label"), out, quiet=True)
    assert model.summary["data_faults"] == []
    return out


def test_monitor_gives_no_estimate_and_advises_fixing_the_data(run, cli, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    assert acclimate.monitor(run, BATCH, quiet=True)["data_faults"] == []
    BATCH.assign(ward=CODES).to_csv(batch := tmp_path / "batch.csv", index=False)
    result = json.loads(cli("monitor", run, batch, "--json", ok=True).out)
    assert [(one["column"], one["kind"]) for one in result["data_faults"]] == [
        ("ward", "respelled")
    ]
    assert result["status"] == "audit"
    assert result["estimated_accuracy"] is result["estimated_interval"] is None
    assert len(pd.read_csv(result["sheet"])) == 50
    said = cli("monitor", run, batch, ok=True).out
    assert "'18' where it used to have 'code_18'" in said and "Fix the input data first" in said
    assert "acclimate update" not in said
    assert "<h1>The latest batch looks faulty" in (run / "report.html").read_text("utf-8")

    labelled = acclimate.monitor(run, patients(1).assign(ward=CODES), quiet=True)
    assert labelled["status"] == "audit" and labelled["measured_accuracy"] > 0.8


def test_a_run_that_kept_no_columns_still_names_a_fault(run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("*.arrow"))
    result = acclimate.monitor(run, BATCH.assign(ward=CODES, age=np.nan), quiet=True)
    assert {one["column"] for one in result["data_faults"]} == {"ward", "age"}


def test_check_adapt_and_update_say_so_and_invent_no_values(run, cli, tmp_path):
    patients(0).to_csv(source := tmp_path / "source.csv", index=False)
    gappy = BATCH.assign(weight=np.nan, smokes=BATCH["smokes"].mask(BATCH.index % 5 < 3))
    gappy.to_csv(target := tmp_path / "target.csv", index=False)
    for command in (
        ("check", source, target),
        ("adapt", source, target, "--out", tmp_path / "adapted"),
        ("update", run, "--target", target, "--out", tmp_path / "updated"),
    ):
        said = cli(*command, ok=True).out
        assert "'weight' looks emptied" in said and "worth trying" not in said
    for folder in (tmp_path / "adapted", tmp_path / "updated"):
        assert acclimate.load(folder).summary["data_faults"][0]["kind"] == "emptied"
        asks_for_a_fix = "<b>Next:</b> Fix the" in (folder / "report.html").read_text("utf-8")
        assert asks_for_a_fix == (folder.name == "updated")  # Only its model reads that column.
        assert "<h1>The target’s data looks faulty" in (folder / "report.html").read_text("utf-8")
        columns = json.loads((folder / "report.json").read_text("utf-8"))["target"]["columns"]
        after = {column["name"]: column["after"] for column in columns}
        assert after["smokes"].endswith("60% missing")
    assert after["weight"] == "missing"
    # The adapted model does without the column, and the updated one still reads it.
    assert acclimate.monitor(tmp_path / "adapted", gappy, quiet=True)["data_faults"] == []
    (fault,) = acclimate.monitor(tmp_path / "updated", gappy, quiet=True)["data_faults"]
    assert fault["column"] == "weight"
