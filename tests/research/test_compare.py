import re
import tomllib

import numpy as np
import pandas as pd
import pytest
import torch
from samples import TINY, blob_tables, flags, shape_images

import acclimate
from acclimate.modalities.reading import read_dataset
from acclimate.pipeline.job import Job, plan_only
from acclimate.training.recipe import from_user

pytestmark = pytest.mark.slow


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("acclimate.research.compare._save_figures", lambda *_: None)


def test_compare_shares_pretraining_writes_tables_and_resumes(cli, folders, tmp_path):
    command = ("compare", *folders, "--test", folders[1], "--out", tmp_path, *flags(TINY))
    first = cli(*command, "--seeds", 1, ok=True)
    assert first.err.count("pretrain (swav): 4 steps") == 1
    second = cli(*command, "--seeds", 2, "--ablation", "--probes", ok=True)
    assert "ERM, seed 0\n" not in second.err and second.err.count("pretrain (swav): 4 steps") == 3
    results, table = (pd.read_csv(tmp_path / name) for name in ("results.csv", "table.csv"))
    assert list(table) == ["recipe", "accuracy", "source probe", "oracle probe"]
    assert table["recipe"].tolist() == [
        "ERM",
        "ST",
        "CL",
        "STOC",
        "CL (source only)",
        "STOC (source only)",
    ]
    scores = 100 * results.query("recipe == 'CL'")["accuracy"]
    assert (
        f"| CL | {scores.mean():.1f} ± {scores.std():.1f} |" in (tmp_path / "table.md").read_text()
    )
    assert (tmp_path / "figure.png").stat().st_size > 5000
    changed = cli(*command, "--set", "steps=5")
    changed.refused("other settings")
    assert "unfinished" not in changed.err


@pytest.mark.usefixtures("no_figures")
def test_the_search_goes_by_source_hold_out_accuracy(tmp_path):
    source, target = blob_tables()
    wrong = source.assign(label=source["label"].sample(frac=1, random_state=0).to_numpy())
    for name, test in (("right", source), ("wrong", wrong)):
        options = {
            "seeds": 1,
            "label_fraction": 0.5,
            "learning_rates": [1e-9, 0.01],
            "overrides": {"steps": 15},
        }
        acclimate.compare(source, target, test, tmp_path / name, **options)
    searches = [
        (tmp_path / name / "cells/ERM, search.json").read_text() for name in ("right", "wrong")
    ]
    assert searches[0] == searches[1]
    assert pd.read_json(tmp_path / "right/cells/ERM, search.json", typ="series")["best"] == {
        "learning_rate": 0.01
    }


def test_any_recipes_share_a_budget_and_each_cell_is_a_run(cli, tables, tmp_path, monkeypatch):
    monkeypatch.setattr("acclimate.pipeline.plan.USEFUL_STEPS", 12)
    monkeypatch.setattr("acclimate.training.stage.Training.useful_epochs", 1)
    (mine := tmp_path / "mine.toml").write_text('[[stages]]\nmethod = "coral"\nsteps = 7\n')
    out = tmp_path / "study"
    command = ("compare", *tables, "--test", tables[1], "--out", out, "--set", "dann.hidden=8")
    cli(*command, "--recipes", "erm,frozen").refused("Unknown key 'dann.hidden'")
    cli(*command, "--recipes", "dann,erm,dann").refused("called 'dann'")
    cli(*command, "--recipes", "dann,corral").refused("Did you mean 'coral'")
    assert not out.exists()
    cli(*command, "--recipes", f"frozen,erm,dann,{mine}", "--seeds", 2, ok=True)
    added = cli(*command, "--recipes", f"frozen,erm,dann,{mine},shot,st", "--seeds", 1, ok=True)
    assert "dann, seed 0" not in added.err and "source (erm): already trained" in added.err

    lengths, results = {}, pd.read_csv(out / "results.csv")
    for name, seed, accuracy in results.to_numpy():
        run = acclimate.load(out / "runs" / name / f"seed-{seed}")
        assert run.evaluate(tables[1])["accuracy"] == pytest.approx(accuracy)
        last = tomllib.loads((run.folder / "recipe.toml").read_text())["stages"][-1]
        lengths[name] = last.get("steps"), last.get("batch_size")
    assert lengths["erm"] == lengths["dann"] == lengths["st"] == (12, 32)
    assert lengths["mine"] == (7, 32) and lengths["frozen"] == (None, None)
    assert len(pd.read_csv(out / "gains.csv")) == 15

    ends = pd.read_csv(out / "curves.csv").groupby("recipe").last()
    assert ends["step"]["shot"] == 12 + lengths["shot"][0] and "frozen" not in ends.index
    assert ends["oracle_accuracy"]["dann"] == pytest.approx(results["accuracy"][2])
    assert (out / "curves.png").stat().st_size > 5000


@pytest.mark.usefixtures("no_figures")
def test_a_key_can_name_its_row_and_a_method_that_goes_on_gets_a_start(tmp_path):
    source, target = blob_tables()
    recipes, keys = {"ERM": "erm", "STOC": acclimate.methods.SHOT}, {"steps": 2, "STOC.steps": 3}
    acclimate.compare(source, target, target, tmp_path, recipes=recipes, overrides=keys, seeds=1)
    assert pd.read_csv(tmp_path / "gains.csv")["comparison"].tolist() == ["STOC over ERM"]
    assert pd.read_csv(tmp_path / "curves.csv")["step"].tolist() == [2, 3, 6]


@pytest.mark.usefixtures("no_figures")
def test_the_test_labels_never_change_a_model(tmp_path):
    source, target = blob_tables()
    keys, runs = {"steps": 45}, []
    for name, labels in (("right", target["label"]), ("wrong", target["label"][::-1].to_numpy())):
        inputs = source, target, target.assign(label=labels), tmp_path / name
        acclimate.compare(*inputs, recipes=["st"], overrides=keys, seeds=1)
        runs.append(acclimate.load(tmp_path / name / "runs/st/seed-0"))
    unwatched = acclimate.adapt(source, target, recipe="st", overrides=keys).module.state_dict()
    for run in runs:
        torch.testing.assert_close(run.module.state_dict(), unwatched, rtol=0, atol=0)


@pytest.mark.usefixtures("no_figures")
def test_pretraining_is_a_run_that_others_start_from(cli, folders, tables, tmp_path):
    first = acclimate.adapt(
        *folders, tmp_path / "first", recipe={"stages": [{"method": "simclr"}]}, overrides=TINY
    )
    for recipe, keys in (("auto", {}), ("erm", {"steps": 2, "freeze_encoder": True})):
        second = acclimate.adapt(*folders, recipe=recipe, backbone=first.folder, overrides=keys)
        found, wanted = (one.module.encoder.state_dict() for one in (second, first))
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    options = "--backbone", first.folder, "--out", tmp_path / "out"
    cli("adapt", *tables, *options).refused("takes images")
    cli("adapt", *folders, *options, "--image-size", 40).refused("image_size")
    cli("adapt", *folders, *options, "--from-scratch").refused("--from-scratch")
    keys = "--recipes", "erm,st", "--seeds", 1, "--set", "steps=2"
    cli("compare", *folders, "--test", folders[1], *options, *keys, ok=True)
    model = acclimate.load(tmp_path / "out/runs/st/seed-0").module
    assert model.architecture == first.module.architecture


def test_named_recipes_are_listed_printed_and_changed(cli):
    listed = cli("recipes", ok=True).out
    for name, draft in acclimate.recipes().items():
        assert re.search(rf"^{name} +\S", listed, re.M)
        assert {"name": name} | tomllib.loads(cli("recipes", name, ok=True).out) == draft
    cli("recipes", "stoc-cifar").refused("stoc-cifar10")
    paper = acclimate.recipes()["stoc-cifar10"]
    paper["stages"][1]["epochs"] = np.int64(25)
    dataset = read_dataset(shape_images(400), shape_images(112, 1)[0])
    stages = plan_only(Job(dataset, *from_user(paper, {}))).stages
    assert [stage.steps for stage in stages] == [1000, 50]
