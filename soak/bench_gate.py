"""How often the gate is right on MiniLM, with no length given, and how long it takes to say so."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass

import click

from leakhunt._internal.errors import ExitStatus
from leakhunt._internal.workflows.starting.demo import SCENARIO, download_model

LEAK_BYTES = 16
# A run is quiet if all else on the machine took less than this many cores while it lasted.
_QUIET_CORES = 0.5
_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Trial:
    group: str
    is_right: bool
    seconds: float
    other_cores: float


def _others_cpu_seconds() -> float:
    """The whole machine's, less that of the finished children of this process."""
    with open("/proc/stat") as stat:
        user, nice, system, _, _, irq, softirq, steal = map(int, stat.readline().split()[1:9])
    busy_seconds = (user + nice + system + irq + softirq + steal) / os.sysconf("SC_CLK_TCK")
    return busy_seconds - os.times().children_user - os.times().children_system


@contextlib.contextmanager
def _busy_cores(count: int) -> Iterator[None]:
    spin = f"import signal\nsignal.alarm({_PATIENCE_SECONDS})\nwhile True: pass"
    spinners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def _trial(group: str, leak_bytes: int, model: str) -> Trial:
    with tempfile.TemporaryDirectory() as scratch:
        began, cpu_before = time.perf_counter(), _others_cpu_seconds()
        done = subprocess.run(
            [sys.executable, "-m", "leakhunt", "gate", SCENARIO, "--json", "--out", scratch],
            env=os.environ | {"EMBEDDING_MODEL": model, "PLANTED_LEAK_BYTES": str(leak_bytes)},
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            check=False,
        )
        seconds = time.perf_counter() - began
        other_cores = max(0.0, _others_cpu_seconds() - cpu_before) / seconds
    if not done.stdout:
        raise click.ClickException(done.stderr.decode(errors="replace"))
    (run,) = json.loads(done.stdout)["runs"]
    is_right = done.returncode == ExitStatus.DONE
    if leak_bytes:
        places = [each["place"] and each["place"]["source"] for each in run["findings"]]
        is_named = len(places) == 1 and "planted" in (places[0] or "")
        is_right = done.returncode == ExitStatus.FAILED_GATE and is_named
    click.echo(
        f"{group}: exit {done.returncode} in {seconds:.1f} s, other load {other_cores:.2f} cores. "
        f"{run['summary']}",
        err=True,
    )
    return Trial(group, is_right, seconds, other_cores)


def _times(trials: list[Trial]) -> str:
    if not trials:
        return "none"
    seconds = [each.seconds for each in trials]
    load = statistics.median(each.other_cores for each in trials)
    return (
        f"{len(trials)} runs, median {statistics.median(seconds):.1f} s "
        f"({min(seconds):.1f} to {max(seconds):.1f}), other load {load:.2f} cores"
    )


@click.command(help=__doc__)
@click.option("--runs", default=50, help="Clean runs, as many leaking, and half as many busy.")
@click.option("--clean-only", is_flag=True, help="Leave out the leaking runs and the busy ones.")
def main(runs: int, clean_only: bool) -> None:
    model, trials = str(download_model()), []
    for number in range(runs):
        trials.append(_trial("clean", 0, model))
        if clean_only:
            continue
        trials.append(_trial(f"{LEAK_BYTES}-byte leak", LEAK_BYTES, model))
        if number % 2 == 1:
            with _busy_cores(len(os.sched_getaffinity(0))):
                trials.append(_trial("clean, every core busy", 0, model))
    for group in sorted({each.group for each in trials}):
        own = [each for each in trials if each.group == group]
        outcome = "passed" if group.startswith("clean") else "failed, with the right line"
        click.echo(f"{group}: {sum(each.is_right for each in own)} of {len(own)} {outcome}")
        click.echo(f"  all:   {_times(own)}")
        click.echo(f"  quiet: {_times([each for each in own if each.other_cores < _QUIET_CORES])}")


if __name__ == "__main__":
    main()
