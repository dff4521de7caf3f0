"""Real servers, started here on 127.0.0.1."""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pandas as pd
import pytest
from servers import ROW, Client, options_for, served

import acclimate
from acclimate.deploy.requests import CSV, JSON, PARQUET, Body
from acclimate.deploy.serve.app import Gatherer, warn_if_open
from acclimate.deploy.serve.service import Service
from acclimate.deploy.serve.watch import Inbox, Watch, Watcher
from acclimate.extras import silent_mlflow


@pytest.fixture(scope="module")
def client(clinic):
    with served(options_for(clinic.folder)) as own:
        yield own


def assert_same(answer, expected):
    pd.testing.assert_frame_equal(pd.DataFrame(answer["predictions"]), expected, check_dtype=False)


@pytest.mark.slow
def test_every_form_of_the_protocol_gets_what_predict_gives(client, clinic, rows):
    some = rows[:40]
    split, records = (json.loads(some.to_json(orient=way)) for way in ("split", "records"))
    for body, kind in [
        ({"dataframe_split": split}, JSON),
        ({"dataframe_records": records}, "application/json; charset=UTF-8"),
        ({"instances": records}, JSON),
        ({"inputs": some.to_dict("list")}, JSON),
        (some.to_csv(index=False), CSV),
        (some.to_parquet(), PARQUET),
    ]:
        assert_same(client.post(body, kind)[1], clinic.predict(some))
    for inputs in (ROW, [list(ROW.values())], list(ROW.values())):
        assert_same(client.post({"inputs": inputs})[1], clinic.predict(ROW))
    assert client.ask("GET", "/ping")[0] == client.ask("GET", "/health")[0] == 200
    assert client.ask("GET", "/version") == (200, version("acclimate"))


@pytest.mark.slow
def test_mlflows_own_client_is_answered(client, clinic, rows):
    silent_mlflow()
    from mlflow.pyfunc.scoring_server.client import ScoringServerClient

    theirs = ScoringServerClient("127.0.0.1", client.port)
    theirs.ping()
    answer = theirs.invoke(rows[:30]).get_predictions()
    pd.testing.assert_frame_equal(answer, clinic.predict(rows[:30]), check_dtype=False)


@pytest.mark.slow
def test_a_number_is_served_with_its_interval(doses, rows):
    with served(options_for(doses.folder)) as own:
        assert_same(own.post(rows[:9].to_csv(index=False), CSV)[1], doses.predict(rows[:9]))


@pytest.mark.parametrize(
    ("body", "kind", "cause"),
    [
        ("", JSON, "empty"),
        ('{"inputs": [', JSON, "not valid JSON"),
        ("[" * 100_000, JSON, "nested too deeply"),
        (b"\xff\xfe{}", JSON, "UTF-8"),
        ({"rows": [ROW]}, JSON, "exactly one of"),
        ({"inputs": []}, JSON, "no rows"),
        ({"inputs": {"age": 1, "ward": "north"}}, JSON, "'dose'"),
        ({"inputs": ROW | {"age": "old"}}, JSON, "'old'"),
        ({"inputs": ROW | {"dose": float("inf")}}, JSON, "infinite"),
        ({"inputs": [[1, 2]]}, JSON, "takes 3 columns"),
        ({"inputs": [{str(n): 1} for n in range(4000)]}, JSON, "cells"),
        ({"dataframe_split": {"columns": ["age"], "data": [[1, 2]]}}, JSON, "one cell for each"),
        ("age,age,ward\n1,2,north", CSV, "2 columns named 'age'"),
        ('age,dose,ward\n1,2,"north', CSV, "not valid CSV"),
        ("not a table", PARQUET, "not valid Parquet"),
        (b"\x89PNG", "image/png", "not files"),
        ("--a", "multipart/form-data", "malformed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body_gets_a_400_that_names_the_cause(body, kind, cause, client):
    status, answer = client.post(body, kind)
    assert (status, answer["error_code"]) == (400, "BAD_REQUEST") and cause in answer["message"]


def test_a_large_body_is_refused_before_it_is_sent(client):
    with client.connect() as connection:
        connection.request("POST", "/invocations", None, {"Content-Length": "500001"})
        assert connection.getresponse().status == 413
    assert client.post(iter([b" " * 300_000] * 2))[0] == 413
    assert client.post("<a/>", "text/xml")[0] == 415


def test_a_clients_values_stay_out_of_the_log_and_the_metrics(client, capsys):
    before = client.metrics()
    _, answer = client.post({"inputs": ROW | {"ward": 'far"} 1\nforged \ud800'}})
    after, ok = client.metrics(), ("acclimate_requests_total", "200")
    assert "forged" in answer["warnings"][0]
    assert "forged" not in str(after) + capsys.readouterr().err
    assert after[ok] == before.get(ok, 0) + 1
    assert client.status() == {"status": None, "monitoring": None}


@pytest.mark.slow
def test_pictures_come_as_content_and_never_as_paths(image_run, folders):
    files = sorted(folders[1].rglob("*.png"))[:2]
    head = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n'
    upload = b"".join(head + file.read_bytes() + b"\r\n" for file in files) + b"--x--\r\n"
    expected = acclimate.load(image_run).predict([file.read_bytes() for file in files])
    with served(options_for(image_run)) as own:
        assert_same(own.post(upload, "multipart/form-data; boundary=x")[1], expected)
        assert_same(own.post(files[0].read_bytes(), "image/png")[1], expected[:1])
        for body in ({"inputs": [str(files[0])]}, {"inputs": {"path": str(files[0])}}):
            status, answer = own.post(body)
            assert status == 400 and "never opened" in answer["message"]
        sent = json.loads(Body.of([file.read_bytes() for file in files]).content)["inputs"]
        split = {"columns": ["image"], "index": ["00390", "b"], "data": [[one] for one in sent]}
        assert_same(own.post({"dataframe_split": split})[1], expected.assign(id=split["index"]))
        status, answer = own.post(Body.of([files[0].read_bytes(), b"torn"]).content)
        assert status == 400 and "Item 1 of the request cannot be read" in answer["message"]


def test_ids_come_back_as_they_were_sent(client, rows):
    def ids(body, kind):
        return [one["id"] for one in client.post(body, kind)[1]["predictions"]]

    some = rows[:3].assign(patient=(texts := ["00390", " 7 ", "1e3"]))
    records = {"dataframe_records": json.loads(some.to_json(orient="records"))}
    assert ids(some.to_csv(index=False), CSV) == ids(records, JSON) == texts
    assert (
        ids(some.assign(patient=[text.encode() for text in texts]).to_parquet(), PARQUET) == texts
    )
    some = some.assign(patient=pd.array(numbers := [2**60 + 1, None, 3], "Int64"))
    assert ids(some.set_index("patient").to_parquet(), PARQUET) == numbers


def test_a_warning_reaches_every_client_and_the_log_once(clinic, capsys):
    with served(options_for(clinic.folder)) as own:
        answers = [own.post({"inputs": ROW | {"ward": f"it's {n}"}})[1] for n in range(5)]
        assert "warnings" not in own.post({"inputs": ROW})[1]
    assert all(f"it's {n}" in answer["warnings"][0] for n, answer in enumerate(answers))
    (line,) = capsys.readouterr().err.splitlines()
    assert "'ward'" in line and "it's" not in line


def test_a_token_guards_all_but_the_ping(clinic, monkeypatch, capsys):
    warn_if_open("127.0.0.1")
    assert not capsys.readouterr().err
    warn_if_open("0.0.0.0")
    assert "no authentication" in capsys.readouterr().err
    monkeypatch.setenv("ACCLIMATE_TOKEN", "open sesame")
    warn_if_open("0.0.0.0")
    assert not capsys.readouterr().err
    with served(options_for(clinic.folder)) as own:
        assert [own.ask("GET", path)[0] for path in ("/ping", "/status", "/metrics")] == [
            200,
            401,
            401,
        ]
        assert own.post({"inputs": ROW}, Authorization="Bearer open")[0] == 401
        assert own.post({"inputs": ROW}, Authorization="Bearer open sesame")[0] == 200


def test_without_room_inputs_are_not_kept_and_serving_goes_on(clinic, rows, tmp_path, capsys):
    watch = Watch(clinic.folder, every=10_000, folder=tmp_path, most_bytes=100_000)
    with served(options_for(clinic.folder, watch)) as own:
        assert {own.post(rows.to_csv(index=False), CSV)[0] for _ in range(6)} == {200}
        assert capsys.readouterr().err.count("disk is full") == 1
        assert "disk is full" in own.status()["monitoring"]["problem"]
        assert own.metrics()["acclimate_not_kept_total",] >= len(rows)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= watch.most_bytes / 2
    assert Inbox(watch).take_batch()[0]  # Or it would wait for ever for a batch that cannot fit.


def test_a_watcher_that_falls_behind_skips_to_the_newest_batch(tmp_path):
    inbox = Inbox(Watch(tmp_path, every=2, folder=tmp_path, most_bytes=10**6))
    for number in range(25):
        inbox.add([Body(CSV, b"%d" % number)], "rows", 1)
    bodies, skipped = inbox.take_batch()
    assert ([body.content for body in bodies], skipped) == ([b"22", b"23"], 22)
    assert inbox.status()["monitoring"]["waiting"] == 1


@pytest.mark.slow
def test_batches_of_pictures_are_kept_as_files(image_run, folders, tmp_path):
    run = shutil.copytree(image_run, tmp_path / "run")
    options = options_for(run, Watch(run, every=45, folder=tmp_path / "kept", most_bytes=10**7))
    watcher = Watcher(options.watch)
    with served(options) as own:
        for folder in folders[::-1]:
            assert not watcher.look()
            own.post(Body.of([file.read_bytes() for file in folder.rglob("*.png")]).content)
            assert watcher.look()
        status = own.status()
    assert (status["count"], status["monitoring"]["batches"]) == (60, 2) and status["shift"]
    _, kept = sorted((tmp_path / "kept").glob("served-*"))
    assert status["monitoring"]["last_batch"] == str(kept / "files.csv")
    assert len(acclimate.load(run).predict(kept / "files.csv")) == 60


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="Windows has no SIGTERM")
def test_a_shifted_stream_shows_up_and_sigterm_finishes_a_request(clinic, rows, tmp_path):
    run = shutil.copytree(clinic.folder, tmp_path / "run")
    flags = ["--port", "0", "--monitor-every", "300", "--flag-share", "0.1"]
    command = [sys.executable, "-m", "acclimate", "serve", run, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving"))
            own = Client(int(re.search(r"127.0.0.1:(\d+)", line)[1]))
            older = rows.assign(age=rows["age"] + 15)
            for part, has_moved in ((rows[:300], False), (older[300:], True)):
                for start in range(0, 300, 100):
                    _, answer = own.post((some := part[start : start + 100]).to_csv(), CSV)
                    assert_same(answer, clinic.predict(some, flag_share=0.1))
                line = next(line for line in server.stderr if "onitored" in line)
                assert (own.status()["status"] != "ok") == has_moved, line
            assert "age" in str(own.status()) and own.metrics()["acclimate_shift",] > 0

            body = json.dumps({"inputs": ROW}).encode()
            with own.connect() as connection:
                headers = {"Content-Type": JSON, "Content-Length": len(body)}
                connection.request("POST", "/invocations", body[:5], headers)
                own.ask("GET", "/ping")  # The server has seen what came before this.
                server.send_signal(signal.SIGTERM)
                time.sleep(0.3)
                connection.send(body[5:])
                assert connection.getresponse().status == 200
            assert server.wait(60) == 0
        finally:
            server.kill()


def test_a_server_that_cannot_start_says_why(clinic, client, cli):
    cli("serve", clinic.folder, "--port", client.port).refused("Cannot listen", "in use")
    cli("serve", clinic.folder, "--workers", 0).refused("--workers")
    cli("serve", clinic.folder, "--keep-in", "kept").refused("--monitor-every")


def test_a_batch_with_a_data_fault_is_answered_with_a_warning(client, rows):
    sound, broken = (
        client.post(batch.to_csv(index=False), "text/csv")[1]
        for batch in (rows[:100], rows[:100].assign(age=rows["age"] * 12))
    )
    assert "warnings" not in sound and "'age' looks rescaled" in broken["warnings"][0]


@pytest.mark.slow
def test_an_answer_does_not_depend_on_who_else_asks(client, clinic):
    odd = [{"ward": "west"}, {"dose": "1,5"}, {"dose": "1.200"}, {"age": None}, {"age": "old"}]
    odd += [{"age": [1, 2]}, {"extra": 1}, {"patient": "007"}, {"dose": 1e300}, {"ward": 7}]
    bodies = [{"inputs": [ROW | {"age": 40 + n} | odd[n % 10]]} for n in range(80)]
    alone = [client.post(body) for body in bodies]
    with ThreadPoolExecutor(16) as clients:
        together = list(clients.map(client.post, bodies))
    assert {status for status, _ in alone} == {200, 400}
    for (_, expected), (_, answer) in zip(alone, together, strict=True):
        for one in expected.get("predictions", ()):
            one["confidence"] = pytest.approx(one["confidence"], abs=1e-6)
        assert answer == expected


def test_waiting_rows_share_a_batch_and_a_failed_one_sends_each_alone():
    batches = []

    async def answer(rows):
        batches.append(rows)
        return [str(1 / row).encode() for row in rows]

    async def ask():
        gatherer = Gatherer(answer)
        return [await asyncio.gather(*map(gatherer.add, rows)) for rows in ([1, 2], [4], [0, 1])]

    assert asyncio.run(ask()) == [[b"1.0", b"0.5"], [b"0.25"], [None, None]]
    assert batches == [[1, 2], [4], [0, 1]]


@pytest.mark.slow
def test_a_gathered_row_is_stored_without_its_private_columns(clinic, tmp_path):
    options = options_for(clinic.folder, watch := Watch(clinic.folder, 2, tmp_path, 10**6))
    service, sent = Service(options, options.endpoint()), ROW | {"label": "home", "phone": "555"}
    body = Body(JSON, json.dumps({"inputs": [sent | {"patient": "007"}]}).encode())
    service.answer(body)
    service.answer_rows([service.single_row(body)])
    general, gathered = (one.decoded() for one in Inbox(watch).take_batch()[0])
    pd.testing.assert_frame_equal(gathered, general)
    assert list(gathered) == [*ROW, "patient"]
