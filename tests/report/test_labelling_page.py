"""The labelling page that is opened as a file, in a browser."""

import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
from browsing import NAMES, assert_fits
from playwright.sync_api import expect
from samples import blob_tables

import acclimate
from acclimate.labels.label_files import LabelFiles, is_named_as_drawn
from acclimate.modalities.reading import read
from acclimate.store import migrate
from acclimate.store.labels import LabelRecord
from acclimate.store.run import Run

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)  # A loaded machine may need far more than the usual 5 s.
MANY = ["Anchor bolt", "Bolt", "headphones", "wing_nut", *(f"part {n}" for n in range(40))]


@pytest.fixture
def sampled(table_run, tmp_path):
    run = shutil.copytree(table_run, tmp_path / "run")
    acclimate.audit(run, size=12)
    return run


@pytest.fixture(scope="module")
def files(table_run, tmp_path_factory):
    run = Run(shutil.copytree(table_run, tmp_path_factory.mktemp("pages") / "run"))
    return LabelFiles.of_target(run, LabelRecord(run).target)


@pytest.fixture
def open_page(files, page):
    """Opens a page for any input, which need not suit the run."""

    def opened(given, kind, classes=("yes", "no")):
        files.render_page("audit", read(given, labelled=False, like=kind), list(classes))
        page.goto(files.path("audit", ".html").as_uri())
        return page

    return opened


def assert_fits_laptop_and_phone(page):
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 720})
        assert_fits(page)


def saved(page, path):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path)
    return pd.read_csv(path)


def expect_status(page, text):
    expect(page.locator("#status")).to_contain_text(text)


def test_labelling_by_click_and_key_saves_a_sheet_that_audit_scores(run, page, tmp_path):
    target, run = run.parent / "target", shutil.copytree(run, tmp_path / "run")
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
    expect_status(page, "All 30 labelled")
    assert saved(page, tmp_path / "audit.csv")["id"].tolist() == ids.tolist()
    page.set_input_files("#load", tmp_path / "audit.csv")
    expect(page.locator("#message")).to_have_text("Loaded 30 labels from audit.csv.")
    expected = acclimate.load(run).evaluate(target)["accuracy"]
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
    expect_status(page, "Item 13 of 15, 12 labelled")
    page.keyboard.type("333")
    assert saved(page, tmp_path / "more.csv")["label"][:2].tolist() == ["fox", "dog"]
    assert acclimate.audit(sampled, labels=tmp_path / "more.csv")["labelled"] == 15


def test_two_tabs_share_their_labels_and_a_double_click_gives_one(sampled, page):
    second = page.context.new_page()
    # Its clock stands still, so that a double click is quick even on a loaded machine.
    second.add_init_script("Object.defineProperty(Event.prototype, 'timeStamp', { value: 1000 })")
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


def test_another_run_on_the_same_target_starts_blank(tables, page, tmp_path):
    source, target = blob_tables()
    target[:12].to_csv(tmp_path / "target.csv", index=False)
    for name, labels in (("first", source["label"]), ("second", source["label"].to_numpy()[::-1])):
        given = source.assign(label=labels)
        acclimate.adapt(given, tmp_path / "target.csv", tmp_path / name, quiet=True)
        acclimate.audit(tmp_path / name, size=12)
        page.goto((tmp_path / name / "audit.html").as_uri())
        expect_status(page, "Item 1 of 12, 0 labelled")
        page.keyboard.type("123")
        saved(page, tmp_path / f"{name}.csv")
    for file in (tmp_path / "first.csv", tmp_path / "first/audit.csv"):
        with pytest.raises(acclimate.AcclimateError, match="same items, but was drawn by a run"):
            acclimate.audit(tmp_path / "second", labels=file)


def test_a_correction_after_scoring_survives_a_reload(sampled, page, tmp_path):
    page.goto((sampled / "audit.html").as_uri())
    page.keyboard.type("1")
    first = saved(page, tmp_path / "first.csv")
    acclimate.audit(sampled, labels=tmp_path / "first.csv")
    page.keyboard.press("ArrowLeft")
    page.keyboard.type("2")
    page.reload()
    second = saved(page, tmp_path / "second.csv")
    assert second["label"][0] == acclimate.load(sampled).classes[1] != first["label"][0]

    for name in ("second.csv", "first.csv"):  # The older file undoes nothing.
        acclimate.audit(sampled, labels=tmp_path / name)
        page.reload()
    assert saved(page, tmp_path / "third.csv")["label"][0] == second["label"][0]

    page.keyboard.press("ArrowLeft")
    page.keyboard.type("1")  # The user may still go back to the first.
    saved(page, tmp_path / "fourth.csv")
    acclimate.audit(sampled, labels=tmp_path / "fourth.csv")
    assert list(LabelRecord(Run(sampled)).target.given.values()) == [first["label"][0]]


def test_an_older_file_that_was_never_scored_undoes_no_correction(sampled, page, tmp_path):
    page.goto((sampled / "audit.html").as_uri())
    page.keyboard.type("1")
    saved(page, tmp_path / "older.csv")
    page.keyboard.press("Control+z")
    page.keyboard.type("2")
    newer = saved(page, tmp_path / "newer.csv")
    for name in ("newer.csv", "older.csv"):
        acclimate.audit(sampled, labels=tmp_path / name)
    assert list(LabelRecord(Run(sampled)).target.given.values()) == [newer["label"][0]]


def test_labels_in_the_browser_follow_a_renamed_run_and_an_earlier_page(sampled, page):
    page.goto((sampled / "audit.html").as_uri())
    page.keyboard.type("12")
    name = migrate.browser_name(sampled, Run(sampled).record()["data"], None)
    key = f"acclimate-audit-v3-{name}-{pd.read_csv(sampled / 'audit.csv')['id'][2]}"
    page.evaluate("""(key) => localStorage.setItem(key, '{"label":"cat","replaces":[]}')""", key)
    page.reload()
    expect_status(page, "3 labelled")
    acclimate.audit(moved := sampled.rename(sampled.with_name("renamed")), size=14)
    page.goto((moved / "audit.html").as_uri())
    expect_status(page, "Item 4 of 14, 3 labelled")


def test_the_command_names_the_file_that_was_saved_last(sampled, page, tmp_path):
    names = []
    page.goto((sampled / "audit.html").as_uri())
    for key in "12":
        page.keyboard.press("ArrowLeft")
        page.keyboard.type(key)
        assert page.is_hidden("#command")  # It would score labels that are out of date.
        with page.expect_download() as download:
            page.click("#save")
        names.append(download.value.suggested_filename)
        assert shlex.split(page.inner_text("#command"))[-2:] == ["--labels", names[-1]]
        assert_fits_laptop_and_phone(page)
    assert names[0] != names[1] and is_named_as_drawn(tmp_path / names[1])


@pytest.mark.usefixtures("sized_page")
def test_enter_picks_a_class_only_by_the_start_of_a_word(open_page, tmp_path):
    page = open_page([NAMES["bar"], "b", "c", "d"], "text", MANY)
    assert page.inner_text("#item") == NAMES["bar"]
    page.keyboard.type("bolt\nnut\n")
    page.click("text=Anchor bolt")
    page.keyboard.type("phone\n")  # A letter gives the search box the focus.
    expect_status(page, "3 labelled")
    page.click("#add")
    labels = saved(page, tmp_path / "a.csv")["label"].tolist()
    assert labels == ["Bolt", "wing_nut", "Anchor bolt", "new: phone"]


@pytest.mark.usefixtures("sized_page")
def test_a_long_text_is_whole_and_opens_at_its_beginning(open_page):
    page = open_page([f"{'Some words. ' * 600}The end {n}." for n in range(2)], "text")
    assert page.inner_text("#item").endswith("The end 0.")
    page.evaluate("window.scrollTo(0, document.body.scrollHeight)")
    page.keyboard.type("1")
    controls, item = (page.locator(part).bounding_box() for part in ("#controls", "#item"))
    assert 0 <= controls["y"] + controls["height"] <= item["y"] < 360


def test_a_rows_names_and_numbers_are_not_broken(open_page):
    row = {"number_of_emergency_visits": [1234567.891], "visits": [3], "note": [None]}
    page = open_page(pd.DataFrame(row | {f"c{n}": [0.5] for n in range(125)}), "table")
    assert page.locator("#item dd").all_inner_texts()[:3] == ["1234567.891", "3", "(empty)"]
    assert page.locator("#item dt").count() == 128
    assert_fits_laptop_and_phone(page)


def test_every_channel_of_a_series_is_drawn(open_page):
    page = open_page(np.arange(2 * 9 * 20.0).reshape(2, 9, 20), "series")
    assert page.locator("#item .lane").last.inner_text() == "channel 8: 160 to 179"
    page.wait_for_function("() => [...document.images].filter((i) => i.naturalWidth).length === 9")
    assert_fits_laptop_and_phone(page)


@pytest.mark.usefixtures("sized_page")
def test_a_clip_is_whole_and_keys_work_around_playing_it(open_page, tmp_path):
    (clips := tmp_path / "clips").mkdir()
    for number, seconds in enumerate((14, 3, 3)):
        soundfile.write(clips / f"{number}.wav", np.sin(np.arange(seconds * 8000)) / 2, 8000)
    page = open_page(clips, "sound")
    page.wait_for_function("() => document.querySelector('#item audio').duration === 14")
    is_playing = "() => document.querySelector('#item audio').played.length > 0"
    player = page.locator("#item audio")
    player.click(position={"x": 22, "y": player.bounding_box()["height"] / 2})
    page.wait_for_function(is_playing)
    expect(player).not_to_be_focused()
    page.keyboard.type("1")
    expect_status(page, "Item 2 of 3, 1 labelled")
    page.locator("#choices button").first.click()
    page.keyboard.press("Space")
    page.wait_for_function(is_playing)
    expect_status(page, "Item 3 of 3, 2 labelled")


def test_an_ambiguous_number_is_asked_about_once_and_saving_takes_a_typed_one(open_page, tmp_path):
    page = open_page(blob_tables()[1][:5], "table", classes=())
    page.keyboard.type("12,5\n1,250\n")
    expect(page.locator("#message")).to_contain_text("could mean 1250 or 1.25")
    assert_fits_laptop_and_phone(page)
    page.click("text=Label it 1250")
    page.keyboard.type("2,500\n1.250\n")
    expect_status(page, "Item 4 of 5, 3 labelled")
    page.fill("#search", "-3e2")
    assert saved(page, tmp_path / "saved.csv")["label"].tolist()[:4] == [12.5, 1250, 2500, -300]
