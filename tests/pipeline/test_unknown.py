"""Classes that the source lacks."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from samples import TINY, blobs
from sklearn.metrics import roc_auc_score
from sklearn.naive_bayes import GaussianNB

import acclimate
from acclimate.models.learners.novelty import fit_novelty, is_unknown

pytestmark = pytest.mark.slow

NAMES = np.array(["cat", "dog", "eel", "fox", "gnu", "hen"])


def table(counts, shift, seed):
    rows, labels = blobs(counts, shift, seed, features=40)
    return pd.DataFrame(rows.astype(np.float32)).add_prefix("x").assign(label=NAMES[labels])


SOURCE, TARGET = table([30, 30, 30, 30, 0, 0], 0, 0), table([30, 30, 30, 30, 30, 0], 0.5, 1)
IS_NEW = TARGET["label"] == "gnu"


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    out = tmp_path_factory.mktemp("open") / "run"
    return acclimate.adapt(SOURCE, TARGET, out, unknown=True, quiet=True)


def test_unknown_items_get_their_own_label(opened):
    saved = pd.read_csv(opened.folder / "predictions.csv")
    assert list(saved) == ["id", "label", "confidence", "novelty"]
    assert roc_auc_score(IS_NEW, saved["novelty"]) > 0.95
    assert (saved["label"] == TARGET["label"].mask(IS_NEW, "(other)")).mean() > 0.95
    assert opened.summary["unknown_share"] == pytest.approx(0.2, abs=0.03)
    assert opened.summary["signals"]["target_items"] == pytest.approx(120, abs=5)

    again = opened.predict(TARGET, max_error=0.2)
    assert again["novelty"].to_numpy() == pytest.approx(saved["novelty"], abs=1e-4)
    assert set(again["action"][again["label"] == "(other)"]) == {"review"}
    scores = opened.evaluate(TARGET)
    assert min(scores[key] for key in ("accuracy", "known_accuracy", "novelty_auroc")) > 0.95


def test_a_class_that_turns_up_later_is_novel_too(opened):
    later = table([0, 0, 0, 0, 0, 30], 0.5, 2)
    assert (opened.predict(later)["label"] == "(other)").mean() > 0.8
    assert acclimate.monitor(opened.folder, later)["unknown_share"] > 0.8


def test_the_exported_file_knows_other(opened, tmp_path):
    opened.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    rows = TARGET.drop(columns="label").to_numpy()
    exported = session.run(["probabilities"], {"features": rows})[0]
    assert exported == pytest.approx(opened.predict_proba(TARGET), abs=1e-4)


def test_an_update_keeps_the_other_class(opened, tmp_path):
    moved = table([30, 30, 30, 30, 0, 30], -0.5, 3)
    updated = acclimate.update(opened.folder, tmp_path / "moved", target=moved, quiet=True)
    assert updated.evaluate(moved)["unknown_recall"] > 0.8

    ids = np.arange(30)
    labels = pd.DataFrame({"id": ids, "label": TARGET["label"].mask(IS_NEW, "(other)")[ids]})
    taught = acclimate.update(opened.folder, tmp_path / "taught", labels=labels, quiet=True)
    assert taught.evaluate(TARGET)["unknown_recall"] > 0.8
    assert not taught.predict(TARGET, max_error=0.1).attrs["triage"]["is_bound"]


def test_without_the_flag_the_summary_points_to_it(cli, tmp_path):
    for name, frame in (("source", SOURCE), ("target", TARGET)):
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    result = cli(
        "adapt", tmp_path / "source.csv", tmp_path / "target.csv", "--out", tmp_path / "run"
    )
    assert "--unknown labels them (other)" in result.out
    assert list(pd.read_csv(tmp_path / "run" / "predictions.csv")) == ["id", "label", "confidence"]


@pytest.mark.parametrize("counts", [[40, 40, 40, 40], [120, 20, 10, 10], [80, 80, 0, 0]])
def test_a_shift_or_new_class_shares_are_not_novel(counts):
    source, labels = blobs([40] * 4, features=40)
    target = blobs(counts, 1, 1, features=40)[0].astype(np.float32)
    novelty = fit_novelty(source.astype(np.float32), labels, target)
    assert is_unknown(novelty, target).mean() < 0.03


def test_self_training_never_sees_unknown_items():
    keys = TINY | {"width": 128, "steps": 10}
    run = acclimate.adapt(SOURCE, TARGET, recipe="pseudo", unknown=True, overrides=keys, quiet=True)
    screened = pd.read_csv(run.folder / "baseline_predictions.csv")["novelty"] > 0.5
    learnt = pd.read_csv(run.folder / "pseudo_labels.csv")["id"]
    assert screened.any()
    assert len(learnt)
    assert not screened[learnt].any()


def test_unknown_goes_with_a_metric_and_the_users_predictions():
    theirs = pd.DataFrame({"id": TARGET.index, "label": TARGET["label"].mask(IS_NEW, "cat")})
    run = acclimate.adapt(
        SOURCE, TARGET, unknown=True, metric="f1", baseline_predictions=theirs, quiet=True
    )
    assert run.evaluate(TARGET)["f1"] > 0.9
    assert run.summary["own_model"]["disagreement"] == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize(("has_target", "own"), [(True, GaussianNB()), (False, None)])
def test_the_estimator_takes_unknown(has_target, own):
    both = pd.concat([SOURCE, TARGET.assign(label=None)][: 1 + has_target])
    model = acclimate.AdaptiveClassifier(unknown=True, metric="balanced-accuracy", estimator=own)
    model.fit(both.drop(columns="label"), both["label"])
    test = TARGET if has_target else table([30] * 5 + [0], 0, 4)
    assert model.classes_[-1] == "(other)"
    assert model.score(test.drop(columns="label"), test["label"]) > 0.9


@pytest.mark.parametrize("shape", [(2, 1), (3, 300), (25, 1), (25, 2)])
@pytest.mark.parametrize("scale", [0, 1, 1e30])
def test_novelty_is_defined_for_degenerate_data(shape, scale):
    rows = (scale * np.random.default_rng(0).normal(size=shape)).astype(np.float32)
    novelty = fit_novelty(rows, np.arange(len(rows)) % 2, rows[::-1].copy())
    assert np.isfinite(novelty.scores(rows)).all()
