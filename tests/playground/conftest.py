import shutil

import pytest

# Playwright turns off Chromium's background networking by itself.
FLAGS = ["--disable-gpu", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    """Not for the session, since Playwright holds this thread's event loop while it lives."""
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def visit(browser):
    """Opens the playground. A script error, a breach of the content policy or a request elsewhere fails the test."""
    contexts, troubles = [], []

    def opened(url, **options):
        contexts.append(browser.new_context(**{"viewport": {"width": 1360, "height": 860}} | options))
        page = contexts[-1].new_page()
        page.on("pageerror", troubles.append)
        page.on("request", lambda request: request.url.startswith(url) or troubles.append(request.url))
        page.on("console", lambda line: "Content Security Policy" in line.text and troubles.append(line.text))
        page.goto(url)
        return page

    yield opened
    for context in contexts:
        context.close()
    assert not troubles
