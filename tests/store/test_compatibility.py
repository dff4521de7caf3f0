"""What earlier releases saved, and what programs written against them use, must keep working."""

import inspect
import json
import pickle
import pickletools
import re
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import joblib
import pandas as pd
import pytest
import released_surface
import typer
from released_runs import ARCHIVED_RUNS, LATER_RUNS, RUNS
from samples import blob_tables, shape_images

import acclimate
from acclimate.cli.main import build_app
from acclimate.models.formats import Views
from acclimate.store.labels import LabelRecord
from acclimate.store.run import Run
from acclimate.training.recipe import Recipe, build_recipe, read_draft, recipe_names
from acclimate.training.stage import STAGES, stage_type

FIXTURES = Path(__file__).parents[1] / "fixtures"
TARGETS = {"images": shape_images(30, 1, True)[0], "table": blob_tables()[1][:40]}


def public_surface():
    def parameters(function):
        return [name for name in inspect.signature(function).parameters if name != "self"]

    surface = {"names": acclimate.__all__}
    for name in acclimate.__all__:
        thing = getattr(acclimate, name)
        if inspect.isfunction(thing):
            surface[name] = parameters(thing)
    for kind in ("Classifier", "AdaptiveClassifier"):
        for name, member in released_surface.members(getattr(acclimate, kind)).items():
            if name == "__init__" or not name.startswith(("_", "set_")):
                surface[f"{kind}.{name}"] = parameters(member) if callable(member) else []
    commands = dict(typer.main.get_command(build_app()).commands)
    commands |= {f"theory {name}": study for name, study in commands.pop("theory").commands.items()}
    for name, command in commands.items():
        surface[f"acclimate {name}"] = [flag for option in command.params for flag in option.opts]
    for name, kind in {
        "recipe": Recipe,
        "views": Views,
        **{name: stage_type(name) for name in STAGES},
    }.items():
        surface[f"keys of {name}"] = list(kind.model_fields)
    return surface | {"recipes": recipe_names()}


def test_the_public_surface_only_grows():
    current = public_surface()
    for part, released in json.loads((FIXTURES / "public_surface.json").read_text()).items():
        assert set(released.split()) <= set(current[part]), part


@pytest.mark.slow
def test_released_signatures_defaults_flags_and_json_keys_hold(image_run, tmp_path):
    current = {
        "signatures": released_surface.signatures(),
        "flags": released_surface.flags(build_app()),
        "json": released_surface.json_keys(shutil.copytree(image_run, tmp_path / "run")),
    }
    pinned = json.loads((FIXTURES / "released_surface.json").read_text())
    assert released_surface.differences(pinned, current) == []


@pytest.mark.parametrize("name", TARGETS)
def test_runs_saved_in_format_1_open_whole(name, tmp_path, cli):
    run = shutil.copytree(FIXTURES / "format_1" / name, tmp_path / name)
    for model in ("adapted", "baseline"):
        predictions = acclimate.load(run, model).predict(TARGETS[name])
        saved = pd.read_csv(run / f"{model}_predictions.csv")
        pd.testing.assert_frame_equal(predictions, saved, atol=1e-3, check_dtype=False)
    assert build_recipe(read_draft(str(run / "recipe.toml"))).baseline
    acclimate.audit(run, size=6)
    pd.read_csv(run / "audit.csv").assign(label="(other)").to_csv(run / "audit.csv", index=False)
    assert acclimate.audit(run, labels=run / "audit.csv")["accuracy"] == 0
    assert "You have given 6 labels" in (run / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_runs_saved_by_ac9d561_open_whole(name, tmp_path):
    folder = shutil.copytree(FIXTURES / "ac9d561" / name, tmp_path / name)
    _, target, _ = RUNS[name][0](tmp_path)
    for run, model in product(("run", "updated"), ("adapted", "baseline")):
        saved = pd.read_csv(folder / run / f"{model}_predictions.csv").drop(columns="id")
        classifier = acclimate.load(folder / run, model)
        again = classifier.predict(target, probabilities=True)[saved.columns]
        pd.testing.assert_frame_equal(again, saved, atol=1e-3, check_dtype=False)
        stored = json.loads((folder / run / "summary.json").read_text())
        assert released_surface.differences(stored, classifier.summary) == []

    run = folder / "run"
    assert acclimate.audit(run, labels=run / "audit.csv")["labelled"] == 14
    assert acclimate.monitor(run, target, name="latest")["status"] == "ok"
    assert all(batch in (run / "report.html").read_text() for batch in ("again", "latest"))
    assert acclimate.update(run).summary["update"]["labels"] == 14


@pytest.mark.slow
@pytest.mark.parametrize("name", LATER_RUNS)
def test_runs_saved_by_61b32e5_open_whole(name, tmp_path):
    run, target = (
        shutil.copytree(FIXTURES / "61b32e5" / name, tmp_path / name),
        LATER_RUNS[name]()[1],
    )
    saved, model = pd.read_csv(run / "adapted_predictions.csv"), acclimate.load(run, "adapted")
    again = model.predict(target, probabilities=any(c.startswith("p_") for c in saved))
    pd.testing.assert_frame_equal(again[saved.columns], saved, atol=1e-3, check_dtype=False)
    stored = json.loads((run / "summary.json").read_text())
    assert released_surface.differences(stored, model.summary) == []
    assert acclimate.audit(run, labels=run / "audit.csv")["labelled"] == 14
    assert acclimate.monitor(run, target, name="latest")["status"] == "ok"
    assert acclimate.update(run).summary["update"]["labels"] == 14


def unpacked(name, folder):
    """Return the archive's folder, and the target of its runs."""
    if name == "users-estimator":
        pytest.importorskip("sklearn", "1.8")  # It cannot run what a later version of it saved.
    shutil.unpack_archive(FIXTURES / f"61b32e5/{name}.tar.xz", folder, filter="data")
    return folder / name, ARCHIVED_RUNS[name][0](folder)[1]


def assert_as_saved(predictions, file, unless=()):
    saved = pd.read_csv(file).drop(columns=["id", *unless], errors="ignore")
    pd.testing.assert_frame_equal(predictions[saved.columns], saved, atol=1e-3, check_dtype=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHIVED_RUNS)
def test_every_kind_of_run_of_61b32e5_opens_whole(name, tmp_path):
    folder, target = unpacked(name, tmp_path)
    assert_as_saved(acclimate.load(run := folder / "run").predict(target), folder / "answers.csv")
    if name == "transfer":
        return
    for one, model in product((run, folder / "updated"), ("adapted", "baseline")):
        predictor = acclimate.load(one, model)
        stored = json.loads((one / "summary.json").read_text())
        assert released_surface.differences(stored, predictor.summary) == []
        again = predictor.predict(target, probabilities=stored["task"] == "classification")
        # The audit has recalibrated a number's intervals since these were written.
        assert_as_saved(again, one / f"{model}_predictions.csv", unless=["low", "high"])

    before = json.loads((run / "summary.json").read_text())["audit"]
    after = acclimate.audit(run, labels=run / "audit.csv")
    figures = [key for key in ("labelled", "accuracy", "error") if key in before]
    assert [after[key] for key in figures] == pytest.approx([before[key] for key in figures], 1e-4)
    assert acclimate.monitor(run, target, name="latest")["status"] == "ok"
    assert all(batch in (run / "report.html").read_text() for batch in ("plain", "latest"))
    assert acclimate.update(run).summary["update"]["labels"] == 14


OPEN_AS_MLFLOW_DOES = """
import acclimate, importlib, pandas
model = importlib.import_module("acclimate.exporting.mlflow_model")._load_pyfunc("predictor")
model.predict(pandas.read_csv("rows.csv")).to_csv("answers.csv", index=False)
"""


@pytest.mark.slow
def test_mlflow_folders_of_61b32e5_open_once_acclimate_is_imported(tmp_path):
    """Otherwise MLflow imports the copy of that release which the folder holds."""
    folder, target = unpacked("trees", tmp_path)
    run, data = folder / "run", tmp_path / "predictor"
    shutil.copytree(Run(run).model_folder("delivered"), data / "model")
    saved = {"format_version": 1, "reading": {}, "point": {"flagging": None, "triage": None}}
    (data / "predictor.json").write_text(json.dumps(saved))
    pd.DataFrame(target).to_csv(tmp_path / "rows.csv", index=False)
    subprocess.run([sys.executable, "-c", OPEN_AS_MLFLOW_DOES], cwd=tmp_path, check=True)
    assert_as_saved(pd.read_csv(tmp_path / "answers.csv"), folder / "answers.csv")


def pickled_again(model):
    """Return a copy, having checked that its pickle names no class of acclimate but its own."""
    content = pickle.dumps(model)
    words = {word for _, word, _ in pickletools.genops(content) if isinstance(word, str)}
    assert {word for word in words if word.startswith("acclimate.")} == {type(model).__module__}
    return pickle.loads(content)


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHIVED_RUNS)
def test_pickles_of_61b32e5_predict_the_same_without_their_run(name, tmp_path):
    folder, target = unpacked(name, tmp_path)
    old = pickle.loads((folder / "predictor.pickle").read_bytes())
    assert type(old) is acclimate.Predictor is acclimate.Classifier and not old.folder.exists()
    stored = json.loads((folder / "run/summary.json").read_text())
    for predictor in (old, pickled_again(old)):
        assert_as_saved(predictor.predict(target), folder / "answers.csv")
        assert released_surface.differences(stored, predictor.summary) == []
        if name == "trees":
            assert_as_saved(predictor.predict(target, flag_share=0.2), folder / "flagged.csv")
    if name == "table-numbers":
        temporary = pickle.loads((folder / "temporary.pickle").read_bytes())
        assert_as_saved(temporary.predict(target), folder / "temporary.csv")
        assert acclimate.audit(temporary, size=5)
    if name == "frozen-images":
        pytest.importorskip("transformers", "5.27")  # The next pickle holds objects of it.
    if (folder / "estimator.joblib").exists():
        old = joblib.load(folder / "estimator.joblib")
        for model in (old, pickled_again(old)):
            predict = getattr(model, "predict_proba", None) or model.predict_interval
            answers = pd.DataFrame(predict(target)).rename(columns=str)
            assert_as_saved(answers.assign(label=model.predict(target)), folder / "estimator.csv")


@pytest.mark.slow
@pytest.mark.parametrize(
    "file",
    ["summary.json", "run.json", "models/adapted/model.json", "models/adapted/weights.safetensors"],
)
def test_a_newer_format_is_refused(file, table_run, tmp_path):
    path = shutil.copytree(table_run, tmp_path / "run") / file
    path.write_bytes(re.sub(rb'("format_version":[ "]*)\d', rb"\g<1>9", path.read_bytes()))
    with pytest.raises(acclimate.AcclimateError, match=r"format version 9.*Upgrade"):
        acclimate.load(tmp_path / "run")


def test_labels_in_a_newer_format_are_not_called_damaged(tmp_path):
    (tmp_path / "labels.jsonl").write_text('{"format_version": 9}\n')
    with pytest.raises(acclimate.AcclimateError, match=r"format version 9.*Upgrade"):
        LabelRecord(Run(tmp_path))
