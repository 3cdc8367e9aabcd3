"""Drives the page in Chromium, as its reader would."""

import copy
import re

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect
from report_page import box, caption_bytes, drag, html_of, width_of

from leakhunt._internal.judge.gate.gate import Budgets, apply_gate
from leakhunt._internal.model.recording import Recording, Run
from leakhunt._internal.model.result import (
    AllocatorChoice,
    AllocatorRow,
    PeakHolder,
    PeakMoment,
    Spread,
)
from leakhunt._internal.model.units import MIB, format_size, parse_size
from leakhunt._internal.report.html import render_html
from leakhunt._internal.verdict.run import judge_run

PIXELS_OF_CANVAS = "(canvas) => canvas.toDataURL()"


@pytest.fixture
def page(open_page, leaking):
    return open_page(html_of(leaking))


def test_the_first_screen_has_the_verdict_the_line_the_next_step_and_the_evidence(page, leaking):
    run = leaking.result.runs[0]
    for selector, text in (
        ("h1", run.summary),
        (".figures", format_size(run.findings[0].per_hour)),
        (".blamed", "engine.lose(640)"),
        (".source", "def infer(state, i):"),
        (".next", run.advice),
        (".evidence", "as in a leak"),
        (".ages canvas", ""),
    ):
        part = page.locator(f"{selector}:visible").first
        expect(part).to_contain_text(text)
        expect(part).to_be_in_viewport(ratio=1)


def test_a_further_finding_opens_on_its_holders_and_its_ages(page):
    card = page.locator(".verdict:visible .card").first
    card.locator("summary").first.click()
    expect(card.locator(".holders")).to_contain_text("service.KEPT")
    expect(card.locator(".ages canvas")).to_be_visible()


def test_the_timeline_reads_out_parts_that_add_up_to_rss(page, leaking):
    run = leaking.result.runs[0]
    figures = page.locator("#memory-chart .legend b").all_inner_texts()
    *parts, rss = (parse_size(text.replace(",", "")) for text in figures[:8])
    assert sum(parts) == pytest.approx(rss, rel=0.01)
    assert rss == pytest.approx(run.rss, rel=0.01)
    expect(page.locator("#memory-chart .legend")).to_contain_text("Fitted growth")


@pytest.mark.parametrize(("axis", "start"), [("iteration", "at 0"), ("seconds", "at 0 s")])
def test_the_charts_share_a_cursor_that_keys_move(page, axis, start):
    page.select_option("#axis", axis)
    page.locator("#memory-chart").press("Home")
    for chart in ("memory", "resource", "cpu", "latency"):
        expect(page.locator(f"#{chart}-chart .legend li").last).to_have_text(start)


def test_change_since_warm_up_leaves_out_what_was_there_before(page):
    files = page.locator("#memory-chart .legend li", has_text="Files").locator("b")
    before = parse_size(files.inner_text())
    page.check("#change")
    assert parse_size(files.inner_text().replace(",", "").lstrip("-")) < before / 2


def test_change_since_warm_up_draws_other_allocators_only_when_asked(page):
    legend = page.locator("#memory-chart .legend")
    page.check("#change")
    expect(legend).not_to_contain_text("RSS, jemalloc")
    page.check("#overlay")
    expect(legend).to_contain_text("RSS, jemalloc")


def test_switching_allocator_changes_the_verdict_the_overlay_and_the_stacks(page, leaking):
    legend = page.locator("#memory-chart .legend")
    expect(legend).to_contain_text("RSS, jemalloc")
    page.select_option("#process", index=1)
    jemalloc = leaking.result.runs[1]
    expect(page.locator("h1:visible")).to_contain_text(jemalloc.summary)
    expect(page.locator("[data-process]:visible").last).to_contain_text("libjemalloc")
    expect(legend).to_contain_text("RSS, system")
    rate = format_size(sum(each.per_iteration for each in jemalloc.findings))
    expect(page.locator("#flame-details")).to_contain_text(f"{rate} an iteration")
    page.uncheck("#overlay")
    expect(legend).not_to_contain_text("RSS, system")


def test_growth_shows_the_leak_and_the_other_views_the_cache(page):
    assert width_of(page, "infer") > 0.7 * width_of(page, "All")
    expect(box(page, "preprocess")).to_have_count(0)
    for view in ("Live at the end", "Live at the peak"):
        page.get_by_label(view).check()
        assert width_of(page, "preprocess") > 3 * width_of(page, "infer")


def test_python_and_native_frames_differ_in_colour(page):
    fill = "(rect) => getComputedStyle(rect).fill"
    fills = {
        page.locator(f"#flame .{kind} rect").first.evaluate(fill) for kind in ("own", "native")
    }
    assert len(fills) == 2


def test_search_marks_matches_and_takes_its_text_literally(page):
    page.fill("#search", "POSTPROCESS (")
    expect(page.locator("#flame .match")).to_have_count(1)
    expect(box(page, "infer")).to_have_class(re.compile("unmatched"))
    expect(page.locator("#flame-caption")).to_contain_text("Matching stacks")
    page.check("#only-matches")
    expect(box(page, "infer")).to_have_count(0)
    page.fill("#search", ".*")
    expect(page.locator("#flame-caption")).to_contain_text("No stack matches")


def test_a_click_zooms_and_the_button_zooms_out(page):
    narrow = width_of(page, "postprocess")
    box(page, "postprocess").locator("rect").click()
    assert width_of(page, "postprocess") == pytest.approx(width_of(page, "All"))
    expect(box(page, "infer")).to_have_count(0)
    page.click("#reset-zoom")
    assert width_of(page, "postprocess") == narrow


def test_keys_walk_and_zoom_the_flamegraph(page):
    for key in ("ArrowDown", "ArrowRight", "Enter"):
        page.locator("#flame").press(key)
    expect(page.locator("#flame-details")).to_contain_text("KEPT.append")
    expect(box(page, "infer")).to_have_count(0)
    page.keyboard.press("Escape")
    expect(box(page, "infer")).to_have_count(1)


def test_inverting_puts_the_allocating_function_first(page):
    page.check("#invert")
    page.locator("#flame").press("ArrowDown")
    assert page.inner_text("#flame-details").startswith("lose (libengine.so)")


def test_filters_keep_one_stage_library_or_kind(page):
    for control, choice, kept, dropped in (
        ("#stage", "postprocess", "postprocess", "infer"),
        ("#library", "libengine.so", "infer", "postprocess"),
        ("#kind", "Python heap", "postprocess", "infer"),
    ):
        page.select_option(control, label=choice)
        expect(box(page, kept)).to_have_count(1)
        expect(box(page, dropped)).to_have_count(0)
        page.select_option(control, index=0)


def test_the_thread_filter_takes_that_threads_share_of_a_stack(open_page, leaking):
    run = copy.deepcopy(leaking.run)
    for site in run.recordings[0].sites:
        site.threads = {"one": 1, "other": 3}
    page = open_page(render_html(run, leaking.result))
    everything = caption_bytes(page)
    page.select_option("#thread", label="one")
    assert caption_bytes(page) == pytest.approx(everything / 4, rel=0.01)


def test_dragging_shows_what_was_allocated_then_and_never_freed(page):
    drag(page, 0.25, 0.42)
    expect(page.locator("#flame-caption")).to_contain_text("never freed")
    first, last = (int(page.input_value(f"[name={end}]")) for end in ("from", "to"))
    assert 1000 < first <= 1510 < 2510 <= last < 3000
    assert caption_bytes(page) == pytest.approx(640 * (last - first), rel=0.3)
    expect(box(page, "postprocess")).to_have_count(0)
    drag(page, 0.9, 0.7, chart="#latency-chart")
    expect(box(page, "postprocess")).to_have_count(1)
    assert page.locator("#memory-chart .u-select").bounding_box()["width"] > 100


def test_two_processes_of_one_run_can_be_compared(page):
    page.select_option("#against", label="jemalloc")
    expect(page.locator("#flame-caption")).to_contain_text(re.compile("against .* in jemalloc"))


@pytest.mark.long
def test_against_another_run_a_new_leak_is_more_and_a_mended_one_less(
    open_page, command, leaking, mended
):
    for new, old, change in ((leaking, mended, "more"), (mended, leaking, "less")):
        done = command("report", new.folder, "--against", old.folder, "--format", "html")
        page = open_page(done.stdout.decode())
        expect(box(page, "infer")).to_have_class(re.compile(change))


def test_code_that_has_only_moved_is_no_difference(open_page, command, leaking, moved):
    done = command("report", leaking.folder, "--against", moved, "--format", "html")
    page = open_page(done.stdout.decode())
    page.get_by_label("Live at the end").check()
    expect(page.locator("#flame-caption")).to_contain_text("No stack differs")


def test_repeats_of_one_allocator_are_told_apart(open_page, leaking):
    run = Run(
        leaking.run.manifest,
        [replace(it, tree=at) for at, it in enumerate(leaking.run.recordings * 2)],
    )
    page = open_page(render_html(run, judge_run(run)))
    labels = [text.partition(":")[0] for text in page.locator("#process option").all_inner_texts()]
    assert labels == ["system#1", "jemalloc#1", "system#2", "jemalloc#2"]


@pytest.fixture
def advised(leaking):
    """With every part that only some results have."""
    result = copy.deepcopy(leaking.result)
    run, finding = result.runs[0], result.runs[0].findings[0]
    holder = PeakHolder(
        amount=700 * MIB, kind="native", stage="setup", stack=finding.stack, place=finding.place
    )
    run.peak_rss = 750 * MIB
    run.peak = PeakMoment(rss=run.peak_rss, stage="setup", iteration=None, holders=[holder])
    run.suggestions = ["Turn the arena off.", "Run `leakhunt <b>inspect`."]
    size, pace = Spread(45 * MIB, 44 * MIB, 47 * MIB), Spread(1, 1, 1)
    row = AllocatorRow(
        allocator="jemalloc",
        repeats=3,
        steady_rss=size,
        peak_rss=size,
        slack=size,
        iterations_per_second=pace,
        p99_seconds=pace,
    )
    result.allocators = AllocatorChoice(
        rows=[row], summary="Use jemalloc.", winner="jemalloc", dockerfile=["RUN a", "ENV B=c"]
    )
    result.gate = apply_gate(result, Budgets())
    return render_html(leaking.run, result)


def test_the_peak_the_advice_and_the_gate_are_drawn(open_page, advised):
    page = open_page(advised)
    verdict = page.locator(".verdict:visible")
    expect(verdict).to_contain_text(
        "RSS reached 750 MiB in setup, with 700 MiB of native memory at"
    )
    expect(verdict).to_contain_text("Turn the arena off.")
    expect(verdict.locator(".next code").last).to_have_text("leakhunt <b>inspect")
    expect(page.locator("#memory-chart .legend")).to_contain_text("Brief peak, not drawn 750 MiB")
    assert "`" not in verdict.inner_text()
    expect(page.locator("#peak-0 .blamed")).to_be_visible()
    expect(page.locator("#allocators .winner")).to_contain_text("45 MiB (44 MiB to 47 MiB)")
    assert page.inner_text("#allocators pre").splitlines() == ["RUN a", "ENV B=c"]
    expect(page.locator("#gate")).to_contain_text("not passed")


def test_nothing_is_wider_than_a_phone(open_page, advised):
    page = open_page(advised)
    page.set_viewport_size({"width": 360, "height": 740})
    expect(page.locator("#flame svg")).to_have_attribute("width", re.compile(r"^3\d\d$"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_theme_follows_the_system_and_its_button(open_page, leaking):
    page = open_page(html_of(leaking), color_scheme="dark")
    canvas = page.locator("#memory-chart canvas")
    dark_chart = canvas.evaluate(PIXELS_OF_CANVAS)
    expect(page.locator("body")).not_to_have_css("background-color", "rgb(255, 255, 255)")
    page.click("#theme")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    assert canvas.evaluate(PIXELS_OF_CANVAS) != dark_chart


def test_the_bug_report_is_copied_as_the_markdown_export(open_page, command, leaking):
    page = open_page(html_of(leaking), permissions=["clipboard-read", "clipboard-write"])
    button = page.get_by_role("button", name="Copy the bug report")
    button.click()
    expect(button).to_have_text("Copied")
    exported = command("report", leaking.folder, "--format", "markdown").stdout.decode()
    assert page.evaluate("navigator.clipboard.readText()") == exported.rstrip()


def test_the_verdict_can_be_read_without_scripts(open_page, leaking):
    page = open_page(html_of(leaking), java_script_enabled=False)
    assert leaking.result.runs[0].summary in page.inner_text("main")
    assert "engine.lose(640)" in page.inner_text("main")


def test_a_clean_run_opens_on_what_is_live(open_page, clean):
    page = open_page(html_of(clean))
    expect(page.locator("#flame-caption")).to_contain_text("No live memory grew")
    expect(box(page, "setup")).to_have_count(1)
    page.get_by_label("Growth", exact=True).check()
    expect(page.locator("#flame")).to_be_hidden()


def test_a_leak_of_descriptors_is_counted_in_descriptors(open_page, descriptors):
    page = open_page(html_of(descriptors))
    expect(page.locator("#flame-caption")).to_contain_text(re.compile(r"\d+ descriptors"))


def test_a_failed_setup_leads_with_its_error(open_page, failed_setup):
    page = open_page(html_of(failed_setup))
    expect(page.locator("h1")).to_contain_text("failed")
    expect(page.locator(".traceback")).to_contain_text("ValueError: no model")
    expect(page.locator("#timeline")).to_be_hidden()


def test_a_crash_is_shown_with_what_was_measured_before_it(open_page, crashed):
    page = open_page(html_of(crashed))
    expect(page.locator(".failure")).to_contain_text(crashed.result.runs[0].status)
    expect(page.locator("#memory-chart canvas")).to_be_visible()


def test_a_process_that_recorded_nothing_can_be_switched_to_and_from(open_page, leaking):
    run = Run(leaking.run.manifest, [leaking.run.recordings[0], Recording("mimalloc", 1)])
    page = open_page(render_html(run, judge_run(run)))
    page.select_option("#process", index=1)
    expect(page.locator("h1:visible")).to_contain_text("interrupted")
    expect(page.locator("#explorer")).to_be_hidden()
    page.click("#theme")
    page.select_option("#process", index=0)
    assert width_of(page, "infer") > 500


@pytest.mark.parametrize("width", [360, 820])
def test_the_details_box_shows_the_whole_line_and_nothing_covers_it(open_page, leaking, width):
    run = copy.deepcopy(leaking.run)
    run.manifest.scenario = "a_scenario_whose_name_is_long_enough_to_crowd_the_header_" * 2
    for lines in run.recordings[0].sources.values():
        lines.update({number: f"{text}  # {'long ' * 30}end" for number, text in lines.items()})
    page = open_page(render_html(run, judge_run(run)), viewport={"width": width, "height": 600})
    page.locator("#flame").press("ArrowDown")
    details = page.locator("#flame-details")
    expect(details).to_contain_text("long end")
    expect(details).to_be_in_viewport(ratio=1)
    assert details.evaluate("(it) => it.scrollHeight <= it.clientHeight")
    assert details.evaluate("""(it) => {
        const { left, top } = it.getBoundingClientRect();
        return document.elementFromPoint(left + 4, top + 2) === it;
    }""")
    assert width < 800 or page.locator("header").bounding_box()["height"] < 56


def luminance(colour):
    shares = [int(each) / 255 for each in re.findall(r"\d+", colour)[:3]]
    return sum(
        w * ((c + 0.055) / 1.055) ** 2.4 for w, c in zip((0.21, 0.72, 0.07), shares, strict=True)
    )


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_keyboards_place_stands_out_from_the_other_boxes(open_page, leaking, theme):
    page = open_page(html_of(leaking), color_scheme=theme)
    page.keyboard.press("Tab")
    page.locator("#flame").press("ArrowDown")
    paints = "(rects) => rects.map((it) => getComputedStyle(it)).map((it) => [it.fill, it.stroke])"
    ((fill, outline),) = page.locator("#flame .current rect").evaluate_all(paints)
    others = page.locator("#flame g:not(.current) rect").evaluate_all(paints)
    for other in (outline, *(each for each, _ in others)):
        assert (luminance(other) + 0.05) / (luminance(fill) + 0.05) > 4.5
