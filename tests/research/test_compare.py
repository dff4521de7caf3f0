import pandas as pd
import pytest
from samples import TINY, blob_tables, flags

import acclimate

pytestmark = pytest.mark.slow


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
    cli(*command, "--set", "steps=5").refused("other settings")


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
