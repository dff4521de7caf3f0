"""What a monitoring server stores, who can read it, and what it deletes."""

import html
import os
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from servers import options_for
from signal_samples import long_table, waves
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import acclimate
from acclimate.deploy.requests import CSV, Body
from acclimate.deploy.serve import app
from acclimate.deploy.serve.service import Service
from acclimate.deploy.serve.watch import Watch, Watcher, make_room, storable
from acclimate.monitoring.live import IsThereHarm
from acclimate.store.history import History
from acclimate.store.run import Run


def people(seed, shift=0, count=120):
    generator = np.random.default_rng(seed)
    x = generator.normal(shift, 1, count).round(3)
    return pd.DataFrame(
        {
            "key": [f"{number:05}" for number in range(count)],
            "passport": [f"PASSPORT-{seed}-{number}" for number in range(count)],
            "faith": generator.choice(["FAITH-a", "FAITH-b"], count),
            "region": generator.choice(["REGION-a", "REGION-b"], count),
            "x": x,
            "label": np.where(x + generator.normal(0, 0.5, count) > 0, "LABEL-a", "LABEL-b"),
        }
    )


def assert_private(files):
    assert os.name != "posix" or not [file for file in files if file.stat().st_mode & 0o077]


def serve_one_batch(run, rows, monkeypatch):
    """Goes through the command, with one worker and the watcher in this process."""

    def run_server(options, endpoint, *_):
        service, body = Service(options, endpoint), Body(CSV, rows.to_csv(index=False).encode())
        service.answer(body)
        assert Watcher(options.watch).look()
        service.answer(body)  # This one stays in waiting.sqlite.
        statuses.append(service.status())

    statuses = []
    monkeypatch.setattr(app, "run_server", run_server)
    acclimate.serve(run, monitor_every=len(rows))
    assert statuses[0]["monitoring"]["problem"] is None
    files = [file for part in ("served", "batches") for file in (run / part).rglob("*")]
    return statuses[0], files, b"".join(file.read_bytes() for file in files if file.is_file())


@pytest.mark.parametrize("has_estimator", [False, True])
def test_private_columns_are_not_stored_and_the_pages_command_scores_the_batch(
    has_estimator, tmp_path, monkeypatch, cli, capsys
):
    source, run, estimator = people(0), tmp_path / "run", None
    if has_estimator:
        first = make_column_transformer((OneHotEncoder(), ["region"]), ("passthrough", ["x"]))
        estimator = make_pipeline(first, LogisticRegression())
        estimator.fit(source.drop(columns="label"), source["label"])
    options = {"id_column": "key", "drop": ["faith", "region"], "estimator": estimator}
    acclimate.adapt(source, out=run, quiet=True, **options)
    batch = people(1, shift=1.5).assign(phone="PHONE-1").rename(columns={"faith": "Faith"})
    capsys.readouterr()
    status, files, stored = serve_one_batch(run, batch, monkeypatch)
    log = capsys.readouterr().err
    assert not re.search(b"PASSPORT|FAITH|PHONE", stored + log.encode())
    assert b"LABEL" not in (run / "served/waiting.sqlite").read_bytes()
    assert (b"REGION" in stored) == ("leaves out: 'region'." in log) == has_estimator
    assert_private([run / "served", *files])

    sheet = pd.read_csv(status["sheet"], dtype=str)
    sheet["label"] = batch.set_index("key")["label"][sheet["id"]].to_numpy()
    sheet.to_csv(labels := tmp_path / "labels.csv", index=False)
    page = (run / "batches/batch-1.html").read_text()
    words = shlex.split(html.unescape(re.search(r'id="command">(.*?) <span', page)[1]))
    cli(*words[words.index("monitor") :], labels, ok=True)
    (entry,) = History(Run(run)).entries
    assert entry["labelled"] == len(sheet)
    assert_private(files)


def test_a_served_batch_is_labelled_on_the_page_and_then_kept(tmp_path, monkeypatch):
    run = Run(acclimate.adapt(people(0), out=tmp_path / "run", drop="faith", quiet=True).folder)
    for seed in (1, 2):
        serve_one_batch(run.folder, people(seed, shift=1.5), monkeypatch)
    first = History(run).entries[0]
    question = IsThereHarm(run, first["name"])
    assert "FAITH" not in question.queues[0].card(0)
    question.queues[0].answer(0, "LABEL-a")
    make_room(run / "served", 1, History(run))
    assert os.path.exists(first["path"])
    question.record()
    assert History(run).entries[0]["labelled"] == 1


def test_an_arrays_identifier_is_emptied_and_a_list_of_numbers_stays(tmp_path):
    source = people(0, count=40)
    lists = source[["passport", "label"]].assign(v=[[x, x * x] for x in source["x"]])
    array = pd.DataFrame({"0": range(40), "1": source["x"], "label": source["label"]})
    for name, rows, filled in (("lists", lists, ["v"]), ("array", array, ["1"])):
        endpoint = options_for(
            acclimate.adapt(rows, out=tmp_path / name, quiet=True).folder
        ).endpoint()
        stored = storable(endpoint, rows)
        assert list(stored.dropna(axis=1).columns) == filled
        again = Body.of(stored).decoded()
        assert endpoint.answer(again)[0].equals(endpoint.answer(rows)[0])


@pytest.mark.slow
def test_series_are_stored_by_their_channels_alone_and_monitored(tmp_path):
    source, batch = (long_table(*waves(18, seed)) for seed in (0, 1))
    roles = {"id_column": "unit", "time_column": "t"}
    acclimate.adapt(source, out=tmp_path / "run", recipe="reference", quiet=True, **roles)
    endpoint = options_for(tmp_path / "run").endpoint()
    for body in (Body.of(batch), Body.of(list(waves(18, 1)[0]))):
        watch = Watch(tmp_path / "run", 18, tmp_path / "kept", 10**7)
        Service(options_for(watch.run, watch), endpoint).answer(body)
        assert Watcher(watch).look()
        assert (watch.progress()["problem"], watch.progress()["result"]["count"]) == (None, 18)
    assert set(storable(endpoint, batch.assign(phone=7))) == {"unit", "t", "x", "y", "z"}


def test_batches_go_only_for_lack_of_room_and_those_with_labels_never(clinic, tmp_path, capsys):
    run = Run(shutil.copytree(clinic.folder, tmp_path / "run"))
    history, kept = History(run), tmp_path / "kept"
    kinds = ["scored", "typed", "beside", "waiting", *["plain"] * 25, "waiting"]
    folders = [kept / f"served-2024-01-01T00-00-{place:02}" for place in range(len(kinds))]
    (run / "batches").mkdir()
    for place, (kind, folder) in enumerate(zip(kinds, folders, strict=True)):
        folder.mkdir(parents=True)
        (folder / "rows.jsonl").write_text("x" * 100)
        history.entries.append(
            {"name": folder.name, "path": None, "labelled": int(kind == "scored")}
        )
        if kind != "plain":
            (run / f"{history.stem(place)}.csv").write_text(
                "id,label\n1," + "a" * (kind == "typed")
            )
            (run / f"{history.stem(place)}.html").touch()
    (folders[2] / "my-labels.csv").touch()

    def left_with(room):
        make_room(kept, room, history)
        return [kind for kind, folder in zip(kinds, folders, strict=True) if folder.exists()]

    assert left_with(3000) == kinds
    assert left_with(600) == ["scored", "typed", "beside", "waiting", "plain", "waiting"]
    assert not capsys.readouterr().err
    assert left_with(1) == ["scored", "typed", "beside", "waiting"] and folders[-1].exists()
    assert folders[3].name in capsys.readouterr().err
    assert (run / "batches/batch-2.html").exists() and not (run / "batches/batch-4.html").exists()
