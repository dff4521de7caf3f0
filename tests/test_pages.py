"""The report and the labelling page, in headless Chromium."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from samples import TINY, shape_images, write_folder

import acclimate

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH, or CHROMIUM")
NAMES = {"bar": "<img src=x onerror=alert(1)>", "box": "=1+1", "pillar": 'a, "b" & $c$'}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("pages")
    for name, seed in (("source", 0), ("target", 1)):
        images, shapes = shape_images(30, seed, shifted=bool(seed))
        write_folder(root / name, images, np.vectorize(NAMES.get)(shapes))
    return acclimate.adapt(root / "source", root / "target", root / "run", overrides=TINY).folder


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page, trouble = browser.new_page(offline=True), []
        page.on("dialog", lambda dialog: trouble.append(dialog) or dialog.dismiss())
        page.on("pageerror", trouble.append)
        page.on(
            "request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or trouble.append(r)
        )
        yield page
        browser.close()
        assert not trouble


def test_the_report_is_whole_and_names_stay_text(cli, run, page):
    cli("evaluate", run, run.parent / "target", ok=True)
    page.goto((run / "report.html").as_uri())
    assert page.locator("section").first.get_attribute("id") == "verdict"
    for part in ("#shares", "#evaluation"):
        assert all(name in page.inner_text(part) for name in NAMES.values())
    assert page.locator("img[alt='Training curves']").count() == 3
    assert page.locator("figure img").count() >= 18
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    cells = pd.read_csv(run / "predictions.csv")[["id", "label"]].stack()
    assert cells.str.startswith("'=1+1/").any() and not cells.str.startswith("=").any()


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
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(tmp_path / "audit.csv")
    assert pd.read_csv(tmp_path / "audit.csv")["id"].tolist() == ids.tolist()
    expected = acclimate.load(run).evaluate(run.parent / "target")["accuracy"]
    assert acclimate.audit(run, labels=tmp_path / "audit.csv")["accuracy"] == pytest.approx(
        expected
    )
