"""Lists the formats of `leakhunt report`, and the options that each of them takes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from ..errors import UsageError
from ..model.domains import Unit
from ..model.recording import Run
from ..model.result import Result
from .exports.csv import render_stacks_csv, render_timeline_csv
from .exports.flamegraphs import render_folded, render_speedscope, render_svg
from .exports.pprof import render_pprof
from .facts import title_of
from .html import Baseline, render_html
from .json import render_json
from .markdown import render_markdown
from .processes import Process, counterpart, find_processes, lead_process, processes_of, tree_lines
from .profile import VIEW_TITLES, Profile, Samples, View, difference_of, profile_of, samples_of

Option = Literal["process", "view", "unit", "against", "timeline"]


@dataclass(frozen=True)
class OtherRun:
    name: str
    run: Run
    result: Result


@dataclass(frozen=True)
class Request:
    """A run, and the user's choices of what to draw. The verdict supplies the defaults."""

    run: Run
    result: Result
    process_name: str | None = None
    chosen_view: View | None = None
    chosen_unit: Unit | None = None
    against: OtherRun | None = None
    against_process_name: str | None = None
    timeline: bool = False

    @cached_property
    def processes(self) -> list[Process]:
        return processes_of(self.run, self.result)

    @cached_property
    def process(self) -> Process:
        return lead_process(self.chosen_processes)

    @property
    def chosen_processes(self) -> list[Process]:
        """Return the processes that --process names, or else all of them."""
        name = self.process_name
        return self.processes if name is None else find_processes(self.processes, name)

    @cached_property
    def baseline(self) -> Baseline | None:
        name = self.against_process_name
        if self.against:
            others = processes_of(self.against.run, self.against.result)
            named = find_processes(others, name) if name else others
            return Baseline(counterpart(self.process, named), self.against.name, others)
        if name is None:
            return None
        named = [each for each in find_processes(self.processes, name) if each is not self.process]
        if not named:
            raise UsageError(f"{name} would be compared with itself. Name another with --process.")
        return Baseline(counterpart(self.process, named), "", [])

    @cached_property
    def profiles(self) -> list[Profile]:
        """Return the shown process's profile, followed by its baseline's if it has one."""
        compared = [self.baseline.process] if self.baseline else []
        return [profile_of(each) for each in (self.process, *compared)]

    @property
    def unit(self) -> Unit:
        leaking = (each.unit for each in self.profiles if each.process.result.findings)
        return self.chosen_unit or next(leaking, "bytes")

    @property
    def view(self) -> View:
        has_growth = any(each.weighed("growth", self.unit) for each in self.profiles)
        return self.chosen_view or ("growth" if has_growth else "end")

    def samples(self) -> Samples:
        if self.baseline:
            return difference_of(self.profiles[0], self.profiles[1], self.view, self.unit)
        return samples_of(self.profiles[0], self.view, self.unit)


def _html(request: Request) -> str:
    return render_html(request.run, request.result, request.process, request.baseline)


def _markdown(request: Request) -> str:
    return render_markdown(request.run.manifest, request.result, request.processes, request.process)


def _pprof(request: Request) -> bytes:
    comments = tree_lines(request.result, request.process.result.tree)
    return render_pprof(request.profiles[0], request.view, request.unit, comments)


def _speedscope(request: Request) -> str:
    first = request.samples()
    profiles = map(profile_of, request.chosen_processes)
    views = [samples_of(each, view, request.unit) for each in profiles for view in VIEW_TITLES]
    others = [each for each in views if each.samples and each.title != first.title]
    return render_speedscope([first, *others], title_of(request.result))


def _csv(request: Request) -> str:
    if request.timeline:
        trees = {each.result.tree for each in request.chosen_processes}
        launches = [each for each in request.run.manifest.launches if each.tree in trees]
        return render_timeline_csv(request.chosen_processes, launches)
    return render_stacks_csv([profile_of(each) for each in request.chosen_processes])


def _folded(request: Request) -> str:
    return render_folded(request.samples())


def _svg(request: Request) -> str:
    return render_svg(request.samples(), title_of(request.result))


@dataclass(frozen=True)
class Format:
    render: Callable[[Request], str | bytes]
    endings: tuple[str, ...]
    options: tuple[Option, ...]


_OF_STACKS: tuple[Option, ...] = ("process", "view", "unit")
FORMATS = {
    "html": Format(_html, (".html", ".htm"), ("process", "against")),
    "json": Format(lambda request: render_json(request.result), (".json",), ()),
    "markdown": Format(_markdown, (".md", ".markdown"), ("process",)),
    "pprof": Format(_pprof, (".pb.gz", ".pprof"), _OF_STACKS),
    "speedscope": Format(_speedscope, (".speedscope.json", ".speedscope"), _OF_STACKS),
    "folded": Format(_folded, (".folded", ".collapsed"), (*_OF_STACKS, "against")),
    "csv": Format(_csv, (".csv",), ("process", "timeline")),
    "svg": Format(_svg, (".svg",), (*_OF_STACKS, "against")),
}


def format_of_file(path: Path) -> str:
    matches = [
        (len(ending), name)
        for name, each in FORMATS.items()
        for ending in each.endings
        if path.name.lower().endswith(ending)
    ]
    if not matches:
        raise UsageError(
            f"The name {path.name} does not say which format to write. "
            f"Add --format, with one of: {', '.join(FORMATS)}."
        )
    return max(matches)[1]
