"""Draw the manual's pictures of the report. It needs chromium.

Run it in the folder where the tutorial, up to its audit, and the notebook example were followed.
"""

import io
import shutil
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


def main():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 900})
        page.goto(Path("run/report.html").resolve().as_uri())
        page.add_style_tag(content=WITHOUT_PATHS)
        pictures = {"report": [shot(page.locator(part)) for part in ("#verdict", "#shares")]}

        cell = acclimate.load("notebook-run")._repr_html_()
        page.set_content(cell.replace("&lt;/style&gt;", f"{WITHOUT_PATHS}&lt;/style&gt;", 1))
        pictures["notebook"] = [shot(page.frame_locator("iframe").locator("#verdict"))]
    for name, parts in pictures.items():
        side_by_side(parts).quantize(128).save(FIGURES / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
