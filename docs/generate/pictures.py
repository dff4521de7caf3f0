"""Draw the manual's pictures of the report and the labelling page. It needs chromium.

Run it in the folder where the tutorial, up to its audit, and the notebook example were followed.
"""

import csv
import io
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

import acclimate

FIGURES = Path(__file__).resolve().parents[1] / "figures"
WIDTH, MARGIN = 680, 16
WITHOUT_PATHS = "p:has(code), pre { display: none }"


def shot(element):
    return Image.open(io.BytesIO(element.screenshot())).convert("RGB")


def side_by_side(parts):
    height = max(part.height for part in parts)
    picture = Image.new("RGB", (len(parts) * WIDTH, height + 2 * MARGIN), "white")
    for place, part in enumerate(parts):
        picture.paste(part, (place * WIDTH + MARGIN, MARGIN + (height - part.height) // 2))
    return picture


def labelling_page(page):
    """The demo's target, labelled from its answers until the question is settled."""
    answers = dict(csv.reader(Path("digits/answers.csv").read_text().splitlines()))
    acclimate.adapt("digits/source.csv", "digits/target.csv", "labelled-run", quiet=True)
    command = [sys.executable, "-m", "acclimate", "label", "labelled-run", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        page.set_viewport_size({"width": 1100, "height": 640})
        page.goto(server.stdout.readline())
        while "Enough labels" not in page.inner_text("#findings"):
            page.keyboard.press(answers[page.inner_text("#item .note").split()[-1]])
            page.wait_for_timeout(300)
        picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
        server.terminate()
    return picture


def main():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 900})
        report = Path("run/report.html").read_text("utf-8")
        page.set_content(report.replace(f"{Path.cwd()}/", ""))
        page.add_style_tag(content="#verdict .note { display: none }")
        pictures = {"report": [shot(page.locator(part)) for part in ("#verdict", "#shares")]}

        cell = acclimate.load("notebook-run")._repr_html_()
        page.set_content(cell.replace("&lt;/style&gt;", f"{WITHOUT_PATHS}&lt;/style&gt;", 1))
        pictures["notebook"] = [shot(page.frame_locator("iframe").locator("#verdict"))]
        pictures = {name: side_by_side(parts) for name, parts in pictures.items()}
        pictures["label"] = labelling_page(browser.new_page())
    for name, picture in pictures.items():
        picture.quantize(256, Image.Quantize.FASTOCTREE).save(
            FIGURES / f"{name}.png", optimize=True
        )


if __name__ == "__main__":
    main()
