"""The report and the labelling page, in headless Chromium."""

import io
import os
import shutil
import wave

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright
from samples import TINY, shape_images, write_folder

import acclimate
from acclimate.report.html import data_uri, write_page

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium")
pytestmark = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("REQUIRE_BROWSER"),
    reason="needs chromium on PATH, or CHROMIUM",
)
NAMES = {"bar": "<img src=x onerror=alert(1)>", "box": "=1+1", "pillar": 'a, "b" & $c$'}


@pytest.fixture(scope="module")
def run(tmp_path_factory, drawing):
    root = tmp_path_factory.mktemp("pages")
    for name, seed in (("source", 0), ("target", 1)):
        images, shapes = shape_images(30, seed, shifted=bool(seed))
        write_folder(root / name, images, np.vectorize(NAMES.get)(shapes))
    with drawing():
        acclimate.adapt(root / "source", root / "target", root / "run", overrides=TINY)
    return root / "run"


@pytest.fixture(scope="module")
def browser():
    assert CHROMIUM, "REQUIRE_BROWSER is set, but there is no chromium on PATH or in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    context, trouble = browser.new_context(offline=True), []
    context.on("dialog", lambda dialog: trouble.append(dialog) or dialog.dismiss())
    context.on("weberror", trouble.append)
    context.on(
        "request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or trouble.append(r)
    )
    yield context.new_page()
    context.close()
    assert not trouble


@pytest.fixture
def sampled(table_run, tmp_path):
    run = shutil.copytree(table_run, tmp_path / "run")
    acclimate.audit(run, size=12)
    return run


def saved(page, path):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path)
    return pd.read_csv(path)


def expect_status(page, text):
    expect(page.locator("#status")).to_contain_text(text)


def test_the_report_is_whole_and_names_stay_text(cli, run, page):
    cli("evaluate", run, run.parent / "target", ok=True)
    page.goto((run / "report.html").as_uri())
    assert page.locator("section").first.get_attribute("id") == "verdict"
    assert "Measured accuracy on target" in page.inner_text(".accuracy")
    for part in ("#shares", "#evaluation"):
        assert all(name in page.inner_text(part) for name in NAMES.values())
    assert page.locator("img[alt='Training curves']").count() == 3
    assert page.locator("img[alt^='Source and target items']").count() == 1
    assert page.locator("figure img").count() >= 18
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    cells = pd.read_csv(run / "predictions.csv")[["id", "label"]].stack()
    assert cells.str.startswith("'=1+1/").any() and not cells.str.startswith("=").any()


def test_a_tables_report_shows_its_shifted_columns_and_its_rows(table_run, tables, page):
    page.goto((table_run / "report.html").as_uri())
    source, target = (pd.read_csv(path).drop(columns="label") for path in tables)
    moves = (source.mean() - target.mean()).abs() / source.std()
    assert moves.idxmax() in page.locator("#columns td:first-child").all_inner_texts()[:3]
    _, place, *cells = page.locator(".rows tr").nth(1).locator("td").all_inner_texts()
    position = int(place.split()[0])
    assert f"data row {position + 1}" in place
    assert list(map(float, cells)) == pytest.approx(target.iloc[position].tolist())


def test_labelling_by_click_and_key_saves_a_sheet_that_audit_scores(run, page, tmp_path):
    acclimate.audit(run, size=30)
    ids = pd.read_csv(run / "audit.csv")["id"]
    page.goto((run / "audit.html").as_uri())
    classes = acclimate.load(run).classes
    for number, name in enumerate(ids):
        choice = classes.index(name.removeprefix("'").split("/")[0])
        if number == 10:
            page.reload()  # Labels so far survive.
        if number < 3:
            page.locator("#choices button").nth(choice).click()
        else:
            page.keyboard.press(str(choice + 1))
    assert "30 labelled" in page.inner_text("#status")
    assert saved(page, tmp_path / "audit.csv")["id"].tolist() == ids.tolist()
    page.set_input_files("#load", tmp_path / "audit.csv")
    expect(page.locator("#message")).to_have_text("Loaded 30 labels from audit.csv.")
    expected = acclimate.load(run).evaluate(run.parent / "target")["accuracy"]
    assert acclimate.audit(run, labels=tmp_path / "audit.csv")["accuracy"] == pytest.approx(
        expected
    )


def test_a_saved_file_is_loaded_and_a_larger_sample_skips_what_is_done(sampled, page, tmp_path):
    page.goto((sampled / "audit.html").as_uri())
    assert page.locator("#item dt").count() == 12
    page.keyboard.type("12341")
    sheet = saved(page, tmp_path / "part.csv")
    page.evaluate("localStorage.clear()")
    page.reload()
    sheet.assign(target="data-0123").to_csv(tmp_path / "foreign.csv", index=False)
    page.set_input_files("#load", tmp_path / "foreign.csv")
    expect(page.locator("#message")).to_contain_text("another run")
    sheet[::-1].to_csv(tmp_path / "excel.csv", index=False, sep=";", encoding="utf-8-sig")
    page.set_input_files("#load", tmp_path / "excel.csv")
    expect_status(page, "Item 6 of 12, 5 labelled")
    page.keyboard.type("2222222")
    saved(page, tmp_path / "all.csv")
    acclimate.audit(sampled, labels=tmp_path / "all.csv")
    acclimate.audit(sampled, labels=sheet[:1].assign(label="fox"))  # Newer than the browser's.

    acclimate.audit(sampled, size=15)
    page.reload()
    expect_status(page, "Item 13 of 15, 12 labelled, 3 left")
    page.keyboard.type("333")
    assert saved(page, tmp_path / "more.csv")["label"][:2].tolist() == ["fox", "dog"]
    assert acclimate.audit(sampled, labels=tmp_path / "more.csv")["labelled"] == 15


def test_two_tabs_share_their_labels_and_a_double_click_gives_one(sampled, page):
    second = page.context.new_page()
    for tab in (page, second):
        tab.goto((sampled / "audit.html").as_uri())
    page.keyboard.type("111")
    expect_status(second, "3 labelled")
    for _ in range(5):
        second.keyboard.press("ArrowRight")
    second.locator("#choices button").first.dblclick()
    expect_status(page, "4 labelled")
    page.reload()
    expect_status(page, "Item 4 of 12, 4 labelled")
    assert page.is_hidden("#warning")


def test_a_browser_that_refuses_storage_is_warned_of(sampled, page, tmp_path):
    page.add_init_script("Storage.prototype.setItem = () => { throw new Error('refused') }")
    page.goto((sampled / "audit.html").as_uri())
    assert page.is_visible("#warning")
    page.keyboard.type("12")
    assert saved(page, tmp_path / "a.csv")["label"].count() == 2


def test_searching_many_classes_and_showing_each_kind_of_item(page, tmp_path):
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(8000))
    cards = [
        {"cells": [[f"c{n}", "1"] for n in range(128)]},
        {"text": NAMES["bar"]},
        {"audio": data_uri(sound.getvalue(), "audio/wav")},
    ]
    sample = {
        "target": "data-0",
        "file": "audit.csv",
        "items": [{"id": str(n), "label": None} for n in range(3)],
        "classes": ["Anchor bolt", "Bolt", "Bolt cutter", *(f"part {n}" for n in range(40))],
    }
    values = {"name": "run", "teaching": False, "command": ""}
    write_page(tmp_path / "audit.html", "audit.html", sample=sample, cards=cards, **values)
    page.goto((tmp_path / "audit.html").as_uri())
    assert page.locator("#item dt").count() == 128
    page.keyboard.type("bolt\n")
    assert page.inner_text("#item") == NAMES["bar"]
    page.click("text=Anchor bolt")
    page.wait_for_function("() => document.querySelector('#item audio').duration === 0.5")
    page.keyboard.type("washer")  # The search box has the focus again.
    page.click("#add")
    labels = saved(page, tmp_path / "a.csv")["label"].tolist()
    assert labels == ["Bolt", "Anchor bolt", "new: washer"]
