import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.playground.page import KEEP_WHAT_IS_SENT, set_knobs
from tests.scripted import scripted_model
from tests.serving import serve

FLAGS = ["--disable-gpu", "--disable-quic"]  # Playwright turns off background networking by itself.
DESKTOP = {"width": 1360, "height": 860}


def launch(playwright):
    """TRIMTAB_FIREFOX is a stock Firefox's path. Playwright 1.61 drives ESR 153; 1.66 sends a command that it lacks."""
    if firefox := os.environ.get("TRIMTAB_FIREFOX"):
        return playwright.firefox.launch(executable_path=firefox, channel="moz-firefox")
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "these tests need chromium on PATH"
    as_users_have_it = ["--disable-back-forward-cache"]
    return playwright.chromium.launch(executable_path=path, args=FLAGS, ignore_default_args=as_users_have_it)


@pytest.fixture(scope="module")
def tab():
    """Shared, since a new one costs more than most tests; but not for the session, since it holds the event loop."""
    with sync_playwright() as playwright:
        tab = launch(playwright).new_page(reduced_motion="reduce")
        tab.add_init_script(KEEP_WHAT_IS_SENT)
        yield tab


@pytest.fixture
def visit(tab):
    """Opens the playground. A script error, or anything that the content policy blocks, fails the test."""
    troubles = []
    watchers = {
        "pageerror": lambda error: troubles.append(error),
        "console": lambda line: "Content Security Policy" in line.text and troubles.append(line.text),
    }

    def opened(url):
        tab.set_viewport_size(DESKTOP)
        tab.goto(url)
        return tab

    for event, watcher in watchers.items():
        tab.on(event, watcher)
    yield opened
    tab.unroute_all()
    tab.evaluate("sessionStorage.clear()")
    for event, watcher in watchers.items():
        tab.remove_listener(event, watcher)
    assert not troubles


@pytest.fixture
def model():
    with scripted_model(None, infill=True) as model:
        yield model


@pytest.fixture
def page(model, visit):
    with serve(model) as url:
        page = visit(url)
        set_knobs(page, max_output_tokens=12)
        yield page
