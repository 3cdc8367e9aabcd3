"""What the reader chooses on the page: frames, periods and searches, all of it kept in the URL."""

import copy
import re

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect
from report_page import box, caption_bytes, drag, html_of, width_of

from leakhunt._internal.model.recording import Frame
from leakhunt._internal.report.html import render_html
from leakhunt._internal.runtimes.java_frames import java_frame

CONTROLS = """() => [...document.querySelectorAll("select, input")].map((it) =>
    [it.id || it.name, it.value, it.checked])"""


@pytest.fixture
def page(open_page, leaking):
    return open_page(html_of(leaking))


def caption(page):
    return page.locator("#flame-caption")


def offer(page, words):
    return page.locator("#flame-offers button", has_text=words)


def drawn(page):
    return page.locator("#flame g").evaluate_all(
        "(all) => all.map((it) => it.getAttribute('name'))"
    )


def type_period(page, start, end):
    page.fill("[name=from]", str(start))
    page.fill("[name=to]", str(end))
    page.keyboard.press("Enter")


def with_engine_called_from(leaking, *frames):
    """Draws the leaking run with more frames before the function that loses memory."""
    run = copy.deepcopy(leaking.run)
    recording = run.recordings[0]
    added = range(len(recording.frames), len(recording.frames) + len(frames))
    recording.frames += frames
    for site in recording.sites:
        if site.stack and recording.frames[site.stack[-1]].function == "lose":
            site.stack[-1:-1] = added
    return render_html(run, leaking.result)


def test_stacks_are_cut_down_to_one_language_and_keep_their_total(open_page, leaking):
    page = open_page(
        with_engine_called_from(
            leaking,
            Frame("Session.run", "/venv/site-packages/runtime/session.py", 3),
            *java_frame("Lcom/acme/Ranker;", "rank", "Ranker.kt", 9),
            *java_frame("LMain;", "serve", "Main.java", 4),
        )
    )
    total = caption_bytes(page)
    for choice, functions in (
        ("Python", {"infer", "Session.run", "postprocess"}),
        ("Java", {"com.acme.Ranker.rank", "Main.serve", "(no"}),
        ("your code", {"infer", "postprocess"}),
    ):
        page.select_option("#frames", label=choice)
        assert {name.split()[0] for name in drawn(page)} == {"All", *functions}
        assert caption_bytes(page) == total
    page.select_option("#frames", label="native")
    expect(box(page, "lose")).to_have_count(1)
    expect(page.locator("#flame :is(.own, .python)")).to_have_count(0)


def test_a_period_is_cleared_by_its_button_or_by_escape(page):
    for clear in (lambda: page.click("#clear-period"), lambda: page.press("#cpu-chart", "Escape")):
        drag(page, 0.25, 0.42)
        expect(caption(page)).to_contain_text("never freed")
        clear()
        expect(caption(page)).to_contain_text("What the leaks added")
        expect(page.locator("#period-view, #clear-period").locator("visible=true")).to_have_count(0)
        assert page.locator("#memory-chart .u-select").evaluate("(it) => it.offsetWidth") == 0
        assert page.input_value("[name=from]") == ""


def test_a_finger_drags_out_a_period(open_page, leaking):
    page = open_page(html_of(leaking), has_touch=True, viewport={"width": 390, "height": 740})
    area = page.locator("#memory-chart .u-over")
    area.scroll_into_view_if_needed()
    bounds, screen = area.bounding_box(), page.context.new_cdp_session(page)
    for kind, share in (("Start", 0.5), ("Move", 0.6), ("Move", 0.75), ("End", None)):
        point = share and {"x": bounds["x"] + share * bounds["width"], "y": bounds["y"] + 50}
        touch = {"type": f"touch{kind}", "touchPoints": [point] if point else []}
        screen.send("Input.dispatchTouchEvent", touch)
    expect(caption(page)).to_contain_text("never freed")
    first, last = (int(page.input_value(f"[name={end}]")) for end in ("from", "to"))
    assert 2800 < first <= 3010 < 4490 <= last < 4700


def test_a_typed_period_that_cannot_be_shown_as_typed_says_why(page):
    notice = page.locator("#period-notice")
    type_period(page, 7000, 8000)
    expect(notice).to_contain_text("The run lasted 6,000 iterations. Choose a period")
    expect(caption(page)).to_contain_text("What the leaks added")
    type_period(page, 0, 999999)
    expect(notice).to_have_text(
        "The run lasted 6,000 iterations, so this shows iterations 0 to 6,000."
    )
    expect(notice).to_be_in_viewport()
    assert width_of(page, "preprocess") > width_of(page, "infer")
    type_period(page, 3001, 3002)
    expect(notice).to_contain_text("the nearest readings")
    type_period(page, 0, 6000)
    expect(notice).to_be_empty()


def test_back_and_forward_keep_the_switcher_with_its_figures(page):
    def expect_shown(index):
        expect(page.locator("#process")).to_have_value(str(index))
        expect(page.locator(".verdict:visible")).to_have_attribute("data-process", str(index))

    page.select_option("#process", index=1)
    page.goto("about:blank")
    page.go_back()
    expect_shown(1)
    page.go_back()
    expect_shown(0)
    page.go_forward()
    expect_shown(1)


def test_a_link_brings_back_the_whole_view(open_page, page, leaking):
    page.select_option("#process", index=1)
    page.select_option("#axis", "seconds")
    page.check("#change")
    drag(page, 0.1, 0.9)
    for menu, label in (("kind", "both heaps"), ("frames", "Python"), ("stage", "infer")):
        page.select_option(f"#{menu}", label=label)
    page.check("#invert")
    page.fill("#search", "infer & #")
    box(page, "infer").locator("rect").click()
    shared = open_page(html_of(leaking), fragment="#" + page.url.partition("#")[2])
    assert shared.evaluate(CONTROLS) == page.evaluate(CONTROLS)
    assert drawn(shared) == drawn(page)
    assert caption(shared).inner_text() == caption(page).inner_text()
    expect(shared.locator("#reset-zoom")).to_be_enabled()


def test_a_link_that_fits_nothing_here_opens_the_usual_view(open_page, page, leaking):
    stale = "#process=x&view=period&iterations=9e9-x&kind=constructor&frames=__proto__&zoom=a.-1"
    assert drawn(open_page(html_of(leaking), fragment=stale)) == drawn(page)


def test_switching_allocator_keeps_the_view_the_kind_and_the_stage(page):
    page.get_by_label("Live at the end").check()
    page.select_option("#kind", label="Python heap")
    page.select_option("#stage", label="preprocess")
    page.select_option("#process", index=1)
    expect(page.get_by_label("Live at the end")).to_be_checked()
    expect(page.locator("#kind option:checked")).to_have_text("Python heap")
    assert caption_bytes(page) == pytest.approx(20e6, rel=0.2)


def test_filters_that_hide_the_leaks_say_so(page):
    total = caption_bytes(page)
    page.select_option("#stage", label="preprocess")
    expect(caption(page)).to_contain_text("all of which these filters leave out")
    assert caption_bytes(page) == total
    offer(page, "Clear the filters").click()
    expect(box(page, "infer")).to_have_count(1)


def test_search_finds_a_library_by_the_name_that_is_drawn(open_page, leaking):
    library = "state.cpython-311-x86_64-linux-gnu.so"
    page = open_page(with_engine_called_from(leaking, Frame(f"{library}+0x40", library=library)))
    page.fill("#search", "state.so")
    expect(page.locator("#flame .match")).to_have_attribute("name", re.compile(r"^state\.so"))


def test_search_leads_to_matches_outside_the_zoom(page):
    box(page, "infer").locator("rect").click()
    page.fill("#search", "postprocess")
    offer(page, "outside the zoom").click()
    expect(box(page, "postprocess")).to_have_class(re.compile(r"\bmatch"))


def test_search_leads_to_matches_that_are_too_narrow_to_draw(open_page, leaking):
    result = copy.deepcopy(leaking.result)
    findings = result.runs[0].findings
    findings[1] = replace(findings[1], per_iteration=findings[0].per_iteration / 10_000)
    page = open_page(render_html(leaking.run, result))
    page.fill("#search", "postprocess")
    offer(page, "too narrow to draw").click()
    expect(page.locator("#flame .match")).to_have_count(1)


def test_search_leads_to_matches_in_frames_that_are_hidden(page):
    page.select_option("#frames", label="your code")
    page.fill("#search", "libengine")
    offer(page, "Clear the filters to show the matches").click()
    expect(box(page, "lose")).to_have_class(re.compile(r"\bmatch"))


def test_search_leads_to_matches_in_another_view_or_kind(open_page, page, mixed):
    page.fill("#search", "CACHE[i]")
    offer(page, "Python heap, under “Live at the end”").click()
    expect(box(page, "preprocess")).to_have_class(re.compile(r"\bmatch"))
    page = open_page(html_of(mixed))
    page.fill("#search", "open_log")
    expect(caption(page)).to_contain_text("No stack matches here")
    offer(page, "matches in descriptors").click()
    expect(box(page, "open_log")).to_have_class(re.compile(r"\bmatch"))


def test_a_leak_of_descriptors_does_not_hide_one_of_memory(open_page, mixed):
    assert mixed.result.runs[0].findings[0].kind != "python"
    page = open_page(html_of(mixed))
    expect(page.locator("h1")).to_contain_text("of Python objects an iteration")
    expect(page.locator(".figures")).to_contain_text(re.compile(r"One descriptor every\s*10 it"))
    expect(page.locator(".verdict .blamed:visible", has_text="KEPT.append")).to_have_count(1)
    assert caption_bytes(page) > 4000 * 300 * 0.8
    offer(page, "descriptors").click()
    expect(page.locator("#flame-details")).to_contain_text("one descriptor every 10 iterations")


@pytest.mark.parametrize(("kind", "count"), [("descriptors", 400), ("threads", 40)])
def test_descriptors_and_threads_have_a_peak_of_their_own(open_page, mixed, kind, count):
    page = open_page(html_of(mixed), fragment=f"#view=peak&kind={kind}")
    expect(caption(page)).to_have_text(f"Live when there were most {kind}: {count} {kind}.")
