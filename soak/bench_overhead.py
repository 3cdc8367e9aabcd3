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
import threading
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
from fault_library import build_faults

from leakhunt._internal.agent.channel import ORDERS
from leakhunt._internal.agent.messages import Orders
from leakhunt._internal.allocators.catalogue import find_allocator
from leakhunt._internal.launch.preload import preload_environment
from leakhunt._internal.options.soak import SoakOptions
from leakhunt._internal.paths import AGENT_FOLDER
from leakhunt._internal.sources.probe.layout import STRUCTS, Counter
from leakhunt._internal.workflows.soak import soak
from leakhunt._internal.workflows.starting.demo import find_model
from leakhunt._internal.workflows.starting.small_model import write_small_model

WORKLOADS_FILE = str(Path(__file__).with_name("timed_workloads.py"))
SLICES = 120
WARMUP_SLICES = 20
# The iterations in a slice, and the allocator calls that an iteration makes, if that is fixed.
WORKLOADS = {
    "MiniLM": (4, None),
    "small pipeline": (400, None),
    "pure Python": (250, None),
    "C++, 1 thread": (100, 40_000),
    "C++, 8 threads": (20, 320_000),
}
# Each tool, with the run that it is compared with.
TOOLS = {
    "bare": "bare",
    "bare again": "bare",
    "leakhunt": "bare",
    "leakhunt, dense": "bare",
    "memray": "bare",
    "heaptrack": "bare",
    "tracemalloc": "bare",
    "bare jemalloc": "bare jemalloc",
    "leakhunt, jemalloc": "bare jemalloc",
    "jemalloc's profiler": "bare jemalloc",
}
# Valgrind runs one thread at a time, and would take hours over MiniLM's vector arithmetic.
COUNTED_ITERATIONS = {"small pipeline": 600, "pure Python": 2000, "C++, 1 thread": 300}
_SLOW_PEERS = ("memray", "heaptrack", "tracemalloc")
_SLOW_PEER_SLICES = 35
_PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class _Runner:
    thread: threading.Thread
    go: int
    done: int
    slice_iterations: int
    slices: int

    def wait(self) -> float:
        if not select.select([self.done], [], [], _PATIENCE_SECONDS)[0]:
            raise click.ClickException("A workload stopped answering.")
        return float(os.read(self.done, 100))


class Bench:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._environment = {
            "FAULT_LIBRARY": str(build_faults(scratch)),
            "EMBEDDING_MODEL": str(find_model(click.echo)),
            "SMALL_MODEL": str(write_small_model(scratch / "model")),
            "ORT_DISABLE_TELEMETRY": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }

    def _settings(self, workload: str, iterations: int, tool: str) -> dict[str, str]:
        leak = {"LEAK": "1"} if "dense" in tool else {}
        return self._environment | {"WORKLOAD": workload, "ITERATIONS": str(iterations)} | leak

    def _run(self, tool: str, settings: dict[str, str], folder: Path) -> None:
        allocator = "jemalloc" if "jemalloc" in tool else "system"
        if tool.startswith("leakhunt"):
            options = SoakOptions(
                scenario=WORKLOADS_FILE,
                allocators=(allocator,),
                iterations=int(settings["ITERATIONS"]),
                environment=settings,
                out=folder / "run",
            )
            soak(options)
            return
        if allocator == "jemalloc":
            settings["LD_PRELOAD"] = str(find_allocator(allocator).library)
        if "profiler" in tool:
            settings["MALLOC_CONF"] = "prof:true"
        settings["TRACE_FILE"] = str(folder / "trace")
        wrapper = ["heaptrack", "-o", settings["TRACE_FILE"]] * (tool == "heaptrack")
        command = [*wrapper, sys.executable, WORKLOADS_FILE, tool]
        subprocess.run(command, env=os.environ | settings, check=True, capture_output=True)

    def _start(self, workload: str, tool: str) -> _Runner:
        iterations, calls = WORKLOADS[workload]
        slices = _SLOW_PEER_SLICES if tool in _SLOW_PEERS else SLICES
        if calls and tool in ("memray", "heaptrack"):
            iterations = 1  # they take some hundred times as long
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        pipes = [folder / "go", folder / "done"]
        for pipe in pipes:
            os.mkfifo(pipe)
        settings = self._settings(workload, slices * iterations + 1, tool)
        settings |= {"SLICE_ITERATIONS": str(iterations), "TURNS": " ".join(map(str, pipes))}
        thread = threading.Thread(target=self._run, args=(tool, settings, folder), daemon=True)
        thread.start()
        go, done = (os.open(pipe, os.O_RDWR) for pipe in pipes)
        return _Runner(thread, go, done, iterations, slices)

    def time_slices(self, workload: str, tools: list[str]) -> dict[str, list[float]]:
        """Each tool's seconds for an iteration, in each slice after warm-up."""
        runners = {tool: self._start(workload, tool) for tool in tools}
        for runner in runners.values():
            runner.wait()
        times: dict[str, list[float]] = defaultdict(list)
        for number in range(SLICES):
            for tool in random.Random(number).sample(tools, len(tools)):
                if number < runners[tool].slices:
                    os.write(runners[tool].go, b".")
                    times[tool].append(runners[tool].wait() / runners[tool].slice_iterations)
        for runner in runners.values():
            os.write(runner.go, b".")
            runner.thread.join()
            os.close(runner.go)
            os.close(runner.done)
        return {tool: slices[WARMUP_SLICES:] for tool, slices in times.items()}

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
    timings = [bench.time_slices(workload, tools) for _ in range(rounds)]

    def seconds(tool: str) -> float:
        return statistics.median(statistics.mean(times[tool]) for times in timings)

    calls = WORKLOADS[workload][1]
    click.echo(f"\n{workload}: {seconds('bare') * 1e6:,.1f} µs an iteration when bare")
    for tool in tools:
        ratios = [sum(each[tool]) / sum(each[TOOLS[tool]][: len(each[tool])]) for each in timings]
        per_call = f"  {seconds(tool) / calls * 1e9:7.1f} ns a call" if calls else ""
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        click.echo(f"  {tool:22}{statistics.median(ratios):7.2f} {spread}{per_call}")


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
@click.option("--rounds", default=3)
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
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch))
        for workload in workloads or WORKLOADS:
            if not instructions:
                _report_times(bench, workload, chosen, rounds)
            elif workload in COUNTED_ITERATIONS:
                _report_instructions(bench, workload)


if __name__ == "__main__":
    main()
