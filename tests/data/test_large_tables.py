"""A table that is read in parts gives what it gives when read whole."""

import numpy as np
import pandas as pd
import pytest
from samples import blob_tables

import acclimate
from acclimate.data import table_files, tables
from acclimate.modalities.reading import read
from acclimate.modalities.tables import modality
from acclimate.store import features as stored_features
from acclimate.store.run import Run
from acclimate.store.target import read_target

pytestmark = pytest.mark.slow

WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


@pytest.fixture
def make_large(monkeypatch):
    def shrink_limits():
        monkeypatch.setattr(table_files, "CELLS_AT_ONCE", 500)
        monkeypatch.setattr(table_files, "LONGEST_ROW", 512)
        monkeypatch.setattr(tables, "LARGE_BYTES", 0)
        monkeypatch.setattr(modality, "CELLS_AT_ONCE", 500)

    return shrink_limits


def awkward(frame):
    count = len(frame)
    return frame.assign(
        key=[f"{n:05}" for n in range(count)],
        code=np.resize(["007", "250.10", "250.1", "V56"], count),
        visits=pd.array(np.where(np.arange(count) % 9 == 8, None, np.arange(count) % 5), "Int64"),
        x0=frame["x0"].astype(str).where(np.arange(count) != count - 3, "unknown"),
        x1=frame["x1"].where(np.arange(count) < count - 60),
    )


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("whole")
    for name, frame in zip(("source", "target"), blob_tables(), strict=True):
        awkward(frame).to_csv(root / f"{name}.csv", index=False)
    inputs = root / "source.csv", root / "target.csv"
    return inputs, acclimate.adapt(*inputs, root / "run", id_column="key", quiet=True)


@pytest.mark.parametrize("suffix", [*WRITERS, "folder"])
def test_predict_in_parts(suffix, whole_run, make_large, cli, tmp_path):
    run, new, path = whole_run[1], awkward(blob_tables()[1]), tmp_path / f"new.{suffix}"
    new = new.assign(extra=1, x2=new["x2"].astype(str).where(new.index % 50 != 49, "broken"))
    if suffix == "folder":
        path.mkdir()
        for number, part in new.groupby(new.index // 20):
            part.to_parquet(path / f"part-{number}.parquet")
    else:
        WRITERS[suffix](new, path)
    options = ["--probabilities", "--max-error", 0.1]
    cli("predict", run.folder, path, "--out", tmp_path / "whole.csv", *options, ok=True)
    make_large()
    result = cli("predict", run.folder, path, "--out", tmp_path / "parts.csv", *options, ok=True)
    whole, parts = (
        pd.read_csv(tmp_path / f"{n}.csv", dtype={"id": str}) for n in ("whole", "parts")
    )
    pd.testing.assert_frame_equal(whole, parts, atol=1e-5)
    assert "(rows 1 to " in result.err and "Wrote 200 predictions" in result.out
    assert result.err.count("'extra'") == result.err.count("data row 50 is 'broken'") == 1
    assert result.err.count("'broken'") == 1


def test_rows_are_numbered_through_all_parts(table_run, make_large, cli, tmp_path):
    new = blob_tables()[1]
    new.to_csv(tmp_path / "new.csv", index=False)
    make_large()
    assert acclimate.load(table_run).predict(tmp_path / "new.csv")["id"].tolist() == [*range(200)]
    new.loc[180, "x3"] = np.inf
    new.to_csv(tmp_path / "new.csv", index=False)
    (out := tmp_path / "out.csv").write_text(earlier := "id,label,confidence\n0,cat,1\n")
    cli("predict", table_run, tmp_path / "new.csv", "--out", out).refused("data row 181")
    assert out.read_text() == earlier


def test_an_id_that_parquet_stores_as_a_range(whole_run, make_large, tmp_path):
    new = awkward(blob_tables()[1]).drop(columns="key")
    new.set_axis(pd.RangeIndex(1000, 1400, 2, name="key")).to_parquet(tmp_path / "new.parquet")
    make_large()
    assert whole_run[1].predict(tmp_path / "new.parquet")["id"].tolist() == [*range(1000, 1400, 2)]


def test_adapt_on_a_large_table(whole_run, make_large, tmp_path, monkeypatch):
    inputs, whole = whole_run
    make_large()
    monkeypatch.setattr(stored_features, "MOST_VALUES", 1000)
    monkeypatch.setattr(stored_features, "FEWEST", 50)
    kinds = read(inputs[0], labelled=True).content.dtypes
    assert kinds["x5"] == np.float32 and kinds["visits"] == "Int8"
    assert kinds["key"] == kinds["code"] == kinds["x0"] == "string"
    run = acclimate.adapt(*inputs, tmp_path / "run", id_column="key", quiet=True)
    for name in ("baseline", "adapted"):
        ours, theirs = (pd.read_csv(r.folder / f"{name}_predictions.csv") for r in (run, whole))
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-3)


def test_a_run_fingerprinted_as_typed_still_knows_its_data(whole_run, make_large, capsys):
    inputs, run = whole_run
    make_large()
    assert len(read_target(Run(run.folder))) == 200
    acclimate.adapt(*inputs, run.folder, id_column="key")
    assert "already holds this run" in capsys.readouterr().err


def test_half_a_character_in_a_cell_is_no_crash(table_run, cli, tmp_path):
    WRITERS["jsonl"](blob_tables()[1].assign(note="ok"), path := tmp_path / "new.jsonl")
    path.write_text(path.read_text().replace('"ok"', r'"cut \ud83d"', 1))
    result = cli("predict", table_run, path, "--out", tmp_path / "out.csv", ok=True)
    assert "Wrote 200" in result.out
    source = blob_tables()[0].assign(note=pd.Series(["cut \ud83d", "ok"] * 100, dtype=object))
    assert len(acclimate.adapt(source, recipe="reference").predict(source)) == 200
