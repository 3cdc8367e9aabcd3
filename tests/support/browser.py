"""A pytest plugin that gives a Chromium with no network, to read reports in."""

import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, no other test could start an event loop."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "These tests need chromium on PATH. On Debian: apt-get install chromium."
    # Imported late, since every run of the tests loads this plugin, even where it is not installed.
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a file's content. The test fails if the page logs, throws or asks for anything."""
    contexts, problems = [], []

    def open_(content, name="report.html", **options):
        path = tmp_path / name
        path.write_text(content, encoding="utf-8")
        options.setdefault("viewport", {"width": 1280, "height": 800})
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(10_000)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("request", lambda each: each.url == path.as_uri() or problems.append(each.url))
        page.goto(path.as_uri())
        return page

    yield open_
    for context in contexts:
        context.close()
    assert problems == []
