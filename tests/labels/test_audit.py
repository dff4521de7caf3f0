import json
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest

import acclimate
from acclimate.store.run import Run

pytestmark = pytest.mark.slow


def filled(sheet, target):
    ids = pd.read_csv(sheet)["id"]
    return pd.DataFrame({"id": ids, "label": pd.read_csv(target)["label"][ids].to_numpy()})


@pytest.fixture
def audited(cli, table_run, tables, tmp_path):
    """A run with a drawn sample, and that sample's true labels."""
    run = shutil.copytree(table_run, tmp_path / "run")
    cli("audit", run, "--size", 40, ok=True)
    sheet = pd.read_csv(run / "audit.csv")
    assert list(sheet) == ["id", "label"] and len(sheet) == 40 and sheet["label"].isna().all()
    return run, filled(run / "audit.csv", tables[1])


def test_labels_update_the_verdict_and_the_report(cli, audited):
    run, answers = audited
    typed = answers[::-1].assign(label=answers["label"].str.upper()).rename(columns=str.title)
    typed.to_csv(run / "audit.csv", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    result = json.loads(cli("audit", run, "--labels", run / "audit.csv", "--json", ok=True).out)
    assert 0 < result["gain_interval"][0] <= result["gain"] <= result["gain_interval"][1]
    assert result["accuracy_interval"][0] < result["accuracy"] == 1
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["verdict"], summary["estimated_accuracy"]) == ("helped", 1)
    report = (run / "report.html").read_text()
    assert "Measured accuracy on the target, from your 40 labels" in report
    assert (
        "source-only model&#39;s accuracy on the target is" in report
        and "Estimated accuracy" not in report
    )
    cli("audit", run, "--size", 10).refused("already holds labels")


def test_labels_that_favour_the_source_only_model_overturn_the_verdict(cli, audited, tmp_path):
    run, answers = audited
    baseline = pd.read_csv(run / "baseline_predictions.csv")["label"]
    answers.assign(label=baseline[answers["id"]].to_numpy()).to_csv(tmp_path / "a.csv", index=False)
    result = cli("audit", run, "--labels", tmp_path / "a.csv", ok=True)
    assert "Verdict: hurt" in result.out and "--model baseline" in result.out


def test_faulty_sheets_are_explained(cli, audited, tmp_path):
    run, answers = audited
    for sheet, phrase in [
        (answers.assign(label="kat"), "Did you mean 'cat'"),
        (answers.assign(label=""), "no labels"),
        (answers.drop(columns="id"), "needs the columns"),
        (pd.concat([answers, answers.assign(label="(other)")]), "different labels"),
    ]:
        sheet.to_csv(tmp_path / "a.csv", index=False)
        cli("audit", run, "--labels", tmp_path / "a.csv").refused(phrase)
    answers[:30].to_csv(tmp_path / "a.csv", index=False)
    assert "10 of the 40" in cli("audit", run, "--labels", tmp_path / "a.csv", ok=True).err


def test_a_larger_sample_keeps_the_labels_given(cli, audited, tables, tmp_path):
    run, answers = audited
    acclimate.audit(run, labels=answers[:25])
    answers.assign(label=answers["label"].where(answers.index >= 25)).to_csv(
        run / "audit.csv", index=False
    )  # Typed in, but never scored.
    assert "30 are left" in cli("audit", run, "--size", 70, ok=True).out
    pd.testing.assert_frame_equal(pd.read_csv(run / "audit.csv")[:40], answers, check_dtype=False)
    result = acclimate.audit(run, labels=filled(run / "audit.csv", tables[1])[40:])
    assert (result["labelled"], result["remaining"]) == (70, 0)

    acclimate.audit(run, labels=answers[:7].assign(label="(other)"))  # A correction lasts.
    acclimate.audit(run, size=71)
    result = cli("audit", run, "--labels", run / "audit.csv", ok=True)
    assert "is labelled (other)" in result.out and "Labels stored in the run: 70" in result.out


def test_an_older_file_undoes_no_correction_but_the_runs_own_file_can(cli, audited, tmp_path):
    run, answers = audited
    answers.assign(label="cat").to_csv(tmp_path / "older.csv", index=False)
    for given in (tmp_path / "older.csv", answers):
        acclimate.audit(run, labels=given)
    assert "corrected later" in cli("audit", run, "--labels", tmp_path / "older.csv", ok=True).err
    assert acclimate.load(run).summary["audit"]["accuracy"] == 1
    shutil.copy(tmp_path / "older.csv", run / "audit.csv")
    assert acclimate.audit(run, labels=run / "audit.csv")["accuracy"] < 0.6


def test_scoring_a_file_that_lacks_the_pages_labels_is_an_error(cli, audited):
    run, answers = audited
    acclimate.audit(run, labels=answers[:25])
    cli("audit", run, "--labels", run / "audit.csv").refused("no labels that are new", "Press Save")


def test_typical_items_come_first_and_teach_but_measure_nothing(audited):
    run, answers = audited
    assert answers["label"][:10].nunique() == 4
    result = acclimate.audit(run, labels=answers[:10])
    assert result["too_few"] and result["more_labels"] == 10
    updated = acclimate.update(run, quiet=True)
    assert "cross_validated" not in updated.summary and "updated model" in updated.summary["choice"]
    assert not acclimate.audit(run, labels=answers[:20])["too_few"]


def test_another_runs_sheet_is_refused(cli, audited, tmp_path):
    run, answers = audited
    other = shutil.copytree(run, tmp_path / "other")
    record = json.loads((other / "run.json").read_text())
    record["data"]["target"] = "0123"
    (other / "run.json").write_text(json.dumps(record))
    answers.to_csv(other / "audit.csv", index=False)
    answers.assign(target="data-0123").to_csv(tmp_path / "saved.csv", index=False)
    answers.assign(id=(answers["id"] + 1) % 200).to_csv(tmp_path / "copied.csv", index=False)
    for sheet in (other / "audit.csv", tmp_path / "saved.csv", tmp_path / "copied.csv"):
        cli("audit", run, "--labels", sheet).refused("another run")
    assert not json.loads((run / "labels.json").read_text())["labels"]


def test_three_labels_are_called_too_few(cli, audited, tmp_path):
    run, answers = audited
    before = json.loads((run / "summary.json").read_text())
    answers[:3].to_csv(tmp_path / "a.csv", index=False)
    out = cli("audit", run, "--labels", tmp_path / "a.csv", ok=True).out
    assert "too few" in out and "%" not in out
    assert before.items() <= json.loads((run / "summary.json").read_text()).items()
    assert "too few" in (run / "report.html").read_text()


def test_a_second_sheet_has_other_items_of_the_same_sample(cli, audited, tables):
    run, _ = audited
    cli("audit", run, "--teach", "--size", 20, ok=True)
    taught = filled(run / "teach.csv", tables[1])
    assert taught["id"].nunique() == 20 and taught["label"].nunique() == 4
    result = acclimate.audit(run, labels=taught)
    assert (result["labelled"], result["stored"], result["remaining"]) == (20, 20, 40)
    assert acclimate.audit(run, size=30, teach=True)["remaining"] == 10
    acclimate.audit(run, size=90)
    answers = filled(run / "audit.csv", tables[1])
    assert not set(answers["id"]) & set(pd.read_csv(run / "teach.csv")["id"])
    assert acclimate.audit(run, labels=answers)["labelled"] == 110


def test_the_headline_gives_no_figure_that_it_cannot_back(table_run, tmp_path, capsys):
    from acclimate.cli.printing import print_closing_summary

    run = Run(shutil.copytree(table_run, tmp_path / "run"))

    def printed(**fields):
        run.write_summary(run.summary().changed(**fields))
        print_closing_summary(run.folder)
        return capsys.readouterr().out

    out = printed(estimated_accuracy=0.77, choice="Why.", estimated_interval=(0.7, 0.9))
    assert "Why.\nEstimated accuracy on the target: 77%" in out and "The source-only model" in out
    out = printed(estimated_interval=(0.5, 0.9), verdict="unsure")
    assert "is not known without labels" in out and "target: 77%" not in out
    assert shlex.split(out.splitlines()[-1]) == ["acclimate", "label", str(run.folder)]
    assert "acclimate label" in (run / "report.html").read_text().rpartition("<code>")[2]


def test_printed_steps_work_when_pasted(cli, table_run, tables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(table_run, tmp_path / "it's my run")

    def paste(out):
        lines = [shlex.split(line) for line in out.splitlines() if line.startswith("    accl")]
        return [cli(*words[1:], ok=True).out for words in lines if words[1] != "export"]

    monkeypatch.setattr("acclimate.labels.server.serve_until_stopped", lambda *_: None)
    assert len(paste(cli("adapt", *tables, "--out", run, ok=True).out)) == 2
    drawn = cli("audit", run, ok=True).out
    filled(run / "audit.csv", tables[1]).to_csv(run / "audit.csv", index=False)
    (scored,) = paste(drawn)
    assert paste(scored) and (tmp_path / "predictions.csv").exists()


def test_a_sheet_serves_as_labelled_target_and_then_measures_nothing(audited, tables, tmp_path):
    run, answers = audited
    answers[:30].reindex(answers.index).assign(id=answers["id"]).to_csv(
        run / "audit.csv", index=False
    )
    second = acclimate.adapt(*tables, tmp_path / "second", labelled_target=run / "audit.csv")
    assert second.summary["counts"]["source"] == 230
    assert acclimate.audit(second.folder, size=200)["size"] == 170
    assert not set(pd.read_csv(second.folder / "audit.csv")["id"]) & set(answers["id"][:30])
    with pytest.raises(acclimate.AcclimateError, match="other data"):
        acclimate.adapt(tables[0], tables[0], labelled_target=run / "audit.csv")


def test_the_record_only_grows_and_says_how_each_label_was_sampled(audited):
    run, answers = audited
    stray = pd.DataFrame({"id": [min(set(range(200)) - set(answers["id"]))], "label": "cat"})
    first = acclimate.audit(run, labels=pd.concat([answers[:12], stray]))
    assert (first["labelled"], first["stored"], first["settled"]) == (12, 13, False)
    assert f"about {first['more_labels']} more" in (run / "audit.html").read_text()
    before = (run / "labels.jsonl").read_text()
    assert [json.loads(line)["sampling"] for line in before.splitlines()[1:]] == [
        "typical",
        "random",
        "chosen",
    ]
    acclimate.audit(run, size=80)
    assert acclimate.audit(run)["size"] == 80
    assert (run / "labels.jsonl").read_text().startswith(before)


def test_label_studio_gets_tasks_and_its_export_settles_the_audit(cli, audited, tables, tmp_path):
    run, _ = audited
    drawn = acclimate.audit(run, size=80, format="label-studio")
    tasks, config = json.loads(Path(drawn["tasks"]).read_text()), ElementTree.parse(drawn["config"])
    assert {one.get("value") for one in config.iter("Choice")} >= {"cat", "dog", "(other)"}
    assert config.find("Table").get("value") == "$table" and "x0" in tasks[0]["data"]["table"]
    truth = pd.read_csv(tables[1])["label"]

    def annotation(label, **fields):
        return {"result": [{"type": "choices", "value": {"choices": [label]}}], **fields}

    for number, task in enumerate(tasks):
        skipped = annotation("(other)", was_cancelled=True)
        task |= {"id": number, "annotations": [skipped, annotation(truth[int(task["data"]["id"])])]}
    (export := tmp_path / "export.json").write_text(json.dumps(tasks))
    out = cli("audit", run, "--labels", export, ok=True).out
    assert "from your 80 labels: 100%" in out and "you can stop labelling" in out
    tasks[0]["annotations"].append(annotation("(other)"))
    export.write_text(json.dumps(tasks))
    cli("audit", run, "--labels", export).refused("different labels")


def test_a_moved_target_or_a_failed_write_costs_no_page_and_no_label(cli, audited, monkeypatch):
    run, answers = audited
    answers.assign(label="x" * 5_000_000)[:1].to_json(
        run / "long.jsonl", orient="records", lines=True
    )
    cli("audit", run, "--labels", run / "long.jsonl").refused("5,000,000 characters")
    answers.to_csv(run / "audit.csv", index=False)
    page, record = (run / "audit.html").read_text(), json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"target": str(run / "gone.csv")}))

    def fail(*_):
        raise acclimate.AcclimateError("Cannot write summary.json.")

    with monkeypatch.context() as patch:
        patch.setattr(Run, "write_summary", fail)
        cli("audit", run, "--labels", run / "audit.csv").refused("labels are stored, but not")
    assert len(json.loads((run / "labels.json").read_text())["labels"]) == 40
    assert "left as it was" in cli("audit", run, "--labels", run / "audit.csv", ok=True).err
    assert (run / "audit.html").read_text() == page


def test_ids_that_look_like_formulas_stay_apart(tables, tmp_path):
    source, target = (pd.read_csv(path)[:12] for path in tables)
    target["key"] = ["=4", "'=4", "''=4", *"abcdefghi"]
    run = acclimate.adapt(source, target, tmp_path / "run", id_column="key").folder
    sheet = Path(acclimate.audit(run)["sheet"])
    sheet.write_text(sheet.read_text().replace(",\n", ",cat\n"))
    assert acclimate.audit(run, labels=sheet)["labelled"] == 12
    assert set(json.loads((run / "labels.json").read_text())["labels"]) == set(target["key"])
