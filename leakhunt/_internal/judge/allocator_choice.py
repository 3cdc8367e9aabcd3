"""Compares the allocators of one run, and says which to deploy and how.

An allocator decides how much anonymous memory is held, and how much CPU time is spent. The kernel
decides which pages of files stay resident, and the machine's other work how long an iteration
takes, so neither of those may choose the winner.
"""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..model.launch import Requests
from ..model.recording import Recording, Run
from ..model.result import AllocatorChoice, AllocatorRow, CommandResult, RunResult, Spread
from ..model.units import format_size
from .findings import iterations_per_second
from .shapes.trend import steady_level
from .thresholds import Allocators
from .tree.commands import tree_levels


@dataclass(frozen=True)
class _Soak:
    """The figures of one soak under one allocator, over all of its processes."""

    recording: Recording
    has_leak: bool
    anonymous_bytes: float
    steady_bytes: int
    peak_bytes: int
    slack_bytes: int
    per_second: float  # 0 for a command that was sent no requests
    cpu_seconds: float  # an iteration
    p99_seconds: float


def _busy_cores(recording: Recording) -> float:
    """Return the CPU time that a process took each second, over the second half of its run."""
    seconds, cpu = recording.history.seconds, recording.history.cpu_seconds
    if len(seconds) < 2 or not seconds[-1]:
        return 0.0
    return float(cpu[-1] - np.interp(seconds[-1] / 2, seconds, cpu)) / (seconds[-1] / 2)


def _anonymous_bytes(run: Run, root: Recording) -> float:
    readings = [
        each for it in run.manifest.launches if it.tree == root.tree for each in it.readings
    ]
    if not readings:
        return steady_level(root.history.iteration, root.history.rss_anonymous)
    levels = [each.pss - each.file_pss for each in readings]
    return steady_level([each.seconds for each in readings], levels)


def _describe_soak(
    run: Run, tree: list[tuple[Recording, RunResult]], command: CommandResult | None
) -> _Soak:
    recording, root = next((each for each in tree if each[1].mode == "scenario"), tree[0])
    results = [result for _, result in tree]
    peak, steady = tree_levels(command, results) if command else (root.peak_rss, root.steady_rss)
    per_second = iterations_per_second(recording)
    p99_seconds = sum(stage.p99_seconds for stage in root.latency)
    if command and root.mode == "command":
        requests = command.requests or Requests(url="")
        peak, per_second, p99_seconds = command.peak_pss, requests.per_second, requests.p99_seconds
    cores = sum(_busy_cores(each) for each, _ in tree)
    return _Soak(
        recording=recording,
        has_leak=any(each.findings for each in results),
        anonymous_bytes=_anonymous_bytes(run, recording),
        steady_bytes=steady,
        peak_bytes=peak,
        slack_bytes=sum(each.memory.allocator_slack for each in results if each.memory),
        per_second=per_second,
        cpu_seconds=cores / per_second if per_second else 0.0,
        p99_seconds=p99_seconds,
    )


def _soaks_by_allocator(
    run: Run, results: list[RunResult], commands: list[CommandResult]
) -> dict[str, list[_Soak]]:
    command_of = {each.tree: each for each in commands}
    trees: dict[tuple[int, int], list[tuple[Recording, RunResult]]] = defaultdict(list)
    for position, (recording, result) in enumerate(zip(run.recordings, results, strict=True)):
        if result.status == "completed" and len(recording.history.iteration) > 1:
            key = result.tree, -1 if result.tree in command_of else position
            trees[key].append((recording, result))
    soaks = defaultdict(list)
    for (number, _), tree in trees.items():
        soaks[tree[0][0].allocator].append(_describe_soak(run, tree, command_of.get(number)))
    return soaks


def _spread(values: Iterable[float]) -> Spread:
    ordered = sorted(map(float, values))
    return Spread(statistics.median(ordered), ordered[0], ordered[-1])


def _row(name: str, soaks: list[_Soak]) -> AllocatorRow:
    return AllocatorRow(
        allocator=name,
        repeats=len(soaks),
        steady_rss=_spread(each.steady_bytes for each in soaks),
        peak_rss=_spread(each.peak_bytes for each in soaks),
        slack=_spread(each.slack_bytes for each in soaks),
        iterations_per_second=_spread(each.per_second for each in soaks),
        p99_seconds=_spread(each.p99_seconds for each in soaks),
        steady_anonymous=_spread(each.anonymous_bytes for each in soaks),
        cpu_seconds=_spread(each.cpu_seconds for each in soaks),
    )


def _held(row: AllocatorRow) -> Spread:
    assert row.steady_anonymous is not None
    return row.steady_anonymous


def _is_leaner(one: AllocatorRow, other: AllocatorRow) -> bool:
    is_repeated = min(one.repeats, other.repeats) >= Allocators.FEW_REPEATS
    share, least_bytes = Allocators.LEAST_LEAD if is_repeated else Allocators.LEAST_LEAD_UNREPEATED
    lead = _held(other).median - _held(one).median
    is_apart = _held(one).high < _held(other).low
    return is_apart and lead >= max(share * other.steady_rss.median, least_bytes)


def _was_machine_busy(groups: dict[str, list[_Soak]]) -> bool:
    """Say whether soaks that should be alike differ in speed by much more than in CPU time."""
    alike = list(groups.values())
    # An allocator may make threads wait for its locks, but it then does so in every repeat.
    if min(map(len, alike)) < Allocators.FEW_REPEATS:
        alike = [[soak for each in alike for soak in each]]
    for soaks in (each for each in alike if all(soak.cpu_seconds for soak in each)):
        paces, costs = [it.per_second for it in soaks], [it.cpu_seconds for it in soaks]
        if max(paces) / min(paces) > Allocators.BUSY_MACHINE_FACTOR * max(costs) / min(costs):
            return True
    return False


def _doubt_about_speeds(groups: dict[str, list[_Soak]]) -> str:
    """Name anything but the allocator that may have set the soaks' speeds, with the remedy."""
    recordings = [soak.recording for soaks in groups.values() for soak in soaks]
    if any(each.is_contended for each in recordings):
        return "Other soaks ran meanwhile, so speeds were not compared. Use --jobs 1 for that."
    if len({each.host for each in recordings}) > 1:
        return "The soaks ran on several machines, so speeds were not compared. Use one for that."
    if _was_machine_busy(groups):
        return (
            "The machine was probably busy: the speeds differ by much more than the CPU times do, "
            "so they were not compared. Go by CPU time, or measure again on an idle machine."
        )
    return ""


def _speed_text(winner: AllocatorRow, baseline: AllocatorRow, can_repeat: bool) -> str:
    mine, theirs = winner.iterations_per_second, baseline.iterations_per_second
    if not theirs.median:
        return "at a speed that was not measured"
    ratio = f"{mine.median / theirs.median:.2f} times the throughput"
    if not can_repeat:
        return f"at {ratio}, in one run of each"
    if min(winner.repeats, baseline.repeats) < Allocators.FEW_REPEATS:
        return f"at {ratio} (add --repeat {Allocators.FEW_REPEATS} to tell that from noise)"
    is_apart = mine.low > theirs.high or mine.high < theirs.low
    return f"at {ratio}" if is_apart else "with no change of speed beyond the noise"


def _add_deployment(choice: AllocatorChoice, recording: Recording) -> None:
    preload = {"LD_PRELOAD": recording.allocator_preload} if recording.allocator_preload else {}
    choice.environment = preload | recording.allocator_settings
    if package := recording.allocator_package:
        choice.dockerfile.append(f"RUN apt-get update && apt-get install -y {package}")
    for name, value in choice.environment.items():
        choice.dockerfile.append(f"ENV {name}={json.dumps(value)}")
        choice.systemd.append(f"Environment={json.dumps(f'{name}={value}')}")


def _leak_text(groups: dict[str, list[_Soak]]) -> str:
    leaking = [name for name, soaks in groups.items() if any(each.has_leak for each in soaks)]
    if not leaking:
        return ""
    seen = f"A leak showed only under {', '.join(leaking)}."
    if len(leaking) == len(groups):
        seen = "The leak is there under every allocator, so it is the program's."
    return f"{seen} Fix the leak, then choose an allocator."


def _best(
    leaner: list[AllocatorRow], baseline: AllocatorRow, trusts_speeds: bool
) -> list[AllocatorRow]:
    """Return those that are leanest within the noise and not far slower, the winner first."""

    def speed(row: AllocatorRow) -> float:
        return row.iterations_per_second.median if trusts_speeds else 0

    least_speed = Allocators.ACCEPTABLE_SPEED * speed(baseline)
    fast_enough = [row for row in leaner if speed(row) >= least_speed] or leaner
    tied = [row for row in fast_enough if not any(_is_leaner(other, row) for other in fast_enough)]
    return sorted(tied, key=lambda row: (-speed(row), _held(row).median))


def choose_allocator(
    run: Run, results: list[RunResult], commands: list[CommandResult]
) -> AllocatorChoice | None:
    """Compare each allocator with `system`, or with the first if that was not soaked."""
    groups = _soaks_by_allocator(run, results, commands)
    if len(groups) < 2:
        return None
    rows = [_row(name, soaks) for name, soaks in groups.items()]
    baseline = next((row for row in rows if row.allocator == "system"), rows[0])
    doubt = _doubt_about_speeds(groups)
    choice = AllocatorChoice(rows=rows, summary="")
    leaner = [row for row in rows if _is_leaner(row, baseline)]
    # Under a leak, memory says only how far each soak got.
    if leak_text := _leak_text(groups):
        sentences = [leak_text]
    elif not leaner:
        sentences = [f"Keep {baseline.allocator}: no allocator holds less, beyond the noise."]
    else:
        winner, *others = _best(leaner, baseline, trusts_speeds=not doubt)
        can_repeat = results[0].mode != "command"
        speed = "" if doubt else f", {_speed_text(winner, baseline, can_repeat)}"
        sentences = [
            f"Deploy {winner.allocator}: it holds {format_size(_held(winner).median)} of "
            f"anonymous memory, against {format_size(_held(baseline).median)} under "
            f"{baseline.allocator}{speed}."
        ]
        if others:
            names = ", ".join(row.allocator for row in others)
            sentences.append(f"These hold as little, within the noise: {names}.")
        choice.winner = winner.allocator
        _add_deployment(choice, groups[winner.allocator][0].recording)
    choice.summary = " ".join(filter(None, (*sentences, doubt)))
    return choice
