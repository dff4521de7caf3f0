"""What a reviewer asks for: subgroups, always guessing, reliance and trade-offs."""

import json

import numpy as np
import pandas as pd
import pytest
from number_samples import houses

import acclimate

pytestmark = pytest.mark.slow


def loans(count, seed):
    generator = np.random.default_rng(seed)
    debt, region = generator.normal(size=count), generator.choice(["<north>", "south"], count)
    is_late = debt + generator.normal(size=count) * np.where(region == "south", 3, 0.1) > 0.8
    table = {"debt": debt, "noise": generator.normal(size=count), "region": region}
    return pd.DataFrame(table).assign(label=np.where(is_late, "late", "paid"))


@pytest.fixture(scope="module")
def run():
    return acclimate.adapt(loans(400, 0), loans(300, 1), drop="region", quiet=True)


def test_scores_by_subgroup_stand_beside_always_guessing(cli, run, tmp_path):
    (table := loans(300, 1)).to_csv(path := tmp_path / "loans.csv", index=False)
    scores = json.loads(cli("evaluate", run.folder, path, "--by", "region", "--json", ok=True).out)
    assert scores["commonest_accuracy"] == np.mean(table["label"] == "paid")
    right = (run.predict(table)["label"] == table["label"]).groupby(table["region"]).mean()
    north, south = scores["by"]["groups"]
    assert [north["accuracy"], south["accuracy"]] == pytest.approx(right.tolist())
    assert south["interval"][0] < south["accuracy"] < south["interval"][1] < north["interval"][0]
    page = (run.folder / "report.html").read_text()
    assert "&lt;north&gt;" in page and "Commonest class" in page
    assert cli("evaluate", run.folder, path, "--by", "debt", ok=True).out.count("  75  ") >= 4
    cli("evaluate", run.folder, path, "--by", "regoin").refused("'regoin'", "'region'")


def test_the_report_shows_what_the_model_relies_on_and_both_trade_offs(run):
    (first, share), _ = json.loads((run.folder / "report.json").read_text())["reliance"]
    page = (run.folder / "report.html").read_text()
    assert first == "debt" and share > 0.7
    assert ">precision<" in page and ">error rate among them<" in page, "the charts' axes"


def test_a_number_has_subgroups_too():
    scores = acclimate.adapt(houses(150), quiet=True).evaluate(houses(150, 1), by="district")
    groups = pd.DataFrame(scores["by"]["groups"])
    assert np.average(groups["mae"], weights=groups["count"]) == pytest.approx(scores["mae"])
    assert scores["median_mae"] > 2 * scores["mae"]
