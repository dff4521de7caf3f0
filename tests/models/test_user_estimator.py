"""A model that the user already runs, through the whole loop."""

import io
import json
import re
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from samples import blob_tables
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.svm import SVC

import acclimate
from acclimate import AcclimateError
from acclimate.extras import silent_mlflow
from acclimate.modalities.reading import read_dataset
from acclimate.models.user_estimator.storage import TRUST, dumped, loaded
from acclimate.pipeline.baselines import with_estimator


def patients(count, seed):
    """With cells that pandas and acclimate read differently."""
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "stay": generator.integers(1, 14, count),
            "dose": np.where(generator.random(count) < 0.1, np.nan, generator.normal(size=count)),
            "ward": generator.choice([" north", " south"], count),
            "code": generator.choice(["428", "250.10", "V85"], count),
            "test": generator.choice(["None", "high"], count),
            "urgent": generator.random(count) < 0.5,
        }
    )
    risk = table["stay"] / 4 + 2 * (table["ward"] == " north") - 2 * (table["code"] == "428")
    return table.assign(label=(risk + generator.logistic(size=count) > 3).astype(int))


def pipeline(last):
    numbers = make_column_selector(dtype_include="number")
    columns = make_column_transformer((SimpleImputer(), numbers), remainder=OneHotEncoder())
    return make_pipeline(columns, last)


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hospital")
    for seed, name in enumerate(["source", "target", "batch"]):
        patients(300, seed).to_csv(folder / f"{name}.csv", index=False)
    source = pd.read_csv(folder / "source.csv")
    weighted = FixedThresholdClassifier(LogisticRegression(max_iter=500), threshold=0.3)
    mine = pipeline(weighted).fit(source.drop(columns="label"), source["label"])
    joblib.dump(mine, folder / "mine.joblib")
    options = {"estimator": folder / "mine.joblib", "metric": "f1", "drop": "dose", "quiet": True}
    run = acclimate.adapt(folder / "source.csv", folder / "target.csv", folder / "run", **options)
    return folder, mine, run


def rows(folder, name):
    return pd.read_csv(folder / f"{name}.csv").drop(columns="label")


@pytest.mark.slow
def test_a_fitted_pipeline_is_the_fallback_and_answers_as_it_is(hospital):
    folder, mine, run = hospital
    assert run.summary["delivered"] == "baseline"
    assert "your own model" in run.summary["choice"]
    written = pd.read_csv(folder / "run/baseline_predictions.csv")
    assert list(written["label"]) == list(mine.predict(rows(folder, "target")))

    opened, batch = acclimate.load(folder / "run"), rows(folder, "batch")
    for given in (folder / "batch.csv", batch):
        np.testing.assert_allclose(
            opened.predict_proba(given), mine.predict_proba(batch), atol=1e-5
        )
    alone = batch[batch["code"] == "428"].head(1)
    found = opened.predict_proba(alone.assign(code=428))
    np.testing.assert_allclose(found, mine.predict_proba(alone), atol=1e-5)
    assert not [*(folder / "run").rglob("*.joblib"), *(folder / "run").rglob("*.pkl")]


@pytest.mark.slow
def test_it_is_audited_monitored_and_stays_the_one_to_beat(hospital):
    folder, mine, run = hospital
    batch = pd.read_csv(folder / "batch.csv")
    seen = acclimate.monitor(run, batch, quiet=True)
    assert seen["measured_accuracy"] == pytest.approx(mine.score(batch, batch["label"]), abs=0.005)

    later = batch.drop(columns="label").assign(stay=batch["stay"] + 5)
    moved = acclimate.update(run, target=later, quiet=True)
    theirs = pd.read_csv(moved.folder / "baseline_predictions.csv")
    assert moved.summary["own_estimator"] == "FixedThresholdClassifier"
    assert list(theirs["label"]) == list(mine.predict(later))

    sheet = acclimate.audit(moved, size=40)
    assert "north" in Path(sheet["page"]).read_text("utf-8")
    labels = pd.read_csv(sheet["sheet"]).assign(label=lambda t: batch["label"][t["id"]].to_numpy())
    assert acclimate.audit(moved, labels=labels)["labelled"] == 40
    taught = acclimate.update(moved, quiet=True)
    assert list(acclimate.load(taught, "baseline").predict(later)["label"].astype(int)) == list(
        theirs["label"]
    )


@pytest.mark.slow
def test_a_row_that_it_cannot_take_is_refused_in_its_words(hospital):
    folder, _, run = hospital
    with pytest.raises(AcclimateError, match=r"Your estimator fails.*unknown categories.*east"):
        run.predict(rows(folder, "batch").assign(ward="east"))


@pytest.mark.slow
def test_it_is_beaten_where_it_shares_the_flaw_that_adapting_repairs():
    source, target = blob_tables()
    X, truth = source.drop(columns="label"), target.pop("label")
    mine = RidgeClassifier().fit(X.to_numpy(), source["label"])
    run = acclimate.adapt(source, target, estimator=mine, quiet=True)
    assert (run.summary["delivered"], run.summary["verdict"]) == ("adapted", "unsure")
    theirs = acclimate.load(run.folder, "baseline").predict(target)["label"]
    assert list(theirs) == list(mine.predict(target.to_numpy()))
    assert np.mean(run.predict(target)["label"] == truth) > np.mean(theirs == truth) + 0.05


@pytest.mark.slow
def test_a_regressor_keeps_its_own_numbers():
    source, target = (patients(200, seed).assign(label=lambda t: t["stay"] ** 3) for seed in (0, 1))
    mine = pipeline(Ridge()).fit(source.drop(columns="label"), source["label"])
    target = target.drop(columns="label")
    run = acclimate.adapt(source, target, estimator=mine, task="regression", quiet=True)
    found = run.predict(target)
    expected = mine.predict(target)
    assert expected.min() < 0
    np.testing.assert_allclose(found["label"], expected, atol=0.01)
    assert np.mean((target["stay"] ** 3).between(found["low"], found["high"])) > 0.8


def held_out_accuracy(estimator, source):
    dataset, _ = with_estimator(read_dataset(source, None), estimator)
    return np.mean(dataset.sources[0].estimator_scores.argmax(1) == dataset.labels)


@pytest.mark.slow
def test_one_that_has_learnt_the_source_is_not_flattered_and_one_from_elsewhere_not_slighted():
    source, elsewhere = patients(200, 0), patients(3000, 1)

    def forest(table):
        trees = pipeline(RandomForestClassifier(10, random_state=0))
        return trees.fit(table.drop(columns="label"), table["label"])

    X, memorised, better = source.drop(columns="label"), forest(source), forest(elsewhere)
    assert held_out_accuracy(memorised, source) < memorised.score(X, source["label"]) - 0.15
    assert held_out_accuracy(better, source) == better.score(X, source["label"])


def test_a_fitted_search_is_recognised_when_it_is_given_again(tmp_path):
    source = patients(60, 0)[["stay", "label"]]
    search = GridSearchCV(LogisticRegression(), {"C": [1]}, cv=2)
    joblib.dump(search.fit(source[["stay"]], source["label"]), path := tmp_path / "mine.joblib")
    first, again = (with_estimator(read_dataset(source, None), path)[1] for _ in range(2))
    assert first.identity == again.identity


def test_a_text_pipeline_gets_the_texts_and_an_svc_keeps_its_labels():
    words = np.random.default_rng(0).choice(["good", "bad", "the", "film", "was"], (60, 9))
    texts = pd.DataFrame({"text": list(map(" ".join, words))})
    texts["label"] = np.where((words == "good").sum(1) > (words == "bad").sum(1), "up", "down")
    mine = make_pipeline(TfidfVectorizer(), SVC()).fit(texts["text"], texts["label"])
    dataset, own = with_estimator(read_dataset(texts, None), mine)
    chosen = np.array(dataset.classes)[own.score_items(dataset.sources[0]).argmax(1)]
    assert list(chosen) == list(mine.predict(texts["text"]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda table: table.replace({"label": {0: 5}}), "classes are '0', '1'.*source's"),
        (lambda table: table.drop(columns="stay"), "Your estimator fails.*stay"),
    ],
)
def test_a_source_that_it_does_not_fit_is_refused(change, cause):
    source = patients(60, 0)
    mine = pipeline(LogisticRegression()).fit(source.drop(columns="label"), source["label"])
    with pytest.raises(AcclimateError, match=cause):
        with_estimator(read_dataset(change(source), None), mine)


def halved(X):
    return X / 2


def test_the_users_own_code_is_kept_only_on_their_word(monkeypatch):
    with pytest.raises(AcclimateError, match=f"halved.*{TRUST}=test_user_estimator"):
        dumped(FunctionTransformer(halved))
    monkeypatch.setenv(TRUST, "test_user_estimator")
    assert loaded(dumped(FunctionTransformer(halved)), "it", "").transform(np.ones(1)) == 0.5
    with pytest.raises(AcclimateError, match=r"cannot be saved.*lambda.*--baseline-predictions"):
        dumped(FunctionTransformer(lambda X: X))


def test_a_function_is_not_trusted_for_being_imported_by_a_trusted_module():
    content, changed = skops.io.dumps(FunctionTransformer(halved)), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as archive, zipfile.ZipFile(changed, "w") as out:
        schema = archive.read("schema.json").decode().replace("halved", "makedirs")
        out.writestr("schema.json", schema.replace(__name__, "sklearn.datasets._base"))
    with pytest.raises(AcclimateError, match=r"runs code from outside.*makedirs"):
        loaded(changed.getvalue(), "it", "")


def test_a_file_that_holds_no_estimator_is_refused(cli, tables, tmp_path):
    (tmp_path / "mine.joblib").write_text("1, 2, 3")
    arguments = "adapt", *tables, "--out", tmp_path / "run", "--estimator", tmp_path / "mine.joblib"
    cli(*arguments).refused("not a skops or joblib file")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_it_is_exported_with_a_rule_or_refused_with_a_way_out(hospital, tmp_path):
    import onnxruntime

    source, target = (patients(200, seed).drop(columns="urgent") for seed in (0, 1))
    columns = make_column_transformer(
        (SimpleImputer(), ["stay", "dose"]), (OneHotEncoder(), ["ward", "code", "test"])
    )
    mine = make_pipeline(columns, LogisticRegression()).fit(source.iloc[:, :-1], source["label"])
    run = acclimate.adapt(source, target, estimator=mine, quiet=True)
    run.export(tmp_path / "mine.onnx", flag_share=0.1)
    session = onnxruntime.InferenceSession(tmp_path / "mine.onnx")
    kinds = {one.name: object if "string" in one.type else "f" for one in session.get_inputs()}
    chances, labels = session.run(None, {n: target[[n]].to_numpy(k) for n, k in kinds.items()})
    np.testing.assert_allclose(chances, mine.predict_proba(target), atol=1e-4)
    assert np.mean(labels == "1") == pytest.approx(0.1, abs=0.01)
    assert json.loads((run.folder / "report.json").read_text())["reliance"][-1][0] in (
        "dose",
        "test",
    )

    folder, thresholded, other = hospital
    with pytest.raises(AcclimateError, match=r"ONNX cannot hold.*--format mlflow"):
        other.export(tmp_path / "other.onnx")
    other.export(tmp_path / "mlflow", format="mlflow")
    served = silent_mlflow().pyfunc.load_model(tmp_path / "mlflow").predict(rows(folder, "batch"))
    assert np.array_equal(served["label"].astype(int), thresholded.predict(rows(folder, "batch")))


@pytest.mark.slow
def test_class_weights_do_not_inflate_the_estimated_precision():
    generator = np.random.default_rng(0)
    table = pd.DataFrame({"time_in_hospital": generator.integers(1, 14, 2000)})
    table["label"] = (generator.random(2000) < table["time_in_hospital"] / 70).astype(int)
    mine = LogisticRegression(class_weight="balanced")
    run = acclimate.adapt(table[:1000], table[1000:], estimator=mine, quiet=True)
    note = run.predict(table, flag_share=0.3).attrs["flagging"]["note"]
    assert int(re.search(r"precision about (\d+)%", note)[1]) == pytest.approx(17, abs=5)
    assert "notices" not in run.summary
