"""Times each workload bare, under leakhunt and under its peers, interleaved, as ratios."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import click
from fault_library import build_faults

from leakhunt._files import PACKAGE
from leakhunt.agent._channel import ORDERS, REQUEST
from leakhunt.allocators._catalogue import find_allocator
from leakhunt.capture._target import PROBE_LIBRARY
from leakhunt.hunt._demo import find_model
from leakhunt.hunt._options import SoakOptions
from leakhunt.hunt._small_model import write_small_model
from leakhunt.hunt._soak import soak

WORKLOADS_FILE = str(Path(__file__).with_name("timed_workloads.py"))
# About two seconds each when bare, and the allocator calls that an iteration makes, if fixed.
WORKLOADS = {
    "MiniLM": (480, None),
    "small pipeline": (30_000, None),
    "pure Python": (20_000, None),
    "C++, 1 thread": (10_000, 40_000),
    "C++, 8 threads": (1_500, 320_000),
}
# Each tool with the run that it is compared with. The slow ones get a shorter loop.
TOOLS = {
    "bare": ("bare", 1),
    "leakhunt": ("bare", 1),
    "leakhunt, dense": ("bare", 1),
    "memray": ("bare", 4),
    "heaptrack": ("bare", 4),
    "tracemalloc": ("bare", 4),
    "bare jemalloc": ("bare jemalloc", 1),
    "leakhunt, jemalloc": ("bare jemalloc", 1),
    "jemalloc's profiler": ("bare jemalloc", 1),
}
# Valgrind runs one thread at a time, and would take hours over MiniLM's vector arithmetic.
COUNTED_ITERATIONS = {"small pipeline": 600, "pure Python": 2000, "C++, 1 thread": 300}
_CPP_PEER_DIVISOR = 50


class Bench:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._timing = scratch / "timing"
        self._environment = {
            "FAULT_LIBRARY": str(build_faults(scratch)),
            "EMBEDDING_MODEL": str(find_model(click.echo)),
            "SMALL_MODEL": str(write_small_model(scratch / "model")),
            "TIMING_FILE": str(self._timing),
            "ORT_DISABLE_TELEMETRY": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }

    def _settings(self, workload: str, iterations: int, tool: str) -> dict[str, str]:
        leak = {"LEAK": "1"} if "dense" in tool else {}
        return self._environment | {"WORKLOAD": workload, "ITERATIONS": str(iterations)} | leak

    def seconds_per_iteration(self, workload: str, tool: str) -> float:
        iterations, calls = WORKLOADS[workload]
        is_slow_peer = calls and tool in ("memray", "heaptrack")
        iterations //= _CPP_PEER_DIVISOR if is_slow_peer else TOOLS[tool][1]
        if workload == "MiniLM":  # its texts repeat every 64, and all tools must time the same mix
            iterations = max(80, iterations // 80 * 80)
        settings = self._settings(workload, iterations, tool)
        allocator = "jemalloc" if "jemalloc" in tool else "system"
        self._timing.unlink(missing_ok=True)
        if tool.startswith("leakhunt"):
            out = self._scratch / "run"
            shutil.rmtree(out, ignore_errors=True)
            soak(
                SoakOptions(
                    scenario=WORKLOADS_FILE,
                    allocators=(allocator,),
                    iterations=iterations,
                    environment=settings,
                    out=out,
                )
            )
        else:
            if allocator == "jemalloc":
                settings["LD_PRELOAD"] = str(find_allocator(allocator).library)
            if "profiler" in tool:
                settings["MALLOC_CONF"] = "prof:true"
            wrapper = ["heaptrack", "-o", str(self._scratch / "trace")] * (tool == "heaptrack")
            command = [*wrapper, sys.executable, WORKLOADS_FILE, tool]
            subprocess.run(command, env=os.environ | settings, check=True, capture_output=True)
        return float(self._timing.read_text())

    def instructions(self, workload: str, tool: str, iterations: int) -> int:
        """Under valgrind, so the agent gets its orders from files and runs with no supervisor."""
        settings = self._settings(workload, iterations, tool)
        spool = Path(tempfile.mkdtemp(dir=self._scratch))
        program = [WORKLOADS_FILE, tool]
        if tool != "bare":
            orders = {
                "scenario": WORKLOADS_FILE,
                "path": WORKLOADS_FILE,
                "iterations": iterations,
                "seconds": None,
                "threads": 1,
                "is_glibc": True,
                "preload": "",
                "supervisor_pid": os.getpid(),
                "dump_signal": 10,
            }
            (spool / ORDERS).write_text(json.dumps(orders))
            (spool / REQUEST).write_text(json.dumps({"sites": {}, "tracemalloc": False}))
            settings |= {"LD_PRELOAD": str(PROBE_LIBRARY), "LEAKHUNT_SPOOL": str(spool)}
            program = [str(PACKAGE / "agent/_boot.py"), "_session", str(spool)]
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
    times: dict[str, list[float]] = defaultdict(list)
    for number in range(rounds):
        for tool in tools if number % 2 else tools[::-1]:
            times[tool].append(bench.seconds_per_iteration(workload, tool))
    calls = WORKLOADS[workload][1]
    click.echo(f"\n{workload}: {min(times['bare']) * 1e6:,.1f} µs an iteration when bare")
    for tool in tools:
        base = times[TOOLS[tool][0]]
        ratios = [mine / theirs for mine, theirs in zip(times[tool], base, strict=True)]
        per_call = f"  {min(times[tool]) / calls * 1e9:7.1f} ns a call" if calls else ""
        click.echo(
            f"  {tool:22} best against best {min(times[tool]) / min(base):6.2f}   "
            f"median of rounds {statistics.median(ratios):6.2f}{per_call}"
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
@click.option("--rounds", default=7)
@click.option("--workload", "workloads", multiple=True, type=click.Choice(list(WORKLOADS)))
@click.option("--tool", "tools", multiple=True, type=click.Choice(list(TOOLS)))
@click.option("--instructions", is_flag=True, help="Count instructions with valgrind instead.")
def main(
    rounds: int, workloads: tuple[str, ...], tools: tuple[str, ...], instructions: bool
) -> None:
    chosen = [tool for tool in TOOLS if not tools or tool in (*tools, "bare")]
    chosen = [
        tool for tool in TOOLS if tool in chosen or tool in {TOOLS[each][0] for each in chosen}
    ]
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
