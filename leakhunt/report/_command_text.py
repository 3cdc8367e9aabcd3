"""What every report says of a command's tree."""

import signal

from leakhunt.analysis._advice import where
from leakhunt.analysis.command._commands import process_label
from leakhunt.record._axis import axis_of
from leakhunt.record._launch import CgroupReading, Requests
from leakhunt.record._result import CommandResult, Result, RunResult
from leakhunt.record._units import format_duration, format_number, format_size
from leakhunt.report._facts import Facts, Table


def _requests(requests: Requests) -> str:
    failed = sum(requests.failures.values())
    kinds = ", ".join(f"{count:,} {words}" for words, count in requests.failures.items())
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
    facts = [
        ("Requests", command.requests and _requests(command.requests)),
        ("Together", memory if command.peak_pss else None),
        ("GPU peak", f"{format_size(command.peak_gpu)} together" if command.peak_gpu else None),
        ("cgroup", command.cgroup and _cgroup(command.cgroup)),
        ("Too brief", brief and f"{brief}: too short a life, or too few requests, to judge"),
        ("Exit", None if command.exit_status is None else _exit(command.exit_status)),
        *(("Note", note) for note in command.notes),
    ]
    return [(name, text) for name, text in facts if text]


def verdict_text(run: RunResult) -> str:
    return run.verdict + ("" if run.status == "completed" else f" ({run.status})")


def process_table(result: Result, allocator: str) -> Table:
    rows = []
    for run in result.runs:
        if run.allocator == allocator:
            top, axis = run.findings[0] if run.findings else None, axis_of(run)
            leak = axis.rate(top.kind, top.per_iteration) + where(top) if top else ""
            if not top and run.watched and any(lead.per_hour for lead in run.watched.leads):
                leak = "a lead: still growing"
            sizes = (format_size(each) if each else "" for each in (run.rss, run.pss))
            rows.append(
                [process_label(run), verdict_text(run), axis.length(run.iterations), *sizes, leak]
            )
    return Table(["Process", "Verdict", "Length", "RSS", "PSS", "Leak"], rows)
