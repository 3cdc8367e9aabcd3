"""Compares two saved runs, or has two scenarios timed and soaked, and saves the comparison."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ...allocators.catalogue import SYSTEM
from ...errors import UsageError, refusing_os_errors
from ...judge.comparison import (
    Rules,
    compare_figures,
    compare_leaks,
    conclude,
    is_timing,
    keep_differing_packages,
)
from ...judge.findings import iterations_per_second
from ...judge.thresholds import Comparing
from ...judge.tree.commands import with_children_joined
from ...launch.signals import Interruption
from ...model.comparison import Comparison, Figures, Side
from ...model.names import printable
from ...model.recording import Failure, Manifest
from ...model.result import RunResult
from ...options.compare import CompareOptions, Settings
from ...report.comparison import render_comparison_page
from ...report.json import render_json
from ...session.listener import Listener
from ...store.folder import MANIFEST, REPORT, RESULT, is_run_folder, save_or_rescue
from ..outcome import fresh_folder, open_run
from .scenarios import ScenarioComparison

# Beyond this ratio of lengths, memory that grows has had a different time to do so.
_UNLIKE_LENGTHS = 1.5

_LOGS = ("base.log", "new.log")


@dataclass(frozen=True)
class _SavedSide:
    side: Side
    manifest: Manifest
    runs: list[RunResult]


def _refuse_unused(options: CompareOptions) -> None:
    usable = CompareOptions(
        base=options.base,
        new=options.new,
        settings=Settings(allocator=options.settings.allocator),
        base_settings=Settings(allocator=options.base_settings.allocator),
        new_settings=Settings(allocator=options.new_settings.allocator),
    )
    if replace(options, margin=None, out=None) != usable:
        raise UsageError(
            "Saved runs are only read, so of the options only --margin, --out and those that "
            "choose an allocator apply. Leave the others out, or give the scenarios."
        )


def _choose_allocator(name: str, source: str, asked: str | None, held: list[str]) -> str:
    if asked is None and len(held) == 1:
        return held[0]
    for spelling in (asked, (asked or "").lower().replace("glibc", SYSTEM)):
        if spelling in held:
            return spelling
    problem = f"has no soak under {asked}" if asked else "has several allocators"
    raise UsageError(f"{source} {problem}. Give --{name}-allocator one of: {', '.join(held)}.")


def _open_side(name: str, source: str, settings: Settings) -> _SavedSide:
    outcome = open_run(Path(source))
    if not outcome.result.is_of_scenario:
        # A master and its workers are not repeats of one thing, and a clock tick is no iteration.
        raise UsageError(
            f"{source} is a run of a command, and only soaks of scenarios can be compared. For "
            "its leaks, use `leakhunt gate NEW --baseline BASE` or `leakhunt report --against`."
        )
    held = list(dict.fromkeys(run.allocator for run in outcome.result.runs))
    allocator = _choose_allocator(name, source, settings.allocator, held)
    both = zip(outcome.run.recordings, outcome.result.runs, strict=True)
    chosen = [
        (it, run) for it, run in both if run.allocator == allocator and run.mode == "scenario"
    ]
    leaking = [it for it in with_children_joined(outcome.result.runs) if it.allocator == allocator]
    first, first_run = chosen[0][0], leaking[0]
    side = Side(
        source=printable(source),
        allocator=allocator,
        python_version=first.python_version,
        packages=first.packages,
        run=printable(str(outcome.folder)),
        findings=first_run.findings,
    )
    for recording, run in chosen:
        if run.status not in ("completed", "interrupted"):
            side.status, side.failure = run.status, run.failure or Failure(run.stop_reason)
        elif len(recording.history.iteration) > 1 and iterations_per_second(recording) > 0:
            side.processes.append(
                Figures(
                    iterations=run.iterations,
                    iterations_per_second=iterations_per_second(recording),
                    latency=run.latency,
                    steady_rss=run.steady_rss,
                    peak_rss=run.peak_rss,
                )
            )
    return _SavedSide(side, outcome.run.manifest, leaking)


def _why_timings_differ(base: _SavedSide, new: _SavedSide) -> str | None:
    """Return why the runs' timings cannot be compared, whatever their code, with the remedy."""
    machines = base.manifest.machine, new.manifest.machine
    if any(machines[0].get(key) != machines[1].get(key) for key in ("processor", "cores")):
        return "The runs are from different machines. Soak both on one."
    if any(run.contended for run in (*base.runs, *new.runs)):
        return "A run was timed beside other soaks. Soak it again with --jobs 1."
    return None


def compare_runs(options: CompareOptions) -> Comparison:
    _refuse_unused(options)
    base, new = (_open_side(name, *each) for name, each in options.sides().items())
    rules = Rules(
        is_paired=False,
        timing_margin=options.margin or Comparing.SAVED_TIMING_MARGIN,
        memory_margin=options.margin or Comparing.DEFAULT_MARGIN,
    )
    metrics = compare_figures(base.side.processes, new.side.processes, rules)
    notes = [
        "These timings were taken under the probe, unpinned and not side by side: "
        f"BASE's at {base.manifest.started_at} and NEW's at {new.manifest.started_at}. "
        "For a finer answer, compare the scenarios."
    ]
    if remedy := _why_timings_differ(base, new):
        for metric in filter(is_timing, metrics):
            if metric.outcome != "unmatched":
                metric.outcome, metric.interval, metric.may_be_worse = "noisy", None, True
                metric.remedy = remedy
    lengths = [max(run.iterations for run in each.runs) for each in (base, new)]
    if max(lengths) > _UNLIKE_LENGTHS * min(lengths):
        notes.append(
            f"BASE ran {lengths[0]:,} iterations and NEW {lengths[1]:,}, so growing memory had "
            "more time to grow in one. Soak both with the same --iterations."
        )
    metrics += compare_leaks(base.runs, new.runs)
    keep_differing_packages(base.side, new.side)
    return conclude(base.side, new.side, metrics, None, notes)


def _is_saved(source: str) -> bool:
    path = Path(source)
    return is_run_folder(path.parent if path.name in (MANIFEST, RESULT, REPORT) else path)


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """Create the comparison's folder, and remove it again if the input proves to be wrong."""
    for name in (MANIFEST, RESULT, REPORT, "soaks", *_LOGS):
        if (folder / name).exists():
            raise UsageError(f"{folder} already holds {name}. Choose another --out, or remove it.")
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    with refusing_os_errors(f"Cannot write in {folder}", "Choose another --out."):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _LOGS[0]).touch()
        (folder / _LOGS[0]).unlink()
    try:
        yield
    except UsageError:
        for name in _LOGS:
            (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # something else has been put there
            for each in created:
                each.rmdir()
        raise


def _save(result: Comparison, folder: Path) -> None:
    result.folder = printable(str(folder))
    reports = {RESULT: render_json(result), REPORT: render_comparison_page(result)}
    save_or_rescue(folder, {name: text.encode() for name, text in reports.items()})


def compare(options: CompareOptions, listener: Listener | None = None) -> Comparison:
    """Compare two sides. Wrong input raises an error, but a workload that fails is a result."""
    options.check()
    sources = [source for source, _ in options.sides().values()]
    saved = [source for source in sources if _is_saved(source)]
    if len(saved) == 1:
        (other,) = set(sources) - set(saved)
        problem = "is not one" if Path(other).exists() else "does not exist"
        raise UsageError(
            f"{saved[0]} is a saved run, and {other} {problem}. Give two runs, or two scenarios."
        )
    if saved:
        result = compare_runs(options)
        if options.out:
            with _claimed(options.out):
                _save(result, options.out)
        return result
    comparison = ScenarioComparison(options, listener or Listener())
    folder = options.out or fresh_folder(f"compare-{Path(sources[1]).name}")
    with _claimed(folder), Interruption() as interruption:
        result = comparison.run(folder, interruption)
        _save(result, folder)
        if trouble := comparison.trouble:
            raise type(trouble)(f"{trouble} The timings are kept in {folder}.")
    return result
