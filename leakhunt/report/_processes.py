"""A run's recordings, each with its result and a label that tells it from the others."""

from collections import Counter
from dataclasses import dataclass

from leakhunt._errors import UsageError
from leakhunt.record._recording import Recording, Run
from leakhunt.record._result import Result, RunResult
from leakhunt.report._text import plain


@dataclass(frozen=True, eq=False)
class Process:
    label: str  # `jemalloc`, or `jemalloc#2` where it was repeated
    recording: Recording
    result: RunResult


def processes_of(run: Run, result: Result) -> list[Process]:
    repeats = Counter(recording.allocator for recording in run.recordings)
    seen: Counter[str] = Counter()
    processes = []
    for recording, judged in zip(run.recordings, result.runs, strict=True):
        name = recording.allocator
        seen[name] += 1
        label = f"{name}#{seen[name]}" if repeats[name] > 1 else name
        processes.append(Process(label, recording, judged))
    return processes


def lead_process(processes: list[Process], result: Result) -> Process:
    """The one that a report opens on: the first with the overall verdict."""
    return next((each for each in processes if each.result.verdict == result.verdict), processes[0])


def find_process(processes: list[Process], name: str) -> Process:
    for each in processes:
        if name in (each.label, each.recording.allocator, str(each.recording.pid)):
            return each
    labels = ", ".join(plain(each.label) for each in processes)
    raise UsageError(f"The run has no process {name!r}. Choose one of: {labels}.")


def counterpart(process: Process, others: list[Process]) -> Process:
    """In another run, the fairest one to compare with: the same allocator, if it has that."""
    return max(
        others,
        key=lambda each: (
            each.label == process.label,
            each.recording.allocator == process.recording.allocator,
        ),
    )
