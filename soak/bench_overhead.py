"""Times each workload bare, under leakhunt and under its peers, as ratios in one run.

A shared machine's speed drifts by tens of percent within seconds. So all the processes are alive
together, and take turns at slices of about 20 ms.
"""

import json
import os
import random
import re
import select
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import psutil
from fault_library import build_faults
from framework_environments import WITH_TRANSFORMERS, python_with
from intervals import with_interval
from real_programs import with_helpers

from leakhunt._internal.agent.channel import ORDERS
from leakhunt._internal.agent.messages import Orders
from leakhunt._internal.allocators.catalogue import find_allocator
from leakhunt._internal.launch.preload import preload_environment
from leakhunt._internal.paths import AGENT_FOLDER
from leakhunt._internal.sources.probe.layout import STRUCTS, Counter
from leakhunt._internal.workflows.starting.demo import find_model
from leakhunt._internal.workflows.starting.small_model import write_small_model

WORKLOADS_FILE = str(Path(__file__).with_name("timed_workloads.py"))
SLICES = 120
WARMUP_SLICES = 20
# Each tool, with the run that it is compared with.
TOOLS = {
    "bare": "bare",
    "bare again": "bare",
    "leakhunt": "bare",
    "leakhunt, dense": "bare",
    "monitor": "bare",
    "monitor, dense": "bare",
    "memray": "bare",
    "heaptrack": "bare",
    "tracemalloc": "bare",
    "bare jemalloc": "bare jemalloc",
    "leakhunt, jemalloc": "bare jemalloc",
    "monitor, jemalloc": "bare jemalloc",
    "jemalloc's profiler": "bare jemalloc",
    "bare mimalloc": "bare mimalloc",
    "leakhunt, mimalloc": "bare mimalloc",
    "bare tcmalloc": "bare tcmalloc",
    "leakhunt, tcmalloc": "bare tcmalloc",
}


class Workload(NamedTuple):
    slice_iterations: int
    left_out: tuple[str, ...]  # tools whose names contain any of these
    calls: int | None = None  # of the allocator in an iteration, if that is fixed


_RARER_ALLOCATORS = ("mimalloc", "tcmalloc")
WORKLOADS = {
    "MiniLM": Workload(4, _RARER_ALLOCATORS),
    "transformers": Workload(3, (*_RARER_ALLOCATORS, "memray", "heaptrack", "tracemalloc")),
    "small pipeline": Workload(400, _RARER_ALLOCATORS),
    "pure Python": Workload(250, _RARER_ALLOCATORS),
    "C++, 1 thread": Workload(100, ("tracemalloc",), 40_000),
    "C++, 8 threads": Workload(20, ("tracemalloc",), 320_000),
}
# Valgrind runs one thread at a time, and would take hours over MiniLM's vector arithmetic.
COUNTED_ITERATIONS = {"small pipeline": 600, "pure Python": 2000, "C++, 1 thread": 300}
_SLOW_PEERS = ("memray", "heaptrack", "tracemalloc")
_SLOW_PEER_SLICES = 35
_PATIENCE_SECONDS = 120


class Times(NamedTuple):
    """The seconds of an iteration, in each slice after warm-up."""

    wall: list[float]
    cpu: list[float]  # of all the tool's processes


class _Runner:
    def __init__(
        self, tool: str, process: psutil.Popen, pipes: list[Path], iterations: int, slices: int
    ) -> None:
        self.slices = slices
        self._tool, self._process, self._iterations = tool, process, iterations
        self._go, self._done = (os.open(pipe, os.O_RDWR) for pipe in pipes)
        self._run_folder = pipes[0].with_name("run")
        self._wall: list[float] = []
        self._cpu: list[float] = []
        self._target_pid = 0
        self._marks: list[tuple[float, float]] = []  # the time, and its helpers' CPU time

    def await_slice(self) -> tuple[float, float]:
        if not select.select([self._done], [], [], _PATIENCE_SECONDS)[0]:
            raise click.ClickException(f"The workload stopped answering under {self._tool}.")
        wall_seconds, cpu_seconds, self._target_pid = json.loads(os.read(self._done, 200))
        return wall_seconds, cpu_seconds

    def _mark(self) -> None:
        tree = with_helpers(self._process, self._run_folder)
        helpers = (each for each in tree if each.pid != self._target_pid)
        self._marks.append((time.monotonic(), sum(sum(it.cpu_times()[:2]) for it in helpers)))

    def take_turn(self, number: int) -> None:
        os.write(self._go, b".")
        wall_seconds, cpu_seconds = self.await_slice()
        if number >= WARMUP_SLICES:
            self._wall.append(wall_seconds / self._iterations)
            self._cpu.append(cpu_seconds / self._iterations)
        if number + 1 in (WARMUP_SLICES, self.slices):
            self._mark()

    def finish(self) -> Times:
        os.write(self._go, b".")
        self._process.wait()
        os.close(self._go)
        os.close(self._done)
        elapsed_seconds, helpers_seconds = np.subtract(self._marks[1], self._marks[0])
        # Our supervisor works by the clock, and so also during the other tools' turns.
        is_ours = self._tool.startswith(("leakhunt", "monitor"))
        share = helpers_seconds / (
            elapsed_seconds if is_ours else sum(self._wall) * self._iterations
        )
        cpu = [own + share * wall for own, wall in zip(self._cpu, self._wall, strict=True)]
        return Times(self._wall, cpu)


class Bench:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._environment = {
            "FAULT_LIBRARY": str(build_faults(scratch)),
            "EMBEDDING_MODEL": str(find_model(click.echo)),
            "SMALL_MODEL": str(write_small_model(scratch / "model")),
            "ORT_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }

    def _settings(self, workload: str, iterations: int, tool: str) -> dict[str, str]:
        leak = {"LEAKS_BLOCKS": "1"} if "dense" in tool else {}
        return self._environment | {"WORKLOAD": workload, "ITERATIONS": str(iterations)} | leak

    def _launch(self, tool: str, settings: dict[str, str], folder: Path) -> psutil.Popen:
        names = ("jemalloc", *_RARER_ALLOCATORS)
        allocator = next((each for each in names if each in tool), "system")
        needs_more = settings["WORKLOAD"] == "transformers"
        python = python_with(*WITH_TRANSFORMERS) if needs_more else sys.executable
        settings["TRACE_FILE"] = str(folder / "trace")
        command = [python, WORKLOADS_FILE, tool]
        if tool.startswith("leakhunt"):
            command = [sys.executable, "-m", "leakhunt", "soak", WORKLOADS_FILE, "--python", python]
            command += ["--allocator", allocator, "--iterations", settings["ITERATIONS"]]
            command += ["--out", str(folder / "run")]
        elif tool == "heaptrack":
            command = ["heaptrack", "-o", settings["TRACE_FILE"], *command]
        elif allocator != "system":
            settings["LD_PRELOAD"] = str(find_allocator(allocator).library)
        if tool.startswith("monitor"):
            monitor = [sys.executable, "-m", "leakhunt", "monitor", "--out", str(folder / "run")]
            command = [*monitor, "--", *command]
        if "profiler" in tool:
            settings["MALLOC_CONF"] = "prof:true"
        quiet = subprocess.DEVNULL
        return psutil.Popen(command, env=os.environ | settings, stdout=quiet, stderr=quiet)

    def _start(self, workload: str, tool: str) -> _Runner:
        iterations, _, calls = WORKLOADS[workload]
        slices = _SLOW_PEER_SLICES if tool in _SLOW_PEERS else SLICES
        if calls and tool in ("memray", "heaptrack"):
            iterations = 1  # they take some hundred times as long
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        pipes = [folder / "go", folder / "done"]
        for pipe in pipes:
            os.mkfifo(pipe)
        settings = self._settings(workload, slices * iterations + 1, tool)
        settings |= {"SLICE_ITERATIONS": str(iterations), "TURNS": " ".join(map(str, pipes))}
        return _Runner(tool, self._launch(tool, settings, folder), pipes, iterations, slices)

    def time_slices(self, workload: str, tools: list[str]) -> dict[str, Times]:
        runners = {tool: self._start(workload, tool) for tool in tools}
        for runner in runners.values():
            runner.await_slice()
        for number in range(SLICES):
            for tool in random.Random(number).sample(tools, len(tools)):
                if number < runners[tool].slices:
                    runners[tool].take_turn(number)
        return {tool: runner.finish() for tool, runner in runners.items()}

    def instructions(self, workload: str, tool: str, iterations: int) -> int:
        """Under valgrind, so the agent gets its orders from files and runs with no supervisor."""
        settings = self._settings(workload, iterations, tool)
        spool = Path(tempfile.mkdtemp(dir=self._scratch))
        program = [WORKLOADS_FILE, tool]
        if tool != "bare":
            orders = Orders(WORKLOADS_FILE, WORKLOADS_FILE, None, 1, [], iterations)
            (spool / ORDERS).write_text(json.dumps(orders))
            board = np.zeros(1, STRUCTS["board"])
            board["for_root"]["counter"] = Counter.LOOP
            board["for_root"]["forces_collections"] = True
            board.tofile(spool / "board")
            settings |= preload_environment(find_allocator("system"), settings, spool)
            program = [str(AGENT_FOLDER / "boot.py"), "session", str(spool)]
        counter = [
            "valgrind",
            "--tool=cachegrind",
            "--cache-sim=no",
            "--cachegrind-out-file=/dev/null",
        ]
        done = subprocess.run(
            [*counter, sys.executable, *program],
            env=os.environ | settings | {"PYTHONHASHSEED": "0"},
            check=True,
            capture_output=True,
            text=True,
        )
        return int(re.findall(r"I\s+refs:\s+([\d,]+)", done.stderr)[-1].replace(",", ""))


def _report_times(bench: Bench, workload: str, tools: list[str], rounds: int) -> None:
    _, left_out, calls = WORKLOADS[workload]
    tools = [tool for tool in tools if not any(part in tool for part in left_out)]
    timings = [bench.time_slices(workload, tools) for _ in range(rounds)]

    def seconds(tool: str) -> float:
        return statistics.median(statistics.mean(times[tool].wall) for times in timings)

    def slowdown(tool: str, clock: str) -> str:
        pairs = ([getattr(each[it], clock) for it in (tool, TOOLS[tool])] for each in timings)
        return with_interval([sum(own) / sum(bare[: len(own)]) for own, bare in pairs])

    click.echo(f"\n{workload}: {seconds('bare') * 1e6:,.1f} µs an iteration when bare")
    for tool in tools:
        per_call = f"  {seconds(tool) / calls * 1e9:7.1f} ns a call" if calls else ""
        click.echo(
            f"  {tool:22}wall {slowdown(tool, 'wall')}  CPU {slowdown(tool, 'cpu')}{per_call}"
        )


def _report_instructions(bench: Bench, workload: str) -> None:
    """The difference between two lengths leaves start-up out."""
    short = COUNTED_ITERATIONS[workload]
    counts = {
        tool: (
            bench.instructions(workload, tool, 2 * short)
            - bench.instructions(workload, tool, short)
        )
        / short
        for tool in ("bare", "leakhunt", "leakhunt, dense")
    }
    ratios = ", ".join(f"{tool} {count / counts['bare']:.3f}" for tool, count in counts.items())
    click.echo(f"{workload}: {counts['bare']:,.0f} instructions an iteration; {ratios}")


@click.command(help=__doc__)
@click.option("--rounds", default=5)
@click.option("--workload", "workloads", multiple=True, type=click.Choice(list(WORKLOADS)))
@click.option("--tool", "tools", multiple=True, type=click.Choice(list(TOOLS)))
@click.option("--instructions", is_flag=True, help="Count instructions with valgrind instead.")
def main(
    rounds: int, workloads: tuple[str, ...], tools: tuple[str, ...], instructions: bool
) -> None:
    chosen = [tool for tool in TOOLS if not tools or tool in (*tools, "bare")]
    chosen = [tool for tool in TOOLS if tool in chosen or tool in {TOOLS[each] for each in chosen}]
    needed = "valgrind" if instructions else "heaptrack" if "heaptrack" in chosen else None
    if needed and not shutil.which(needed):
        raise click.ClickException(f"{needed} is not installed. Run `apt-get install {needed}`.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        bench = Bench(Path(scratch))
        for workload in workloads or WORKLOADS:
            if not instructions:
                _report_times(bench, workload, chosen, rounds)
            elif workload in COUNTED_ITERATIONS:
                _report_instructions(bench, workload)


if __name__ == "__main__":
    main()
