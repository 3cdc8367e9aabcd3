"""Labels and finds a run's processes, and words what the reports say of a whole tree of them."""

import signal
from collections import Counter
from dataclasses import dataclass

import numpy as np

from ..errors import UsageError
from ..judge.findings import iterations_per_second
from ..judge.tree.commands import gravity, process_label
from ..model.axis import TICKS_PER_HOUR, Axis, axis_of
from ..model.launch import CgroupReading, Launch, Requests
from ..model.recording import Recording, Run
from ..model.result import CommandResult, Result, RunResult
from ..model.units import format_duration, format_number, format_size
from .facts import Facts, Table, present
from .text import plain, top_leak_text

# More lines than this cannot be told apart on one chart.
_MOST_OVERLAID = 8

_MOMENTS_IN_A_TABLE = 5
_SIZE_TITLES = {
    "pss": "PSS",
    "rss": "RSS, summed",
    "cgroup_charge": "cgroup charge",
    "cgroup_limit": "cgroup limit",
    "cgroup_page_cache": "Page cache",
    "cgroup_shared_memory": "Shared memory",
}


@dataclass(frozen=True, eq=False)
class Process:
    # `jemalloc`, or `jemalloc#2` where it was repeated. Of a command: `gunicorn worker 4711`,
    # or `gunicorn worker 4711, jemalloc` where there are several allocators.
    label: str
    recording: Recording
    result: RunResult

    @property
    def axis(self) -> Axis:
        return axis_of(self.result)

    @property
    def phrase(self) -> str:
        return f"{'under' if self.result.mode == 'scenario' else 'in'} {self.label}"

    @property
    def iterations_per_hour(self) -> float:
        """Return the loop's pace, which is in ticks for a process measured by the clock."""
        if self.axis.is_clock:
            return TICKS_PER_HOUR
        return 3600 * iterations_per_second(self.recording) if self.result.iterations else 0.0


def processes_of(run: Run, result: Result) -> list[Process]:
    has_choice = len({each.allocator for each in result.runs}) > 1
    names = [
        ", ".join(filter(None, (process_label(each), each.allocator * has_choice)))
        or each.allocator
        for each in result.runs
    ]
    repeats = Counter(names)
    seen: Counter[str] = Counter()
    processes = []
    for name, recording, judged in zip(names, run.recordings, result.runs, strict=True):
        seen[name] += 1
        label = f"{name}#{seen[name]}" if repeats[name] > 1 else name
        processes.append(Process(label, recording, judged))
    return processes


def lead_process(processes: list[Process]) -> Process:
    """Return the process with the gravest verdict, which a report opens on."""
    return min(processes, key=lambda each: gravity(each.result))


def _answers_to(process: Process, name: str) -> bool:
    result = process.result
    known = {result.allocator, str(result.pid), result.name, process_label(result)} - {""}
    return name in known or {part.strip() for part in name.split(",")} <= known


def find_processes(processes: list[Process], name: str) -> list[Process]:
    """Find processes by label, pid, name or allocator, or by several of those with commas."""
    found = [each for each in processes if each.label == name]
    found = found or [each for each in processes if _answers_to(each, name)]
    if not found:
        separator = "; " if any("," in each.label for each in processes) else ", "
        labels = separator.join(plain(each.label) for each in processes)
        raise UsageError(f"The run has no process {name!r}. Choose one of: {labels}.")
    # A repeated allocator's name stands for its first repeat.
    if (first := found[0].result).mode == "scenario":
        return [each for each in found if each.result.tree == first.tree]
    return found


def counterpart(process: Process, others: list[Process]) -> Process:
    """Choose the fairest of `others` to compare with: by name, and then by allocator."""
    return min(
        others,
        key=lambda each: (
            each.result.name != process.result.name,
            each.result.allocator != process.result.allocator,
            each.label != process.label,
            () if each.result.mode == "scenario" else gravity(each.result),
        ),
    )


def overlaid(process: Process, own: list[Process], other_run: list[Process]) -> list[Process]:
    """Choose what to chart beside a process: its counterparts, then the rest of its tree."""
    allocator, chosen = process.result.allocator, []
    for run in (own, other_run):
        drawable = [each for each in run if len(each.recording.history.iteration) > 1]
        for name in dict.fromkeys(each.result.allocator for each in drawable):
            if run is other_run or name != allocator:
                alike = [each for each in drawable if each.result.allocator == name]
                chosen.append(counterpart(process, alike))
    tree = [
        each
        for each in sorted(own, key=lambda each: gravity(each.result))
        if each.result.tree == process.result.tree and each is not process
        if len(each.recording.history.iteration) > 1
    ]
    return chosen + tree[: max(0, _MOST_OVERLAID - len(chosen))]


def _kinds_of(failures: dict[str, int]) -> str:
    if len(failures) == 1:
        return next(iter(failures))
    return ", ".join(f"{count:,} with {words}" for words, count in failures.items())


def route_table(command: CommandResult) -> Table | None:
    """Tabulate the requests by route, if there are several routes."""
    if not command.requests or len(routes := command.requests.routes) < 2:
        return None
    rows = []
    for each in routes:
        failed = f"{sum(each.failures.values()):,}"
        failed += f" ({_kinds_of(each.failures)})" * bool(each.failures)
        times = (format_duration(it) if it else "" for it in (each.p50_seconds, each.p99_seconds))
        rows.append([each.route, f"{each.sent:,}", failed, *times])
    return Table(["Route", "Requests", "Failed", "p50", "p99"], rows)


def _requests(requests: Requests) -> str:
    failed, kinds = sum(requests.failures.values()), _kinds_of(requests.failures)
    return (
        f"{requests.sent:,} sent, {f'{failed:,} failed ({kinds})' if failed else 'none failed'}; "
        f"{format_number(requests.per_second)} a second, "
        f"p50 {format_duration(requests.p50_seconds)}, p99 {format_duration(requests.p99_seconds)}"
    )


def _cgroup(cgroup: CgroupReading) -> str:
    limit = f"of {format_size(cgroup.limit)}" if cgroup.limit else "with no limit"
    return (
        f"{format_size(cgroup.charge)} charged {limit}, including page cache "
        f"{format_size(cgroup.page_cache)} and shared memory {format_size(cgroup.shared_memory)}"
    )


def _exit(status: int) -> str:
    return f"status {status}" if status >= 0 else f"by a signal ({signal.strsignal(-status)})"


def command_facts(command: CommandResult) -> Facts:
    brief = ", ".join(f"{count:,} {name}" for name, count in command.too_brief.items())
    memory = (
        f"PSS {format_size(command.steady_pss)} (peak {format_size(command.peak_pss)}); "
        f"RSS adds up to {format_size(command.rss)}"
    )
    return present(
        ("Requests", _requests(command.requests) if command.requests else None),
        ("Together", memory if command.peak_pss else None),
        ("GPU peak", f"{format_size(command.peak_gpu)} together" if command.peak_gpu else None),
        ("cgroup", _cgroup(command.cgroup) if command.cgroup else None),
        (
            "Too brief",
            brief and f"{brief}: these ended too soon, or did too little, to get a verdict",
        ),
        ("Exit", None if command.exit_status is None else _exit(command.exit_status)),
        *(("Note", note) for note in command.notes),
    )


def verdict_text(run: RunResult) -> str:
    return run.verdict + ("" if run.status == "completed" else f" ({run.status})")


def process_table(result: Result, tree: int) -> Table:
    rows = []
    for run in result.runs_in(tree):
        leak, axis = top_leak_text(run), axis_of(run)
        if not leak and run.watched and any(lead.per_hour for lead in run.watched.leads):
            leak = "a lead: still growing"
        sizes = (format_size(each) if each else "" for each in (run.rss, run.pss))
        label = process_label(run) or f"the scenario {run.pid}"
        rows.append([label, verdict_text(run), axis.length(run.iterations), *sizes, leak])
    return Table(["Process", "Verdict", "Length", "RSS", "PSS", "Leak"], rows)


def tree_lines(result: Result, tree: int) -> list[str]:
    """Return the table and the facts as plain lines. A scenario with no children has none."""
    lines = []
    for command in (each for each in result.commands if each.tree == tree):
        table = process_table(result, tree)
        lines.append(f"{result.scenario}, under {command.allocator}")
        for name, *cells in table.rows:
            pairs = zip(table.headings[1:], cells, strict=True)
            lines.append(f"{name}: " + "; ".join(" ".join(each) for each in pairs if each[1]))
        lines += [f"{name}: {text}" for name, text in command_facts(command)]
    return lines


def tree_timeline_of(launch: Launch) -> dict[str, list[float | None]]:
    """Return a tree's readings as columns. A cgroup's value is None with no cgroup, or no limit."""
    readings = launch.readings
    cgroups = [each.cgroup for each in readings]
    return {
        "seconds": [each.seconds for each in readings],
        "processes": [each.processes for each in readings],
        "pss": [each.pss for each in readings],
        "rss": [each.rss for each in readings],
        "cgroup_charge": [each.charge if each else None for each in cgroups],
        "cgroup_limit": [each.limit if each else None for each in cgroups],
        "cgroup_page_cache": [each.page_cache if each else None for each in cgroups],
        "cgroup_shared_memory": [each.shared_memory if each else None for each in cgroups],
    }


def _spread_moments(seconds: list[float]) -> list[int]:
    """Return the indexes of a few readings, spread evenly from the first to the last."""
    wanted = np.linspace(seconds[0], seconds[-1], _MOMENTS_IN_A_TABLE)
    return sorted({int(np.abs(np.array(seconds) - each).argmin()) for each in wanted})


def tree_table(launch: Launch) -> Table:
    """Tabulate a few of a tree's readings, for a report that has no charts."""
    tree, readings = tree_timeline_of(launch), launch.readings
    known = {title: tree[name] for name, title in _SIZE_TITLES.items() if set(tree[name]) != {None}}
    rows = [
        [format_duration(readings[at].seconds), f"{readings[at].processes:,}"]
        + ["" if (size := each[at]) is None else format_size(size) for each in known.values()]
        for at in _spread_moments([each.seconds for each in readings])
    ]
    return Table(["After", "Processes", *known], rows)
