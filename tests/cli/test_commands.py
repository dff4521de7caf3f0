import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from samples import SHAPES, TINY, flags, shape_images

import acclimate
from acclimate.research import demo

pytestmark = pytest.mark.slow


def read(path):
    return pd.read_csv(path, dtype={"id": str})


def test_adapt_writes_the_contract_and_says_what_is_next(cli, folders, tmp_path, monkeypatch):
    monkeypatch.setattr("acclimate.api.load", None)  # The command has no use for the model.
    result = cli("adapt", *folders, "--out", tmp_path / "run", *flags(TINY), ok=True)
    assert "The training recipe is" in result.err and "acclimate predict" in result.out
    for name in ("predictions.csv", "baseline_predictions.csv"):
        table = read(tmp_path / "run" / name)
        assert list(table) == ["id", "label", "confidence"]
        assert len(table) == 45 and table["id"][0] == "bar/000.png"
        assert set(table["label"]) <= set(SHAPES)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    low, high = summary["estimated_interval"]
    assert summary["format_version"] == 1 and f"Verdict: {summary['verdict']}" in result.out
    # A few steps teach the networks nothing, so no gain may be claimed.
    assert (summary["verdict"], summary["delivered"]) == ("unsure", "baseline")
    assert summary["counts"] == {"source": 60, "target": 45} and summary["classes"] == sorted(
        SHAPES
    )
    delivered, baseline = (
        read(tmp_path / "run" / f"{name}predictions.csv") for name in ("", "baseline_")
    )
    pd.testing.assert_frame_equal(delivered, baseline)
    assert 0 <= low <= summary["estimated_accuracy"] <= high <= 1
    assert not (tmp_path / "run/checkpoints").exists()


def test_predict_and_evaluate_agree_with_the_run(cli, image_run, folders, tmp_path):
    run = shutil.copytree(image_run, tmp_path / "moved")
    cli("predict", run, folders[1], "--out", tmp_path / "new.csv", ok=True)
    table = read(tmp_path / "new.csv")
    pd.testing.assert_frame_equal(table, read(run / "predictions.csv"), atol=1e-4)
    scores = json.loads(cli("evaluate", run, folders[1], "--json", ok=True).out)
    assert scores["accuracy"] == np.mean(table["id"].str.split("/").str[0] == table["label"])
    assert scores["accuracy"] > 0.6
    assert np.sum(scores["confusion"], 1).tolist() == [15, 15, 15]
    assert "pillar" in cli("evaluate", run, folders[1], ok=True).out


def test_classes_are_matched_by_name(image_run, folders, tmp_path):
    shutil.copytree(folders[1] / "pillar", tmp_path / "pillar")
    classifier = acclimate.load(image_run)
    expected = classifier.evaluate(folders[1])["per_class_accuracy"]["pillar"]
    assert classifier.evaluate(tmp_path)["accuracy"] == expected > 0


def test_target_folder_names_give_training_no_labels(folders, tmp_path):
    flat = tmp_path / "flat"
    flat.mkdir()
    files = sorted(folders[1].rglob("*.png"))
    for name, file in zip(np.random.default_rng(0).permutation(len(files)), files, strict=True):
        shutil.copy(file, flat / f"{name}.png")
    runs = [
        acclimate.adapt(folders[0], target, recipe="stoc", overrides=TINY)
        for target in (folders[1], flat)
    ]
    torch.testing.assert_close(*(run.module.state_dict() for run in runs), rtol=0, atol=0)


def test_manifests_and_npz_give_the_folder_result(folders, image_run, tmp_path):
    files = sorted(folders[1].rglob("*.png"), key=lambda file: file.name)
    manifest = folders[1].parent / "manifest.csv"
    paths = [str(file.relative_to(manifest.parent)).replace("/", "\\") for file in files]
    pd.DataFrame({"path": paths, "label": [f.parent.name for f in files]}).to_csv(
        manifest, index=False
    )
    images, labels = shape_images(45, seed=1, shifted=True)
    np.savez(tmp_path / "target.npz", images=images, labels=labels)
    classifier = acclimate.load(image_run)
    from_manifest, from_npz = (
        classifier.predict(manifest),
        classifier.predict(tmp_path / "target.npz"),
    )
    assert from_manifest["id"][1] == "target/box/001.png" and from_npz["id"][1] == 1
    np.testing.assert_allclose(from_manifest["confidence"], from_npz["confidence"], atol=1e-5)
    assert classifier.evaluate(manifest)["accuracy"] == classifier.evaluate(folders[1])["accuracy"]


def test_load_gives_a_plain_module_and_embeddings(image_run):
    classifier, (images, _) = acclimate.load(image_run), shape_images(5)
    logits = classifier.module(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
    np.testing.assert_allclose(
        logits.softmax(1).detach(), classifier.predict_proba(images), atol=1e-5
    )
    assert classifier.embed(images).shape == (5, 32)


def test_the_resolved_recipe_reproduces_the_run(image_run, folders, tmp_path):
    acclimate.adapt(*folders, tmp_path, recipe=image_run / "recipe.toml", tensorboard=True)
    assert (tmp_path / "predictions.csv").read_text() == (image_run / "predictions.csv").read_text()
    assert list((tmp_path / "tensorboard").glob("events*"))


def test_mistakes_get_one_line_and_leave_nothing(cli, folders, tables, tmp_path):
    (tmp_path / "empty").mkdir()
    shutil.copytree(folders[0] / "bar", tmp_path / "single/bar")
    for arguments, phrase in [
        ((tmp_path / "missing", folders[1]), "does not exist"),
        ((folders[0], tmp_path / "empty"), "no images"),
        ((tmp_path / "single", folders[1]), "only one class"),
        ((folders[0] / "bar", folders[1]), "outside any class folder"),
        ((folders[0], tables[1]), "holds a table"),
        ((folders[0], "--recipe", "stoc"), "needs an unlabelled TARGET"),
        ((*folders, "--minutes", "0"), "--minutes"),
        ((*folders, "--backbone", "resnet19"), "Did you mean 'resnet18'"),
        ((*folders, "--target-shares", "cube=1"), "'cube'"),
    ]:
        result = cli("adapt", *arguments, "--out", tmp_path / "run")
        result.refused(phrase)
        assert len(result.err.splitlines()) == 1
        assert not (tmp_path / "run").exists()
    cli("predict", tmp_path, folders[1], "--out", tmp_path / "p.csv").refused("not a run's folder")


def test_check_finds_what_is_wrong(cli, folders, tmp_path):
    source, target = (shutil.copytree(folder, tmp_path / folder.name) for folder in folders)
    shutil.copy(source / "bar/000.png", source / "box/copy.png")
    shutil.copy(source / "box/001.png", target / "leak.png")
    (target / "broken.jpg").write_bytes(b"no image")
    findings = json.loads(cli("check", source, target, "--json", ok=True).out)
    assert findings["classes"] == {"bar": 20, "box": 21, "pillar": 20}
    assert list(findings["unreadable"]["target"]) == ["broken.jpg"]
    assert findings["duplicates"]["conflicting"]["examples"] == [["bar/000.png", "box/copy.png"]]
    assert findings["duplicates"]["across"]["examples"] == [["box/001.png", "leak.png"]]
    assert findings["separability"] > 0.9 and findings["seconds"] > 0
    assert "The training recipe is" in cli("check", source, target, ok=True).out
    assert acclimate.check(shape_images(90), shape_images(90, seed=5)[0])["separability"] < 0.65


def test_the_demo_shares_its_pretraining(cli, monkeypatch):
    small = [items.select(np.arange(0, len(items), 25)) for items in demo.demo_data()]
    monkeypatch.setattr(demo, "demo_data", lambda: small)
    monkeypatch.setattr(demo, "SHARED", TINY)
    result = cli("demo", ok=True)
    assert result.err.count("pretrain (swav): already trained") == 2
    *rows, last = (line for line in result.out.splitlines() if "%" in line)
    assert [row.split()[0] for row in rows] == list(demo.DESCRIPTIONS)
    assert "the chance of a gain" in last


@pytest.mark.parametrize("arguments", [["--help"], ["theory", "stoc", "--json"]])
def test_help_and_theory_never_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "acclimate", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "typer" in result.stderr and " torch" not in result.stderr
