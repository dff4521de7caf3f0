import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import blob_tables, blobs

import acclimate
from acclimate import files
from acclimate.models.heads import Linear
from acclimate.models.learners.few_labels import EncoderFeatures, teach
from acclimate.store.model_files import load_model

pytestmark = pytest.mark.slow

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1"
SWAPPED = {"cat": "dog", "dog": "cat"}


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in found}


def answers(truth, ids):
    return pd.DataFrame({"id": ids, "label": truth[ids].to_numpy()})


def accuracy(run, truth):
    return np.mean(pd.read_csv(run / "predictions.csv")["label"] == truth)


@pytest.fixture
def run(table_run, tmp_path):
    """Its source and target have gone."""
    run = shutil.copytree(table_run, tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"target": str(tmp_path / "gone.csv")}))
    return run


@pytest.fixture
def truth(tables):
    return pd.read_csv(tables[1])["label"]


def test_audit_labels_mend_what_no_label_free_method_could(cli, run, truth, tables, tmp_path):
    truth, new = truth.replace(SWAPPED), tmp_path / "new"
    acclimate.audit(run, size=40)
    sheet = answers(truth, pd.read_csv(run / "audit.csv")["id"])
    sheet.to_csv(tmp_path / "a.csv", index=False)
    assert "acclimate update" in cli("audit", run, "--labels", tmp_path / "a.csv", ok=True).out
    before = contents(run)
    out = cli("update", run, "--out", new, ok=True).out
    assert "Verdict: helped" in out and "cross-validation on 30 of your labels" in out
    assert contents(run) == before
    assert accuracy(run, truth) < 0.6 and accuracy(new, truth) > 0.95
    saved = pd.read_csv(new / "predictions.csv")
    predicted = acclimate.load(new).predict(tables[1])
    pd.testing.assert_frame_equal(predicted, saved, atol=1e-4, check_dtype=False)
    assert "Nothing was changed" in cli("update", run, "--out", new, ok=True).err

    # The new run is audited on other items, and taught again on all of them.
    assert acclimate.audit(new, size=200)["size"] == 160
    more = answers(truth, pd.read_csv(new / "audit.csv")["id"][:20])
    assert not set(more["id"]) & set(sheet["id"])
    third = acclimate.update(new, labels=more)
    assert third.summary["update"]["labels"] == 60 and accuracy(third.folder, truth) > 0.95
    head = load_model(third.folder / "models/adapted").head
    assert not any(type(part) is type(head) for part in head.parts)


def test_a_few_labels_move_a_model_less_where_classes_overlap():
    rows = np.random.default_rng(0).normal(size=(400, 4)).astype(np.float32)
    head, usual = Linear(np.outer([-1, 1], [1, 0, 0, 0]), np.zeros(2)), (rows[:, 0] > 0).astype(int)
    unlucky = (rows[:10, 1] > 0).astype(int)

    def kept(overlap):
        features = EncoderFeatures([head], rows, usual, rows, rows[:10], overlap)
        taught = teach([features], unlucky, 2, np.arange(0)).head
        return np.mean(taught.probabilities(rows).argmax(1) == usual)

    assert 1 - kept(0.3) < (1 - kept(0)) / 2


def test_new_classes_are_learned_and_exported(run, truth, tables, tmp_path):
    truth = truth.replace({"eel": "zebra", "fox": "(other)"})
    new = acclimate.update(run, labels=answers(truth, np.arange(40)))
    assert new.classes == ["cat", "dog", "eel", "fox", "(other)", "zebra"]
    assert accuracy(new.folder, truth) > 0.95 and new.export(tmp_path / "m.onnx") < 1e-4
    assert "typical of the target" in new.summary["assumptions"]
    later = blob_tables()[0]
    moved = acclimate.update(new.folder, target=later)
    assert moved.classes == new.classes and moved.summary["counts"]["source"] == 240


def test_labels_are_never_scored_by_a_model_that_saw_them():
    rows, labels = blobs([100] * 4)
    rows, noise = rows.astype(np.float32), np.random.default_rng(0).integers(0, 4, 80)
    features = EncoderFeatures(
        [Linear(np.zeros((4, 12)), np.zeros(4))], rows, labels, rows, rows[:80]
    )
    result = teach([features], noise, 4, np.arange(80))
    assert np.mean(result.guesses.argmax(1) == noise[result.tested]) < 0.4
    altered = noise.copy()
    altered[result.tested[0]] ^= 1
    again = teach([features], altered, 4, np.arange(80))
    assert np.array_equal(again.guesses[0], result.guesses[0])
    assert not np.array_equal(again.guesses[-1], result.guesses[-1])


def test_three_labels_do_no_harm_and_measure_nothing(run, truth):
    new = acclimate.update(run, labels=answers(truth, np.arange(3)))
    assert accuracy(new.folder, truth) >= accuracy(run, truth) - 0.01
    assert new.summary["verdict"] == "unsure" and "too few" in new.summary["reasons"][0]


def test_a_new_target_needs_no_source(run, truth, tables):
    frame = pd.read_csv(tables[1])
    rows, labels = blobs([40] * 4, -1, seed=5)
    far = pd.DataFrame(rows * 10.0 ** (np.arange(12) % 4), columns=frame.columns[:-1])
    names = np.array(["cat", "dog", "eel", "fox"])[labels]
    new = acclimate.update(run, target=far)
    assert np.mean(acclimate.load(run).predict(far)["label"] == names) < 0.8
    assert accuracy(new.folder, names) > 0.95 and new.summary["counts"]["target"] == 160
    assert new.summary["baseline_is_earlier"] and "earlier target" in new.summary["choice"]
    assert "source-only" not in " ".join([new.summary["choice"], *new.summary["reasons"]])

    # More of the same keeps what the labels taught, and knows which of its rows taught it.
    swapped = truth.replace(SWAPPED)
    kept = acclimate.update(run, labels=answers(swapped, np.arange(40)), target=frame[20:])
    assert accuracy(kept.folder, swapped[20:].to_numpy()) > 0.95
    assert acclimate.audit(kept.folder, size=180)["size"] == 160


def test_a_run_with_two_encoders_is_taught(image_run, folders):
    ids = pd.read_csv(image_run / "predictions.csv")["id"]
    sheet = pd.DataFrame({"id": ids, "label": ids.str.split("/").str[0]})[::3]
    new = acclimate.update(image_run, labels=sheet)
    scores = [one.evaluate(folders[1])["accuracy"] for one in (acclimate.load(image_run), new)]
    assert scores[1] >= max(scores[0], 0.9)
    moved = acclimate.update(new.folder, target=folders[0])
    assert moved.evaluate(folders[0])["accuracy"] > 0.9


def test_mistakes_are_explained_and_leave_no_folder(cli, run, truth, tmp_path):
    out, sheet = tmp_path / "new", answers(truth, np.arange(20))
    cli("update", run, "--out", out).refused("nothing new")
    for faulty, phrase in [
        (sheet.replace("cat", "kat"), "Did you mean 'cat'"),
        (sheet.assign(id=sheet["id"] + 190), "lacks"),
        (sheet.assign(label=""), "no labels"),
        (sheet.assign(target="data-0123"), "another run"),
    ]:
        faulty.to_csv(tmp_path / "a.csv", index=False)
        cli("update", run, "--out", out, "--labels", tmp_path / "a.csv").refused(phrase)
    cli("update", run, "--out", run, "--labels", tmp_path / "a.csv").refused("new folder")
    assert not out.exists()


def test_a_batchs_label_file_is_refused_but_as_many_first_rows_are_not(run, truth):
    batch = blob_tables()[1].drop(columns="label")[:30] + 9
    drawn = pd.read_csv(acclimate.monitor(run, batch)["sheet"])["id"].to_numpy()
    assert sorted(drawn) == list(range(30))
    with pytest.raises(acclimate.AcclimateError, match="drawn from other data"):
        acclimate.update(run, labels=answers(truth, drawn))
    updated = acclimate.update(run, labels=answers(truth, np.arange(30)), quiet=True)
    assert updated.summary["update"]["labels"] == 30


def test_a_kept_model_is_not_compared_with_itself():
    source, _ = blob_tables()
    options = {"recipe": "reference", "metric": "auc", "quiet": True}
    run = acclimate.adapt(source, source.drop(columns="label"), **options)
    summary = acclimate.update(run.folder, labels=answers(source["label"], np.arange(60))).summary
    assert summary["choice"].startswith("You keep the earlier model")
    assert len(summary["reasons"]) == 1 and "the updated model" in summary["reasons"][0]


def test_labels_for_named_items_hold_wherever_they_were_drawn():
    source, target = (one.assign(id=[f"item-{n}" for n in one.index]) for one in blob_tables())
    rows = target.drop(columns="label")
    first = acclimate.adapt(source, rows[:120], id_column="id", recipe="reference", quiet=True)
    drawn = pd.read_csv(acclimate.audit(first.folder, size=20)["sheet"])["id"]
    grown = acclimate.update(first.folder, target=rows, quiet=True)
    labels = target.loc[target["id"].isin(drawn), ["id", "label"]]
    assert acclimate.update(grown.folder, labels=labels).summary["update"]["labels"] == 20


def test_a_run_of_format_1_says_what_it_lacks(tmp_path):
    run = shutil.copytree(FORMAT_1 / "table", tmp_path / "run")
    source, target = (frame[:40] for frame in blob_tables())
    sheet = answers(target["label"], np.arange(20))
    with pytest.raises(acclimate.AcclimateError, match=r"--source.*--target"):
        acclimate.update(run, labels=sheet)
    with pytest.raises(acclimate.AcclimateError, match="same data with --target"):
        acclimate.update(run, labels=sheet, source=source)
    new = acclimate.update(run, labels=sheet, source=source, target=target)
    assert new.summary["cross_validated"] == 20 and accuracy(new.folder, target["label"]) > 0.9
    assert acclimate.monitor(run, target)["status"] == "ok"


def test_a_kill_at_any_write_leaves_the_old_run_whole(run, truth, tmp_path, monkeypatch):
    """Each attempt gets further, and starts from what the last one left."""
    sheet, before, real = answers(truth, np.arange(5)), contents(run), files.os.fsync
    monkeypatch.setattr("acclimate.report.page.render_report", lambda *_: None)
    for fatal in range(0, 100, 3):
        writes = iter(range(100))

        def fsync(file, fatal=fatal, writes=writes):
            if next(writes) == fatal:
                raise KeyboardInterrupt
            real(file)

        monkeypatch.setattr(files.os, "fsync", fsync)
        try:
            acclimate.update(run, tmp_path / "new", labels=sheet)
            break
        except KeyboardInterrupt:
            assert contents(run) == before and not (tmp_path / "new" / "summary.json").exists()
    assert 10 < fatal < 99
    assert len(json.loads((tmp_path / "new" / "labels.json").read_text())["labels"]) == 5


def test_update_and_monitor_follow_the_users_metric(tables, truth, tmp_path):
    run = acclimate.adapt(*tables, tmp_path / "run", overrides={"metric": "f1", "positive": "cat"})
    truth = truth.replace(SWAPPED)
    acclimate.audit(run.folder, size=40)
    sheet = answers(truth, pd.read_csv(run.folder / "audit.csv")["id"])
    new = acclimate.update(run.folder, labels=sheet)
    assert new.summary["verdict"] == "helped" and "F1 for 'cat'" in new.summary["reasons"][0]
    saved = pd.read_csv(new.folder / "predictions.csv")
    flagged = saved["p_cat"] >= new.summary["decision"]["threshold"]
    assert (flagged == (saved["label"] == "cat")).all() and np.mean(
        flagged == (truth == "cat")
    ) > 0.95
    assert acclimate.monitor(new.folder, tables[1])["estimated_metric"]["score"] > 0.8
