"""Soaks a clean pipeline for long, and checks from outside that leakhunt itself stays level."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil

from leakhunt._internal.model.units import format_size, parse_duration

PIPELINE = str(Path(__file__).with_name("paced_pipeline.py"))
COMMANDS = {"soak": [PIPELINE], "run": ["--", sys.executable, PIPELINE]}
READINGS = 360
MIB = 1 << 20
# The most that each may gain, from the middle third of the run to the last.
MOST_GAIN = {
    "target's RSS": MIB,
    "probe's files": MIB,
    "supervisor's RSS": 2 * MIB,
    "run folder": MIB,
    "descriptors": 0,
    "threads": 0,
}


def stored_bytes(folder: Path) -> int:
    return sum(path.lstat().st_blocks * 512 for path in folder.rglob("*"))


def read_levels(supervisor: psutil.Process, out: Path) -> dict[str, int]:
    target = max(supervisor.children(recursive=True), key=lambda each: each.memory_info().rss)
    return {
        "target's RSS": target.memory_info().rss,
        "probe's files": stored_bytes(Path(target.environ()["LEAKHUNT_SPOOL"])),
        "supervisor's RSS": supervisor.memory_info().rss,
        "run folder": stored_bytes(out),
        "descriptors": supervisor.num_fds() + target.num_fds(),
        "threads": supervisor.num_threads() + target.num_threads(),
    }


def is_level(name: str, readings: list[dict[str, int]]) -> bool:
    third = len(readings) // 3
    values = [each[name] for each in readings]
    first, middle, last = (
        statistics.median_low(values[start : start + third]) for start in (0, third, 2 * third)
    )
    show = format_size if MOST_GAIN[name] else str
    gain = last - middle
    click.echo(
        f"  {name:<17}{show(first):>10}{show(middle):>10}{show(last):>10}   gained {show(gain)}"
    )
    return gain <= MOST_GAIN[name]


@click.command(help=__doc__)
@click.option("--duration", default="30m")
def main(duration: str) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        supervisors = {}
        for name, target in COMMANDS.items():
            options = ["--duration", duration, "--out", f"{scratch}/{name}", "--json"]
            command = [sys.executable, "-m", "leakhunt", name, *options, *target]
            supervisors[name] = psutil.Popen(command, stdout=subprocess.DEVNULL)
            stack.callback(supervisors[name].wait)
        readings: dict[str, list[dict[str, int]]] = {name: [] for name in COMMANDS}
        cpu_seconds = {}
        for _ in range(READINGS - 1):
            time.sleep(parse_duration(duration) / READINGS)
            for name, supervisor in supervisors.items():
                # It may not have started its target yet, or a file may be replaced meanwhile.
                with contextlib.suppress(psutil.Error, OSError, ValueError, KeyError):
                    readings[name].append(read_levels(supervisor, Path(scratch, name)))
                    cpu_seconds[name] = sum(supervisor.cpu_times()[:2])
        stack.close()
        has_passed = True
        for name, levels in readings.items():
            (run,) = json.loads(Path(scratch, name, "result.json").read_text())["runs"]
            click.echo(
                f"{name}: {run['status']}, {run['verdict']}, {run['iterations']:,} iterations; the "
                f"supervisor took {cpu_seconds[name] / parse_duration(duration):.1%} of a core. "
                "Medians of each third:"
            )
            has_passed &= run["status"] == "completed" and run["verdict"] in ("clean", "bounded")
            for part in MOST_GAIN:
                has_passed &= is_level(part, levels)
    sys.exit(0 if has_passed else "Something was not level.")


if __name__ == "__main__":
    main()
