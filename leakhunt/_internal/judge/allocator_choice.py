"""Compares the allocators of one run, and says which to deploy and how."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from ..model.launch import Requests
from ..model.recording import Recording
from ..model.result import AllocatorChoice, AllocatorRow, CommandResult, RunResult, Spread
from ..model.units import format_size
from .findings import iterations_per_second
from .thresholds import Allocators
from .tree.commands import tree_levels


def _spread(values: Iterable[float]) -> Spread:
    ordered = sorted(map(float, values))
    return Spread(statistics.median(ordered), ordered[0], ordered[-1])


def _row(
    name: str, processes: list[tuple[Recording, RunResult]], commands: list[CommandResult]
) -> AllocatorRow:
    """Describe a scenario's repeats. The memory of one that had children is its whole tree's."""
    roots = [each for each in processes if each[1].mode == "scenario"] or processes
    runs = [run for _, run in roots]
    whole = {each.tree: each for each in commands}
    trees = [
        [each for _, each in processes if each.tree == run.tree] if run.tree in whole else [run]
        for run in runs
    ]
    levels = [
        tree_levels(whole[run.tree], tree) if run.tree in whole else (run.peak_rss, run.steady_rss)
        for run, tree in zip(runs, trees, strict=True)
    ]
    slack = (sum(it.memory.allocator_slack for it in tree if it.memory) for tree in trees)
    return AllocatorRow(
        allocator=name,
        repeats=len(runs),
        steady_rss=_spread(steady for _, steady in levels),
        peak_rss=_spread(peak for peak, _ in levels),
        slack=_spread(slack),
        iterations_per_second=_spread(iterations_per_second(each) for each, _ in roots),
        p99_seconds=_spread(sum(stage.p99_seconds for stage in run.latency) for run in runs),
    )


def _command_row(command: CommandResult, runs: list[RunResult]) -> AllocatorRow:
    """Make a row from a whole tree's PSS. Its speed is known only if requests were sent."""
    requests = command.requests or Requests(url="")
    return AllocatorRow(
        allocator=command.allocator,
        repeats=1,
        steady_rss=_spread([command.steady_pss]),
        peak_rss=_spread([command.peak_pss]),
        slack=_spread([sum(run.memory.allocator_slack for run in runs if run.memory)]),
        iterations_per_second=_spread([requests.per_second]),
        p99_seconds=_spread([requests.p99_seconds]),
    )


def _is_leaner(one: AllocatorRow, other: AllocatorRow) -> bool:
    is_repeated = min(one.repeats, other.repeats) >= Allocators.FEW_REPEATS
    share, least_bytes = Allocators.LEAST_LEAD if is_repeated else Allocators.LEAST_LEAD_UNREPEATED
    lead = other.steady_rss.median - one.steady_rss.median
    is_apart = one.steady_rss.high < other.steady_rss.low
    return is_apart and lead >= max(share * other.steady_rss.median, least_bytes)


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


def _why_speeds_differ(recordings: list[Recording]) -> str | None:
    """Name anything but the allocator that may have affected the runs' speeds."""
    if any(each.is_contended for each in recordings):
        return "while other soaks ran"
    return "on several machines" if len({each.host for each in recordings}) > 1 else None


def _add_deployment(choice: AllocatorChoice, recording: Recording) -> None:
    preload = {"LD_PRELOAD": recording.allocator_preload} if recording.allocator_preload else {}
    choice.environment = preload | recording.allocator_settings
    if package := recording.allocator_package:
        choice.dockerfile.append(f"RUN apt-get update && apt-get install -y {package}")
    for name, value in choice.environment.items():
        choice.dockerfile.append(f"ENV {name}={json.dumps(value)}")
        choice.systemd.append(f"Environment={json.dumps(f'{name}={value}')}")


def _leak_text(groups: dict[str, list[tuple[Recording, RunResult]]]) -> str:
    leaking = [name for name, repeats in groups.items() if any(run.findings for _, run in repeats)]
    if len(leaking) == len(groups):
        return (
            "The leak is there under every allocator: it is the program's, and none will cure it."
        )
    return f"A leak showed only under {', '.join(leaking)}." if leaking else ""


def choose_allocator(
    recordings: list[Recording], runs: list[RunResult], commands: list[CommandResult]
) -> AllocatorChoice | None:
    """Compare each allocator with `system`, or with the first if that was not soaked."""
    groups: dict[str, list[tuple[Recording, RunResult]]] = defaultdict(list)
    for recording, run in zip(recordings, runs, strict=True):
        if run.status == "completed" and len(recording.history.iteration) > 1:
            groups[run.allocator].append((recording, run))
    if len(groups) < 2:
        return None
    rows = [_row(name, repeats, commands) for name, repeats in groups.items()]
    if is_command := runs[0].mode == "command":
        rows = [
            _command_row(command, [run for _, run in groups[command.allocator]])
            for command in commands
            if command.allocator in groups
        ]
    baseline = next((row for row in rows if row.allocator == "system"), rows[0])
    leak_text = _leak_text(groups)
    doubt = _why_speeds_differ(recordings)
    caveat = f" Speeds were measured {doubt}, so they were not compared." if doubt else ""
    choice = AllocatorChoice(rows=rows, summary="")
    leaner = [row for row in rows if _is_leaner(row, baseline)]
    # Under a leak, RSS says only how far each run got.
    if leak_text or not leaner:
        no_winner = f"No allocator holds less than {baseline.allocator} beyond the noise."
        choice.summary = (leak_text or no_winner) + caveat
        return choice
    speed = attrgetter("iterations_per_second.median")
    least_speed = 0 if doubt else Allocators.ACCEPTABLE_SPEED * speed(baseline)
    fast_enough = [row for row in leaner if speed(row) >= least_speed] or leaner
    tied = [row for row in fast_enough if not any(_is_leaner(other, row) for other in fast_enough)]
    winner = min(tied, key=lambda row: row.steady_rss.median) if doubt else max(tied, key=speed)
    others = ", ".join(row.allocator for row in tied if row is not winner)
    choice.winner = winner.allocator
    choice.summary = (
        f"Deploy {winner.allocator}: steady {'PSS' if commands else 'RSS'} is "
        f"{format_size(winner.steady_rss.median)} against "
        f"{format_size(baseline.steady_rss.median)} under {baseline.allocator}"
        + ("." if doubt else f", {_speed_text(winner, baseline, can_repeat=not is_command)}.")
        + (f" As lean, within the noise: {others}." if others else "")
        + caveat
    )
    _add_deployment(choice, groups[winner.allocator][0][0])
    return choice
