"""Names come from the program under test. Whatever they hold, they stay text."""

import copy
import csv
import io
import json
import re
from xml.etree import ElementTree

import msgspec
import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect
from rich.console import Console

from leakhunt._internal.model.recording import Failure
from leakhunt._internal.report.formats import FORMATS, Request
from leakhunt._internal.report.screen import print_tidily
from leakhunt._internal.report.terminal import result_screen
from leakhunt._internal.verdict.run import judge_run

# Each name, and how it must be shown.
NAMES = {
    name: name
    for name in (
        "</script><img src=x onerror=console.log(1)><!--<script>",
        "=1+1",
        "[red]x[not a style]",
        "\"'><b id=made>&amp;]]>{{7*7}}",
        "``` *a* _b_ [c](d) | ~~e~~ @f #1 a;b\\",
    )
} | {"\x1b[2Ja\x00\n# b\u202e": r"\x1b[2Ja\x00\n# b\u202e"}
MARKDOWN_TOKENS = re.compile(
    r"(heading|paragraph|bullet_list|list_item|table|thead|tbody|tr|th|td|strong)_(open|close)"
    r"|inline|text|fence|code_inline"
)


def renamed(outcome, name):
    """Puts the name wherever a recording has a string that the program or its user chose."""
    run = copy.deepcopy(outcome.run)
    run.manifest.scenario, run.manifest.command = name, [name]
    run.manifest.machine = {"processor": name}
    for recording in run.recordings:
        recording.frames = [
            msgspec.structs.replace(
                frame,
                function=name,
                file=frame.file and name,
                library=frame.library and name,
            )
            for frame in recording.frames
        ]
        recording.sources = {name: dict.fromkeys(range(100), name)}
        recording.allocator, recording.notes, recording.stop_reason = name, [name], name
        recording.packages = recording.allocator_settings = {name: name}
        recording.status, recording.failure = "failed", Failure(name, name)
        for site in recording.sites:
            site.threads = site.targets = {name: 1}
            if site.inspection and site.inspection.types:
                site.inspection.types = {name: site.inspection.examined}
                site.inspection.holder = [f"{name} (list)"]
    return Request(run, judge_run(run))


@pytest.fixture(scope="module", params=NAMES, ids=range(len(NAMES)))
def hostile(request, leaking):
    return renamed(leaking, request.param), NAMES[request.param]


def render(request, format_name):
    content = FORMATS[format_name].render(request)
    assert not re.search("[\x00\x1b\u202e]", content)
    return content


def test_in_the_page(open_page, hostile):
    request, shown = hostile
    page = open_page(render(request, "html"))
    expect(page.locator("#flame .own .d3-flame-graph-label").first).to_contain_text(shown)
    for selector in (".blamed", ".holders", ".verdict .facts", "#thread", "#library", "#process"):
        assert shown in page.locator(selector).first.text_content()
    page.fill("#search", shown)
    expect(page.locator("#flame-caption")).to_contain_text("(100%)")
    assert page.locator("img, #made").count() == 0
    assert page.locator("script").count() == 2


def test_in_the_svg(hostile):
    request, shown = hostile
    svg = ElementTree.fromstring(render(request, "svg"))
    tags = {each.tag.partition("}")[2] for each in svg.iter()}
    assert tags == {"svg", "title", "rect", "text", "g"}
    assert any(each.text.startswith(shown) for each in svg.findall("{*}g/{*}title"))


def test_in_the_csv(hostile):
    request, shown = hostile
    rows = list(csv.DictReader(io.StringIO(render(request, "csv"))))
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row.values())
    for column in ("function", "file", "threads", "types"):
        assert ("'=1+1" if shown == "=1+1" else shown) in {row[column] for row in rows}


def test_in_the_markdown(hostile):
    request, shown = hostile
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    tokens = parser.parse(render(request, "markdown"))
    inline = [child for token in tokens for child in token.children or []]
    assert all(MARKDOWN_TOKENS.fullmatch(token.type) for token in (*tokens, *inline))
    assert not any(token.tag == "h1" for token in tokens)
    lines = ["".join(child.content for child in token.children or []) for token in tokens]
    assert {f"Thread: {shown}", f"Note: {shown}", f"{shown}#1"} <= set(lines)
    assert any(line.startswith(f"Types: {shown} (") for line in lines)
    assert not any(re.search(r"@f|#1\b", token.content) for token in inline if token.type == "text")


def test_in_folded_stacks_and_speedscope(hostile):
    request, shown = hostile
    lines = render(request, "folded").splitlines()
    depths = [len(sample.stack) for sample in request.samples().samples]
    assert sorted(len(line.split(";")) for line in lines) == sorted(depths)
    frames = json.loads(render(request, "speedscope"))["shared"]["frames"]
    assert any(frame["name"].startswith(shown) for frame in frames)


def test_in_the_terminal(hostile):
    request, shown = hostile
    output = io.StringIO()
    print_tidily(Console(file=output, width=500, color_system=None), result_screen(request.result))
    assert not re.search("[\x00\x1b\u202e]", output.getvalue())
    assert re.search(rf"Types +{re.escape(shown)} \(", output.getvalue())
    assert f"in {shown}" in output.getvalue()


def test_names_from_a_real_program_reach_the_page_as_text(open_page, soaked):
    outcome = soaked(
        "hostile",
        r"""
        import threading

        threading.current_thread().name = "[red]"
        Odd, KEPT = type("=1+1", (), {}), []

        def keep():
            KEPT.append(Odd())

        name = "</script>\x1b[2J"
        keep.__code__ = keep.__code__.replace(co_name=name, co_qualname=name)

        def step(state, i):
            keep()
        """,
    )
    text = open_page((outcome.folder / "report.html").read_text()).inner_text(".verdict")
    for shown in ("[red]", "=1+1", r"</script>\x1b[2J"):
        assert shown in text
