"""A table never needs a network library, and whatever does need one says how to install it.

`make test-bare` runs these in an environment that really has none.
"""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from number_samples import houses
from samples import blob_tables, shape_images
from sklearn.ensemble import RandomForestClassifier

import acclimate
from acclimate.extras import EXTRAS, install_command

pytestmark = pytest.mark.slow

WHOLE_LIFE = """
import sys
import pandas as pd
from acclimate.cli.main import main

def command(*arguments):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as ending:
        assert not ending.code

source, target = sys.argv[1:]
command("check", source, target)
command("adapt", source, target, "--out", "run")
command("predict", "run", target, "--out", "new.csv")
command("evaluate", "run", target)
command("audit", "run", "--size", "20")
sheet = pd.read_csv("run/audit.csv")
sheet.assign(label=sheet["id"].map(pd.read_csv(target)["label"])).to_csv("done.csv", index=False)
command("audit", "run", "--labels", "done.csv")
command("update", "run", "--out", "taught")
command("update", "taught", "--out", "moved", "--target", source)
command("monitor", "moved", target)
command("export", "moved", "--out", "moved.onnx")
unwanted = {"torch", "timm", "transformers", "tokenizers", "openvino", "acclimate.research"}
print(sorted(unwanted & set(sys.modules)))
"""


@pytest.fixture
def _no_torch(monkeypatch):
    """Hides the extra from acclimate's check. Other libraries go on using it, if it is there."""
    for extra in ("torch", "text", "sound", "tensorboard"):
        monkeypatch.setitem(EXTRAS, extra, ("a_missing_module",))


def test_a_tables_whole_life_loads_no_network_library_and_no_research(tmp_path):
    tables = tmp_path / "source.csv", tmp_path / "target.csv"
    for path, table in zip(tables, blob_tables(), strict=True):
        table[::4].to_csv(path, index=False)  # Few rows, since each report draws a map of them.
    printed = subprocess.check_output(
        [sys.executable, "-c", WHOLE_LIFE, *tables],
        text=True,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert printed.splitlines()[-1] == "[]"
    assert len(pd.read_csv(tmp_path / "moved/predictions.csv")) == len(pd.read_csv(tables[0]))
    assert (tmp_path / "moved.onnx").is_file()


@pytest.mark.usefixtures("_no_torch")
def test_a_number_is_exported_with_its_interval(tmp_path):
    target = houses(60, 1, larger=1)
    model = acclimate.adapt(houses(200), target, quiet=True)
    assert model.export(tmp_path / "price.onnx") < 1e-4
    session = onnxruntime.InferenceSession(tmp_path / "price.onnx")
    feeds = {name: target[name].to_numpy(np.float32) for name in ("size", "age")}
    feeds["district"] = target["district"].to_numpy(object)
    names = [output.name for output in session.get_outputs()]
    assert names == ["label", "low", "high"]
    assert np.allclose(np.transpose(session.run(None, feeds)), model.predict(target)[names], 1e-4)
    assert session.get_modelmeta().custom_metadata_map["level"] == "0.9"


@pytest.mark.usefixtures("_no_torch")
@pytest.mark.parametrize("estimator", [None, RandomForestClassifier(4, random_state=0)])
def test_classes_are_exported(estimator, tmp_path):
    source, target = blob_tables()
    model = acclimate.adapt(source, estimator=estimator, quiet=True)
    model.export(tmp_path / "model.onnx")
    session, rows = onnxruntime.InferenceSession(tmp_path / "model.onnx"), target.iloc[:, :-1]
    matrix = {"features": rows.to_numpy(np.float32)}
    columns = {name: rows[[name]].to_numpy(np.float32) for name in rows}
    (found,) = session.run(None, matrix if estimator is None else columns)
    np.testing.assert_allclose(found, model.predict_proba(target), atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes


@pytest.mark.usefixtures("_no_torch")
@pytest.mark.parametrize(
    ("flags", "extra"),
    [
        (("--recipe", "stoc"), "torch"),
        (("--backbone", "mlp"), "torch"),
        (("--devices", 2), "torch"),
        (("--tensorboard",), "tensorboard"),
    ],
)
def test_a_flag_that_needs_torch_names_the_extra(flags, extra, cli, tables, tmp_path):
    cli("adapt", *tables, "--out", tmp_path / "run", *flags).refused(install_command(extra))
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("_no_torch")
@pytest.mark.parametrize("command", ["check", "adapt"])
def test_pictures_name_the_extra(command, cli, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ("--out", "run") if command == "adapt" else ()
    cli(command, *folders, *flags).refused(install_command("torch"))


@pytest.mark.usefixtures("_no_torch")
def test_python_gets_the_same_error(table_run):
    sentences = [f"this is the review of item number {n}, which was fine" for n in range(20)]
    sources = {"torch": shape_images(20), "text": (sentences, [0, 1] * 10)}
    for extra, source in sources.items():
        with pytest.raises(acclimate.AcclimateError, match=rf'install "acclimate\[{extra}\]"'):
            acclimate.adapt(source)
    with pytest.raises(acclimate.AcclimateError, match=r'install "acclimate\[torch\]"'):
        _ = acclimate.load(table_run).module


def test_every_extra_that_a_message_names_exists():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert set(EXTRAS) <= set(project["optional-dependencies"])
