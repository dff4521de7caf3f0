"""`acclimate label` in a browser, from `adapt` to an updated model: how long the user waits."""

import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.request import urlopen

import numpy as np
import pandas as pd
from draws import labels_of, write_part
from playwright.sync_api import sync_playwright
from saved import Table, save
from suites import parser, timed_adapt

from acclimate.labels.sampling import audit_plan
from acclimate.store.labels import LabelRecord
from acclimate.store.run import Run

CASES = {
    "Photos": ("wild/images/aerial_scenes", "merced", "rsscn", 200),
    "Table": ("gas", "batch1.csv", "batch6.csv", 2000),
    "Texts": ("wild/text/newsgroups", "groups_a.csv", "groups_b.csv", 300),
    "Series": ("wild/signals/activity_positions", "left_leg.npz", "left_arm.npz", 600),
    "Numbers": (
        "wild/regression/tablets",
        "instrument_1_set_a.csv",
        "instrument_2_set_b.csv",
        500,
    ),
    "Large table": ("wild/tables/covertype", "comanche.csv", "rawah.csv", 200_000),
}
"""Each one's folder, source and target, and the target's size. A small table is repeated."""
MOST_LABELS, KILLED_AFTER, SECONDS_TO_LOOK = 80, 15, 0.3
TIMER = """() => {
  window.waits = [];
  let pressed;
  addEventListener("keydown", (event) => (pressed = event.timeStamp), true);
  const onChange = () => pressed && waits.push(performance.now() - pressed);
  new MutationObserver(onChange).observe(document.getElementById("item"), { childList: true });
}"""


def inputs(data, case, folder):
    home, *names, size = case
    source, target = (folder / name for name in names)
    for name, part in zip(names, (source, target), strict=True):
        order = np.random.default_rng(0).permutation(len(labels_of(data / home / name)))
        is_repeated = part == target and size > 10 * len(order)
        if not part.exists():
            write_part(
                data / home / name, np.resize(order, size) if is_repeated else order[:size], part
            )
    return source, target


def answers(run, target):
    """The true labels, in the order in which the page asks for them."""
    plan = audit_plan(run, LabelRecord(run).target)
    ids = pd.Series(plan.ids[plan.order])
    return list(
        ids.str.split("/").str[0] if target.is_dir() else labels_of(target)[ids.astype(int)]
    )


@contextmanager
def started(run, page):
    """Yield the seconds until it answers and until the first item is shown. Then kill it."""
    command = [sys.executable, "-m", "acclimate", "label", run.folder, "--no-browser"]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            urlopen(address := server.stdout.readline().strip()).close()
            seconds = [time.monotonic() - began]
            page.goto(address)
            page.wait_for_selector("#item > *")
            seconds.append(time.monotonic() - began)
            page.evaluate(TIMER)
            yield seconds
        finally:
            server.kill()


def label(page, labels):
    """Give the labels until it is settled. Returns the milliseconds before each next item."""
    for count, one in enumerate(labels, 1):
        page.fill("#search", str(one))
        page.keyboard.press("Enter")
        page.wait_for_function(f"() => waits.length === {count}")
        time.sleep(SECONDS_TO_LOOK)
        if page.inner_text("#findings").startswith("Enough labels"):
            break
    return page.evaluate("waits")


def measure(run, target, page):
    with started(run, page) as first:
        labels = answers(run, target)[:MOST_LABELS]
        waits = label(page, labels[:KILLED_AFTER])
    with started(run, page) as again:
        waits += label(page, labels[KILLED_AFTER:])
        assert len(LabelRecord(run).target.given) == len(waits)
        finding, began = page.inner_text("#findings h2"), time.monotonic()
        page.click("#update")
        page.wait_for_selector("#verdict", timeout=300_000)
        updating = time.monotonic() - began
    speeds = (round(np.quantile(waits, share)) for share in (0.5, 0.95, 1))
    return [*first, *again, *speeds, len(waits), finding, updating]


def main():
    options, rows = parser(__doc__).parse_args(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for title, case in CASES.items():
            source, target = inputs(options.data, case, folder := options.out / "page" / title)
            timed_adapt(folder / "adapted", source, target)
            for old in folder.glob("run*"):
                shutil.rmtree(old)
            run = Run(shutil.copytree(folder / "adapted", folder / "run"))
            size = f"{run.summary().counts.target:,}"
            rows.append([title, size, *measure(run, target, browser.new_page())])
    columns = ["Data", "Target items", "First start: server, s", "First start: item, s"]
    columns += ["Later start: server, s", "Later start: item, s"]
    columns += ["Next item: median, ms", "95th percentile, ms", "Slowest, ms"]
    columns += ["Labels", "The page then says", "Update, s"]
    save("labelling_page", [Table("", columns, rows)])


if __name__ == "__main__":
    main()
