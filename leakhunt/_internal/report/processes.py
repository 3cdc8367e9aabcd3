"""A run's recordings, each with its result and a label that tells it from the others."""

from collections import Counter
from dataclasses import dataclass

from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.findings import iterations_per_second
from leakhunt._internal.judge.tree.commands import gravity, process_label
from leakhunt._internal.model.axis import TICKS_PER_HOUR, Axis, axis_of
from leakhunt._internal.model.recording import Recording, Run
from leakhunt._internal.model.result import Result, RunResult
from leakhunt._internal.report.text import plain

# More lines than this cannot be told apart on one chart.
_MOST_OVERLAID = 8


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
        """Ticks, for one that was counted by the clock."""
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
    """The one that a report opens on."""
    return min(processes, key=lambda each: gravity(each.result))


def _answers_to(process: Process, name: str) -> bool:
    result = process.result
    known = {result.allocator, str(result.pid), result.name, process_label(result)} - {""}
    return name in known or {part.strip() for part in name.split(",")} <= known


def find_processes(processes: list[Process], name: str) -> list[Process]:
    """By label, pid, name or allocator, or by several of those with commas between."""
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
    """In another run, the fairest one to compare with: the same name, then the same allocator."""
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
    """Its counterparts under other allocators and in the other run, then the rest of its tree."""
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
