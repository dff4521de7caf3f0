import copy
import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import TINY, flags, prepared, shape_images, write_folder

import acclimate
from acclimate.models.learners.linear import labelled_features
from acclimate.models.networks.embedder import as_network
from acclimate.training.attacks import Attack
from acclimate.training.recipe import Runner
from acclimate.training.solved_stages import assign, best_regularisation

NORMS = st.sampled_from(["l2", "linf"])


def linear_model(seed, classes=2):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, classes))


@given(NORMS, st.floats(0, 3), st.integers(1, 5), st.booleans(), st.integers(0, 99))
def test_perturbations_stay_in_the_ball_and_the_pixel_range(
    norm, epsilon, steps, random_start, seed
):
    model, images = linear_model(seed, 3), torch.rand(6, 3, 4, 4).round(decimals=1)
    attacked = Attack(model, norm, epsilon).pgd(
        images, torch.arange(6) % 3, steps, epsilon, random_start
    )
    sizes = (attacked - images).flatten(1).norm(2 if norm == "l2" else torch.inf, dim=1)
    assert (sizes <= epsilon + 1e-5).all() and attacked.min() >= 0 and attacked.max() <= 1


@pytest.mark.slow
@given(NORMS, st.floats(0.01, 0.3), st.integers(0, 99))
def test_pgd_reaches_the_closed_form_optimum_of_a_linear_model(norm, epsilon, seed):
    model, images = linear_model(seed), 0.4 + 0.2 * torch.rand(40, 3, 4, 4)
    labels = model(images).argmax(1)
    towards = ((model[1].weight[1] - model[1].weight[0]) * (1 - 2 * labels[:, None])).detach()
    direction = towards.sign() if norm == "linf" else torch.nn.functional.normalize(towards)
    optimum = images + epsilon * direction.view_as(images)
    attacked = Attack(model, norm, epsilon).pgd(images, labels, 3, 2 * epsilon / 3)
    torch.testing.assert_close(attacked, optimum, atol=1e-5, rtol=0)
    robust = (model(optimum).argmax(1) == labels).nonzero()[:, 0]
    assert Attack(model, norm, epsilon).survivors(images, labels, 20, 1).tolist() == robust.tolist()


def test_epsilon_zero_equals_plain_training():
    models = []
    for method, overrides in (("adversarial", {"epsilon": 0}), ("erm", {"view": "weak"})):
        recipe, domains, model = prepared(method, overrides)
        models.append(
            as_network(Runner(recipe).run(model, recipe.stages, domains).model).state_dict()
        )
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_an_attack_never_updates_batch_norm():
    recipe, domains, model = prepared("adversarial", {"epsilon": 0.5})
    trained = as_network(Runner(recipe).run(copy.deepcopy(model), recipe.stages, domains).model)
    assert trained.encoder.norm.num_batches_tracked == TINY["steps"]


@given(st.integers(0, 99), st.integers(1, 60))
def test_pseudo_labels_keep_the_class_shares(seed, total):
    probabilities = np.random.default_rng(seed).dirichlet([3, 1, 0.2], 60)
    shares = np.array([0.2, 0.3, 0.5])
    positions, labels = assign(probabilities, shares, total)
    assert len(set(positions)) == total
    assert np.abs(np.bincount(labels, minlength=3) - shares * total).max() < 1


@pytest.mark.slow
def test_pseudo_robust_saves_its_labels_and_is_scored_under_attack(cli, folders, tmp_path):
    options = flags(TINY | {"steps": 40, "percent": 50, "tones": 0})
    cli("adapt", *folders, "--out", tmp_path, "--recipe", "pseudo-robust", *options, ok=True)
    assert "evaluate --attack" in acclimate.load(tmp_path).summary["reasons"][-1]
    labels = pd.read_csv(tmp_path / "pseudo_labels.csv")
    assert labels["label"].value_counts().tolist() == [10, 10, 10]
    assert np.mean(labels["id"].str.split("/").str[0] == labels["label"]) > 0.9
    scores = [
        json.loads(
            cli("evaluate", tmp_path, folders[0], "--attack", "linf", "--epsilon", e, "--json").out
        )
        for e in (0, 0.6)
    ]
    assert (
        scores[0]["robust_accuracy"] == scores[0]["accuracy"] > 0.6 > scores[1]["robust_accuracy"]
    )


def test_impossible_requests_are_explained(cli, folders, image_run, table_run, tables, tmp_path):
    adapt = ("adapt", *folders, "--out", tmp_path / "run", "--recipe", "pseudo-robust")
    cli(*adapt, "--set", "epsilon=-1").refused("train.epsilon")
    cli(*adapt, "--set", "percent=900").refused("540 pseudo-labels", "at most 75")
    cli("evaluate", image_run, folders[1], "--attack", "l2", "--epsilon", "-1").refused("--epsilon")
    cli("evaluate", image_run, folders[1], "--attack", "l2").refused("go together")
    cli("evaluate", table_run, tables[1], "--attack", "l2", "--epsilon", "1").refused("pixels")
    cli("transfer", table_run, tables[1], "--out", tmp_path / "run").refused("no encoder")


def test_the_search_regularises_noise_more_than_signal():
    generator, labels = np.random.default_rng(0), np.arange(400) % 4
    noise = generator.normal(size=(400, 60)).astype(np.float32)
    signal = noise + 3 * np.eye(4, 60, dtype=np.float32)[labels]
    assert best_regularisation(labelled_features(noise, labels, 4)) == 1000
    assert best_regularisation(labelled_features(signal, labels, 4)) <= 10


def test_grid_features_are_saved_and_transferred(tmp_path):
    data = shape_images(40)
    acclimate.adapt(data, out=tmp_path, recipe="erm", overrides=TINY | {"grid_features": True})
    new = acclimate.transfer(tmp_path, data)
    assert new.embed(data[0]).shape == (40, 4 * 4 * 2 * TINY["width"])
    assert new.evaluate(data)["accuracy"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("fine_tune", [False, True])
def test_transfer_learns_new_classes(cli, folders, tmp_path, fine_tune):
    cli("adapt", folders[0], "--out", tmp_path / "old", "--recipe", "robust", *flags(TINY), ok=True)
    images, shapes = shape_images(40, seed=3, side=32)
    dataset = write_folder(tmp_path / "task", images, np.where(shapes == "box", "square", "thin"))
    options = ["--fine-tune", "--set", "steps=20"] if fine_tune else ["--shrink", 8]
    cli("transfer", tmp_path / "old", dataset, "--out", tmp_path / "new", *options, ok=True)
    old, new = acclimate.load(tmp_path / "old"), acclimate.load(tmp_path / "new")
    assert new.classes == ["square", "thin"] and new.evaluate(dataset)["accuracy"] > 0.9
    weights = (run.module.encoder.mix.weight for run in (old, new))
    assert torch.equal(*weights) != fine_tune
    if not fine_tune:
        assert new.export(tmp_path / "new.onnx") < 1e-4
