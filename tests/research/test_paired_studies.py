import tomllib

import pandas as pd
import pytest
from samples import TINY, flags, shape_images, write_folder
from scipy.stats import ttest_rel

from acclimate.research.experiment import paired_gains

pytestmark = pytest.mark.slow


def test_gains_have_students_interval_over_the_seeds_that_both_finished():
    scores = pd.DataFrame({"a": [0.9, 0.72, 0.83, None], "b": [0.88, 0.69, 0.82, 0.5]})
    low, high = ttest_rel(100 * scores["a"][:3], 100 * scores["b"][:3]).confidence_interval()
    assert paired_gains(scores, [("a", "b"), ("a", "absent")]).to_numpy().tolist() == [
        ["a over b", "+2.0", f"{low:+.1f} to {high:+.1f}", 3]
    ]
    assert paired_gains(scores[:1], [("b", "a")]).to_numpy().tolist() == [
        ["b over a", "-2.0", "", 1]
    ]


def test_compare_takes_the_papers_views_and_pairs_the_seeds(cli, folders, tmp_path):
    command = ("compare", *folders, "--test", folders[1], "--out", tmp_path, *flags(TINY))
    cli(*command, "--views", "papers").refused("Unknown views", "paper")
    result = cli(*command, "--views", "paper", "--set", "cutout=0.25", "--seeds", 2, ok=True)
    recipe = tomllib.loads((tmp_path / "recipe.toml").read_text())
    wanted = {"recolour": False, "levels": 0, "scratch": 0, "zoom": 1, "tones": 1, "cutout": 0.25}
    assert recipe["views"].items() >= wanted.items() and recipe["even_contrast"] is False
    means = pd.read_csv(tmp_path / "results.csv").groupby("recipe")["accuracy"].mean()
    gain = pd.read_csv(tmp_path / "gains.csv").set_index("comparison")["gain"]["STOC over ST"]
    assert float(gain) == pytest.approx(100 * (means["STOC"] - means["ST"]), abs=0.051)
    assert "STOC over CL" in result.out
    cli(*command).refused("other settings")


def test_the_grid_also_learns_from_a_few_labels_a_class(cli, folders, tmp_path, monkeypatch):
    from acclimate.research import robust_transfer

    sizes, transfer = [], robust_transfer._transfer
    monkeypatch.setattr(
        robust_transfer,
        "_transfer",
        lambda model, train, *rest: sizes.append(len(train)) or transfer(model, train, *rest),
    )
    for split in ("train", "test"):
        write_folder(tmp_path / "task" / split, *shape_images(18, seed=len(split)))
    options = ["--source", folders[0], "--task", tmp_path / "task", "--percents", 0]
    command = ("benchmark", "robust-transfer", *options, "--out", tmp_path / "out", *flags(TINY))
    cli(*command, "--shots", "2.5").refused("whole numbers")
    cli(*command, "--shots", 2, ok=True)
    assert sizes == [18, 6, 18, 6]
    gains = pd.read_csv(tmp_path / "out/gains.csv")
    assert gains["labels a class"].tolist() == ["all", "2"]
    assert set(gains["comparison"]) == {"adversarial +0% over plain +0%"}
