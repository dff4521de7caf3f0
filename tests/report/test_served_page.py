"""`acclimate label`: its page in a browser, and the server behind it."""

import http.client
import json
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import pandas as pd
import pytest
from browsing import NAMES, assert_fits
from number_samples import houses
from playwright.sync_api import expect
from samples import blob_tables

import acclimate
from acclimate.labels import server
from acclimate.store.labels import LabelRecord
from acclimate.store.run import Run

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)  # A loaded machine may need far more than the usual 5 s.


@pytest.fixture
def copied(table_run, tmp_path):
    return shutil.copytree(table_run, tmp_path / "run")


@pytest.fixture
def serve(monkeypatch):
    """Calls `acclimate.label`, which then returns its address instead of waiting for Ctrl-C."""
    with ExitStack() as running:
        addresses = []

        def start(page, port, _):
            addresses.append(running.enter_context(server.serving(page, port)))

        monkeypatch.setattr(server, "serve_until_stopped", start)
        yield lambda run, **options: acclimate.label(run, **options) or addresses[-1]


def stored(run):
    return LabelRecord(Run(run)).target


def ask(address, method, path, body=None, token=None, **headers):
    url = urlsplit(address)
    query = url.query if token is None else f"token={token}"
    with closing(http.client.HTTPConnection(url.hostname, url.port, timeout=60)) as connection:
        joint = "&" if "?" in path else "?"
        connection.request(method, path + joint + query, body and json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def wait_until_idle(page):
    """Wait until every key and tap has had its turn, and the findings are for the latest label."""
    page.wait_for_function("() => !waitingTurns && !isMeasuring", timeout=60_000)


def expect_count(page, count):
    wait_until_idle(page)
    expect(page.locator("#status")).to_have_text(re.compile(rf"^{count} labelled"))


def label_rows(page, truth, until, start=0, most=200):
    """Type each row's true label, which `truth` gives by the note on it, up to that headline."""
    for count in range(start, start + most):
        expect_count(page, count)
        if until in page.inner_text("#findings h2"):
            return count
        page.keyboard.type(f"{truth(page.inner_text('#item .note'))}\n")
    raise AssertionError(page.inner_text("#findings"))


def by_id(frame):
    return lambda note: frame["label"][int(note.split()[-1])]


def test_from_unsure_to_a_clear_verdict_and_an_updated_model(copied, tables, serve, page):
    page.set_viewport_size({"width": 390, "height": 720})
    page.goto(serve(copied))
    expect_count(page, 0)
    assert page.is_disabled("#update") and page.is_disabled("#next")
    count = label_rows(page, by_id(pd.read_csv(tables[1])), "Enough labels: adapting helped")
    assert 20 <= count <= 40 and "Gain over the source-only model" in page.inner_text("#findings")
    assert_fits(page)
    page.set_viewport_size({"width": 1280, "height": 720})
    assert_fits(page)
    page.set_viewport_size({"width": 390, "height": 720})
    assert acclimate.load(copied).summary["verdict"] == "helped"
    kinds = list(stored(copied).sampling.values())
    assert kinds == ["typical"] * 10 + ["random"] * (count - 10)

    page.click("#update")
    expect(page.locator("#choice")).to_contain_text("updated model")
    updated = acclimate.load(copied.with_name("run-updated")).summary
    assert (updated["update"]["labels"], updated["cross_validated"]) == (count, count - 10)


def test_undo_correction_cannot_tell_and_a_new_class_reach_the_run(copied, serve, page):
    acclimate.audit(copied, size=12)
    ids, classes = stored(copied).samples["audit"], acclimate.load(copied).classes
    page.goto(serve(copied))
    expect_count(page, 0)
    page.keyboard.type("12?")
    page.keyboard.type(f"q{NAMES['bar']}\n")  # Stray letters and Enter give no label.
    expect_count(page, 3)
    page.fill("#search", NAMES["bar"])
    page.click("#add")
    page.keyboard.type("3")
    expect_count(page, 5)
    page.click("#undo")
    expect_count(page, 4)
    for _ in range(4):
        page.keyboard.press("ArrowLeft")
    page.keyboard.type("4")
    expect(page.locator("#status")).to_have_text(f"4 labelled. Last: {classes[3]}")
    wanted = [classes[3], classes[1], "(cannot tell)", NAMES["bar"]]
    assert stored(copied).answers == dict(zip(ids, wanted, strict=False))

    page.reload()
    expect(page.locator("#item .note")).to_have_text(f"id {ids[4]}")
    assert NAMES["bar"] in page.inner_text("#choices")
    result = acclimate.audit(copied, labels=pd.DataFrame({"id": ids[5:6], "label": classes[0]}))
    assert (result["labelled"], result["cannot_tell"]) == (4, 1)
    assert stored(copied).given[ids[0]] == classes[3] and ids[4] not in stored(copied).answers


def test_a_second_tab_replaces_no_label_unseen(copied, serve, page):
    second, address = page.context.new_page(), serve(copied)
    for tab in (page, second):
        tab.goto(address)
        expect_count(tab, 0)
    page.keyboard.type("1")
    expect_count(page, 1)
    second.keyboard.type("2")
    wait_until_idle(second)
    expect(second.locator("#message")).to_contain_text("another tab")
    first = dict(stored(copied).given)
    second.keyboard.type("2")
    expect(second.locator("#undo")).to_be_enabled()
    assert stored(copied).given != first
    second.keyboard.press("Control+z")
    expect(second.locator("#undo")).to_be_disabled()
    assert stored(copied).given == first


def test_a_label_typed_into_the_file_earlier_gives_way_to_the_pages(copied, serve):
    sheet = pd.read_csv(acclimate.audit(copied, size=12)["sheet"])
    address = serve(copied)
    sheet.assign(label="cat").to_csv(copied / "audit.csv", index=False)
    ask(address, "POST", "/label", {"id": "0-0", "label": "dog"})
    acclimate.audit(copied, labels=copied / "audit.csv")
    assert list(stored(copied).given.values()) == ["dog", *["cat"] * 11]


def test_a_tiny_target_is_labelled_to_its_end(tables, serve, page, tmp_path):
    run = acclimate.adapt(tables[0], blob_tables()[1][:14], tmp_path / "run", quiet=True).folder
    page.goto(serve(run))
    expect_count(page, 0)
    page.keyboard.type("1" * 15)
    expect_count(page, 14)
    expect(page.locator("#findings h2")).to_contain_text("Enough labels")
    expect(page.locator("#item")).to_have_text("Every item has a label.")


def test_quick_taps_all_count_and_no_name_of_a_file_is_sent(run, serve, browser, tmp_path):
    address = serve(run := shutil.copytree(run, tmp_path / "run"))
    with closing(browser.new_context(has_touch=True)) as context:
        (page := context.new_page()).goto(address)
        expect_count(page, 0)
        page.wait_for_selector("#item img")
        box = page.locator("#choices button").first.bounding_box()
        for _ in range(6):
            page.touchscreen.tap(box["x"] + 10, box["y"] + 10)
        expect_count(page, 6)
        assert len(stored(run).given) == 6 and ".png" not in page.content()


def test_numbers_are_read_as_meant_and_none_is_lost(serve, page, tmp_path):
    target = houses(60, 1).drop(columns="label")
    run = acclimate.adapt(houses(120), target, tmp_path / "run", quiet=True).folder
    page.goto(serve(run))
    expect_count(page, 0)
    page.keyboard.type("250,000\n250.000\n1.250.000,5\n12,5\nmany\n")
    expect(page.locator("#message")).to_contain_text("not a number")
    page.fill("#search", "7")
    page.click("#back")
    expect(page.locator("#status")).to_have_text("5 labelled, showing 4. Last: 7")
    page.evaluate("inTurn(() => new Promise((resume) => Object.assign(window, { resume })))")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    page.keyboard.type("8")  # The moves are still waiting, as on a slow machine.
    page.evaluate("resume()")
    wait_until_idle(page)
    expect(page.locator("#status")).to_have_text("5 labelled. Last: 7")
    expect(page.locator("#search")).to_have_value("8")
    page.reload()
    # The 8 is sent while the page unloads, so it may arrive after the new page has asked.
    page.wait_for_function(
        "() => (refresh(), store.items.filter(({ label }) => label).length === 6)", polling=100
    )
    expect_count(page, 6)
    assert list(map(float, stored(run).given.values())) == [250_000, 250_000, 1250000.5, 12.5, 7, 8]


def test_harm_is_confirmed_though_the_runs_accuracy_is_vague(copied, tables, serve, page, tmp_path):
    run, target = Run(copied), pd.read_csv(tables[1])
    run.write_summary(run.summary().changed(estimated_accuracy=0.6, estimated_interval=(0.2, 1)))
    batch = target.sample(frac=1, random_state=0, ignore_index=True)
    batch.loc[::2, "label"] = "(other)"
    batch.to_csv(tmp_path / "whole.csv", index=False)
    whole = acclimate.monitor(copied, tmp_path / "whole.csv", quiet=True)
    assert whole["harm"] == "unknown" and whole["more_run_labels"] > 0
    assert "of the run's own target" in whole["reasons"][-1]

    page.goto(serve(copied, batch="whole.csv"))
    expect(page.locator("#item")).to_contain_text("from the run's own target")
    assert label_rows(page, by_id(target), "Enough labels: harm is confirmed") >= 20
    (entry,) = json.loads((copied / "monitoring.json").read_text())["batches"]
    assert (entry["harm"], entry["status"]) == ("confirmed", "update")


def test_a_batchs_labels_update_the_model_for_it(copied, serve, page, tmp_path):
    batch = blob_tables()[0]
    batch.drop(columns="label").to_csv(tmp_path / "may.csv", index=False)
    acclimate.monitor(copied, tmp_path / "may.csv", quiet=True)
    page.goto(serve(copied, batch="may.csv"))
    for count in range(5):
        expect_count(page, count)
        page.keyboard.type(f"{by_id(batch)(page.inner_text('#item .note'))}\n")
    expect_count(page, 5)
    page.click("#update")
    page.wait_for_selector("#choice", timeout=60_000)
    updated = copied.with_name("run-updated")
    assert len(stored(updated).given) == 5
    assert Run(updated).record()["target"] == str(tmp_path / "may.csv")


def test_only_the_users_own_page_is_answered(copied, serve):
    address, label = serve(copied), {"id": "0-0", "label": "cat"}
    assert urlsplit(address).hostname == "127.0.0.1" and ask(address, "GET", "/")[0] == 200
    for path in ("/", "/item?id=0-0", "/findings", "/report", "/update"):
        assert ask(address, "GET", path, token="é".encode().hex())[0] == 403
    for foreign in ({"token": ""}, {"Host": "rebound.example"}, {"Origin": "http://127.0.0.1:1"}):
        assert ask(address, "POST", "/label", label, **foreign)[0] == 403
    for faulty in ({"id": "0-90"}, {"id": "0--1"}, {"id": "7-0"}, {"label": "kat"}, {"label": 3}):
        assert ask(address, "POST", "/label", label | faulty)[0] == 400
    assert not stored(copied).answers


def test_the_command_prints_its_address_and_a_kill_loses_nothing(copied, cli):
    command = [sys.executable, "-m", "acclimate", "label", copied, "--no-browser"]
    for ending, places in ((signal.SIGKILL, range(12)), (signal.SIGTERM, range(12, 21))):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                address = process.stdout.readline().strip()
                for place in places:
                    label = {"id": f"0-{place}", "label": "cat"}
                    assert ask(address, "POST", "/label", label)[0] == 200
                port = urlsplit(address).port
                cli("label", copied, "--port", port).refused("Choose another --port")
            finally:
                process.send_signal(ending)
            said = process.stdout.read()
    assert process.returncode == 0 and "from your 21 labels" in said
    assert acclimate.load(copied).summary["audit"]["labelled"] == 21


def test_the_first_picture_needs_no_library_that_is_slow_to_load(run, tmp_path):
    script = """import sys, pathlib, acclimate.pipeline.labelling as l
question = l.DidAdaptingHelp(l.Run(pathlib.Path(sys.argv[1])))
assert "<img" in question.queues[0].card(0) and question.findings().tone == "open"
assert not {"torch", "sklearn", "matplotlib"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script, shutil.copytree(run, tmp_path / "a")], check=True)


def test_what_cannot_be_labelled_is_named(cli, copied, tmp_path):
    cli("label", tmp_path / "none").refused("does not exist")
    cli("label", copied, "--batch", "may").refused("no batch named 'may'")
    acclimate.monitor(copied, blob_tables()[1], name="may", quiet=True)
    cli("label", copied, "--batch", "may").refused("in memory")
    record = json.loads((copied / "run.json").read_text())
    (copied / "run.json").write_text(json.dumps(record | {"target": str(tmp_path / "gone.csv")}))
    cli("label", copied).refused("gone.csv")
