"""A pytest plugin that gives browsers to read reports in: Chromium with no network, and Firefox."""

import shutil

import pytest
from places import ROOT
from ports import unused_port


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

    def open_(content, name="report.html", fragment="", **options):
        path = tmp_path / name
        path.write_text(content, encoding="utf-8")
        options.setdefault("viewport", {"width": 1280, "height": 800})
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(10_000)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        own = (path.as_uri(), "about:blank")
        page.on("request", lambda it: it.url.partition("#")[0] in own or problems.append(it.url))
        page.goto(path.as_uri() + fragment)
        return page

    yield open_
    for context in contexts:
        context.close()
    assert problems == []


@pytest.fixture(scope="module")
def firefox():
    """Playwright drives only its own build of Firefox, so Selenium drives the system's."""
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    assert program, "These tests need firefox on PATH. On Debian: apt-get install firefox-esr."
    from selenium import webdriver

    options = webdriver.FirefoxOptions()
    options.binary_location = program
    options.add_argument("-headless")
    # A proxy that is not there keeps the browser's own services off the network.
    for name, value in {"type": 1, "ssl": "127.0.0.1", "ssl_port": unused_port()}.items():
        options.set_preference(f"network.proxy.{name}", value)
    service = webdriver.FirefoxService(str(ROOT / ".tools/geckodriver/bin/geckodriver"))
    with webdriver.Firefox(options, service) as driver:
        driver.set_window_size(1280, 900)
        yield driver
