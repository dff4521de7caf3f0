"""The user's own model as the one to beat: its predictions, or a scikit-learn classifier."""

import numpy as np
import pandas as pd
import pytest
from samples import blob_tables, blobs
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.multiclass import OutputCodeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import acclimate
from acclimate import AcclimateError, AdaptiveClassifier
from acclimate.data.options import Reading
from acclimate.data.user_predictions import read_user_predictions
from acclimate.errors import CollapseError
from acclimate.modalities.reading import read
from acclimate.models.user_estimator.estimator import Usage, fit_and_test
from acclimate.training.recipe import Runner

SOURCE, TARGET = blob_tables()
TRUTH, CLASSES = TARGET["label"], ["cat", "dog", "eel", "fox"]
COLUMNS = [name for name in SOURCE if name != "label"]
THEIRS = RidgeClassifier().fit(SOURCE[COLUMNS], SOURCE["label"]).predict(TARGET[COLUMNS])


def audited(run):
    acclimate.audit(run, size=len(TRUTH))
    return acclimate.audit(run, labels=pd.DataFrame({"id": TRUTH.index, "label": TRUTH}))


@pytest.mark.slow
def test_their_predictions_are_the_baseline_of_verdict_report_and_audit(cli, tables, tmp_path):
    mine, run = tmp_path / "mine.csv", tmp_path / "run"
    pd.DataFrame({"id": TRUTH.index, "label": THEIRS})[::-1].to_csv(mine, index=False)
    arguments = "adapt", *tables, "--out", run, "--baseline-predictions", mine
    assert "Verdict: unsure" in cli(*arguments, ok=True).out
    for name in ("baseline_predictions.csv", "predictions.csv"):
        assert list(pd.read_csv(run / name)["label"]) == list(THEIRS)
    assert "Unsure whether acclimate can beat your model" in (run / "report.html").read_text(
        "utf-8"
    )

    result, ours = audited(run), pd.read_csv(run / "predictions.csv")["label"]
    assert "Better than your model" in (run / "report.html").read_text("utf-8")
    assert result["gain"] == pytest.approx(np.mean(ours == TRUTH) - np.mean(THEIRS == TRUTH))
    assert f"Your model&#39;s accuracy on the target is {np.mean(THEIRS == TRUTH):.0%}" in (
        run / "report.html"
    ).read_text("utf-8")

    pd.DataFrame({"id": TRUTH.index, "label": TRUTH}).to_csv(mine, index=False)
    cli(*arguments).refused("baseline predictions has changed")


@pytest.mark.slow
@pytest.mark.parametrize("option", ["estimator", "baseline_predictions"])
def test_after_a_collapse_the_user_keeps_their_model(monkeypatch, option):
    run_stages = Runner.run

    def collapsing(runner, model, stages, domains):
        if stages is runner.recipe.stages:
            raise CollapseError("Training collapsed.")
        return run_stages(runner, model, stages, domains)

    monkeypatch.setattr(Runner, "run", collapsing)
    theirs = {"estimator": RidgeClassifier(), "baseline_predictions": THEIRS}[option]
    with pytest.warns(UserWarning, match="collapsed"):
        run = acclimate.adapt(SOURCE, TARGET, quiet=True, **{option: theirs})
    assert run.summary["delivered"] == "baseline" and run.summary["verdict"] != "helped"
    assert list(pd.read_csv(run.folder / "predictions.csv")["label"]) == list(THEIRS)
    assert audited(run.folder)["labelled"] == len(TRUTH)


@pytest.mark.slow
def test_the_audit_compares_with_the_delivered_model_even_if_it_is_not_adapted(tmp_path):
    options = {"recipe": "reference", "baseline_predictions": TRUTH, "quiet": True}
    classifier = acclimate.adapt(SOURCE, TARGET, tmp_path / "run", **options)
    result = audited(classifier.folder)
    assert result["gain"] == pytest.approx(classifier.evaluate(TARGET)["accuracy"] - 1)
    assert result["verdict"] == "hurt"
    assert "Yours is the better one" in result["reasons"][1]
    updated = acclimate.update(classifier, tmp_path / "updated", quiet=True)
    assert updated.evaluate(TARGET)["accuracy"] > classifier.evaluate(TARGET)["accuracy"]
    assert list(pd.read_csv(updated.folder / "baseline_predictions.csv")["label"]) == list(TRUTH)
    assert updated.summary["estimates"]["baseline"]["accuracy"] == 1
    assert updated.summary["verdict"] != "helped"
    assert "the delivered model's accuracy is" in " ".join(updated.summary["reasons"])

    batch = TARGET[COLUMNS][:60]
    first = acclimate.monitor(classifier, batch, baseline_predictions=TRUTH[:60], quiet=True)
    late = pd.DataFrame({"id": range(60), "label": TRUTH[:60]})
    later = acclimate.monitor(classifier, batch, labels=late, quiet=True)["own_model"]
    assert first["own_model"]["score"] is None
    assert (later["score"], later["delivered_score"]) == (
        1,
        pytest.approx(1 - later["disagreement"]),
    )


def own(frame, classes=("0", "1")):
    target = read(pd.DataFrame({"x": [1.5, 2.5, 3.5]}), labelled=False)
    return read_user_predictions(pd.DataFrame(frame), target, classes, Reading(id_column="key")).of(
        target
    )


def test_their_file_may_have_probabilities_and_their_own_name_for_the_id():
    found = own({"key": ["2", "0", "1"], "label": ["1.0", "0.0", "1.0"], "p_1": [0.9, 0.2, 0.6]})
    assert list(found.labels) == [0, 1, 1]
    np.testing.assert_allclose(found.probabilities, [[0.8, 0.2], [0.4, 0.6], [0.1, 0.9]], 1e-6)


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        ({"id": [1, 2, 3], "label": [0, 1, 1]}, "no label for 1 of the 3.*row numbers from 0"),
        ({"id": [0, 1, 2], "label": [0.3, 1, 1]}, "'0.3'.*not a class.*'0', '1'"),
        ({"id": [0, 1, 2, 2], "label": [0, 1, 1, 0]}, "different labels to '2'"),
        ({"id": [0, 1, 2], "guess": [0, 1, 1]}, "needs the columns 'id' and 'label'"),
        ({"id": [0, 1, 2], "label": [0, 1, 1], "p_1": [20, 70, 90]}, "from 0 to 1"),
    ],
)
def test_unusable_predictions_are_refused_with_the_cause(frame, cause):
    with pytest.raises(AcclimateError, match=cause):
        own(frame)


@pytest.mark.parametrize(
    ("given", "classes", "labels"),
    [
        ([[0.2, 0.8], [0.6, 0.4], [0.1, 0.9]], ("a2", "a10"), [0, 1, 0]),
        ([[0.2, 0.8], [0.6, 0.4], [0.1, 0.9]], ("2", "10"), [1, 0, 1]),
        ([0.8, 0.4, 0.9], ("no", "yes"), [1, 0, 1]),
        ([1.0, 0.0, 1.0], ("0", "1"), [1, 0, 1]),
        ([2.5, -1.0, 7.0], (), [2.5, -1, 7]),
    ],
)
def test_an_array_is_read_as_scikit_learn_gives_it(given, classes, labels):
    target = read(pd.DataFrame({"x": [1.5, 2.5, 3.5]}), labelled=False)
    assert list(read_user_predictions(np.array(given), target, classes, Reading()).labels) == labels


def checksum(frame):
    return frame["code"].map(lambda code: int(code[-1]) % 2).to_frame()


@pytest.mark.slow
def test_a_pipeline_that_knows_more_is_delivered_untouched():
    """Its signal is in a column that acclimate leaves out, while the other columns shift."""
    generator = np.random.default_rng(0)
    codes = generator.permutation(10_000)[:300]
    X = pd.DataFrame(
        generator.normal(size=(300, 2)) + 3 * (np.arange(300) >= 200)[:, None], columns=["a", "b"]
    )
    X = X.assign(
        code=[f"k{code}" for code in codes], site=["n", "s"] * 150, leak=codes % 2, row=codes
    )
    truth = np.where(codes % 2, "odd", "even").astype(object)
    steps = (FunctionTransformer(checksum), ["code"]), (OneHotEncoder(), ["site"])
    pipeline = make_pipeline(
        make_column_transformer(*steps, remainder="passthrough"), LogisticRegression()
    )
    model = AdaptiveClassifier(estimator=pipeline, drop="leak", id_column="row")
    clone(model).set_params(estimator__logisticregression__C=2)
    model.fit(X, [*truth[:200], *[None] * 100])

    assert model.delivered_ == "baseline" and model.verdict_ != "helped"
    assert not hasattr(pipeline, "classes_")
    seen = X.drop(columns=["leak", "row"])
    alone = clone(pipeline).fit(seen[:200], truth[:200])
    np.testing.assert_array_equal(model.predict_proba(X[200:]), alone.predict_proba(seen[200:]))
    assert model.score(X[200:], truth[200:]) == 1


def test_bare_labels_are_given_their_accuracy_as_confidence():
    generator, numbers = np.random.default_rng(0), np.arange(300) % 2
    X = (2 * numbers + generator.normal(size=300))[:, None]
    estimator = OutputCodeClassifier(RidgeClassifier(), code_size=4, random_state=0)
    halves = np.arange(150), np.arange(150, 300)
    own, scores = fit_and_test(
        estimator, Usage(labels=("a", "b")), X, numbers, [halves, halves[::-1]]
    )
    assert np.exp(scores.max(1)) == pytest.approx(np.mean(scores.argmax(1) == numbers), abs=0.01)
    assert list(np.array(["a", "b"])[own.scores(X).argmax(1)]) == list(own.fitted.predict(X))


@pytest.mark.slow
def test_one_without_probabilities_is_adapted():
    X = pd.concat([SOURCE, TARGET])[COLUMNS].to_numpy()
    y = np.concatenate([SOURCE["label"].to_numpy(object), np.full(len(TARGET), None)])
    model = AdaptiveClassifier(estimator=RidgeClassifier()).fit(X, y)
    rows = TARGET[COLUMNS].to_numpy()
    assert model.delivered_ == "adapted"
    assert model.score(rows, TRUTH) > model.estimator_.score(rows, TRUTH) + 0.05
    np.testing.assert_allclose(
        model.predict_proba(rows[:3]), model.predict_proba(rows)[:3], atol=1e-5
    )


def test_stated_shares_correct_the_estimators_own_probabilities():
    generator = np.random.default_rng(0)
    truth = np.concatenate([np.arange(400) % 2, np.arange(200) % 10 > 0]).astype(int)
    X = (truth + generator.normal(size=600))[:, None]
    model = AdaptiveClassifier(estimator=LogisticRegression(), target_shares={0: 0.1, 1: 0.9})
    model.fit(X, truth, sample_domain=np.repeat([0, -1], [400, 200]))
    new = np.linspace(-2, 3, 1500)[:, None]
    ours, theirs = (np.log(one.predict_proba(new)) @ [-1, 1] for one in (model, model.estimator_))
    assert np.corrcoef(ours, theirs)[0, 1] == pytest.approx(1)
    assert model.score(X[400:], truth[400:]) > model.estimator_.score(X[400:], truth[400:]) + 0.1


@pytest.mark.parametrize("wrong", [LinearRegression(), LogisticRegression, "trees"])
def test_what_is_no_classifier_is_refused(wrong):
    with pytest.raises(AcclimateError, match="scikit-learn classifier"):
        AdaptiveClassifier(estimator=wrong).fit(*blobs([10, 10]))


def test_the_estimator_lists_valid_columns():
    with pytest.raises(AcclimateError, match=f"The columns are '{COLUMNS[0]}'"):
        AdaptiveClassifier(categorical="nope").fit(SOURCE[COLUMNS], SOURCE["label"])
