"""--threshold, --flag-share, --min-recall and --max-error, and the exports that carry them."""

import json
import re
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

import acclimate
from acclimate.deploy.export.model_card import as_text
from acclimate.extras import silent_mlflow
from acclimate.models.tasks import thresholds

# pandas 2 leads to a slightly different model, which flags one row fewer.
IS_PANDAS_2 = pd.__version__.startswith("2.")
COUNT, SHARE = (59, "9.8%") if IS_PANDAS_2 else (60, "10.0%")
RULE = {"flag_share": 0.1, "max_error": 0.08}


def audited(clinic, target, size, folder):
    run = shutil.copytree(clinic.folder, folder / "run")
    classifier, sheet = acclimate.load(run), pd.read_csv(acclimate.audit(run, size=size)["sheet"])
    assert not classifier.predict(target, max_error=0.03).attrs["triage"]["is_bound"]
    truth = target.set_index("patient")["label"]
    acclimate.audit(run, labels=sheet.assign(label=truth[sheet["id"]].to_numpy()))
    return classifier


def test_a_share_is_filled_and_ties_stay_together():
    scores = np.array([0.9, 0.81234, 0.81231, 0.81231, 0.4, 0.3, 0.2, 0.2, 0.1, 0.0])
    flagged = [
        (scores >= thresholds.threshold_for_share(scores, n / 10)).sum() for n in range(1, 10)
    ]
    assert flagged == [1, 2, 2, 4, 5, 6, 6, 8, 9]
    assert thresholds.threshold_for_share(scores, 0.4) == 0.61
    assert thresholds.threshold_for_share(np.array([1, 1, 0.5, 0.2]), 0.25) == 0.75


def test_the_recall_bound_holds_under_uneven_sampling():
    generator = np.random.default_rng(0)
    scores = generator.random(5000)
    held = []
    for _ in range(200):
        weights = np.where(scores > 0.5, 1, 3)
        drawn = generator.choice(5000, 60, replace=False, p=1 / weights / (1 / weights).sum())
        threshold = thresholds.bounded_recall_threshold(scores, drawn, weights[drawn], 0.7)
        held.append(np.mean(scores >= threshold) >= 0.7)
    assert 0.85 <= np.mean(held) < 1
    few = thresholds.fewest_labels(0.2)
    for count, is_enough in ((few, True), (few - 1, False)):
        found = thresholds.bounded_recall_threshold(scores, np.arange(count), np.ones(count), 0.8)
        assert (found is not None) == is_enough


def test_the_labels_that_are_asked_for_usually_give_a_bound():
    generator = np.random.default_rng(0)
    confidence = 1 - 0.3 * generator.random(4000) ** 2
    chances, passed = 1 - confidence, []
    size = thresholds.more_labels_needed(confidence, chances, None, 0.05)
    for _ in range(20):
        drawn = generator.choice(4000, size, replace=False)
        sample = thresholds.Sample(
            np.zeros(4000, int), drawn, generator.random(size) < chances[drawn]
        )
        passed.append(thresholds.bounded_threshold(confidence, chances, sample, 0.05) is not None)
    assert size < 600 and np.mean(passed) >= 0.6
    assert thresholds.more_labels_needed(confidence, chances + 0.06, None, 0.05) is None


@pytest.mark.slow
def test_a_rule_is_fixed_on_the_target_whatever_the_batch(clinic, target, cli, tmp_path):
    target.to_csv(path := tmp_path / "target.csv", index=False)
    out = tmp_path / "out.csv"
    said = cli("predict", clinic.folder, path, "--out", out, "--flag-share", 0.1, ok=True)
    assert "an estimate" in said.err and f"Flagged as 'back': {COUNT} ({SHARE})" in said.out
    is_flagged = pd.read_csv(out)["label"] == "back"
    alone = clinic.predict(target[is_flagged], flag_share=0.1)
    assert set(alone["label"]) == {"back"}
    stated = clinic.predict(target, threshold=alone.attrs["flagging"]["threshold"])
    assert ((stated["label"] == "back") == is_flagged).all()
    assert (clinic.predict(target, flag_share=0.3, positive="home")["label"] == "home").sum() <= 180

    found = clinic.predict(target, min_recall=0.8)["label"][target["label"] == "back"] == "back"
    assert found.mean() == pytest.approx(0.8, abs=0.1 if IS_PANDAS_2 else 0.08)


def test_many_classes_need_the_one_to_flag(table_run, tables):
    classifier = acclimate.load(table_run)
    with pytest.raises(acclimate.AcclimateError, match="needs --positive"):
        classifier.predict(tables[1], flag_share=0.4)
    labels = classifier.predict(tables[1], flag_share=0.4, positive="dog")["label"]
    assert (labels == "dog").mean() == pytest.approx(0.4, abs=0.02)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--flag-share", 10], "such as 0.1 for 10%"),
        (["--threshold", "nan"], "a probability"),
        (["--threshold", 0.3, "--min-recall", 0.9], "Give only one"),
        (["--threshold", 0.3, "--positive", "away"], "'back', 'home'"),
        (["--positive", "back"], "--positive needs --threshold"),
        (["--estimate"], "--estimate needs --max-error"),
        (["--format", "pickle"], "onnx, mlflow or torch"),
    ],
)
def test_a_rule_that_makes_no_sense_is_refused(flags, cause, clinic, cli, tmp_path):
    cli("export", clinic.folder, "--out", tmp_path / "model.onnx", *flags).refused(cause)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_number_has_no_operating_point(doses, rows):
    with pytest.raises(acclimate.AcclimateError, match="--flag-share needs classes"):
        doses.predict(rows, flag_share=0.1)


@pytest.mark.slow
def test_an_audit_says_what_it_can_bound_and_the_estimate_stays_on_offer(clinic, target, tmp_path):
    classifier = audited(clinic, target, 80, tmp_path)
    strict = classifier.predict(target, max_error=0.03)
    assert set(strict["action"]) == {"review"}
    note = strict.attrs["triage"]["note"]
    assert "--estimate" in note and re.search(r"more labels|labelling all", note)
    rate, share = re.search(r"With --max-error ([\d.]+), (\d+%) would be accepted", note).groups()
    looser = classifier.predict(target, max_error=float(rate))
    assert looser.attrs["triage"]["is_bound"]
    assert f"{(looser['action'] == 'accept').mean():.0%}" == share

    guessed = classifier.predict(target, max_error=0.03, estimate=True)
    assert "accept" in set(guessed["action"]) and not guessed.attrs["triage"]["is_bound"]
    assert "Those labels show that up to about" in guessed.attrs["triage"]["note"]

    is_back = target["label"] == "back"
    bounded = classifier.predict(target, min_recall=0.6)
    assert bounded.attrs["flagging"]["is_bound"]
    assert (bounded["label"][is_back] == "back").mean() >= 0.6
    note = classifier.predict(target, min_recall=0.99).attrs["flagging"]["note"]
    assert re.search(r"A guarantee needs at least \d+ more of that class", note)


@pytest.mark.slow
def test_an_onnx_file_has_trees_as_operators_and_the_rule_inside(clinic, rows, tmp_path):
    clinic.export(path := tmp_path / "model.onnx", **RULE)
    operators = {node.op_type for node in onnx.load(path).graph.node}
    assert "TreeEnsembleRegressor" in operators
    session = onnxruntime.InferenceSession(path)
    feeds = {name: rows[name].to_numpy(np.float32) for name in ("age", "dose")}
    probabilities, labels, actions = session.run(None, feeds | {"ward": rows["ward"].to_numpy()})
    expected = clinic.predict(rows, **RULE)
    np.testing.assert_allclose(probabilities, clinic.predict_proba(rows), atol=1e-5)
    assert (list(labels), list(actions)) == (list(expected["label"]), list(expected["action"]))
    assert set(actions) == {"accept", "review"}

    card = (tmp_path / "model.card.md").read_text()
    assert card == session.get_modelmeta().description and f"flags {SHARE}" in card
    sample = json.loads((tmp_path / "model.sample.json").read_text())
    again = session.run(None, sample["inputs"])
    assert [one.tolist() for one in again] == list(sample["outputs"].values())


@pytest.mark.slow
def test_mlflow_opens_its_folder_without_the_run_or_a_pickle(clinic, rows, cli, tmp_path):
    flags = "--format", "mlflow", "--out", (out := tmp_path / "model"), "--flag-share", 0.1
    cli("export", clinic.folder, *flags, ok=True)
    cli("export", clinic.folder, *flags).refused("new or empty")
    assert not [file for file in out.rglob("*") if file.suffix in (".pkl", ".pyc", ".joblib")]
    required = (out / "requirements.txt").read_text()
    assert "lightgbm==" in required and "torch" not in required
    assert f"flags {SHARE}" in (out / "README.md").read_text()

    from mlflow.pyfunc.scoring_server import invocations

    path = list(sys.path)
    model = silent_mlflow().pyfunc.load_model(str(out))
    sys.path[:] = path
    schema = model.metadata.get_input_schema()
    assert schema.required_input_names() == ["age", "dose", "ward"]
    for given in (rows, rows[::-1], rows[rows["dose"].isna()], rows.drop(columns="patient")):
        expected = clinic.predict(given, flag_share=0.1)
        pd.testing.assert_frame_equal(model.predict(given), expected, check_dtype=False)
    answer = invocations(
        (out / "sample_request.json").read_text(), "application/json", model, schema
    )
    assert json.loads(answer.response) == json.loads((out / "sample_answer.json").read_text())
    answer = invocations("patient,age,dose,ward\n00390,71,0.5,north\n", "text/csv", model, schema)
    assert json.loads(answer.response)["predictions"][0]["id"] == "00390"


def test_a_users_name_is_not_markup_in_the_card():
    assert as_text("<b>a_b</b>\n# _[x](y)") == r"\<b\>a_b\</b\> # \_\[x\](y)"
