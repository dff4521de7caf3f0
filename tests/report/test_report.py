"""The report, in a browser."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from browsing import NAMES, assert_fits
from number_samples import houses

import acclimate
from acclimate.console import counted
from acclimate.files import read_json
from acclimate.modalities.reading import read
from acclimate.report.html import cards
from acclimate.report.page import render_report
from acclimate.report.sections import VALUES
from acclimate.store.run import Run

pytestmark = pytest.mark.slow


def test_the_report_is_whole_and_names_stay_text(cli, run, page):
    cli("evaluate", run, run.parent / "target", ok=True)
    page.goto((run / "report.html").as_uri())
    assert page.locator("section").first.get_attribute("id") == "verdict"
    assert "Measured accuracy on target" in page.inner_text(".accuracy")
    for part in ("#shares", "#evaluation"):
        assert all(name in page.inner_text(part) for name in NAMES.values())
    assert page.locator("#training svg[aria-label='Loss']").count() == 3
    assert page.locator("#maps svg").count() == 4
    assert page.locator("figure img").count() >= 18
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    cells = pd.read_csv(run / "predictions.csv")[["id", "label"]].stack()
    assert cells.str.startswith("'=1+1/").any() and not cells.str.startswith("=").any()


def test_a_tables_report_shows_its_shifted_columns_and_its_rows(table_run, tables, page):
    page.goto((table_run / "report.html").as_uri())
    source, target = (pd.read_csv(path).drop(columns="label") for path in tables)
    moves = (source.mean() - target.mean()).abs() / source.std()
    assert moves.idxmax() in page.locator("#columns td .name").all_inner_texts()[:3]
    _, place, *cells = page.locator(".rows tr").nth(1).locator("td").all_inner_texts()
    position = int(place.split()[0])
    assert f"data row {position + 1}" in place
    assert list(map(float, cells)) == pytest.approx(target.iloc[position].tolist())


def opened(page, run):
    page.goto((run / "report.html").as_uri())
    return page


def test_a_fault_costs_its_section_and_no_model(tables, tmp_path, monkeypatch, capsys, page):
    def fail(*_, **__):
        raise ZeroDivisionError("no luck")

    monkeypatch.setattr("acclimate.report.html.TOLERATED", Exception)
    for broken in ("html.cards", "figures.map_points"):
        monkeypatch.setattr(f"acclimate.report.{broken}", fail)
    monkeypatch.setitem(VALUES, "training", fail)
    run = acclimate.adapt(*tables, tmp_path / "run", quiet=True)
    assert "section 'training' could not be made. ZeroDivisionError" in capsys.readouterr().err
    assert len(run.predict(tables[1])) == run.summary["counts"]["target"]
    assert "training" in opened(page, run.folder).inner_text(".fault")
    assert page.is_visible("#verdict") and page.is_visible("#shares")


def test_texts_are_laid_out_by_column():
    body = "A body that is well over forty characters long."
    cells = {"subject": ["Hi", body], "body": ["Short", body], "channel": ["web", "mail"]}
    short, long = cards(read(pd.DataFrame(cells), labelled=False, like="text"), [0, 1], brief=True)
    assert short == {"prose": [("subject", "Hi"), ("body", "Short")], "cells": [("channel", "web")]}
    assert long == {"prose": [("subject", body), ("body", body)], "cells": [("channel", "mail")]}


@pytest.mark.parametrize(("delivered", "bold"), [("adapted", "after"), ("baseline", "before")])
def test_the_bold_label_is_the_delivered_one(table_run, tmp_path, page, delivered, bold):
    run = Run(shutil.copytree(table_run, tmp_path / "run"))
    render_report(run, run.summary().changed(delivered=delivered))
    changed = read_json(run / "report.json")["target"]["changed"]
    labels = opened(page, run.folder).locator("#changed b").all_inner_texts()
    assert changed and labels == [item[bold] for item in changed]


@pytest.mark.parametrize(("interval", "charts"), [((0.8, 0.9), 1), ((0.3, 1), 0)])
def test_no_chart_shows_an_estimate_that_is_withheld(table_run, tmp_path, page, interval, charts):
    run = Run(shutil.copytree(table_run, tmp_path / "run"))
    render_report(run, run.summary().changed(estimated_interval=interval))
    assert opened(page, run.folder).locator("#tradeoffs").count() == charts


@pytest.fixture(scope="module")
def audited(table_run, tables, tmp_path_factory):
    run = shutil.copytree(table_run, tmp_path_factory.mktemp("audited") / "run")
    drawn = pd.read_csv(acclimate.audit(run, size=30)["sheet"])[["id"]]
    labels = pd.read_csv(tables[1])["label"]
    acclimate.audit(run, labels=drawn.assign(label=labels[drawn["id"]].to_numpy()))
    return Run(run)


@pytest.fixture(scope="module")
def monitored(table_run, tables, tmp_path_factory):
    run = shutil.copytree(table_run, tmp_path_factory.mktemp("monitored") / "run")
    target = pd.read_csv(tables[1]).drop(columns="label")
    results = [
        acclimate.monitor(run, batch, name=f"customers_export {name}", quiet=True)
        for name, batch in (("June", target), ("July", target + 3 * target.std()))
    ]
    assert [result["status"] for result in results] == ["ok", "update"]
    return run, results


def test_the_first_screen_follows_the_latest_batch(monitored, sized_page):
    run, results = monitored
    page = opened(sized_page, run)
    assert page.get_attribute("#verdict", "class") == "verdict update"
    assert "latest batch" in page.inner_text("h1")
    step = page.locator("#verdict .step").first
    assert "acclimate" in step.inner_text() and step.bounding_box()["y"] < 720
    for result in results:
        assert all(reason in page.inner_text("#monitoring") for reason in result["reasons"])
    assert_fits(page)
    last_column = page.locator("#shares th").last.bounding_box()
    assert last_column["x"] + last_column["width"] <= page.viewport_size["width"]


def test_a_bad_batch_stays_on_the_first_screen_after_a_good_one(monitored, tables, tmp_path, page):
    run = shutil.copytree(monitored[0], tmp_path / "run")
    august = pd.read_csv(tables[1]).drop(columns="label")[::-1]
    assert acclimate.monitor(run, august, name="August", quiet=True)["status"] == "ok"
    assert "July needs an update" in opened(page, run).inner_text("#unresolved")
    assert page.get_attribute("#verdict", "class") == "verdict audit"


def test_the_model_its_score_and_the_next_step_come_first(table_run, sized_page):
    page = opened(sized_page, table_run)
    assert page.inner_text("h1") == "You get the adapted model"
    boxes = [page.locator(part).first.bounding_box() for part in ("#choice", ".accuracy", ".step")]
    bottoms = [box["y"] + box["height"] for box in boxes]
    assert bottoms == sorted(bottoms) and bottoms[-1] < 720


@pytest.mark.parametrize(
    ("delivered", "verdict", "tone", "title"),
    [
        ("adapted", "helped", "helped", "You get the adapted model, and it is better"),
        ("baseline", "helped", "hurt", "source-only model, but the adapted model is better"),
        ("adapted", "hurt", "hurt", "adapted model, but the source-only model is better"),
        ("baseline", "hurt", "kept", "You get the source-only model"),
    ],
)
def test_only_a_gain_that_was_delivered_is_green(audited, page, delivered, verdict, tone, title):
    render_report(audited, audited.summary().changed(delivered=delivered, verdict=verdict))
    assert opened(page, audited.folder).get_attribute("#verdict", "class") == f"verdict {tone}"
    assert page.inner_text("h1").endswith(title)
    assert ("Switch to" in page.inner_text("#verdict .step")) == (tone == "hurt")


def test_an_error_names_the_label_and_has_a_yardstick(page, tmp_path):
    source, target = (houses(150, seed).rename(columns={"label": "price"}) for seed in (0, 1))
    options = {"label_column": "price", "task": "regression", "quiet": True}
    run = acclimate.adapt(source, target, tmp_path / "run", **options).folder
    said = opened(page, run).inner_text("#verdict")
    assert "mean absolute error of 'price' on the target" in said
    stated = re.search(r"the median has a mean absolute error of ([\d,.]+) on", said)[1]
    expected = (source["price"] - source["price"].median()).abs().mean()
    assert float(stated.replace(",", "")) == pytest.approx(expected, rel=0.01)


def test_every_shifted_column_is_listed_and_those_relied_on_are_marked(page, tmp_path):
    generator = np.random.default_rng(0)
    source, target = (
        pd.DataFrame(generator.normal(shift, 1, (200, 25))).add_prefix("x") for shift in (0, 1)
    )
    run = acclimate.adapt(source.assign(label=source["x7"] > 0), target, quiet=True)
    rows = opened(page, run.folder).locator("#columns td:first-child").all_text_contents()
    marked = [row for row in rows if "relies" in row]
    assert len(rows) == 25 and marked == rows[: len(marked)]
    assert "x7 the model relies on it" in marked and len(marked) < 10


def test_counts_agree_with_their_nouns():
    counts = [counted(number, "point") for number in (0, 1, 1.3, 1200)]
    assert counts == ["0 points", "1 point", "1 point", "1,200 points"]
