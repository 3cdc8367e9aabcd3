"""Monitors a real service under a load that comes and goes, with a leak for a part of the time.

It fails if any other leak is named, or if that one is named late or is never closed.
"""

import contextlib
import http.client
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil
from real_programs import environment, free_port

from leakhunt._internal.model.units import format_duration, format_size
from leakhunt._internal.store.folder import MONITOR_PID, load_run
from leakhunt._internal.workflows.outcome import open_run

_LEAK_FROM_SHARE, _LEAK_UNTIL_SHARE = 0.6, 0.75
_CYCLE_SECONDS = 600
_MOST_REQUESTS_PER_SECOND = 50
_REQUESTS_PER_WORKER = 20_000
_LATEST_NAMING_SECONDS = 180


def send_for_a_second(port: int, elapsed_seconds: float) -> None:
    """The load rises and falls like a day's, and is nothing for a quarter of each cycle."""
    wave = 0.7 - math.cos(2 * math.pi * elapsed_seconds / _CYCLE_SECONDS)
    count = round(_MOST_REQUESTS_PER_SECOND * max(0, wave) / 1.7)
    for _ in range(count):
        client = http.client.HTTPConnection("127.0.0.1", port, 30)
        with contextlib.closing(client), contextlib.suppress(ConnectionError):
            client.request("POST", "/embed")
            client.getresponse().read()
        time.sleep(1 / count)
    time.sleep(not count)


def describe_costs(out: Path, seconds: float) -> str:
    judge = psutil.Process(int((out / MONITOR_PID).read_text()))
    folder_bytes = sum(each.stat().st_size for each in out.rglob("*") if each.is_file())
    pauses = [each.pauses.longest_seconds for each in open_run(out).result.runs if each.pauses]
    return (
        f"after {format_duration(seconds)}: the judge has taken "
        f"{sum(judge.cpu_times()[:2]) / seconds:.2%} of a core, and has "
        f"{format_size(judge.memory_info().rss)}; the folder has {format_size(folder_bytes)}; "
        f"the longest pause is {format_duration(max(pauses, default=0))}"
    )


def follow(port: int, out: Path, switch: Path, seconds: float) -> tuple[float, float]:
    """Return when the leak began and ended."""
    began, reports = time.time(), 1
    leak = began + _LEAK_FROM_SHARE * seconds, began + _LEAK_UNTIL_SHARE * seconds
    while (elapsed := time.time() - began) < seconds:
        switch.touch() if leak[0] < time.time() < leak[1] else switch.unlink(missing_ok=True)
        send_for_a_second(port, elapsed)
        if elapsed > reports * seconds / 6 - 2:
            click.echo(describe_costs(out, elapsed))
            reports += 1
    return leak


@click.command(help=__doc__)
@click.option("--minutes", default=60)
def main(minutes: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        out, switch, port = Path(scratch, "out"), Path(scratch, "leaks"), free_port()
        server = ["gunicorn", "-w", "2", "-b", f"127.0.0.1:{port}", "--no-control-socket"]
        server += [
            "--max-requests",
            str(_REQUESTS_PER_WORKER * minutes // 60),
            "lasting_server:app",
        ]
        monitor = ["leakhunt", "monitor", "--out", str(out), "--", sys.executable, "-m"]
        with subprocess.Popen(
            [sys.executable, "-m", *monitor, *server],
            env=os.environ | environment(False) | {"LEAK_SWITCH": str(switch)},
        ) as service:
            try:
                leak_began, leak_ended = follow(port, out, switch, 60 * minutes)
                (launch,) = load_run(out).manifest.launches
            finally:
                service.terminate()
    assert launch.service is not None
    for leak in launch.service.leaks:
        closed = (
            f"{leak.closed_at - leak_ended:.0f} s after it ended" if leak.closed_at else "never"
        )
        named = f"{leak.opened_at - leak_began:.0f} s after it began"
        click.echo(f"{leak.text}: named {named}, closed {closed}")
    outcomes = [
        0 < each.opened_at - leak_began < _LATEST_NAMING_SECONDS and bool(each.closed_at)
        for each in launch.service.leaks
    ]
    if outcomes != [True]:
        raise click.ClickException("Only the planted leak should be named, in time, and closed.")


if __name__ == "__main__":
    main()
