import json

import numpy as np
import pandas as pd
import pytest
from number_samples import coverage, error, houses, spectra

import acclimate

pytestmark = pytest.mark.slow


def test_a_second_instrument_is_repaired(instruments, number_run):
    summary = json.loads((number_run / "summary.json").read_text())
    truth = pd.read_csv(instruments / "second.csv")
    ours, plain = (pd.read_csv(number_run / f"{n}predictions.csv") for n in ("", "baseline_"))
    assert list(ours) == ["id", "label", "low", "high"] and "estimated_accuracy" not in summary
    assert error(ours, truth) < error(plain, truth) / 2
    assert summary["verdict"] == "unsure" and summary["chance_helped"] > 0.6
    assert summary["estimated_interval"][0] < error(ours, truth) < summary["estimated_interval"][1]


@pytest.mark.parametrize(
    ("source", "target"),
    [(spectra(150), spectra(100, 1, dose=1.5)), (houses(300), houses(200, 1, larger=1))],
    ids=["dose", "houses"],
)
def test_a_real_change_in_the_label_is_not_adapted_away(source, target):
    both = pd.concat([source, target.assign(label=np.nan)])
    model = acclimate.AdaptiveRegressor().fit(both.drop(columns="label"), both["label"])
    rows = target.drop(columns="label")
    low, high = model.predict_interval(rows).T
    assert model.verdict_ != "helped" and model.score(rows, target["label"]) > 0.8
    assert coverage({"low": low, "high": high}, target) > 0.85


def test_evaluate_agrees_with_the_predictions_and_fills_the_report(cli, instruments, number_run):
    labelled, table = instruments / "second.csv", pd.read_csv(number_run / "predictions.csv")
    scores = json.loads(cli("evaluate", number_run, labelled, "--json", ok=True).out)
    assert scores["mae"] == pytest.approx(error(table, pd.read_csv(labelled)), 1e-4)
    assert scores["coverage"] == coverage(table, pd.read_csv(labelled))
    page = (number_run / "report.html").read_text()
    assert (
        page.count('aria-label="Errors, with the intervals in grey"') == 2
        and "Measured mean absolute error" in page
    )
    assert "Inside interval" in cli("evaluate", number_run, labelled, ok=True).out


def test_counts_are_classes_with_a_notice_everywhere(cli, tmp_path):
    rooms = houses(300).assign(label=np.random.default_rng(0).choice(np.arange(12) ** 2, 300))
    rooms.to_csv(path := tmp_path / "rooms.csv", index=False)
    said = cli("adapt", path, "--out", run := tmp_path / "run", ok=True).out
    for text in (said, (run / "summary.json").read_text(), (run / "report.html").read_text()):
        assert "--task regression" in text
    assert "Median" in cli("check", path, path, "--task", "regression", ok=True).out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--recipe", "stoc"], "needs classes"),
        (["--unknown"], "needs classes"),
        (["--metric", "f1"], "mae"),
        (["--level", "90"], "level"),
    ],
)
def test_what_needs_classes_is_refused(cli, instruments, tmp_path, flags, cause):
    inputs = instruments / "first.csv", instruments / "second.csv"
    cli("adapt", *inputs, "--out", tmp_path / "run", *flags).refused(cause)
