"""A headless browser, as wide as a laptop and as a phone.

It is Chromium, or the Firefox that the variable FIREFOX names.
"""

import os
import shutil

import numpy as np
import pytest
from browsing import NAMES
from playwright.sync_api import sync_playwright
from samples import TINY, shape_images, write_folder

import acclimate


@pytest.fixture(scope="session")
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
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    firefox = os.environ.get("FIREFOX")
    if not (chromium or firefox):
        stop = pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip
        stop("needs chromium on PATH, or CHROMIUM")
    with sync_playwright() as playwright:
        if firefox:
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=firefox)
        else:
            yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    context, trouble = browser.new_context(), []
    context.on("dialog", lambda dialog: trouble.append(dialog) or dialog.dismiss())
    context.on("weberror", lambda error: trouble.append(error))
    local = "file:", "data:", "blob:", "http://127.0.0.1:"
    context.on("request", lambda request: request.url.startswith(local) or trouble.append(request))
    yield context.new_page()
    context.close()
    assert not trouble


@pytest.fixture(params=[1280, 390])
def sized_page(page, request):
    page.set_viewport_size({"width": request.param, "height": 720})
    return page
