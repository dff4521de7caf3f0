import json
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from acclimate.verdict.audit import allocate, draw, intervals


@given(st.integers(2, 200), st.integers(0, 300), st.integers(0, 300))
def test_the_sample_fits_and_reaches_both_parts(size, disagreeing, agreeing):
    if disagreeing + agreeing >= 2:
        first, second = allocate(size, disagreeing, agreeing)
        assert first + second == min(size, disagreeing + agreeing)
        assert bool(disagreeing) <= first <= disagreeing and bool(agreeing) <= second <= agreeing


@pytest.mark.parametrize(("before", "after"), [(0.5, 0.8), (0.97, 0.99), (0.9, 0.3)])
def test_intervals_cover_the_truth(before, after):
    generator = np.random.default_rng(0)
    truth = generator.integers(0, 5, 800)
    baseline, adapted = (
        (truth + (generator.random(800) > a) * generator.integers(1, 5, 800)) % 5
        for a in (before, after)
    )
    real = np.mean(adapted == truth) - np.mean(baseline == truth), np.mean(adapted == truth)
    covered = []
    for _ in range(200):
        positions = draw(baseline != adapted, 50, generator)
        found = intervals(baseline, adapted, adapted, positions, truth[positions])
        covered.append(
            [i.low - 1e-9 <= value <= i.high + 1e-9 for i, value in zip(found, real, strict=True)]
        )
    assert np.mean(covered, 0).min() >= 0.93
    everything = intervals(baseline, adapted, adapted, np.arange(800), truth)
    assert [(i.low, i.high) for i in everything] == [
        pytest.approx((value, value)) for value in real
    ]


@pytest.fixture
def audited(cli, table_run, tables, tmp_path):
    """A run with a drawn sample, and that sample's true labels."""
    run = shutil.copytree(table_run, tmp_path / "run")
    cli("audit", run, "--size", 40, ok=True)
    sheet = pd.read_csv(run / "audit.csv")
    assert list(sheet) == ["id", "label"] and len(sheet) == 40 and sheet["label"].isna().all()
    return run, sheet.assign(label=pd.read_csv(tables[1])["label"][sheet["id"]].to_numpy())


def test_labels_update_the_verdict_and_the_report(cli, audited):
    run, answers = audited
    typed = answers[::-1].assign(label=answers["label"].str.upper()).rename(columns=str.title)
    typed.to_csv(run / "audit.csv", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    result = json.loads(cli("audit", run, "--labels", run / "audit.csv", "--json", ok=True).out)
    assert 0 < result["gain_interval"][0] <= result["gain"] <= result["gain_interval"][1]
    assert result["accuracy_interval"][0] < result["accuracy"] == 1
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["verdict"], summary["estimated_accuracy"]) == ("helped", 1)
    assert "By your 40 labels" in (run / "report.html").read_text()
    cli("audit", run, "--size", 10).refused("already holds labels")


def test_labels_that_favour_the_source_only_model_overturn_the_verdict(cli, audited, tmp_path):
    run, answers = audited
    baseline = pd.read_csv(run / "baseline_predictions.csv")["label"]
    answers.assign(label=baseline[answers["id"]].to_numpy()).to_csv(tmp_path / "a.csv", index=False)
    result = cli("audit", run, "--labels", tmp_path / "a.csv", ok=True)
    assert "Verdict: hurt" in result.out and "--model baseline" in result.out


def test_faulty_sheets_are_explained(cli, audited, tmp_path):
    run, answers = audited
    for sheet, phrase in [
        (answers.assign(label="kat"), "Did you mean 'cat'"),
        (answers.assign(label=""), "no labels"),
        (answers.drop(columns="id"), "needs the columns"),
        (pd.concat([answers, answers.assign(label="(other)")]), "different labels"),
    ]:
        sheet.to_csv(tmp_path / "a.csv", index=False)
        cli("audit", run, "--labels", tmp_path / "a.csv").refused(phrase)
    answers[:30].to_csv(tmp_path / "a.csv", index=False)
    assert "10 of the 40" in cli("audit", run, "--labels", tmp_path / "a.csv", ok=True).err
