"""Compares two scenarios: times them without the probe, then soaks each under it."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...allocators.catalogue import SYSTEM, find_allocator
from ...errors import LeakhuntError, UsageError
from ...judge.comparison import (
    Rules,
    compare_figures,
    compare_leaks,
    conclude,
    doubt_short_memory,
    is_settled,
    keep_differing_packages,
)
from ...judge.thresholds import Comparing
from ...judge.tree.commands import with_children_joined
from ...launch.cores import THREAD_VARIABLES, cores_by_idleness
from ...launch.interpreter import Interpreter
from ...launch.signals import Interruption
from ...launch.tree import try_allocator
from ...model.comparison import Comparison, Metric, Side, Timing
from ...model.names import printable
from ...model.recording import Failure
from ...model.result import RunResult
from ...options.compare import CompareOptions, Settings
from ...options.soak import SoakOptions
from ...privacy.stored import stored_parameters, stored_variables
from ...session.listener import Listener
from ...workloads.scenario import Harness
from ...workloads.timed import EndedEarlyError, Subject
from ..loading.scenario_python import interpreter_for, interpreter_with
from ..loading.scenarios import Located, find_ready_made, find_ready_made_model, locate_scenario
from ..soak import soak
from .timing import Timer, Trial

# After these many pairs the figures are judged, and timing stops if they are settled.
LOOKS = (6, 10, 16)
# The first soaks only screen. Any sign of a difference is settled by soaks of full length.
_SCREENING_SECONDS = 1.0
_LEAST_SOAK_ITERATIONS = 200
_MOST_SCREENING_ITERATIONS = 200_000


def _core_count(options: CompareOptions) -> int:
    """Return --cores, or by default the most threads that either side asks for."""
    available = len(os.sched_getaffinity(0))
    if options.cores is not None and not 1 <= options.cores <= available:
        raise UsageError(
            f"--cores is {options.cores}. Give 1 to {available}, which is how many cores are "
            "available."
        )
    wanted = [1]
    for _, settings in options.sides().values():
        counts = [settings.environment.get(name, "") for name in THREAD_VARIABLES]
        wanted += [settings.threads or 1, *(int(each) for each in counts if each.isdecimal())]
    return options.cores or min(max(wanted), available)


def _locate(scenario: str, settings: Settings) -> Located:
    is_folder = os.path.isdir(scenario) and not os.path.isfile(Path(scenario, "__init__.py"))
    if (is_folder and not find_ready_made(scenario)) or find_ready_made_model(scenario):
        raise UsageError(
            f"{scenario} is a folder, and not a saved run. Give the scenario's .py file. "
            "For a DJL model, soak each side with --repeat 5, and compare the two runs."
        )
    return locate_scenario(scenario, settings.parameters, settings.python, settings.environment)


def _environment(settings: Settings, cores: int) -> dict[str, str]:
    """Return a side's variables, with every thread pool that it does not size set to `cores`."""
    pools = dict.fromkeys(THREAD_VARIABLES, str(cores))
    # The BLAS libraries follow OMP_NUM_THREADS only while their own variables are not set.
    if chosen := settings.environment.get("OMP_NUM_THREADS"):
        pools |= {each: chosen for each in pools if each.startswith(("MKL", "OPENBLAS", "BLIS"))}
    return {**pools, **settings.environment}


def _subjects(options: CompareOptions, say: Callable[[str], None]) -> list[Subject]:
    sides = options.sides()
    # Both sides are checked before an environment is built for either.
    located = {name: _locate(*side) for name, side in sides.items()}
    allocators = {
        name: find_allocator(each.allocator or SYSTEM) for name, (_, each) in sides.items()
    }
    interpreters: dict[str, Interpreter] = {}
    # A side that is built to order comes last, and takes its other versions from the first.
    for name in sorted(sides, key=lambda name: bool(sides[name][1].requirements)):
        settings, first = sides[name][1], next(iter(interpreters.values()), None)
        interpreters[name] = (
            interpreter_with(settings.requirements, located[name], settings.python, first, say)
            if settings.requirements
            else interpreter_for(located[name], settings.python, say)
        )
    subjects = []
    for name, (scenario, settings) in sides.items():
        allocator, environment = allocators[name], _environment(settings, options.cores or 1)
        # A preload that the user set could displace the allocator, so it is part of the proof.
        tuned = replace(allocator, environment=environment | allocator.environment)
        try_allocator(tuned, interpreters[name])
        subject = Subject(
            name=name,
            scenario=scenario,
            path=located[name].path,
            parameters=located[name].parameters,
            interpreter=interpreters[name],
            allocator=allocator,
            environment=environment,
            threads=settings.threads or 1,
            stall_seconds=options.stall_seconds,
            hidden_paths=Harness().hidden_paths,
        )
        subjects.append(subject)
    return subjects


def _side(subject: Subject, settings: Settings, keeps_private: bool) -> Side:
    return Side(
        source=printable(subject.scenario),
        allocator=printable(subject.allocator.name),
        python_version=subject.interpreter.version_text,
        threads=subject.threads,
        environment=stored_variables(settings.environment, keeps_private),
        parameters=stored_parameters(settings.parameters, subject.path, keeps_private),
        packages=subject.interpreter.packages,
    )


class ScenarioComparison:
    """Times and soaks both sides. Its constructor refuses wrong input, and writes nothing."""

    def __init__(self, options: CompareOptions, listener: Listener) -> None:
        self.trouble: LeakhuntError | None = None  # leakhunt's own error, if one cut it short
        self._options = options
        self._listener = listener
        self._core_count = _core_count(options)
        self._subjects = _subjects(options, listener.on_remark)
        self._sides = {
            each.name: _side(each, options.sides()[each.name][1], options.keeps_private)
            for each in self._subjects
        }
        self._looks = (options.pairs,) if options.pairs else LOOKS
        self._timing: Timing | None = None
        self._soaks: list[RunResult] = []
        self._notes: list[str] = []

    def _timed_metrics(self) -> list[Metric]:
        margin = self._options.margin or Comparing.DEFAULT_MARGIN
        rules = Rules(
            is_paired=True, timing_margin=margin, memory_margin=margin, looks=len(self._looks)
        )
        return compare_figures(self._sides["base"].processes, self._sides["new"].processes, rules)

    def _try_out(self, timer: Timer) -> tuple[list[Trial], list[int]]:
        at_hand = cores_by_idleness()
        cores = at_hand[: self._core_count]
        trials = [timer.try_out(subject, cores) for subject in self._subjects]
        busy = max(each.busy_threads for each in trials)
        if busy > len(cores):
            # A pool that spins on too few cores would measure only the scheduler.
            if self._options.cores is None and len(cores) < len(at_hand):
                cores = at_hand[:busy]
                trials = [timer.try_out(subject, cores) for subject in self._subjects]
            self._notes.append(
                f"A side keeps {busy} threads busy, and ran on {len(cores)} of the cores. Timings "
                "are steadiest with one thread: in onnxruntime, set intra_op_num_threads."
            )
        if any(each.has_children for each in trials):
            self._notes.append(
                "One side starts other processes, whose memory is not counted. To count it, use "
                "`leakhunt soak` on each side."
            )
        return trials, cores

    def _time(self, timer: Timer, timing: Timing) -> None:
        done = 0
        for pairs in self._looks:
            self._listener.on_remark(
                f"Still too noisy: timing {pairs - done} more pairs."
                if done
                else f"Timing {pairs} pairs of fresh processes."
            )
            for number in range(done, pairs):
                for name, figures in timer.time_pair(number, timing).items():
                    self._sides[name].processes.append(figures)
            done = pairs
            if is_settled(self._timed_metrics()):
                return

    def _soak(self, subject: Subject, iterations: int | None, out: Path) -> RunResult:
        options = SoakOptions(
            scenario=subject.scenario,
            parameters=self._options.sides()[subject.name][1].parameters,
            allocators=(subject.allocator.name,),
            iterations=iterations,
            warmup_iterations=self._options.warmup_iterations,
            python=subject.interpreter.executable,
            threads=subject.threads,
            environment=subject.environment,
            stall_seconds=subject.stall_seconds,
            trigger_search_seconds=0,
            out=out,
            keeps_private=self._options.keeps_private,
        )
        (run,) = with_children_joined(soak(options, self._listener).result.runs)
        side = self._sides[subject.name]
        side.run, side.findings = printable(str(out)), run.findings
        if run.status == "interrupted":
            raise EndedEarlyError(subject.name, run.status)
        if run.status != "completed":
            raise EndedEarlyError(subject.name, run.status, run.failure or Failure(run.stop_reason))
        return run

    def _soak_both(self, iterations: int | None, folder: Path, interruption: Interruption) -> None:
        self._soaks, runs = [], []
        for subject in self._subjects:
            if interruption.count:
                raise EndedEarlyError(subject.name, "interrupted")
            runs.append(self._soak(subject, iterations, folder / subject.name))
        self._soaks = runs

    def _screening_iterations(self, trials: list[Trial], timing: Timing) -> int:
        least = (self._options.warmup_iterations or 0) + _LEAST_SOAK_ITERATIONS
        if self._options.iterations:
            return max(least, self._options.iterations)
        fitting = int(_SCREENING_SECONDS / max(each.iteration_seconds for each in trials))
        timed = timing.warmup_iterations + timing.timed_iterations
        return max(least, min(max(fitting, timed), _MOST_SCREENING_ITERATIONS))

    def _leak_metrics(self) -> list[Metric]:
        return compare_leaks(self._soaks[:1], self._soaks[1:]) if self._soaks else []

    def _measure(self, folder: Path, interruption: Interruption) -> None:
        options, say = self._options, self._listener.on_remark
        timer = Timer(options, self._subjects, folder, lambda: interruption.count > 0)
        trials, cores = self._try_out(timer)
        self._timing = timing = timer.plan(trials, cores)
        if not timing.together and not options.one_at_a_time:
            self._notes.append("The sides do not fit in memory together, so each ran alone.")
        self._time(timer, timing)
        iterations = self._screening_iterations(trials, timing)
        say(f"Soaking each side for {iterations:,} iterations, for its leak rate.")
        self._soak_both(iterations, folder / "soaks", interruption)
        # In so short a soak a cache that is filling looks like a leak, and could hide a new one.
        is_open = any(run.findings or run.undecided for run in self._soaks) or any(
            each.outcome != "same" for each in self._leak_metrics()
        )
        if is_open and not options.iterations:
            say("The leak rates may differ: soaking each side until it can be decided.")
            self._soak_both(None, folder / "soaks" / "longer", interruption)

    def run(self, folder: Path, interruption: Interruption) -> Comparison:
        try:
            self._measure(folder, interruption)
        except EndedEarlyError as error:
            side = self._sides[error.side]
            side.status, side.failure = error.status, error.failure
            if side.failure and not side.processes and self._timing and self._timing.together:
                self._notes.append(
                    "Each side ran well alone. If the two need the same port, lock or GPU, "
                    "add --one-at-a-time."
                )
        except LeakhuntError as error:
            if not self._sides["new"].processes:
                raise
            self.trouble, self._sides["new"].status = error, "interrupted"
        metrics = self._timed_metrics()
        if self._soaks:
            doubt_short_memory(metrics, *self._soaks)
        base, new = self._sides.values()
        keep_differing_packages(base, new)
        return conclude(base, new, metrics + self._leak_metrics(), self._timing, self._notes)
