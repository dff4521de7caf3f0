"""Draw docs/figures/report.png from the tutorial's audited run. It needs chromium."""

import io
import shutil
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

WIDTH, MARGIN = 680, 16

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": WIDTH, "height": 900})
    page.goto((Path(sys.argv[1]) / "report.html").resolve().as_uri())
    page.add_style_tag(content="p:has(code) { display: none }")  # They hold local paths.
    parts = [
        Image.open(io.BytesIO(page.locator(part).screenshot())) for part in ("#verdict", "#shares")
    ]

height = max(part.height for part in parts)
picture = Image.new("RGB", (2 * WIDTH, height + 2 * MARGIN), "white")
for place, part in enumerate(parts):
    picture.paste(part, (place * WIDTH + MARGIN, MARGIN + (height - part.height) // 2))
picture.quantize(128).save(Path(__file__).parents[1] / "docs/figures/report.png", optimize=True)
