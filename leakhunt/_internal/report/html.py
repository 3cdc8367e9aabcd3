"""Draws the report as one HTML file that needs no network. Its text needs no scripts either."""

import base64
import functools
import hashlib
import shlex
from dataclasses import dataclass
from pathlib import Path

import jinja2
import msgspec
from markupsafe import Markup

from ..judge.advice import where
from ..judge.limits import first_to_its_limit
from ..judge.outputs import gravest_output_checks, output_label
from ..judge.rules import is_led_by_leak
from ..model.axis import RARE_COUNT, TICKS_PER_SECOND
from ..model.domains import DOMAINS
from ..model.names import short_function, short_path
from ..model.recording import Run
from ..model.result import Finding, Growth, Result
from ..model.units import format_amount, format_duration, format_size
from ..privacy.quotes import quoted_lines
from ..runtimes.registry import runtime_figures
from . import facts
from .allocators import ALLOCATOR_TABLE_KEY, allocator_table
from .evidence import Evidence, evidence_for
from .markdown import render_markdown
from .page_data import StackTable, process_data
from .processes import (
    Process,
    command_facts,
    counterpart,
    lead_process,
    overlaid,
    process_table,
    processes_of,
    route_table,
    tree_timeline_of,
)
from .profile import VIEW_TITLES, profile_of
from .text import (
    CODE_SPAN,
    frame_kind,
    frame_position,
    interval_text,
    limit_amount,
    plain,
    rate_figure,
)
from .timeline import PART_NAMES, RUNTIME_PART_NAMES, gpu_text, watch_facts

_HERE = Path(__file__).parent
# Later rules win, and page.css ends with those for narrow screens.
_STYLES = ("vendor/charts.min.css", "page/verdict.css", "page/page.css", "page/charts.css")
# The scripts are joined in this order, and share one scope.
_SCRIPTS = (
    "vendor/charts.min.js",
    "page/format.js",
    "page/choices.js",
    "page/plot.js",
    "page/evidence.js",
    "page/period.js",
    "page/timeline.js",
    "page/tree.js",
    "page/watch.js",
    "page/stacks.js",
    "page/search.js",
    "page/flame.js",
    "page/explorer.js",
    "page/main.js",
)
_OTHER_GROWTHS_SHOWN = 10


@dataclass(frozen=True)
class Baseline:
    """The process that the differential flamegraph is compared with when the page opens."""

    process: Process
    other_run_name: str
    other_run: list[Process]  # empty where `process` is of the same run


@dataclass(frozen=True)
class _Card:
    title: str
    found: Finding | Growth
    evidence: Evidence | None


def _cards(process: Process) -> list[_Card]:
    """Return a card for each leak and other growth, beginning with the one behind the verdict."""
    result = process.result
    titled: list[tuple[str, Finding | Growth]] = [("Leak", each) for each in result.findings]
    titled += [("Undecided", each) for each in result.undecided[:_OTHER_GROWTHS_SHOWN]]
    titled += [("Levelled off", each) for each in result.levelled[:_OTHER_GROWTHS_SHOWN]]
    return [
        # Growth that was seen only in RSS has no blocks, and so no level or ages of its own.
        _Card(title, found, evidence_for(process.recording, found))
        if found.sites or (isinstance(found, Finding) and result.mode != "attached")
        else _Card(title, found, None)
        for title, found in titled
    ]


def _as_text(value: object) -> object:
    """Make control characters visible in any text that a template prints, before it is escaped."""
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _with_code(text: str) -> Markup:
    """Escape one of leakhunt's own sentences, and set what it has between backticks as code."""
    return Markup(CODE_SPAN.sub(r"<code>\1</code>", str(Markup.escape(plain(text)))))


@functools.cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "page"),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(size=format_size, duration=format_duration, count="{:,}".format)
    environment.filters.update(short_path=short_path, shell_line=shlex.join, with_code=_with_code)
    environment.globals.update(
        facts=facts,
        allocator_table=allocator_table,
        ALLOCATOR_TABLE_KEY=ALLOCATOR_TABLE_KEY,
        rate_figure=rate_figure,
        gpu_text=gpu_text,
        runtime_figures=runtime_figures,
        command_facts=command_facts,
        process_table=process_table,
        route_table=route_table,
        watch_facts=watch_facts,
        amount=format_amount,
        where=where,
        quoted_lines=quoted_lines,
        gravest_output_checks=gravest_output_checks,
        output_label=output_label,
        frame_kind=frame_kind,
        short_function=short_function,
        frame_position=frame_position,
        DOMAINS=DOMAINS,
        interval_text=interval_text,
        first_to_its_limit=first_to_its_limit,
        is_led_by_leak=is_led_by_leak,
        limit_amount=limit_amount,
        PART_NAMES=PART_NAMES,
        VIEW_TITLES=VIEW_TITLES,
    )
    return environment


def page_files(names: tuple[str, ...]) -> str:
    return "\n".join((_HERE / name).read_text(encoding="utf-8") for name in names)


def _embedded_json(data: object) -> Markup:
    """Encode data with `<` escaped, so that no name can end the script or open a comment."""
    return Markup(msgspec.json.encode(data).decode().replace("<", "\\u003c"))


def _position(process: Process, processes: list[Process]) -> int:
    return next(at for at, each in enumerate(processes) if each.recording is process.recording)


def _compared_with(process: Process, shown: Process, baseline: Baseline) -> Process:
    """Return the baseline for any process. `baseline` itself was chosen for `shown`."""
    if process.recording is shown.recording:
        return baseline.process
    if baseline.other_run:
        return counterpart(process, baseline.other_run)
    return shown if process.recording is baseline.process.recording else baseline.process


def render_html(
    run: Run, result: Result, shown: Process | None = None, baseline: Baseline | None = None
) -> str:
    processes = processes_of(run, result)
    shown = shown or lead_process(processes)
    first = _position(shown, processes)
    cards = [_cards(each) for each in processes]
    stacks = StackTable()
    drawn = [process_data(profile_of(each), each.label, stacks) for each in processes]
    other_run = baseline.other_run if baseline else []
    everyone = [*processes, *other_run]
    for process, numbers in zip(processes, drawn, strict=True):
        others = overlaid(process, processes, other_run)
        numbers["overlaid"] = [_position(each, everyone) for each in others]
        if baseline:
            numbers["against"] = _position(_compared_with(process, shown, baseline), everyone)
    if baseline:
        drawn += [
            process_data(profile_of(each), f"{baseline.other_run_name}: {each.label}", stacks)
            for each in baseline.other_run
        ]
    data = {
        "processes": drawn,
        "trees": [tree_timeline_of(launch) for launch in run.manifest.launches],
        "ticksPerSecond": TICKS_PER_SECOND,
        "rareCount": RARE_COUNT,
        "first": first,
        "evidence": [[card.evidence for card in each] for each in cards],
        "partNames": PART_NAMES | RUNTIME_PART_NAMES,
        "unitOfKind": {kind: domain.unit for kind, domain in DOMAINS.items()},
        "stacks": stacks.data(),
    }
    script = page_files(_SCRIPTS)
    page = templates().get_template("report.html")
    return page.render(
        title=facts.title_of(result),
        source_chart_ids={chart["id"]: None for each in drawn for chart in each["sourceCharts"]},
        members={
            command.tree: [at for at, each in enumerate(result.runs) if each.tree == command.tree]
            for command in result.commands
        },
        manifest=run.manifest,
        result=result,
        processes=processes,
        first=first,
        baseline=baseline,
        cards=cards,
        bug_reports=[render_markdown(run.manifest, result, processes, each) for each in processes],
        licences=page_files(("vendor/LICENSES.txt",)),
        style=Markup(page_files(_STYLES)),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=_embedded_json(data),
    )


def render_plan_html(result: Result, folder: str = ".") -> str:
    """Draw a grid of scenarios by allocators, whose cells link to their own pages.

    `folder` is the plan's, as seen from where the page will be.
    """
    start = "" if folder == "." else f"{folder}/"
    page = templates().get_template("plan.html")
    return page.render(result=result, start=start, style=Markup(page_files(_STYLES)))
