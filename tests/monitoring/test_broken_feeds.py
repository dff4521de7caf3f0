"""A broken feed gets no claim from any command, and a change of season is not called one."""

import pickle

import numpy as np
import pandas as pd
import pytest
from everyday_tables import accuracy, adapted, audited, clouds, rents, unlabelled
from sklearn.ensemble import RandomForestClassifier

import acclimate


def refunds(frame):
    return np.random.default_rng(0).integers(10, 90, len(frame)) * (frame["label"] == "late")


LEAKS = {
    "an amount": (refunds, 0),
    "a flag": (lambda frame: np.where(frame["label"] == "late", "yes", "no"), "no"),
    "a gap": (lambda frame: refunds(frame).replace(0, np.nan), np.nan),
}


@pytest.mark.parametrize(
    ("leak", "share", "is_sorted"),
    [
        ("an amount", 0.5, False),
        ("a flag", 0.5, True),
        ("a gap", 0.5, False),
        ("a flag", 0.06, False),
    ],
)
def test_the_model_does_without_a_column_that_gives_the_label_away(leak, share, is_sorted):
    source, target = clouds(0, 600, share=share), clouds(1, 600, share=share)
    source = source.sort_values("label") if is_sorted else source
    filled, empty = LEAKS[leak]
    model = adapted(source.assign(refund=filled(source)), target.assign(refund=empty))
    (fault,) = model.summary["data_faults"]
    assert fault["column"] == "refund" and fault["left_out"] and fault["gives_label_away"]
    assert model.summary["verdict"] != "helped"
    clean = adapted(source, target)
    assert model.summary["estimated_interval"] == clean.summary["estimated_interval"]
    assert accuracy(model, target.assign(refund=empty)) == accuracy(clean, target)


def test_it_does_without_several_and_one_that_is_known_for_a_few_rows():
    source, target = clouds(0, 600), clouds(1, 600)
    source = source.assign(refund=refunds(source), complaint=source["label"] == "late")
    target = target.assign(refund=refunds(target) * (target.index < 20), complaint=False)
    model = adapted(source, target)
    assert [fault["left_out"] for fault in model.summary["data_faults"]] == [True, True]
    assert accuracy(model, target) > 0.8


@pytest.mark.parametrize("share", [0, 0.05])
def test_a_telling_column_is_kept_where_its_class_has_become_rare(share):
    source, target = (f.assign(refund=refunds(f)) for f in (clouds(0), clouds(1, share=share)))
    assert accuracy(adapted(source, target), target) > 0.99


def test_an_estimator_that_lives_on_such_a_column_is_not_delivered():
    source, target = clouds(0, 600), clouds(1, 600).assign(refund=0)
    forest = RandomForestClassifier(10, random_state=0)
    model = adapted(source.assign(refund=refunds(source)), target, estimator=forest)
    assert accuracy(model, target) > 0.8 and "'refund'" in model.summary["choice"]
    assert model.summary["estimates"]["baseline"]["interval"][0] == 0
    assert model.summary["estimated_interval"][0] < accuracy(model, target) + 0.03


def test_the_scikit_learn_estimator_does_without_it_too():
    source, target = clouds(0), clouds(1).assign(refund=0)
    rows = pd.concat([source.assign(refund=refunds(source)), target.assign(label=None)])
    model = acclimate.AdaptiveClassifier().fit(unlabelled(rows), rows["label"])
    assert model.score(unlabelled(target), target["label"]) > max(
        0.75, model.estimated_interval_[0]
    )


@pytest.mark.parametrize("dearer", [150, 3000])
def test_a_target_from_one_country_keeps_the_column_that_says_so(dearer):
    def flats(seed):
        frame = rents(seed).assign(country=np.resize(["north", "east", "south"], 240))
        return frame.assign(label=frame["label"] + dearer * (frame["country"] == "south"))

    target = flats(1).query("country == 'south'")
    assert adapted(flats(0), target).evaluate(target)["mae"] < 25


def test_a_target_with_one_of_many_terms_keeps_that_column():
    def leases(seed, terms):
        frame = rents(seed, 1200).assign(term=np.random.default_rng(seed).choice(terms, 1200))
        return frame.assign(label=frame["label"] + 6 * frame["term"])

    target = leases(1, [84])
    assert adapted(leases(0, np.arange(6, 90, 3)), target).evaluate(target)["mae"] < 25


def test_an_update_says_that_a_mended_column_is_still_unused():
    run = adapted(clouds(0), clouds(1).assign(x1=np.nan))
    updated = acclimate.update(run, target=unlabelled(clouds(2)), quiet=True)
    assert "does not use 'x1'" in updated.summary["notices"][-1]


def swapped(frame):
    return frame.assign(area=frame["age"], age=frame["area"])


@pytest.fixture(scope="module")
def sound_run(tmp_path_factory):
    return adapted(rents(0), rents(1), tmp_path_factory.mktemp("sound") / "run")


@pytest.mark.parametrize(
    ("broken", "said"),
    [(swapped, "'area' looks swapped"), (lambda f: f.assign(area=f["area"] / 100), "rescaled")],
)
def test_predict_names_a_fault_as_monitor_does(sound_run, capsys, broken, said):
    batch = unlabelled(rents(2, 100))
    sound_run.predict(batch)
    assert capsys.readouterr().err == ""
    sound_run.predict(broken(batch))
    warning = capsys.readouterr().err
    result = acclimate.monitor(sound_run, broken(batch), quiet=True)
    assert said in warning and " ".join(result["reasons"]) in warning
    assert len(pd.read_csv(result["sheet"])) == 50


def test_a_sound_batch_does_not_hide_a_swap_of_columns_that_are_spread_alike(capsys):
    def linked(seed):
        frame = clouds(seed, 400, gap=0)
        return frame.assign(x1=0.9 * frame["x2"] + 0.44 * frame["x1"], x3=frame["x2"] ** 3)

    model, batch = adapted(linked(0), linked(1)), unlabelled(linked(2))
    model.predict(batch)
    model.predict(batch.assign(x0=batch["x1"], x1=batch["x0"]))
    assert capsys.readouterr().err.count("looks swapped") == 2


def test_a_pickled_model_carries_no_rows(sound_run):
    rows = sound_run._endpoint.watch.feed.source["area"].to_numpy()
    assert rows.tobytes()[:64] not in pickle.dumps(sound_run)


def test_adapt_and_update_claim_nothing_for_a_broken_target(sound_run):
    target = swapped(rents(2))
    updated = acclimate.update(sound_run, target=unlabelled(target), quiet=True)
    for model in (adapted(rents(0), target), updated):
        low, high = model.summary["estimated_interval"]
        assert model.summary["verdict"] != "helped"
        assert low < model.evaluate(target)["mae"] < high


def test_a_fault_of_the_target_is_reported_until_labels_have_measured_it(tmp_path):
    target, later = (swapped(rents(seed)) for seed in (1, 2))
    run = adapted(rents(0), target, tmp_path / "run").folder
    result = acclimate.monitor(run, unlabelled(later), quiet=True)
    assert result["status"] == "audit" and result["estimated_error"] is None
    assert not acclimate.monitor(run, unlabelled(rents(3)), quiet=True)["data_faults"]
    audited(run, target, 30)
    assert not acclimate.monitor(run, unlabelled(later), quiet=True)["data_faults"]


def weather(seed, seasons, count):
    """Winter's temperatures are summer's, as if turned from kilometres into miles."""
    draw = np.random.default_rng(seed)
    season = draw.choice(seasons, count)
    heat = draw.normal(0.7, 0.1, count) / np.where(season == "winter", 1.609, 1)
    frame = pd.DataFrame({"season": season, "heat": heat.round(2), "wind": draw.random(count)})
    return frame.assign(label=(100 * heat + draw.normal(size=count)).round(2))


@pytest.mark.parametrize("known", [["summer"], ["summer", "winter"]])
def test_a_season_is_no_fault(known):
    run = adapted(weather(0, known, 400), weather(1, ["summer"], 400))
    result = acclimate.monitor(run, unlabelled(weather(2, ["winter"], 100)), quiet=True)
    assert not run.summary["data_faults"] and not result["data_faults"] and result["sheet"]


def test_texts_that_have_gone_missing_are_a_fault():
    def reviews(seed):
        pick = np.random.default_rng(seed).choice
        labels = pick(["good", "bad"], 120)
        texts = [f"this {pick(['pan', 'rug', 'mug'])} is very {label} for me" for label in labels]
        return pd.DataFrame({"text": [f"{t} {n}" for n, t in enumerate(texts)], "label": labels})

    model, batch = adapted(reviews(0), reviews(1), backbone="tf-idf"), unlabelled(reviews(2))
    batch.loc[::3, "text"] = ""
    (fault,) = acclimate.monitor(model, batch, quiet=True)["data_faults"]
    assert fault["kind"] == "emptied" and "33%" in fault["detail"]
    with pytest.raises(acclimate.AcclimateError, match="put it in a list"):
        model.predict("this pan is very good for me. " * 20)
