"""The reports of a process that was watched from outside."""

import csv
import io

import pytest
from playwright.sync_api import expect

from leakhunt._internal.model.recording import Frame, Manifest, Recording, Run, Running, Watch
from leakhunt._internal.model.series import WATCHED_SERIES, Series
from leakhunt._internal.model.units import MIB
from leakhunt._internal.report.formats import FORMATS, Request
from leakhunt._internal.sources.outside.watched import add_reading
from leakhunt._internal.verdict.run import judge_run


@pytest.fixture(scope="module")
def watched():
    watch = Watch(running=[Running([0], 40, 0), Running([1], 10, 50)], level_seconds=1)
    series = {name: Series("seconds") for name in WATCHED_SERIES}
    for second in range(101):
        add_reading(series["totals"], second, {"anonymous": (10 + second) * MIB, "files": 5 * MIB})
        add_reading(series["resident"], second, {"heap": (10 + second) * MIB, "files": 5 * MIB})
        add_reading(series["fd"], second, {"<b>/tmp/*": second, "pipe": 3})
    recording = Recording("system", 7, status="completed", counted_by="clock", name="app.py")
    recording.frames = [Frame(name, "app.py", 3, own=True) for name in ("grow", "rest")]
    recording.mode, recording.watch, recording.series = "attached", watch, series
    run = Run(Manifest(1, "0", "python app.py", ""), [recording])
    return Request(run, judge_run(run))


def test_the_page_has_the_leads_and_charts_of_memory_and_counts(open_page, watched):
    page = open_page(FORMATS["html"].render(watched))
    expect(page.locator("h1")).to_contain_text("Leaks 3,600 descriptors an hour")
    expect(page.locator(".verdict")).to_contain_text("in grow: 80% of what ran while memory grew")
    expect(page.locator(".watched-memory")).to_contain_text("Heap 110 MiB")
    expect(page.locator(".watched-count").first).to_contain_text("<b>/tmp/* 100")
    assert "iteration" not in page.inner_text("main").lower()


def test_the_exports_have_them_too(watched):
    assert "**Lead:** Heap: grew by 100 MiB" in FORMATS["markdown"].render(watched)
    table = FORMATS["csv"].render(Request(watched.run, watched.result, timeline=True))
    last = list(csv.DictReader(io.StringIO(table)))[-1]
    assert (last["resident_heap"], last["descriptors"]) == (str(110 * MIB), "103")
