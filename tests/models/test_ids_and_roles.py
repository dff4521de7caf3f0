"""The user's ids and index in the outputs, and the roles that they give to columns."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from samples import shape_images, write_folder

import acclimate
from acclimate.data.options import Reading
from acclimate.modalities.reading import read, read_dataset

ODD_IDS = ["007", "7", "1e5", "NA", "12345678901234567890", "1.10", " padded ", "a,b", "<b>é"]
QUICK = {"recipe": "reference", "quiet": True}
ROLES = {"id_column": "txn", "drop": "leak", "categorical": ["zip"]}


def payments(count, seed):
    generator = np.random.default_rng(seed)
    label = generator.integers(2, size=count)
    return pd.DataFrame(
        {
            "txn": [*ODD_IDS, *(f"{seed}{n:05}" for n in range(count - len(ODD_IDS)))],
            "amount": (generator.normal(size=count) + 4 * label).round(2),
            "zip": generator.choice([10115, 20095, 80331], count),
            "paid": pd.date_range("2024-01-01", periods=count).astype(str),
            "leak": label,
            "label": np.array(["fine", "fraud"])[label],
        }
    )


def as_typed(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("payments")
    payments(80, 1).to_csv(root / "source.csv", index=False)
    payments(30, 2).drop(columns=["label", "leak"]).to_csv(root / "target.csv", index=False)
    return root / "source.csv", root / "target.csv"


@pytest.fixture(scope="module")
def run(files):
    return acclimate.adapt(*files, files[0].with_name("run"), **ROLES, **QUICK).folder


@pytest.mark.slow
def test_ids_come_out_as_written_and_are_no_feature(run, files, cli, tmp_path):
    cli("predict", run, files[1], "--out", tmp_path / "again.csv", ok=True)
    for path in (run / "predictions.csv", run / "baseline_predictions.csv", tmp_path / "again.csv"):
        assert list(as_typed(path)["id"]) == list(payments(30, 2)["txn"])
    columns = json.loads((run / "models/baseline/model.json").read_text())["inputs"]["columns"]
    assert [column["name"] for column in columns] == ["amount", "zip", "paid"]
    assert columns[1]["categories"] == ["10115", "20095", "80331"]


@pytest.mark.slow
def test_the_audit_goes_by_those_ids(run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    acclimate.audit(run, size=30)
    truth = payments(30, 2).set_index("txn")["label"]
    sheet = as_typed(run / "audit.csv")
    assert set(sheet["id"]) == set(truth.index)
    page = (run / "audit.html").read_text()
    assert "12345678901234567890" in page
    assert "<b>é" not in page
    sheet.assign(label=truth[sheet["id"]].to_numpy()).to_csv(run / "audit.csv", index=False)
    predicted = as_typed(run / "predictions.csv")["label"].to_numpy()
    result = acclimate.audit(run, labels=run / "audit.csv")
    assert result["labelled"] == 30
    assert result["accuracy"] == pytest.approx(np.mean(predicted == truth.to_numpy()))

    corrected = pd.DataFrame({"txn": ["007"], "label": [truth["007"]]})
    acclimate.update(run, tmp_path / "updated", labels=corrected, quiet=True)
    assert list(as_typed(tmp_path / "updated" / "predictions.csv")["id"]) == list(truth.index)
    assert acclimate.monitor(run, payments(30, 3))["count"] == 30


def test_a_dataframe_keeps_the_type_of_its_ids(run):
    frame = payments(20, 3).assign(txn=2**60 + np.arange(20)).iloc[::-2]
    predictions = acclimate.load(run).predict(frame)
    assert predictions["id"].equals(frame["txn"].reset_index(drop=True))
    by_index = acclimate.load(run).predict(frame.set_index("txn"))
    assert list(by_index["id"]) == list(frame["txn"])


def test_without_an_id_column_the_id_is_the_index(table_run, tables):
    frame = as_typed(tables[1]).head(4).set_axis(list("wxyz"))
    frame.loc["x"] = ""
    predictions = acclimate.load(table_run).predict(frame)
    assert list(predictions.columns) == ["id", "label", "confidence"]
    assert predictions["id"].to_dict() == {0: "w", 1: "y", 2: "z"}


def test_new_data_may_come_without_ids(run, capsys):
    predictions = acclimate.load(run).predict(payments(12, 3).drop(columns="txn"))
    assert list(predictions["id"]) == list(range(12))
    assert "no column 'txn'" in capsys.readouterr().err


@pytest.mark.slow
def test_check_lists_each_columns_role(files, cli):
    flags = "--id-column", "TXN", "--drop", "leak", "--categorical", "zip"
    assert json.loads(cli("check", *files, *flags, "--json", ok=True).out)["columns"] == {
        "txn": "id",
        "amount": "number",
        "zip": "category",
        "paid": "date",
        "leak": "dropped",
        "label": "label",
    }
    printed = cli("check", *files, "--drop", "leak", ok=True).out
    lines = [line.split() for line in printed.splitlines()]
    assert ["zip", "number"] in lines
    assert ["leak", "dropped"] in lines


@pytest.mark.parametrize(
    "flag", ["--id-column", "--drop", "--categorical", "--text-column", "--label-column"]
)
def test_a_misspelt_column_is_answered_with_the_valid_ones(flag, files, cli, tmp_path):
    result = cli("adapt", *files, "--out", tmp_path / "run", flag, "amont")
    result.refused(flag, "'txn', 'amount', 'zip', 'paid'", "Did you mean 'amount'?")
    assert not (tmp_path / "run").exists()


def test_a_column_has_one_role(files, cli):
    cli("check", *files, "--drop", "label").refused("--label-column and --drop")
    cli("check", *files, "--drop", "zip", "--categorical", "Zip").refused("one role")


@pytest.mark.parametrize(("cell", "cause"), [("007", "repeats '007'"), (None, "empty in data row")])
def test_a_targets_ids_must_tell_its_rows_apart(cell, cause):
    target = payments(20, 2)
    target.loc[15, "txn"] = cell
    with pytest.raises(acclimate.AcclimateError, match=cause):
        acclimate.check(payments(40, 1), target, id_column="txn")


def test_ids_that_look_like_formulas_are_pointed_out(capsys):
    target = payments(20, 2).replace({"txn": {"NA": "=1+1"}})
    dataset = read_dataset(
        payments(40, 1).drop(columns="txn"), target, reading=Reading(id_column="txn")
    )
    assert "=1+1" in dataset.target.ids
    assert "leading apostrophe" in capsys.readouterr().err


def test_roles_beside_text():
    frame = payments(40, 1)
    frame["text"] = [
        f"the payment number {n} was {label}" for n, label in enumerate(frame["label"])
    ]
    frame["shop"] = [f"the little shop on the corner of street {n % 20}" for n in range(40)]
    roles = acclimate.check(frame, frame, **ROLES | {"categorical": "shop"})["columns"]
    wanted = {"txn": "id", "text": "text", "shop": "category", "leak": "dropped"}
    assert {name: roles[name] for name in wanted} == wanted
    only_text = read(
        frame[["txn", "text", "label"]], labelled=True, reading=Reading(id_column="txn")
    )
    assert (only_text.kind, list(only_text.content)) == ("text", ["text"])
    assert list(only_text.ids) == list(frame["txn"])


@pytest.mark.parametrize("column", ["path", "file_name"])
def test_a_manifests_ids(column, tmp_path):
    folder = write_folder(tmp_path / "images", *shape_images(6, seed=0))
    names = [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*.png"))]
    pd.DataFrame({"sku": ODD_IDS[:6], column: names}).to_csv(folder / "metadata.csv", index=False)
    for given in (folder, folder / "metadata.csv"):
        items = read(given, labelled=False, reading=Reading(id_column="sku"))
        assert list(items.ids) == ODD_IDS[:6]
        assert items.content == [folder / name for name in names]
        assert items.metadata.roles == {"sku": "id", column: "files"}
    items = read(folder / "metadata.csv", labelled=False, reading=Reading(id_column=column))
    assert list(items.ids) == names
    assert items.content == [folder / name for name in names]
