"""What held-out sites tell, through `adapt`."""

import numpy as np
import pandas as pd
import pytest

import acclimate

pytestmark = pytest.mark.slow


def sites(numbers, offset=2.5, rows=50):
    """Each site's instrument adds an offset of its own to every column."""
    parts = []
    for site in numbers:
        generator = np.random.default_rng(site)
        labels = generator.permutation(np.arange(rows) % 2)
        values = generator.normal(size=(rows, 4)) + offset * generator.normal(size=4)
        values[:, :2] += 2.5 * labels[:, None]
        parts.append(pd.DataFrame(values).add_prefix("x").assign(site=f"s{site}", label=labels))
    return pd.concat(parts, ignore_index=True)


def accuracy(run, target):
    return np.mean(run.predict(target)["label"].astype(int) == target["label"])


def test_held_out_sites_prove_a_gain_and_bound_the_accuracy():
    target = sites([20], rows=150).drop(columns="site")
    run = acclimate.adapt(sites(range(10)), target, group_column="site", quiet=True)
    summary, (low, high) = run.summary, run.summary["estimated_interval"]
    assert "held-out groups" in summary["choice"] and low <= accuracy(run, target) <= high
    assert summary["verdict"] == "helped" and summary["chance_helped"] > 0.8
    held_out = pd.DataFrame(summary["groups"]["held_out"])
    assert len(held_out) == 10 and held_out["adapted"].mean() > held_out["baseline"].mean() + 0.1
    assert accuracy(run, target) > 0.9 and high - low < 0.25
    assert "on each group of the source" in (run.folder / "report.html").read_text()


def test_each_of_the_targets_sites_is_adapted_to_and_reported():
    target = sites([21, 22, 23], rows=80)
    run = acclimate.adapt(sites(range(8)), target, group_column="site", quiet=True)
    assert [one["name"] for one in run.summary["groups"]["target"]] == ["s21", "s22", "s23"]
    assert accuracy(acclimate.load(run.folder), target.drop(columns="site")) > 0.85


def test_without_the_flag_a_group_and_duplicates_are_named(cli, tmp_path):
    source = sites(range(4)).rename(columns={"site": "origin"})
    paths = tmp_path / "source.csv", tmp_path / "target.csv"
    pd.concat([source, source[:20]]).to_csv(paths[0], index=False)
    sites([9]).rename(columns={"site": "origin"}).to_csv(paths[1], index=False)
    assert "(--group-column): origin" in cli("check", *paths, ok=True).out
    result = cli("adapt", *paths, "--out", tmp_path / "run", "--recipe", "reference", ok=True)
    assert "--group-column origin" in result.out and "Duplicates: 20 items" in result.err
    assert not acclimate.check(source, source, group_column="origin")["group_like_columns"]


def test_sites_that_look_alike_share_a_model_but_get_their_own_estimates():
    target = sites([21, 22, 23], offset=0, rows=80)
    run = acclimate.adapt(sites(range(8)), target, group_column="site", quiet=True)
    assert "placed_in_own_group" not in run.summary["signals"]
    for group, (name, rows) in zip(
        run.summary["groups"]["target"], target.groupby("site"), strict=True
    ):
        low, high = group["estimates"][run.summary["delivered"]]["interval"]
        assert group["name"] == name and low <= accuracy(run, rows.reset_index(drop=True)) <= high


def test_an_npz_file_names_its_groups_in_an_array(tmp_path):
    source, target = sites(range(6)), sites([20]).filter(like="x").to_numpy()
    arrays = {"features": source.filter(like="x"), "labels": source["label"]}
    np.savez(path := tmp_path / "source.npz", site=source["site"].to_numpy(str), **arrays)
    run = acclimate.adapt(path, target, group_column="site", quiet=True)
    assert {one["name"] for one in run.summary["groups"]["held_out"]} == set(source["site"])
