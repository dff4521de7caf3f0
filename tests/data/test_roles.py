"""Sample weights, renamed classes, and groups as users give them."""

import numpy as np
import pandas as pd
import pytest
from everyday_tables import accuracy, adapted, audited, clouds, rents, unlabelled
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import acclimate
from acclimate import AcclimateError
from acclimate.data.roles import weighted_sample


def with_wrong_rows(make, weight):
    """Most rows have labels that mislead, and weigh `weight`."""
    right, wrong = make(0), make(2, 500)
    labels = wrong["label"]
    wrong["label"] = (
        2000 - labels if make is rents else np.where(labels == "late", "prompt", "late")
    )
    return pd.concat([right.assign(w=1.0), wrong.assign(w=weight)], ignore_index=True)


@pytest.mark.parametrize("make", [clouds, rents])
def test_rows_of_weight_zero_change_nothing(make):
    target = make(1)
    weighted = adapted(with_wrong_rows(make, 0), target, weight_column="w")
    clean = adapted(make(0), target)
    assert weighted.predict(unlabelled(target)).equals(clean.predict(unlabelled(target)))


def test_light_rows_hardly_count_in_the_model_its_estimate_or_an_update():
    target = clouds(1, 600)
    model = adapted(with_wrong_rows(clouds, 0.01), target, weight_column="w")
    low, high = model.summary["estimated_interval"]
    assert max(0.8, low) < accuracy(model, target) < high
    assert model.summary["source_accuracy"] > 0.78
    later = clouds(3).assign(x1=lambda frame: frame["x1"] + 3)
    assert accuracy(acclimate.update(model, target=unlabelled(later), quiet=True), later) > 0.78


def test_light_rows_hardly_count_in_a_trained_network():
    options = {"recipe": "erm", "overrides": {"steps": 60, "width": 8}, "weight_column": "w"}
    assert accuracy(adapted(with_wrong_rows(clouds, 0.01), clouds(1), **options), clouds(1)) > 0.7


@pytest.mark.parametrize("last", [LogisticRegression(), KNeighborsClassifier(15)])
def test_light_rows_hardly_count_in_the_users_estimator(last):
    options = {"estimator": make_pipeline(StandardScaler(), last), "weight_column": "w"}
    run = adapted(with_wrong_rows(clouds, 0.01), clouds(1), **options)
    assert accuracy(acclimate.load(run, "baseline"), clouds(1)) > 0.75


def test_light_rows_hardly_count_for_a_number():
    model = adapted(with_wrong_rows(rents, 0.001), rents(1), weight_column="w")
    assert model.evaluate(rents(1))["mae"] < 20 and model.summary["source_error"] < 25


def test_weights_undo_a_sample_that_kept_few_of_the_common_class():
    source, target = clouds(0, 1000, gap=1), clouds(1, 2000, gap=1, share=0.1)
    weights = np.where(source["label"] == "late", 1, 9)
    model = acclimate.AdaptiveClassifier().fit(
        unlabelled(source), source["label"], sample_weight=weights
    )
    assert model.predict_proba(unlabelled(target))[:, 0].mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize(
    ("cells", "said"), [(-1, "data row 1 .* has '-1'"), ("heavy", "'heavy'"), (0, "Every weight")]
)
def test_weights_that_cannot_be_are_refused(cells, said):
    with pytest.raises(AcclimateError, match=said):
        adapted(clouds(0).assign(w=cells), clouds(1), weight_column="w")


@given(st.lists(st.floats(1e-3, 1e3), min_size=2, max_size=60))
def test_a_weighted_sample_is_in_proportion_and_has_every_class(weights):
    weights, labels = np.array(weights), np.arange(len(weights)) % 2
    drawn = np.bincount(weighted_sample(weights, labels), minlength=len(weights))
    size = round(weights.sum() ** 2 / np.square(weights).sum())
    assert np.abs(drawn - size * weights / weights.sum()).max() <= 1
    assert set(labels[drawn > 0]) == {0, 1}


def test_a_class_that_another_site_spells_otherwise_is_one_class(cli, tmp_path):
    first, second, target = (clouds(seed) for seed in range(3))
    second, target = (frame.replace("late", "delayed") for frame in (second, target))
    pd.concat([first, second]).to_csv(tmp_path / "source.csv", index=False)
    unlabelled(target).to_csv(tmp_path / "target.csv", index=False)
    files, run = (tmp_path / "source.csv", tmp_path / "target.csv"), tmp_path / "run"
    cli("adapt", *files, "--out", run, "--rename-label", "delayd=lat").refused("'delayd'")
    cli("adapt", *files, "--out", run, "--rename-label", "delayed").refused("OLD=NEW")
    cli("adapt", *files, "--out", run, "--rename-label", "delayed=late", ok=True)
    model = acclimate.load(run)
    assert model.classes == ["late", "prompt"] and model.evaluate(target)["accuracy"] > 0.75
    assert acclimate.monitor(run, target, quiet=True)["measured_accuracy"] > 0.75
    assert audited(run, target, 50)["accuracy"] > 0.7


def test_renaming_joins_the_users_probabilities_and_allows_an_equals_sign():
    source, target = clouds(0).replace("late", "<=5"), clouds(1)
    source.loc[::2, "label"] = source["label"].replace("<=5", "<=5.")
    theirs = pd.DataFrame({"id": target.index, "label": "<=5.", "p_<=5": 0.3, "p_<=5.": 0.4})
    model = adapted(source, target, rename_label="<=5.=<=5", baseline_predictions=theirs)
    written = pd.read_csv(model.folder / "baseline_predictions.csv")
    assert model.classes == ["<=5", "prompt"] and np.allclose(written["confidence"], 0.7)


def in_towns():
    town = np.repeat(np.arange(6), 40)
    frame = rents(0).assign(postcode=np.array([31, 12, 56, 23, 45, 34])[town])
    frame["label"] += np.array([-200, 120, -40, 200, -120, 40])[town]
    return frame, pd.Series(np.array(["Ash", "Birch", "Cedar", "Elm", "Fir", "Oak"])[town])


def test_groups_hold_whatever_their_order_or_case():
    source, towns = in_towns()
    shouted = towns.where(towns.index % 2 == 0, towns.str.upper() + " ")
    model = adapted(source.sample(frac=1, random_state=0), source, groups=shouted)
    assert len(model.summary["groups"]["held_out"]) == 6 and model.summary["source_error"] > 80


def test_groups_stay_with_their_rows_when_some_weigh_nothing():
    source, towns = in_towns()
    source["w"] = (towns != "Birch") * 1.0
    model = adapted(source, source, groups=towns.to_numpy(), weight_column="w")
    assert {one["name"] for one in model.summary["groups"]["held_out"]} == set(towns) - {"Birch"}


def test_the_estimator_takes_groups():
    source, towns = in_towns()
    X, y = unlabelled(source), source["label"]
    by_town = acclimate.AdaptiveRegressor().fit(X, y, groups=towns).estimated_error_
    assert by_town > 2 * acclimate.AdaptiveRegressor().fit(X, y).estimated_error_
