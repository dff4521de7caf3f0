"""No command replaces a file of the user's, or keeps a column that they left out."""

import numpy as np
import pandas as pd
import pytest
from everyday_tables import adapted, clouds, unlabelled
from pyarrow import feather

import acclimate
from acclimate.modalities.tables.cells import Column, TableFormat


@pytest.mark.parametrize(
    "content",
    [b"x0,label\n1,a\n", b"id,label\n1,a\n", b"id,label,confidence,checked\n", b"\xff\0\r"],
)
def test_predict_keeps_a_file_that_it_did_not_write(cli, table_run, tables, tmp_path, content):
    (out := tmp_path / "mine.csv").write_bytes(content)
    cli("predict", table_run, tables[1], "--out", out).refused("already exists")
    assert out.read_bytes() == content


def test_predict_replaces_its_own_output(cli, table_run, tables, tmp_path):
    (out := tmp_path / "out.csv").touch()
    cli("predict", table_run, tables[1], "--out", out, "--probabilities", ok=True)
    cli("predict", table_run, tables[1], "--out", out, ok=True)
    assert list(pd.read_csv(out)) == ["id", "label", "confidence"]


def test_export_and_theory_keep_files_that_they_did_not_write(cli, table_run, tmp_path):
    for name in ("mine.onnx", "notes.card.md", "mine.png"):
        (tmp_path / name).write_text("mine")
    cli("export", table_run, "--out", tmp_path / "mine.onnx").refused("already exists")
    cli("export", table_run, "--out", tmp_path / "notes.onnx").refused("notes.card.md")
    (study := cli("theory", "limits", "--out", tmp_path / "mine.png")).refused("already exists")
    assert not study.out, "it is refused before the study runs"
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"] * 3


def with_people(frame):
    numbers = np.arange(len(frame))
    return frame.assign(
        email=[f"private{n}@example.org" for n in numbers],
        diagnosis=[f"private {n % 3}" for n in numbers],
        ticket=[f"T{n}" for n in numbers],
    )


def test_dropped_and_identifying_columns_reach_no_stored_file(tmp_path):
    run, options = tmp_path / "run", {"drop": "diagnosis", "id_column": "ticket"}
    adapted(with_people(clouds(0)), with_people(clouds(1)), run, **options)
    acclimate.audit(run, size=10, format="label-studio")
    batch = unlabelled(with_people(clouds(2))).assign(x1=lambda frame: frame["x1"] + 2)
    assert acclimate.monitor(run, batch, quiet=True)["sheet"]
    acclimate.update(run, tmp_path / "next", target=batch, quiet=True)
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        is_packed = path.suffix == ".arrow"
        content = feather.read_table(path).to_pandas().to_csv().encode() if is_packed else None
        assert b"private" not in (content or path.read_bytes()), path
    assert all(word in (run / "audit.html").read_text() for word in ("x0", "T"))


def test_an_unused_column_of_the_target_is_mentioned_once(capsys):
    target = clouds(1).assign(note="seen")
    model = adapted(clouds(0), target)
    assert capsys.readouterr().err.count("'note'") == 1
    model.predict(unlabelled(target))
    model.evaluate(target)
    acclimate.monitor(model, unlabelled(clouds(2)).assign(note="seen"), quiet=True)
    assert "note" not in capsys.readouterr().err


def test_a_column_of_lists_counts_as_read_and_a_prefix_of_its_name_does_not():
    columns = tuple(Column(name=name) for name in ("v[0]", "v[1]", "shop.town", "Size"))
    given = ["v", "shop", "sho", "size", "email"]
    assert TableFormat(columns=columns).columns_read(given) == ["v", "shop", "size"]
