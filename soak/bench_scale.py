"""What leakhunt adds in CPU time, at ten times the threads, processes, live blocks and length."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from leakhunt._internal.model.units import format_size
from leakhunt._internal.workflows.outcome import open_run

WORKLOAD = str(Path(__file__).with_name("scaled_workload.py"))
USUAL = {"processes": 2, "threads": 4, "live blocks": 100_000, "seconds": 6}
FACTOR = 10


def _cpu_seconds_of(command: list[str]) -> float:
    """Count every descendant that was waited for."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, check=True, capture_output=True)
    return float(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)


@click.command(help=__doc__)
def main() -> None:
    usual_added_seconds = 0.0
    for scaled in (None, *USUAL):
        sizes = [str(size * (FACTOR if name == scaled else 1)) for name, size in USUAL.items()]
        command = [sys.executable, WORKLOAD, *sizes]
        with tempfile.TemporaryDirectory() as out:
            bare_seconds = _cpu_seconds_of(command)
            wrapper = [sys.executable, "-m", "leakhunt", "run", "--out", out, "--"]
            added_seconds = _cpu_seconds_of([*wrapper, *command]) - bare_seconds
            outcome = open_run(Path(out))
        usual_added_seconds = usual_added_seconds or added_seconds
        probe_bytes = max(each.probe_bytes for each in outcome.run.recordings)
        title = f"{FACTOR} times the {scaled}" if scaled else "usual"
        click.echo(
            f"{title:26}bare {bare_seconds:5.1f} s, "
            f"added {added_seconds:5.1f} s ({added_seconds / usual_added_seconds:.1f} times); "
            f"probe {format_size(probe_bytes)}; {outcome.result.verdict}"
        )


if __name__ == "__main__":
    main()
