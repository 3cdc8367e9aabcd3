"""Runs real programs under `leakhunt run`, interrupts each, and shows what leakhunt cost."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil
import real_programs

from leakhunt._internal.model.recording import Recording
from leakhunt._internal.model.units import format_duration, format_size
from leakhunt._internal.store.folder import is_run_folder
from leakhunt._internal.workflows.outcome import open_run

_START_UP_SHARE = 0.1


def share_without_stack(recording: Recording) -> float:
    """Return the share of the bytes that grew after start-up whose sites have no stack."""
    start = _START_UP_SHARE * recording.history.iteration[-1]
    grown = {True: 0.0, False: 0.0}
    for site in recording.sites:
        kept = site.survivors
        rows = zip(kept.iteration, kept.amount, kept.weight, strict=True)
        grown[bool(site.stack)] += sum(size * weight for born, size, weight in rows if born > start)
    return grown[False] / max(1, sum(grown.values()))


def _cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def measure(name: str, leaks: bool, seconds: float, scratch: Path) -> str:
    program, out = real_programs.program(name, scratch), scratch / "out"
    flags = ["--out", str(out), "--duration", "1h", *program.traffic_flags(scratch)]
    with psutil.Popen(
        [sys.executable, "-m", "leakhunt", "run", *flags, "--", *program.command],
        env=os.environ | real_programs.environment(leaks),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as supervisor:
        try:
            time.sleep(seconds / 2)
            cpu_before = _cpu_seconds(supervisor)
            time.sleep(seconds / 2)
            share = (_cpu_seconds(supervisor) - cpu_before) / (seconds / 2)
        finally:
            supervisor.send_signal(signal.SIGTERM)
        stopped = time.monotonic()
        supervisor.wait()
        ending_seconds = time.monotonic() - stopped
    if not is_run_folder(out):
        raise click.ClickException(f"{name} could not be run: {' '.join(program.command)}")
    recording, run = open_run(out).lead
    longest_pause = run.pauses.longest_seconds if run.pauses else 0.0
    stackless = f", {share_without_stack(recording):.2%} of its growth without a stack" * leaks
    return (
        f"{name + ', leaking' * leaks:22}{run.verdict}{stackless}; supervisor {share:.1%} of a "
        f"core; longest pause {format_duration(longest_pause)}; probe "
        f"{format_size(recording.probe_bytes)}; verdict after {ending_seconds:.1f} s"
    )


@click.command(help=__doc__)
@click.option("--program", "names", multiple=True, type=click.Choice(real_programs.NAMES))
@click.option("--seconds", default=60, help="Of a clean run. One that leaks is half as long.")
def main(names: tuple[str, ...], seconds: int) -> None:
    for name in names or real_programs.NAMES:
        for leaks in (False, True):
            with tempfile.TemporaryDirectory() as scratch:
                click.echo(measure(name, leaks, seconds / (1 + leaks), Path(scratch)))


if __name__ == "__main__":
    main()
