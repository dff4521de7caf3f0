"""Figures and files that must be right as they stand, with no option given."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from everyday_tables import adapted, audited, clouds, rents, unlabelled
from sklearn.linear_model import LinearRegression

import acclimate
from acclimate.labels.intervals import mean_difference, mean_interval
from acclimate.models.tasks.regression import conformal_reach


def test_large_numbers_are_written_to_a_fraction_of_their_interval(tmp_path):
    source = rents(0).assign(label=lambda frame: 5_400_000 + frame["label"] / 10)
    wanted = adapted(source, rents(1), tmp_path / "run").predict(unlabelled(rents(1)))
    written = pd.read_csv(tmp_path / "run/predictions.csv")
    assert (written - wanted).abs().max(axis=None) < 0.01


def test_numbers_that_float32_cannot_hold_are_not_exported(tmp_path):
    model = adapted(rents(0).assign(label=lambda frame: 1.7e9 + frame["label"]), rents(1))
    with pytest.raises(acclimate.AcclimateError, match="steps of 128"):
        model.export(tmp_path / "model.onnx")


def test_a_level_beyond_the_source_is_met_for_normal_errors_and_doubted():
    errors = np.random.default_rng(0).normal(size=(2000, 13))
    reaches = [conformal_reach(row[:12], 0.99) for row in errors]
    assert np.mean(np.abs(errors[:, 12]) <= reaches) > 0.98
    model = adapted(rents(0, 12), rents(1), task="regression", level=0.99)
    assert "too few" in model.summary["reasons"][-1]


@cache
def estimates_without_totals(make):
    return adapted(make(0), make(1)).summary["estimates"]


@pytest.mark.parametrize("place", ["first", "last", "above the mean"])
@pytest.mark.parametrize("make", [rents, clouds])
def test_a_row_of_totals_is_left_out(make, place):
    source, target = make(0), make(1)
    totals = source.sum(numeric_only=True).round().to_frame().T
    totals = totals if make is rents else totals.assign(label="Total")
    footer = [totals, source[:1]] if place == "above the mean" else [totals]
    rows = pd.concat([totals, source] if place == "first" else [source, *footer])
    model = adapted(rows, target)
    assert model.summary["estimates"] == estimates_without_totals(make)
    assert acclimate.monitor(model, rows, quiet=True)["labelled"] == len(source)


def test_the_intervals_of_a_number_hold_at_every_look_despite_outliers():
    draw, total, missed = np.random.default_rng(0), 500, np.zeros(2)

    def errors():
        return draw.normal(size=total) * np.where(draw.random(total) < 0.02, 50, 1)

    for _ in range(40):
        on_source, after, order = errors(), errors(), draw.permutation(total)
        sizes, falls, ever = np.abs(after), np.abs(after + 1) - np.abs(after), np.zeros(2, bool)
        for drawn in (order[:20], order[:50], order[:150]):
            largest = max(np.abs(on_source).max(), sizes[drawn].max())
            even = np.ones(total)
            low, high = mean_interval(even, drawn, sizes[drawn], 0 * even, largest).range
            gain = mean_difference(even, even > 0, drawn, falls[drawn])
            ever |= [not low <= sizes.mean() <= high, not gain.low <= falls.mean() <= gain.high]
        missed += ever
    assert missed.max() <= 3


def test_the_audit_of_a_number_states_its_assumption_and_gains_in_the_metric(tmp_path):
    target, run = rents(1, 60), tmp_path / "run"
    theirs = target["label"].to_numpy() + np.resize([0, 0, 0, 300], 60)
    model = adapted(rents(0), target, run, metric="rmse", baseline_predictions=theirs)
    result = audited(run, target, 60)
    assert result["gain"] == pytest.approx(150 - model.evaluate(target)["rmse"], abs=0.01)
    assert "off by more than 300" in model.summary["assumptions"]
    assert acclimate.update(run, quiet=True).summary["own_model"]["disagreement"] > 50


def test_the_gain_of_an_audit_is_in_the_metric_of_the_run(tmp_path):
    target, run = clouds(1), tmp_path / "run"
    theirs = np.random.default_rng(0).dirichlet([1, 1], len(target))
    adapted(clouds(0), target, run, metric="auc", positive="late", baseline_predictions=theirs)
    result = audited(run, target, 100)
    assert (result["gain"], result["gain_interval"]) == tuple(
        result["metric"][key] for key in ("gain", "gain_interval")
    )


@pytest.mark.parametrize(("has_probabilities", "word"), [(True, "helped"), (False, "unsure")])
def test_a_ranking_is_not_audited_against_bare_labels(tmp_path, has_probabilities, word):
    target, run = clouds(1), tmp_path / "run"
    chances = np.random.default_rng(0).dirichlet([1, 1], len(target))
    theirs = chances if has_probabilities else np.unique(target["label"])[chances.argmax(1)]
    adapted(clouds(0), target, run, metric="auc", positive="late", baseline_predictions=theirs)
    result = audited(run, target, 100)
    assert result["gain_interval"][0] > 0 and result["verdict"] == word
    assert ("p_CLASS" in " ".join(result["reasons"])) != has_probabilities


def test_labels_correct_the_users_estimator_of_a_number(tmp_path):
    source, run = rents(0)[["area", "age", "label"]], tmp_path / "run"
    target = rents(1)[list(source)].eval("label = label + 100")
    adapted(source, target, run, estimator=LinearRegression())
    before = audited(run, target, 30)["error"]
    assert acclimate.update(run, quiet=True).evaluate(target)["mae"] < 0.8 * before


@pytest.mark.parametrize("is_better", [True, False])
def test_the_users_predictions_are_delivered_until_they_are_beaten(tmp_path, is_better):
    target, run = clouds(1, 150, gap=1), tmp_path / "run"
    theirs = target["label"].to_numpy() if is_better else np.full(len(target), "late")
    model = adapted(clouds(0, gap=1), target, run, baseline_predictions=theirs)

    def delivers_theirs(folder):
        summary, written = acclimate.load(folder).summary, pd.read_csv(folder / "predictions.csv")
        (answer,) = {
            summary["delivered"] == "baseline",
            summary["choice"].startswith("Keep your own model"),
            (written["label"] == theirs).all(),
        }
        return answer

    assert delivers_theirs(run) and len(model.predict(unlabelled(target))) == len(target)
    audited(run, target, len(target))
    updated = acclimate.update(run, tmp_path / "next", quiet=True)
    assert delivers_theirs(run) == delivers_theirs(updated.folder) == is_better
    if is_better:
        with pytest.raises(acclimate.AcclimateError, match="--model adapted"):
            model.predict(unlabelled(target))
        assert len(acclimate.load(run, "adapted").predict(unlabelled(target))) == len(target)


def test_the_plan_allows_more_time_for_a_larger_table():
    def announced(rows, columns):
        source = clouds(0, rows, columns=columns)
        return acclimate.check(source, unlabelled(source))["seconds"]

    assert announced(100, 4) < 4 < 10 < announced(40_000, 80)
