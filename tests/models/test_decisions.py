"""The user's metric: its arithmetic, the threshold, and how a run carries both."""

import html
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as oracle

import acclimate
from acclimate.labels.intervals import ANY_TIME
from acclimate.labels.sampling import random_order, strata_for_metric
from acclimate.labels.scoring import Predictions, metric_intervals
from acclimate.models.tasks import thresholds
from acclimate.models.tasks.metrics import Decision, settled, weighted_scores


def rare_events(count, seed, shift=0.0):
    """Rows, about 7% of them positive, and their true probabilities."""
    generator = np.random.default_rng(seed)
    rows = generator.normal(size=(count, 3)) + np.array([0, 0, shift])
    chances = expit(1.3 * rows[:, 0] + 0.7 * rows[:, 1] - 3.4)
    truth = (generator.random(count) < chances).astype(int)
    return rows.astype(np.float32), truth, np.column_stack([1 - chances, chances])


def fraud_table(count, seed, shift=0.0):
    rows, truth, _ = rare_events(count, seed, shift)
    return pd.DataFrame(rows, columns=list("abc")).assign(label=np.where(truth, "fraud", "ok"))


@pytest.fixture(scope="module")
def fraud(tmp_path_factory):
    root = tmp_path_factory.mktemp("fraud")
    fraud_table(900, 0).to_csv(root / "source.csv", index=False)
    fraud_table(700, 1, 1).to_csv(root / "target.csv", index=False)
    inputs = root / "source.csv", root / "target.csv"
    acclimate.adapt(*inputs, root / "run", metric="f1", quiet=True)
    return root


@pytest.fixture
def run(fraud, tmp_path):
    return shutil.copytree(fraud / "run", tmp_path / "run")


@pytest.mark.parametrize("classes", [2, 4])
def test_metrics_agree_with_scikit_learn_under_weights_and_ties(classes):
    generator = np.random.default_rng(0)
    truth, weights = generator.integers(classes, size=200), generator.random((2, 200))
    onehot = np.eye(classes)[truth]
    probabilities = softmax(onehot + generator.integers(3, size=onehot.shape), 1)
    predicted = probabilities.argmax(1)
    for positive in (1, None):
        wanted = list(range(classes)) if positive is None else [positive]
        ranked = onehot[:, wanted], probabilities[:, wanted]
        macro = {"labels": wanted, "average": "macro"}
        for name, function, arguments, keywords in (
            ("auc", oracle.roc_auc_score, ranked, {}),
            ("average-precision", oracle.average_precision_score, ranked, {}),
            ("f1", oracle.f1_score, (truth, predicted), macro),
            ("precision", oracle.precision_score, (truth, predicted), macro),
            ("recall", oracle.recall_score, (truth, predicted), macro),
            ("balanced-accuracy", oracle.balanced_accuracy_score, (truth, predicted), {}),
        ):
            ours = weighted_scores(name, positive, probabilities, predicted, truth, weights)
            theirs = [function(*arguments, sample_weight=row, **keywords) for row in weights]
            assert ours == pytest.approx(theirs), name


@pytest.mark.parametrize(
    ("metric", "function"),
    [("f1", oracle.f1_score), ("balanced-accuracy", oracle.balanced_accuracy_score)],
)
def test_the_threshold_is_about_the_best_one(metric, function):
    _, truth, probabilities = rare_events(20_000, 0)
    rule = settled(Decision(metric=metric, positive=1), probabilities, probabilities.mean(0))
    best = max(function(truth, probabilities[:, 1] >= cut) for cut in np.geomspace(0.02, 0.5, 12))
    assert function(truth, rule.choose(probabilities)) > best - 0.01
    assert function(truth, probabilities.argmax(1)) < best - 0.1


def draw(parts, size, generator):
    """As an audit does, with each part given an equal share of the sample."""
    return random_order(1 / np.bincount(parts)[parts], parts, generator)[:size]


@pytest.mark.slow
def test_the_audit_seeks_out_a_rare_class_and_its_intervals_cover():
    _, truth, probabilities = rare_events(2000, 0)
    rule = Decision(metric="auc", positive=1, threshold=0.07)
    models = dict.fromkeys(
        ("baseline", "adapted"), Predictions(probabilities, rule.choose(probabilities))
    )
    parts = strata_for_metric(np.zeros(2000, bool), probabilities, 1)
    real, covered, found = oracle.roc_auc_score(truth, probabilities[:, 1]), 0, []
    for seed in range(15):
        positions = draw(parts, 100, np.random.default_rng(seed))
        assert set(draw(parts, 40, np.random.default_rng(seed))) < set(positions)
        each = metric_intervals(rule, models, parts, positions, truth[positions], ANY_TIME)
        covered += each["adapted"].low <= real <= each["adapted"].high
        found.append(truth[positions].mean())
    assert covered >= 14
    assert np.mean(found) > 1.4 * truth.mean()
    whole = metric_intervals(rule, models, parts, np.arange(2000), truth)["adapted"]
    assert (whole.low, whole.high) == pytest.approx((real - 0.001, real + 0.001))


@pytest.mark.slow
def test_a_run_keeps_its_threshold_everywhere(fraud, run, cli):
    said = acclimate.load(run).summary["decision"]
    assert (said["metric"], said["positive"]) == ("f1", "fraud")
    assert 0.05 < said["threshold"] < 0.35
    saved = pd.read_csv(run / "predictions.csv")
    assert list(saved) == ["id", "label", "confidence", "p_fraud", "p_ok"]
    assert (saved["label"] == "fraud").equals(saved["p_fraud"] >= said["threshold"])

    truth = pd.read_csv(fraud / "target.csv")["label"]
    scores = json.loads(cli("evaluate", run, fraud / "target.csv", "--json", ok=True).out)
    f1 = oracle.f1_score(truth, saved["label"], pos_label="fraud")
    assert scores["score"] == scores["f1"] == pytest.approx(f1)
    assert scores["auc"] == pytest.approx(oracle.roc_auc_score(truth == "fraud", saved["p_fraud"]))
    low, high = acclimate.load(run).summary["estimated_interval"]
    assert low < scores["accuracy"] < high
    page = (run / "report.html").read_text()
    assert page.count("<figcaption>Precision against recall") == 2
    assert f"{f1:.3f}" in page


@pytest.mark.slow
def test_the_audit_measures_the_metric(fraud, run, cli):
    truth = pd.read_csv(fraud / "target.csv")["label"]
    sheet = pd.read_csv(acclimate.audit(run, size=150)["sheet"])
    result = acclimate.audit(run, labels=sheet.assign(label=truth[sheet["id"]].to_numpy()))
    predicted = pd.read_csv(run / "predictions.csv")["label"]
    low, high = result["metric"]["interval"]
    assert low < oracle.f1_score(truth, predicted, pos_label="fraud") < high
    low, high = result["accuracy_interval"]
    assert low < (truth == predicted).mean() < high
    positives = (truth[sheet["id"]] == "fraud").sum()
    assert f"Your labels include {positives} of 'fraud'." in result["reasons"]


def test_predict_adds_probabilities_only_on_request(fraud, cli, tmp_path):
    run, target, out = fraud / "run", fraud / "target.csv", tmp_path / "out.csv"
    assert list(acclimate.load(run).predict(target)) == ["id", "label", "confidence"]
    cli("predict", run, target, "--out", out, "--probabilities", ok=True)
    pd.testing.assert_frame_equal(pd.read_csv(out), pd.read_csv(run / "predictions.csv"))


@pytest.mark.slow
def test_a_rare_class_is_pointed_out_without_a_metric(fraud, cli, tmp_path):
    result = cli("adapt", fraud / "source.csv", "--out", tmp_path / "run", ok=True)
    assert "recall of" in result.out
    assert "--metric" in result.out
    assert acclimate.load(tmp_path / "run").summary["decision"]["threshold"] is None


def test_a_misspelt_metric_or_class_lists_the_valid_ones(fraud, cli, tmp_path):
    adapt = "adapt", fraud / "source.csv", fraud / "target.csv", "--out", tmp_path / "run"
    evaluate = "evaluate", fraud / "run", fraud / "target.csv"
    for start in (adapt, evaluate):
        cli(*start, "--metric", "aucc").refused("'aucc'", "balanced-accuracy, f1, auc")
        cli(*start, "--positive", "fruad").refused("'fruad'", "'fraud', 'ok'")
    assert not (tmp_path / "run").exists()


def test_the_estimator_takes_the_metric():
    source, test = fraud_table(400, 0), fraud_table(400, 1)
    model = acclimate.AdaptiveClassifier(metric="balanced-accuracy")
    model.fit(source.drop(columns="label"), source["label"])
    rows = test.drop(columns="label")
    predicted = model.predict(rows)
    assert ((predicted == "fraud") == (model.predict_proba(rows)[:, 0] >= model.threshold_)).all()
    expected = oracle.balanced_accuracy_score(test["label"], predicted)
    assert model.score(rows, test["label"]) == pytest.approx(expected)
    assert expected > 0.65


def test_a_notebook_shows_the_report(fraud):
    shown = acclimate.load(fraud / "run")._repr_html_()
    page = shown.split('srcdoc="')[1].split('"')[0]
    assert html.unescape(page) == (fraud / "run" / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_the_triage_bound_holds_though_the_model_is_too_sure():
    generator = np.random.default_rng(0)
    confidence = 1 - generator.random(3000) ** 3 / 10
    wrong = generator.random(3000) < 4 * (1 - confidence)
    parts, chances = (confidence < 0.95).astype(int), 1 - confidence
    guess = thresholds.estimated_threshold(confidence, chances, 0.05)
    assert wrong[confidence >= guess].mean() > 0.08
    held, shares = 0, []
    for _ in range(60):
        positions = draw(parts, 600, generator)
        sample = thresholds.Sample(parts, positions, wrong[positions])
        accepted = confidence >= (
            thresholds.bounded_threshold(confidence, chances, sample, 0.05) or 2
        )
        held += wrong[accepted].sum() <= 0.05 * accepted.sum()
        shares.append(accepted.mean())
    assert held >= 54
    assert np.mean(shares) > 0.2


@pytest.mark.slow
def test_triage_is_an_estimate_until_an_audit_bounds_it(fraud, run, cli, tmp_path):
    target, out = fraud / "target.csv", tmp_path / "out.csv"
    truth, predict = pd.read_csv(target)["label"], ("predict", run, target, "--out", out)
    cli(*predict, "--max-error", 5).refused("such as 0.05")
    assert "based on an estimate" in cli(*predict, "--max-error", 0.05, ok=True).out
    assert set(pd.read_csv(out)["action"]) == {"accept", "review"}

    sheet = pd.read_csv(acclimate.audit(run, size=300)["sheet"])
    acclimate.audit(run, labels=sheet.assign(label=truth[sheet["id"]].to_numpy()))
    assert "90% confidence" in cli(*predict, "--max-error", 0.07, ok=True).err
    accepted = pd.read_csv(out).query("action == 'accept'")
    assert len(accepted) > 300
    assert (accepted["label"] != truth[accepted.index]).mean() <= 0.07
    assert "cannot guarantee" in cli(*predict, "--max-error", 0.001, ok=True).err
    assert set(pd.read_csv(out)["action"]) == {"review"}
